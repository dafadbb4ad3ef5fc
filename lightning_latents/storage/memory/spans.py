"""Checked byte ranges in this process's memory, and the one gather that copies them.

This is the only module that reads raw addresses. A `Spans` is made from a map or a buffer after a range check, can only
be narrowed, and keeps its memory alive. So a copy cannot leave the file, however many files a batch touches.
"""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Bytes, Ints

# NumPy refuses an array of over 2**63 bytes, even one whose rows overlap.
_LARGEST_WINDOW = 2**62
_MOST_ITEMS_UNDER_GIL = 500  # NumPy keeps the GIL for so few items of a flat array, however large they are
_LARGEST_ITEM = 2**30
# torch copies a longer row with a slower loop, and wakes its threads for each one.
_LONGEST_MEMCPY = 2**15 - 1
_SHORTEST_QUICK_PIECE = 2**12
_PIECE = 64
_UP_TO = np.tri(_PIECE, dtype=bool)  # line `i` is true up to place `i`


@dataclass(frozen=True)
class Spans:
    """Byte ranges in memory, with the maps or buffers that they lie in as `owners`."""

    addresses: Ints
    sizes: Ints
    owners: tuple[object, ...]

    @classmethod
    def within(cls, buffer: Any, offsets: Ints, sizes: Ints | int) -> "Spans":
        """Ranges of any contiguous object with the buffer protocol."""
        memory = np.frombuffer(buffer, np.uint8)
        whole = cls(np.full(len(offsets), memory.ctypes.data), np.full(len(offsets), len(memory)), (memory,))
        return whole.narrow(offsets, sizes)

    @classmethod
    def of_rows(cls, array: npt.NDArray[Any]) -> "Spans":
        """A span for each element of an array's first axis."""
        size = array[:1].nbytes
        return cls.within(np.ascontiguousarray(array).reshape(-1).view(np.uint8), np.arange(len(array)) * size, size)

    @classmethod
    def of_values(cls, values: Sequence[bytes]) -> "Spans":
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        return cls.within(b"".join(values), np.cumsum(sizes) - sizes, sizes)

    @classmethod
    def merge(cls, count: int, parts: Sequence[tuple[Ints | slice, "Spans"]]) -> "Spans":
        """Put each part's spans at the given places among `count`."""
        addresses = np.zeros(count, np.int64)
        sizes = np.zeros(count, np.int64)
        for places, part in parts:
            addresses[places] = part.addresses
            sizes[places] = part.sizes
        return cls(addresses, sizes, tuple(part.owners for _, part in parts))

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, which: Ints | slice) -> "Spans":
        return Spans(self.addresses[which], self.sizes[which], self.owners)

    def __reduce__(self) -> Any:
        raise TypeError("Spans hold addresses, which mean nothing in another process.")

    def narrow(self, offsets: Ints | int, sizes: Ints | int) -> "Spans":
        """A part of each span. Formats check what they parsed first, so that their error can name the file."""
        sizes = np.broadcast_to(np.asarray(sizes, np.int64), self.sizes.shape)
        if out_of_range(offsets, sizes, self.sizes).any():
            raise IndexError("A byte range lies outside its span.")
        return Spans(self.addresses + offsets, sizes, self.owners)

    def rows(self, size: int) -> "EvenSpans":
        """The first `size` bytes of each span, checked once for many copies."""
        if len(self) and self.sizes.min() < size:
            raise IndexError("A span is shorter than the bytes to gather.")
        return EvenSpans(self.addresses, size, self.owners)

    def gather(self, size: int, out: Bytes | None = None) -> Bytes:
        """Copy the first `size` bytes of each span into a row of a matrix, in one call that releases the GIL."""
        return self.rows(size).copy(slice(None), out)

    def gather_uneven(self) -> tuple[Bytes, Ints]:
        """Copy spans of any sizes into one buffer. Returns it, and where each span starts: a multiple of 64."""
        piece = 1024 if self.sizes.sum() > 8192 * len(self) else _PIECE
        pieces, firsts = self._pieces(piece, -(-self.sizes // piece))
        return pieces.reshape(-1), firsts * piece

    def joined(self) -> Bytes:
        """The spans end to end, each followed by a zero byte."""
        whole, rest = np.divmod(self.sizes, _PIECE)
        pieces, firsts = self._pieces(_PIECE, whole + 1)
        pieces[firsts + whole, rest] = 0
        last_kept = np.full(len(pieces), _PIECE - 1)
        last_kept[firsts + whole] = rest
        joined: Bytes = pieces.reshape(-1)[_UP_TO.take(last_kept, axis=0).reshape(-1)]
        return joined

    def _pieces(self, piece: int, counts: Ints) -> tuple[Bytes, Ints]:
        """`counts` pieces for each span, of which only the last reaches beyond it; and the number of its first."""
        ends = np.cumsum(counts)
        firsts = ends - counts
        addresses = np.repeat(self.addresses - firsts * piece, counts) + np.arange(counts.sum()) * piece

        # Reading beyond a span's end is harmless within a page, but the next page may not exist.
        filled = np.flatnonzero(counts)
        lasts = ends[filled] - 1
        excess = (counts * piece - self.sizes)[filled]
        addresses[lasts[excess == piece]] = _UP_TO.ctypes.data  # nothing of these is kept, so any memory will do
        last_byte_in_page = (addresses[lasts] + piece - 1) & (mmap.PAGESIZE - 1)
        crosses = (last_byte_in_page < excess) & (excess < piece)

        # Pieces that would cross into it are read from further back, and then rotated into place.
        lasts = lasts[crosses]
        excess = excess[crosses]
        addresses[lasts] -= excess
        pieces = EvenSpans(addresses, piece, self.owners).copy(slice(None))
        if len(lasts):
            rotation = (np.arange(piece) + excess[:, None]) % piece
            pieces[lasts] = np.take_along_axis(pieces[lasts], rotation, axis=1)
        return pieces, firsts

    def to_bytes(self) -> list[bytes]:
        buffer, starts = self.gather_uneven()
        stops = starts + self.sizes
        slices = map(slice, starts.tolist(), stops.tolist())
        return list(map(buffer.tobytes().__getitem__, slices))


def out_of_range(offsets: Ints | int, sizes: Ints | int, limits: Ints | int) -> npt.NDArray[np.bool_]:
    """Where `offset:offset + size` does not lie in `0:limit`. Written so that no sum can overflow."""
    return np.asarray((np.minimum(offsets, sizes) < 0) | (sizes > limits - np.asarray(offsets)))


class EvenSpans:
    """Spans of one size, as indices into a window on all memory between the lowest and the highest of them."""

    def __init__(self, addresses: Ints, size: int, owners: object) -> None:
        self._addresses = addresses
        self._size = size
        self._owners = owners
        self._window: Bytes | None = None
        if size and len(addresses):
            start = int(addresses.min())
            length = int(addresses.max()) - start + 1
            self._indices = addresses - start
            if length * size <= _LARGEST_WINDOW:
                self._window = np.asarray(_Window(start, length, size))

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
        if len(indices) > _MOST_ITEMS_UNDER_GIL and self._size <= _LARGEST_ITEM:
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


def _select_into(window: Bytes, indices: Ints, out: Bytes) -> None:
    """NumPy cannot index into a given buffer, and `np.take` would first copy the whole window."""
    import torch

    length, size = window.shape
    piece = _quick_piece(size)
    if piece < size and out.flags.c_contiguous:
        window = np.asarray(_Window(window.ctypes.data, length + size - piece, piece))
        indices = (indices[:, None] + np.arange(0, size, piece)).reshape(-1)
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
    """All memory from `start` on, as a matrix whose row `i` is the `size` bytes at `start + i`."""

    def __init__(self, start: int, rows: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "data": (start, False),
            "shape": (rows, size),
            "strides": (1, 1),
        }
