"""Find NaN and infinity by their bits, which works alike for bfloat16 and float8, and needs no temporary array."""

import numpy as np

from lightning_latents.arrays import Bytes, Ints

# The size of a float, and the lowest bits, apart from the sign, that are not finite.
_FIRST_NONFINITE = {
    "float8_e4m3fn": (1, 0x7F),
    "float8_e5m2": (1, 0x7C),
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    **dict.fromkeys(["float32", "complex64"], (4, 0x7F80 << 16)),
    **dict.fromkeys(["float64", "complex128"], (8, 0x7FF0 << 48)),
}
# These have a single NaN, where others have a negative zero.
_NAN_AT_NEGATIVE_ZERO = ("float8_e4m3fnuz", "float8_e5m2fnuz")


def nonfinite_rows(raw: Bytes, dtype: str, ends: Ints) -> Ints:
    """The rows that hold NaN or infinity, in order. The rows lie end to end in `raw`, and stop at the bytes `ends`."""
    if dtype in _NAN_AT_NEGATIVE_ZERO:
        size = 1
        is_bad = raw == 0x80
    elif dtype in _FIRST_NONFINITE and len(raw):
        size, first = _FIRST_NONFINITE[dtype]
        sign = 1 << (8 * size - 1)
        bits = raw.view(f"<u{size}")
        # The signed maximum finds positive values, and the unsigned one negative values.
        if int(raw.view(f"<i{size}").max()) < first and int(bits.max()) < sign + first:
            return np.empty(0, np.int64)
        is_bad = (bits & bits.dtype.type(sign - 1)) >= first
    else:
        return np.empty(0, np.int64)
    bad_bytes = np.flatnonzero(is_bad) * size
    return np.unique(np.searchsorted(ends, bad_bytes, side="right"))
