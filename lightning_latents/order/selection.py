"""Subsets of a source's rows. Each maps indices `0..count` to stored rows, in rising order."""

from abc import ABC, abstractmethod
from fractions import Fraction

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.order.hashing import Stream, below, hash_arrays, hash_int
from lightning_latents.order.saving.records import Split
from lightning_latents.order.shuffles.interleave import scaled_divmod


class Selection(ABC):
    """Some of a table's rows, `count` in all."""

    count: int
    digest = ""  # of a choice that depends on each row's value, and so could change between any sampled rows

    @abstractmethod
    def rows(self, indices: Ints) -> Ints:
        """The stored row at each index."""

    def count_below(self, rows: Ints) -> Ints:
        """How many selected rows lie before each of these stored rows."""
        if 0 < self.count <= 4 * len(rows):
            return np.searchsorted(self.rows(np.arange(self.count)), rows)
        low = np.zeros_like(rows)
        high = np.full_like(rows, self.count)
        for _ in range(self.count.bit_length()):
            middle = (low + high) // 2
            is_below = (middle < self.count) & (self.rows(np.minimum(middle, self.count - 1)) < rows)
            low = np.where(is_below, middle + 1, low)
            high = np.where(is_below, high, middle)
        return low

    def contains(self, rows: Ints) -> Mask:
        """Whether each of these stored rows is selected. The selection must not be empty."""
        indices = np.minimum(self.count_below(rows), self.count - 1)
        return np.asarray(self.rows(indices) == rows)


class AllRows(Selection):
    """The selection of a source that leaves out no row."""

    def __init__(self, count: int) -> None:
        self.count = count

    def rows(self, indices: Ints) -> Ints:
        return indices

    def count_below(self, rows: Ints) -> Ints:
        return rows.clip(0, self.count)


class ListedRows(Selection):
    """A selection that holds the numbers of its rows, in ascending order."""

    def __init__(self, sorted_rows: Ints) -> None:
        self.count = len(sorted_rows)
        self._rows = sorted_rows

    def rows(self, indices: Ints) -> Ints:
        return self._rows[indices]

    def count_below(self, rows: Ints) -> Ints:
        return np.searchsorted(self._rows, rows)


class SpacedRows(Selection):
    """The rows of a rising range."""

    def __init__(self, rows: range) -> None:
        self.count = len(rows)
        self._start = rows.start
        self._step = rows.step

    def rows(self, indices: Ints) -> Ints:
        return self._start + indices * self._step

    def count_below(self, rows: Ints) -> Ints:
        return (-((self._start - rows) // self._step)).clip(0, self.count)


class _Strata(Selection):
    """Cut the parent into consecutive strata of `1 / fraction` rows, and pick one hashed row from each.

    The picks stay put when rows are appended. A prefix of a permutation would move held-out rows into training.
    """

    def __init__(self, parent: Selection, fraction: float, key: int) -> None:
        ratio = max(Fraction(str(fraction)).limit_denominator(10**12), Fraction(1, 10**12))
        self._parent = parent
        self._key = key
        # There are so many `_picks` among every `_per` rows.
        self._picks = ratio.numerator
        self._per = ratio.denominator
        # The last stratum may be cut short, and its pick may lie beyond the end.
        last = max((parent.count * self._picks - 1) // self._per, 0)
        has_last_pick = self._pick(np.array([last]))[0] < parent.count
        self._picked = last + int(has_last_pick)

    def _pick(self, strata: Ints) -> Ints:
        """The parent's index that is picked from each stratum."""
        starts, _ = scaled_divmod(strata, self._per, 0, self._picks)
        ends, _ = scaled_divmod(strata + 1, self._per, 0, self._picks)
        return starts + below(hash_arrays(self._key, strata), ends - starts)


class Share(_Strata):
    """The picked rows."""

    def __init__(self, parent: Selection, fraction: float, key: int) -> None:
        super().__init__(parent, fraction, key)
        self.count = self._picked

    def rows(self, indices: Ints) -> Ints:
        return self._parent.rows(self._pick(indices))


class Rest(_Strata):
    """The rows that `Share` leaves."""

    def __init__(self, parent: Selection, fraction: float, key: int) -> None:
        super().__init__(parent, fraction, key)
        self.count = parent.count - self._picked

    def rows(self, indices: Ints) -> Ints:
        strata, _ = scaled_divmod(indices, self._picks, self._picks - 1, self._per - self._picks)
        places = indices + strata  # each earlier stratum has given up one row
        is_past_pick = places >= self._pick(strata)
        return self._parent.rows(places + is_past_pick)


class Run(Selection):
    """The parent's indices from `start` up to `stop`, as far as it has them."""

    def __init__(self, parent: Selection, start: int, stop: int) -> None:
        self._parent = parent
        self._start = max(start, 0)
        self.count = max(min(stop, parent.count) - self._start, 0)

    def rows(self, indices: Ints) -> Ints:
        return self._parent.rows(indices + self._start)


def subsampled(rows: Selection, fraction: float | None) -> Selection:
    """What `subsample` keeps of these rows."""
    if fraction is None or not rows.count:
        return rows
    return Share(rows, fraction, hash_int(Stream.SUBSAMPLE))


def split_rows(rows: Selection, split: Split) -> tuple[Selection, Selection]:
    """The rows to train on, and those that are held out, by their places."""
    assert split.by is None
    key = hash_int(Stream.HOLD_OUT, split.seed)
    return Rest(rows, split.fraction, key), Share(rows, split.fraction, key)
