"""Guess the dtype of tokens that have no header, from the first bytes of their file."""

import numpy as np

DEFAULT_DTYPE = "uint16"  # nanoGPT's

_FEWEST_PAIRS = 8
_LARGEST_HIGH_HALF = 15  # of a 32-bit token, in a vocabulary of up to a million
_LARGEST_TOKEN = 2**24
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


def doubt_declared(head: bytes, dtype: str) -> str | None:
    """Why the tokens do not look like the dtype that is declared for them, if they do not."""
    size = np.dtype(dtype).itemsize
    likely = likely_dtype(head)
    if likely != DEFAULT_DTYPE and np.dtype(likely).itemsize > size:
        return f"they look like {likely}, each of which is read as several. If they are, set {declaration(likely)}"
    tokens = np.frombuffer(head, dtype, len(head) // size)
    is_huge = np.abs(tokens.astype(np.float64)) > _LARGEST_TOKEN
    if len(tokens) >= _FEWEST_PAIRS and is_huge.mean() > 0.5:
        return f"most are too large for any vocabulary. If they are {likely}, set {declaration(likely)}"
    return None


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
