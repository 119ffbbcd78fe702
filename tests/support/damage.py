"""Files with random damage, which must be converted or refused as damaged."""

import numpy as np

import narrowcast


def damaged_copies(data, count, seed=0):
    """The bytes cut short, or with a few of them changed."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        copy = bytearray(data)
        for position in rng.integers(len(copy), size=rng.integers(1, 4)):
            copy[position] = rng.choice([0, 1, 255, 32, 45, 57, rng.integers(256)])
        yield bytes(copy[: rng.integers(1, len(copy))] if rng.random() < 0.2 else copy)


def convert_damaged(source, destination=None, **options):
    """The result's path, or None after the one refusal that is expected: an `InputError` of one
    line that names the source, or the other file of its pair."""
    try:
        return narrowcast.convert(source, destination, overwrite=True, **options).destination
    except narrowcast.InputError as error:
        if not str(error).startswith(f"{source.with_suffix('')}.") or "\n" in str(error):
            raise
        return None
