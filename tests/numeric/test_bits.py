import struct

import numpy as np
import pytest
from support.rounding import FLOATS, every_pattern

from narrowcast import InputError, RangeError, UsageError, from_bits, from_bytes, to_bits, to_bytes


def test_bits_are_patterns_and_not_rounded_values():
    assert to_bits([0.56, -2], "float16").tolist() == [0x387B, 0xC000]
    assert to_bits(np.array([1], ">f2")).tolist() == [0x3C00]
    assert from_bits([0x3C00, 0xC000], "float16").tolist() == [1, -2]
    assert from_bits(np.array([-16384], ">i2"), "bfloat16").tolist() == [-2]
    assert from_bits(np.frombuffer(b"\x80\x3f", "V2"), "bfloat16").tolist() == [1]


@pytest.mark.parametrize("format", FLOATS[2:], ids=str)
def test_every_pattern_survives_a_round_trip(format):
    values = every_pattern(format)
    assert from_bits(to_bits(values), format).tobytes() == values.tobytes()
    assert from_bytes(to_bytes(values, format), format).tobytes() == values.tobytes()


def test_bad_patterns_are_refused():
    with pytest.raises(RangeError, match="65536"):
        from_bits([65536], "float16")
    with pytest.raises(InputError, match="must be integers"):
        from_bits([0.5], "float16")


def test_bytes_are_little_endian_in_c_order_and_padded():
    values = np.array([[1, 2, 3], [4, 5, 0.56]], ">f8").T
    data = to_bytes(values, "float16", align=8)
    assert data == struct.pack("<6e", 1, 4, 2, 5, 3, 0.56) + bytes(4)
    result = from_bytes(data, "float16", (3, 2), to="float32")
    assert result.flags.writeable and (result == values.astype(np.float16)).all()
    assert to_bytes([], "float16", align=8) == b""
    assert from_bytes(to_bytes(2.5, "bf16", align=8), "bf16", ()) == 2.5
    assert to_bytes(1e9, "float16", overflow="saturate") == b"\xff\x7b"


def test_bad_buffers_are_refused():
    with pytest.raises(InputError, match=r"too short.*needs 12 bytes, and it has 10"):
        from_bytes(bytes(10), "float16", (2, 3))
    with pytest.raises(InputError, match="whole number"):
        from_bytes(bytes(3), "float16")
    with pytest.raises(UsageError, match="negative"):
        from_bytes(bytes(4), "float16", -1)
    with pytest.raises(UsageError, match="align"):
        to_bytes([1], "float16", align=0)
