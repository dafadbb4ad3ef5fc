"""The rows that `skip_rows` names. They keep their places among the selected rows, but are never served."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError, Unavailable
from lightning_latents.order.selection import Selection

Result = TypeVar("Result")


class AllRowsBut(Selection):
    """A few rows left out of very many, with no list of the rest."""

    def __init__(self, count: int, sorted_rows: Ints) -> None:
        self.count = count - len(sorted_rows)
        self._kept_before = sorted_rows - np.arange(len(sorted_rows))

    def rows(self, indices: Ints) -> Ints:
        return indices + np.searchsorted(self._kept_before, indices, side="right")


class _Without(Selection):
    """The parent's rows but for a few, which are given by their indices."""

    def __init__(self, parent: Selection, sorted_indices: Ints) -> None:
        self._parent = parent
        self._indices = AllRowsBut(parent.count, sorted_indices)
        self.count = self._indices.count

    def rows(self, indices: Ints) -> Ints:
        return self._parent.rows(self._indices.rows(indices))


def indices_among(selection: Selection, sorted_rows: Ints) -> Ints:
    """The indices of those of these stored rows that are selected."""
    if not selection.count or not len(sorted_rows):
        return np.zeros(0, np.int64)
    indices: Ints = np.minimum(selection.count_below(sorted_rows), selection.count - 1)
    return np.compress(selection.rows(indices) == sorted_rows, indices)


def without(selection: Selection, sorted_rows: Ints) -> Selection:
    """The selection less these stored rows."""
    indices = indices_among(selection, sorted_rows)
    return _Without(selection, indices) if len(indices) else selection


def read_past_damage(read: Callable[[Ints], Result], rows: Ints, skipped: Ints, selection: Selection) -> Result:
    """`read(rows)`, for an index that needs a value for every selected row, such as its bucket.

    A skipped row keeps its own value, or other rows would move. If it cannot be read, it gets that of the first row of
    `selection` that can. So the result does not depend on which sound rows are skipped, and may be cached.
    """
    try:
        return read(rows)
    except LatentsError:
        damaged = [row for row in np.intersect1d(rows, skipped).tolist() if _fails(read, row)]
        if not damaged:
            raise
    firsts = map(int, selection.rows(np.arange(min(len(skipped) + 1, selection.count))))
    stand_in = next((row for row in firsts if row not in skipped or not _fails(read, row)), damaged[0])
    return read(np.where(np.isin(rows, damaged), stand_in, rows))


def _fails(read: Callable[[Ints], object], row: int) -> bool:
    try:
        read(np.array([row]))
    except Unavailable:
        raise
    except LatentsError:
        return True
    return False
