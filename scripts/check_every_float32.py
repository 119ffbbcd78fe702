"""Cast all 2^32 float32 patterns to float16 and bfloat16, and check with NumPy and ml_dtypes."""

import sys

import ml_dtypes
import numpy as np

import narrowcast

BLOCK = 1 << 20
SIGN = 0x8000


def mismatches(values: np.ndarray, dtype: type) -> int:
    """Patterns must be equal, except that a NaN may be any NaN of the same sign."""
    with np.errstate(all="ignore"):
        theirs = values.astype(dtype)
    ours = narrowcast.cast(values, dtype, overflow="ieee")
    difference = ours.view(np.uint16) ^ theirs.view(np.uint16)
    if not difference.any():
        return 0
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(ours) & np.isnan(theirs) & (difference < SIGN)
    return np.count_nonzero(difference[~both_nan])


def main() -> int:
    wrong = dict.fromkeys([np.float16, ml_dtypes.bfloat16], 0)
    offsets = np.arange(BLOCK, dtype=np.uint32)
    for start in range(0, 1 << 32, BLOCK):
        values = (offsets + start).view(np.float32)
        for dtype in wrong:
            wrong[dtype] += mismatches(values, dtype)
    for dtype, count in wrong.items():
        print(f"{dtype.__name__}: {count:,} of {1 << 32:,} patterns differ")
    return any(wrong.values())


if __name__ == "__main__":
    sys.exit(main())
