"""Copy byte ranges of any sizes end to end, in one call that releases the GIL.

NumPy has no such call. Arrow has: a `binary_view` array only points at its values, and casting it to `large_binary`
copies them into one buffer. The layout of a view is part of Arrow's columnar format.
"""

from typing import Any

import numpy as np

from lightning_latents.arrays import Bytes, Ints, numbered_repeats
from lightning_latents.storage.memory.even import EvenSpans

# A view has a size and an offset of 31 bits. So memory is cut into windows, each of which reaches over the next.
_WINDOW_BITS = 30
_LONGEST_VIEW = 2**_WINDOW_BITS - 1
_LONGEST_INLINE = 12  # a view of so few bytes holds them itself


class UnevenSpans:
    """Checked spans, prepared once for many copies. `owners` keep their memory alive."""

    def __init__(self, addresses: Ints, sizes: Ints, owners: object) -> None:
        import pyarrow as pa
        import pyarrow.compute as pc

        self._owners = owners
        self._ends = np.append(0, np.cumsum(sizes))
        self._first_views: Ints | None = None  # of each span, if some need several
        if sizes.max(initial=0) > _LONGEST_VIEW:
            counts = sizes // _LONGEST_VIEW + 1
            self._first_views = np.append(0, np.cumsum(counts))
            spans, numbers = numbered_repeats(counts)
            addresses = addresses[spans] + numbers * _LONGEST_VIEW
            sizes = np.minimum(sizes[spans] - numbers * _LONGEST_VIEW, _LONGEST_VIEW)

        views, windows = _views(addresses, sizes)
        buffers = [pa.foreign_buffer(window << _WINDOW_BITS, 2 * _LONGEST_VIEW + 1) for window in windows]
        self._views = pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *buffers], 0)
        self._cast = pc.get_function("cast").call
        self._options = pc.CastOptions(pa.large_binary())
        self._pool = pa.system_memory_pool()  # that of NumPy and torch, so freed batches serve all three

    def __reduce__(self) -> Any:
        raise TypeError("These spans hold addresses, which mean nothing in another process.")

    def copy(self, start: int, stop: int) -> Bytes:
        """A run of the spans, in a new buffer."""
        size = self._ends.item(stop) - self._ends.item(start)
        if not size:
            return np.empty(0, np.uint8)
        if self._first_views is not None:
            start, stop = self._first_views[[start, stop]].tolist()
        copied = self._cast([self._views.slice(start, stop - start)], self._options, self._pool).buffers()[2]
        return np.frombuffer(copied, np.uint8, size)


def _views(addresses: Ints, sizes: Ints) -> tuple[np.ndarray[Any, Any], list[int]]:
    """A view for each span, and the windows that they refer to. The prefixes, which serve comparisons, stay empty."""
    is_inline = sizes <= _LONGEST_INLINE
    windows, numbers = _numbered(addresses[~is_inline] >> _WINDOW_BITS)
    views = np.zeros((len(sizes), 4), np.int32)
    views[:, 0] = sizes
    views[:, 2][~is_inline] = numbers
    views[:, 3] = addresses & _LONGEST_VIEW

    inline = np.flatnonzero(is_inline)
    views[inline, 3] = 0
    inline_sizes = sizes[inline]
    for size in np.flatnonzero(np.bincount(inline_sizes)).tolist():
        members = inline[inline_sizes == size]
        views.view(np.uint8)[members, 4 : 4 + size] = EvenSpans(addresses[members], size, None).copy(slice(None))
    return views, windows


def _numbered(windows: Ints) -> tuple[list[int], Ints]:
    """The distinct windows, and the place of each among them."""
    distinct = np.unique(windows.astype(np.int32))
    return distinct.tolist(), np.searchsorted(distinct, windows)
