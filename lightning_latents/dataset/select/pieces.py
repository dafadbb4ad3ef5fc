"""One pass over selected rows in bounded memory, whatever the size of the rows."""

from collections.abc import Iterator

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.selection import Selection

_MOST_ROWS = 16384
_GROWTH = 8


class Pieces:
    """The selected rows in stored order, a piece at a time.

    The caller reports with `saw` how many bytes a piece took, and that sizes the next. Without a report, the next piece
    has as many rows as the last.
    """

    def __init__(self, selection: Selection, piece_bytes: int = 2**24, first_rows: int = 4) -> None:
        self._selection = selection
        self._piece_bytes = piece_bytes
        self._first_rows = first_rows
        self._seen = 0

    def saw(self, size: int) -> None:
        self._seen += size

    def __iter__(self) -> Iterator[Ints]:
        start = 0
        count = self._first_rows
        row_bytes = 1
        while start < self._selection.count:
            stop = min(start + count, self._selection.count)
            self._seen = 0
            yield self._selection.rows(np.arange(start, stop))
            start = stop
            if self._seen:  # rows that were empty or passed over tell nothing of the others
                row_bytes = max(-(-self._seen // count), row_bytes // 2)
                fitting = max(self._piece_bytes // row_bytes, 1)
                count = min(fitting, _GROWTH * count, _MOST_ROWS)


def in_pieces(selection: Selection) -> Pieces:
    """Pieces of the largest size from the start, for work that holds no more than a few numbers for each row."""
    return Pieces(selection, first_rows=_MOST_ROWS)
