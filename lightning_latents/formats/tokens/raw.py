"""Guess the dtype of tokens that have no header, from the first bytes of their file."""

import numpy as np

DEFAULT_DTYPE = "uint16"  # nanoGPT's

_FEWEST_PAIRS = 8
_LARGEST_HIGH_HALF = 15  # of a 32-bit token, in a vocabulary of up to a million
_FEWEST_LETTERS = 256
_SHARE_OF_LETTERS = 0.9


def likely_dtype(head: bytes) -> str:
    if _has_empty_high_halves(head, "<u4", 0):
        return "int64"
    if _has_empty_high_halves(head, "<u2", _LARGEST_HIGH_HALF):
        return "uint32"
    if _is_text(head):
        return "uint8"
    return DEFAULT_DTYPE


def declaration(dtype: str) -> str:
    """The setting that declares a dtype, for messages."""
    return f'fields={{"tokens": Field(dtype="{dtype}")}}'


def _has_empty_high_halves(head: bytes, half: str, largest: int) -> bool:
    """Read in halves, every second number of wide tokens is next to nothing."""
    count = len(head) // (2 * np.dtype(half).itemsize)
    if count < _FEWEST_PAIRS:
        return False
    low, high = np.frombuffer(head, half, 2 * count).reshape(-1, 2).max(axis=0).tolist()
    return bool(high <= largest < low or high == 0 < low)


def _is_text(head: bytes) -> bool:
    """Byte-level tokens are mostly printable. Of 16-bit tokens, the common ones have a byte that is zero."""
    values = np.frombuffer(head, np.uint8)
    if len(values) < _FEWEST_LETTERS or not values.all():
        return False
    is_letter = ((values >= ord(" ")) & (values <= ord("~"))) | (values == ord("\n"))
    return bool(is_letter.mean() >= _SHARE_OF_LETTERS)
