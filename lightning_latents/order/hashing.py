"""The one hash behind every draw. It is written out, since NumPy's and torch's generators may change."""

import hashlib
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints

Keys = npt.NDArray[np.uint64]

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


class Stream(IntEnum):
    """The first part of every hash, so that draws for different purposes are unrelated."""

    PASS = 1
    BLOCKS = 2
    WINDOW = 3
    SOURCES = 4
    BUCKETS = 5
    ROTATION = 6
    SUBSAMPLE = 7
    HOLD_OUT = 8
    ROW = 9
    BATCH = 10
    SUBSTITUTE = 11
    CHOICE = 12
    STRATA = 20
    PACKS = 21
    SHARES = 22
    STAGE = 23
    SKIPPED = 24
    SPLIT_BY = 25


def hash_int(*parts: int) -> int:
    """A 64-bit hash of whole numbers, in order."""
    return int(_fold([int(part) & _MASK for part in parts]))


def hash_arrays(*parts: int | Ints | Keys) -> Keys:
    """`hash_int` for each element, with broadcasting. At least one part must be an array."""
    words = [
        part.astype(np.uint64, copy=False) if isinstance(part, np.ndarray) else int(part) & _MASK for part in parts
    ]
    return np.asarray(_fold(words), np.uint64)


def hash_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), "little")


def digest(pieces: Iterable[bytes]) -> str:
    """A short name, in hexadecimal, for the bytes of all the pieces end to end."""
    result = hashlib.blake2b(digest_size=6)
    for piece in pieces:
        result.update(piece)
    return result.hexdigest()


def below(keys: Keys, bound: int | Ints) -> Ints:
    """A whole number in `[0, bound)` for each key."""
    return (keys % np.asarray(bound).astype(np.uint64)).astype(np.int64)


def uniform(keys: Keys) -> npt.NDArray[np.float64]:
    """A number in `[0, 1)` for each key."""
    return (keys >> np.uint64(11)).astype(np.float64) * 2.0**-53


def _fold(words: list[Any]) -> Any:
    """Chain the words through SplitMix64's finaliser. The same lines serve Python ints and uint64 arrays."""
    state: Any = 0
    for word in words:
        state = ((state + _GOLDEN) & _MASK) ^ word
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK
        state = state ^ (state >> 31)
    return state
