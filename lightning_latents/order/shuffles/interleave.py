"""Spread several sequences evenly through one, by arithmetic alone."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.hashing import hash_int


def scaled_divmod(values: Ints, factor: int, offset: int, divisor: int) -> tuple[Ints, Ints]:
    """`divmod(values * factor + offset, divisor)`, exact even where the product overflows int64."""
    if int(values.max(initial=0)) * factor + offset < 2**63:
        products = values * factor + offset
        quotients = products // divisor
        return quotients, products - quotients * divisor
    # A float estimate is off by little, so the remainder fits int64 and wrapping arithmetic finds it exactly.
    estimates = (values * (factor / divisor)).astype(np.int64)
    corrections, remainders = np.divmod(values * factor + offset - estimates * divisor, divisor)
    return estimates + corrections, remainders


class Interleave:
    """Merge parts of given lengths, so that any run of positions holds nearly exact shares of each.

    The parts are halved again and again. Of the first `k` positions of a group of length `Q`,
    `(k * L + phase) // Q` go to its first half, of length `L`. Lengths 1 and 3 with phase 2 give parts 1, 0, 1, 1.
    The phase is hashed from `key`, or a tiny part would always come last and be dropped with the tail.
    """

    def __init__(self, lengths: Sequence[int], key: int | None) -> None:
        self._ends = [0, *accumulate(lengths)]
        self._parts = len(lengths)
        self._key = key
        self.length = self._ends[-1]

    def parts_at(self, positions: Ints) -> tuple[Ints, Ints]:
        """The part that each position belongs to, and its place within that part."""
        parts = np.zeros_like(positions)
        places = positions.copy()
        if self._parts < 2:
            return parts, places
        # Groups of parts, `first..last`, that are still to be halved, each with the positions that fell to it.
        pending = [(0, self._parts, np.arange(len(positions)))]
        while pending:
            first, last, members = pending.pop()
            if last - first == 1 or not members.size:
                parts[members] = first
                continue
            middle, share, total, phase = self._split(first, last)
            here = places[members]
            taken, remainder = scaled_divmod(here, share, phase, total)
            goes_first = remainder >= total - share
            places[members] = np.where(goes_first, taken, here - taken)
            pending.append((first, middle, members[goes_first]))
            pending.append((middle, last, members[~goes_first]))
        return parts, places

    def position_of(self, part: int, place: int) -> int:
        """The position that `parts_at` gives this part and this place."""
        return self._position_of(0, self._parts, part, place)

    def counts(self, position: int) -> list[int]:
        """How many positions before this one each part has had. Beyond the end, the pattern repeats."""
        return self._counts(0, self._parts, position)

    def _position_of(self, first: int, last: int, part: int, place: int) -> int:
        if last - first == 1:
            return place
        middle, share, total, phase = self._split(first, last)
        if part < middle:
            in_half = self._position_of(first, middle, part, place)
            return ((in_half + 1) * total - phase - 1) // share
        in_half = self._position_of(middle, last, part, place)
        return (in_half * total + phase) // (total - share)

    def _counts(self, first: int, last: int, position: int) -> list[int]:
        if last - first == 1:
            return [position]
        if position == 0:
            return [0] * (last - first)
        middle, share, total, phase = self._split(first, last)
        taken = (position * share + phase) // total
        return self._counts(first, middle, taken) + self._counts(middle, last, position - taken)

    def _split(self, first: int, last: int) -> tuple[int, int, int, int]:
        """Where a group is halved, the length of its first half, its whole length, and its phase."""
        middle = (first + last) // 2
        total = self._ends[last] - self._ends[first]
        phase = total // 2 if self._key is None else hash_int(self._key, first, last) % total
        return middle, self._ends[middle] - self._ends[first], total, phase


def deal(total: int, weights: Sequence[Fraction]) -> list[int]:
    """Split `total` in proportion to exact weights. No share ever shrinks as `total` grows.

    The result depends on the proportions alone: 3 and 1 give what 3/4 and 1/4 give.
    """
    scale = math.lcm(*(weight.denominator for weight in weights))
    return Interleave([int(weight * scale) for weight in weights], key=None).counts(total)
