"""Copy byte ranges of one size into the rows of a matrix, in one call that releases the GIL."""

from functools import lru_cache
from typing import Any

import numpy as np

from lightning_latents.arrays import Bytes, Ints

# NumPy refuses an array of over 2**63 bytes, even one whose rows overlap.
_LARGEST_WINDOW = 2**62
_MOST_ITEMS_UNDER_GIL = 500  # NumPy keeps the GIL for so few items of a flat array, however large they are
_LARGEST_ITEM = 2**30
_FEWEST_WORTH_DIVIDING = 256
# torch copies a longer row with a slower loop, and wakes its threads for each one.
_LONGEST_MEMCPY = 2**15 - 1
_SHORTEST_QUICK_PIECE = 2**12


class EvenSpans:
    """Spans of one size, as indices into a window on all memory between the lowest and the highest of them.

    Where many lie whole rows apart, as those of one array do, the window is an ordinary matrix. Else its rows overlap.
    """

    def __init__(self, addresses: Ints, size: int, owners: object) -> None:
        self._addresses = addresses
        self._size = size
        self._owners = owners
        self._window: Bytes | None = None
        if size and len(addresses):
            start = int(addresses.min())
            self._indices, stride = _in_strides(addresses - start, size)
            length = int(self._indices.max()) + 1
            if length * size <= _LARGEST_WINDOW:
                self._window = np.asarray(_Window(start, length, size, stride))

    def __reduce__(self) -> Any:
        raise TypeError("These spans hold addresses, which mean nothing in another process.")

    def copy(self, which: slice, out: Bytes | None = None) -> Bytes:
        """Some of the rows as a matrix, in one call that releases the GIL."""
        if self._window is None:
            return self._copy_in_halves(self._addresses[which], out)
        indices = self._indices[which]
        if out is not None:
            _select_into(self._window, indices, out)
            return out
        copied: Bytes
        if self._window.flags.c_contiguous:  # `take` is the quickest, but would first copy any other window whole
            copied = self._window.take(indices, axis=0)
        elif len(indices) > _MOST_ITEMS_UNDER_GIL and self._size <= _LARGEST_ITEM:
            # With a row as one item, NumPy's loop is up to twice as quick.
            items = self._window.view(f"V{self._size}")[:, 0]
            copied = items[indices].view(np.uint8).reshape(-1, self._size)
        else:
            copied = self._window[indices]
        return copied

    def _copy_in_halves(self, addresses: Ints, out: Bytes | None) -> Bytes:
        if not self._size or not len(addresses):
            return np.empty((len(addresses), self._size), np.uint8) if out is None else out
        if len(addresses) < len(self._addresses):
            return EvenSpans(addresses, self._size, self._owners).copy(slice(None), out)
        out = np.empty((len(addresses), self._size), np.uint8) if out is None else out
        is_low = addresses <= (int(addresses.min()) + int(addresses.max())) // 2
        for half in (is_low, ~is_low):
            out[half] = EvenSpans(addresses[half], self._size, self._owners).copy(slice(None))
        return out


def _in_strides(offsets: Ints, size: int) -> tuple[Ints, int]:
    """The offsets in rows, if all are whole ones, and else in bytes. Returns that unit too."""
    if len(offsets) >= _FEWEST_WORTH_DIVIDING:
        rows = offsets // size
        if np.array_equal(rows * size, offsets):
            return rows, size
    return offsets, 1


def _select_into(window: Bytes, indices: Ints, out: Bytes) -> None:
    """NumPy cannot index into a given buffer, and `np.take` would first copy a window whose rows overlap."""
    import torch

    length, size = window.shape
    piece = _quick_piece(size)
    if piece < size and out.flags.c_contiguous:
        stride = window.strides[0]
        window = np.asarray(_Window(window.ctypes.data, (length - 1) * stride + 1 + size - piece, piece, 1))
        indices = (indices[:, None] * stride + np.arange(0, size, piece)).reshape(-1)
        out = out.reshape(-1, piece)
    torch.index_select(torch.from_numpy(window), 0, torch.from_numpy(indices), out=torch.from_numpy(out))


@lru_cache(maxsize=256)
def _quick_piece(size: int) -> int:
    """The longest equal part of a row that torch copies with `memcpy`. The whole row, if it has none."""
    fewest = -(-size // _LONGEST_MEMCPY)
    counts = np.arange(fewest, size // _SHORTEST_QUICK_PIECE + 1)
    divisors = counts[size % counts == 0]
    return size // int(divisors[0]) if len(divisors) else size


class _Window:
    """All memory from `start` on, as a matrix whose row `i` is the `size` bytes at `start + i * stride`."""

    def __init__(self, start: int, rows: int, size: int, stride: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "data": (start, False),
            "shape": (rows, size),
            "strides": (stride, 1),
        }
