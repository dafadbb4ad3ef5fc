"""Checked byte ranges in this process's memory.

Only this package reads raw addresses. A `Spans` is made from a map or a buffer after a range check, can only be
narrowed, and keeps its memory alive. So a copy cannot leave the file, however many files a batch touches.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Bytes, Ints, for_each, unrepeated
from lightning_latents.storage.memory.even import EvenSpans
from lightning_latents.storage.memory.uneven import UnevenSpans

_FEW_SPANS = 256
_FEW_BYTES = 2**20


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
        sizes = for_each(sizes, len(self))
        if out_of_range(offsets, sizes, self.sizes).any():
            raise IndexError("A byte range lies outside its span.")
        return Spans(self.addresses + offsets, sizes, self.owners)

    def rows(self, size: int) -> EvenSpans:
        """The first `size` bytes of each span, checked once for many copies."""
        if len(self) and unrepeated(self.sizes).min() < size:
            raise IndexError("A span is shorter than the bytes to gather.")
        return EvenSpans(self.addresses, size, self.owners)

    def gather(self, size: int, out: Bytes | None = None) -> Bytes:
        """Copy the first `size` bytes of each span into a row of a matrix, in one call that releases the GIL."""
        return self.rows(size).copy(slice(None), out)

    def uneven(self) -> UnevenSpans:
        """The spans, prepared for many copies of runs of them."""
        return UnevenSpans(self.addresses, self.sizes, self.owners)

    def concatenated(self) -> Bytes:
        """A copy of the spans end to end, in one call that releases the GIL."""
        if len(self) and (self.sizes == self.sizes[0]).all():
            return self.gather(int(self.sizes[0])).reshape(-1)
        return self.uneven().copy(0, len(self))

    def compacted(self, sizes: Ints) -> "Spans":
        """A copy of rows that lie in several spans each, in one span each. `sizes` are those of the rows."""
        return Spans.within(self.concatenated(), np.cumsum(sizes) - sizes, sizes)

    def joined(self) -> Bytes:
        """The spans end to end, each followed by a zero byte."""
        return np.insert(self.concatenated(), np.cumsum(self.sizes), 0)

    def to_bytes(self) -> list[bytes]:
        if len(self) <= _FEW_SPANS and self.sizes.sum() <= _FEW_BYTES:  # so that opening need not import Arrow
            return list(map(ctypes.string_at, self.addresses.tolist(), self.sizes.tolist()))
        stops = np.cumsum(self.sizes)
        slices = map(slice, (stops - self.sizes).tolist(), stops.tolist())
        return list(map(self.concatenated().tobytes().__getitem__, slices))


def out_of_range(offsets: Ints | int, sizes: Ints | int, limits: Ints | int) -> npt.NDArray[np.bool_]:
    """Where `offset:offset + size` does not lie in `0:limit`. Written so that no sum can overflow."""
    return np.asarray((np.minimum(offsets, sizes) < 0) | (sizes > limits - np.asarray(offsets)))
