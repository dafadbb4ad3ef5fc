"""Subsets of a source's rows. Each maps indices `0..count` to stored rows, in rising order."""

from abc import ABC, abstractmethod
from fractions import Fraction

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.hashing import below, hash_arrays
from lightning_latents.order.interleave import scaled_divmod


class Selection(ABC):
    count: int

    @abstractmethod
    def rows(self, indices: Ints) -> Ints:
        """The stored row at each index."""

    def count_below(self, rows: Ints) -> Ints:
        """How many selected rows lie before each of these stored rows."""
        low, high = np.zeros_like(rows), np.full_like(rows, self.count)
        for _ in range(self.count.bit_length()):
            middle = (low + high) // 2
            is_below = (middle < self.count) & (self.rows(np.minimum(middle, self.count - 1)) < rows)
            low, high = np.where(is_below, middle + 1, low), np.where(is_below, high, middle)
        return low


class AllRows(Selection):
    def __init__(self, count: int) -> None:
        self.count = count

    def rows(self, indices: Ints) -> Ints:
        return indices


class ListedRows(Selection):
    def __init__(self, sorted_rows: Ints) -> None:
        self.count = len(sorted_rows)
        self._rows = sorted_rows

    def rows(self, indices: Ints) -> Ints:
        return self._rows[indices]

    def count_below(self, rows: Ints) -> Ints:
        return np.searchsorted(self._rows, rows)


class _Strata(Selection):
    """Cut the parent into consecutive strata of `1 / fraction` rows, and pick one hashed row from each.

    The picks stay put when rows are appended. A prefix of a permutation would move held-out rows into training.
    """

    def __init__(self, parent: Selection, fraction: float, key: int) -> None:
        ratio = max(Fraction(str(fraction)).limit_denominator(10**12), Fraction(1, 10**12))
        self._parent, self._key = parent, key
        self._picks, self._per = ratio.numerator, ratio.denominator
        # The last stratum may be cut short, and its pick may lie beyond the end.
        last = max((parent.count * self._picks - 1) // self._per, 0)
        self._picked = last + int(self._pick(np.array([last]))[0] < parent.count)

    def _pick(self, strata: Ints) -> Ints:
        starts = scaled_divmod(strata, self._per, 0, self._picks)[0]
        ends = scaled_divmod(strata + 1, self._per, 0, self._picks)[0]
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
        strata = scaled_divmod(indices, self._picks, self._picks - 1, self._per - self._picks)[0]
        places = indices + strata
        return self._parent.rows(places + (places >= self._pick(strata)))


class Run(Selection):
    """The parent's indices from `start` up to `stop`, as far as it has them."""

    def __init__(self, parent: Selection, start: int, stop: int) -> None:
        self._parent, self._start = parent, max(start, 0)
        self.count = max(min(stop, parent.count) - self._start, 0)

    def rows(self, indices: Ints) -> Ints:
        return self._parent.rows(indices + self._start)
