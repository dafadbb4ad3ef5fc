"""One pass over a source in bounded memory, whatever the size of its rows."""

import sys
from collections.abc import Iterable, Iterator

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.selection import Selection

_FIRST_ROWS = 4
_MOST_ROWS = 16384
_GROWTH = 8
_OTHER_OBJECT_BYTES = 2**18


class Pieces:
    """The selected rows in stored order. The caller reports each piece's bytes, and they size the next piece."""

    def __init__(self, selection: Selection, piece_bytes: int = 2**24) -> None:
        self._selection, self._piece_bytes, self._seen = selection, piece_bytes, 0

    def saw(self, size: int) -> None:
        self._seen += size

    def __iter__(self) -> Iterator[Ints]:
        start, count, row_bytes = 0, _FIRST_ROWS, 1
        while start < self._selection.count:
            stop, self._seen = min(start + count, self._selection.count), 0
            yield self._selection.rows(np.arange(start, stop))
            start = stop
            if self._seen:  # rows that were empty or passed over tell nothing of the others
                row_bytes = max(-(-self._seen // count), row_bytes // 2)
                count = max(min(self._piece_bytes // row_bytes, _GROWTH * count, _MOST_ROWS), 1)


def object_bytes(values: Iterable[object]) -> int:
    """Roughly what decoded values take. Anything but a string could be as large as an image."""
    return sum(sys.getsizeof(value) if isinstance(value, str | bytes) else _OTHER_OBJECT_BYTES for value in values)
