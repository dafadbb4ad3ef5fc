"""A pass in which each row comes in proportion to its weight."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.hashing import Keys, below
from lightning_latents.order.shuffles.interleave import scaled_divmod

# Multiples of the golden ratio spread most evenly, so a row that one pass has rounded down soon gets its turn.
_GOLDEN = 0x9E3779B97F4A7C15


class RunningSum(Protocol):
    """Rising whole numbers, one for each row of a lane. A NumPy array is one."""

    def take(self, indices: Ints, /) -> Ints: ...

    def searchsorted(self, values: Ints, /, side: Literal["right"]) -> Ints: ...


@dataclass(frozen=True)
class RowShares:
    """Lays `slots` evenly spaced points over the rows' weights, end to end. A row comes once for each point in it.

    Weights 1, 0 and 3 with 8 slots give the rows 0, 0, 2, 2, 2, 2, 2, 2. Where a share is not whole, an offset that
    changes with the pass decides which way it is rounded.
    """

    sums: RunningSum  # of whole-number weights, up to and including each row
    rows: int
    total: int  # below 2**52
    slots: int

    def indices(self, slots: Ints, key: int, pass_number: int) -> Ints:
        points, _ = scaled_divmod(slots, self.total, self._offset(key, pass_number), self.slots)
        return self.sums.searchsorted(points, side="right")

    def slots_of(self, indices: Ints, key: int, pass_number: int) -> Ints:
        """All the slots that these rows have in a pass."""
        rounding_up = self.total - 1 - self._offset(key, pass_number)
        firsts, _ = scaled_divmod(self._sums_before(indices), self.slots, rounding_up, self.total)
        stops, _ = scaled_divmod(self._sums_before(indices + 1), self.slots, rounding_up, self.total)
        counts = stops - firsts
        return np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)

    def slots_before(self, indices: Ints) -> Ints:
        """How many slots the rows before each of these indices have, to within one."""
        sums = self._sums_before(indices)
        return np.array([weight * self.slots // self.total for weight in sums.tolist()], np.int64)

    def weights(self, indices: Ints) -> Ints:
        return self.sums.take(indices) - self._sums_before(indices)

    def draw(self, keys: Keys, *, without: Ints) -> Ints:
        """A row for each key, by the weights of all rows but those at the rising indices `without`."""
        left_out = np.append(0, np.cumsum(self.weights(without)))
        points = below(keys, self.total - int(left_out[-1]))
        kept_before = self._sums_before(without) - left_out[:-1]
        points += left_out[np.searchsorted(kept_before, points, side="right")]
        return self.sums.searchsorted(points, side="right")

    def _sums_before(self, indices: Ints) -> Ints:
        return np.where(indices > 0, self.sums.take(np.maximum(indices - 1, 0)), 0)

    def _offset(self, key: int, pass_number: int) -> int:
        return (key + pass_number * _GOLDEN) % 2**64 * self.total >> 64
