"""Spread several sequences evenly through one, by arithmetic alone."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.lazy import cached_property
from lightning_latents.order.groups import each
from lightning_latents.order.hashing import Keys, below, hash_arrays

_AT_ONCE = 8192  # positions, so that their arrays stay in the processor's cache


def scaled_divmod(values: Ints, factor: Ints | int, offset: Ints | int, divisor: Ints | int) -> tuple[Ints, Ints]:
    """`divmod(values * factor + offset, divisor)`, exact even where the product overflows int64."""
    if int(values.max(initial=0)) * _largest(factor) + _largest(offset) < 2**63:
        products = np.asarray(values * factor + offset)
        quotients = products // divisor
        return quotients, products - quotients * divisor
    # A float estimate is off by little, so the remainder fits int64 and wrapping arithmetic finds it exactly.
    estimates = (values * (factor / divisor)).astype(np.int64)
    corrections, remainders = np.divmod(values * factor + offset - estimates * divisor, divisor)
    return estimates + corrections, remainders


def _largest(values: Ints | int) -> int:
    return int(values.max(initial=0) if isinstance(values, np.ndarray) else values)


class _Halvings:
    """Groups of parts, halved again and again. Each group is a node of a tree, and a part is its own node's number."""

    def __init__(self, part_counts: tuple[int, ...]) -> None:
        self.parts = sum(part_counts)
        self.levels: list[Ints] = []  # the nodes that have halves, from the top down
        nodes = np.arange(2 * self.parts)
        self.halves = np.stack([nodes, nodes], axis=1)  # a single part is both of its halves
        self.parents = nodes.copy()  # a whole mixture is its own parent
        # A node holds the parts from its first up to its last, of this mixture.
        self.firsts = nodes % self.parts
        self.lasts = self.firsts + 1
        self.mixtures = np.repeat(np.arange(len(part_counts)), part_counts)[self.firsts]

        ends = np.cumsum(part_counts)
        self.roots = self._add(ends - part_counts, ends)
        level = self.roots[self.roots >= self.parts]
        while len(level):
            self.levels.append(level)
            middles = level - self.parts
            self.halves[level, 0] = self._add(self.firsts[level], middles)
            self.halves[level, 1] = self._add(middles, self.lasts[level])
            halves = self.halves[level]
            self.parents[halves] = level[:, None]
            level = halves[halves >= self.parts]

    def _add(self, firsts: Ints, lasts: Ints) -> Ints:
        """No two groups have the same middle, so it gives them their numbers."""
        nodes = np.where(lasts - firsts > 1, self.parts + (firsts + lasts) // 2, firsts)
        self.firsts[nodes] = firsts
        self.lasts[nodes] = lasts
        return nodes


_halvings = lru_cache(maxsize=16)(_Halvings)


class Interleave:
    """Mixtures, each of which merges some parts so that any run of its positions holds nearly exact shares of each.

    The parts are halved again and again. Of the first `k` positions of a group of length `Q`,
    `(k * L + phase) // Q` go to its first half, of length `L`. Lengths 1 and 3 with phase 2 give parts 1, 0, 1, 1.
    The phase is hashed from the mixture's key, or a tiny part would always come last and be dropped with the tail.

    `lengths` has the parts of one mixture after those of another, and `part_counts` says how many each has. Parts are
    numbered through all mixtures.
    """

    def __init__(self, lengths: Ints, part_counts: Sequence[int], keys: Keys) -> None:
        tree = _halvings(tuple(part_counts))
        self._tree = tree
        ends = np.append(0, np.cumsum(lengths))
        totals = ends[tree.lasts] - ends[tree.firsts]
        self.lengths: Ints = totals[tree.roots]  # of the mixtures
        self._totals = np.maximum(totals, 1)
        self._shares = totals[tree.halves[:, 0]]

        mixtures = tree.mixtures[tree.parts :]
        origins = tree.firsts[tree.roots][mixtures]
        hashes = hash_arrays(keys[mixtures], tree.firsts[tree.parts :] - origins, tree.lasts[tree.parts :] - origins)
        self._phases = np.append(np.zeros(tree.parts, np.int64), below(hashes, self._totals[tree.parts :]))

    def parts_at(self, mixtures: Ints, positions: Ints) -> tuple[Ints, Ints]:
        """The part that each position belongs to, and its place within that part."""
        parts = np.empty_like(positions)
        places = np.empty_like(positions)
        for start in range(0, len(positions), _AT_ONCE):
            some = slice(start, start + _AT_ONCE)
            parts[some], places[some] = self._descend(each(self._tree.roots, mixtures[some]), positions[some])
        return parts, places

    def positions_of(self, parts: Ints, places: Ints) -> Ints:
        """The positions that `parts_at` gives these parts and places."""
        parents = self._tree.parents
        for _ in self._tree.levels:
            above = parents.take(parts)
            places, _ = scaled_divmod(
                places, self._totals.take(above), self._rises.take(parts), self._totals.take(parts)
            )
            parts = above
        return places

    def counts(self, positions: Ints) -> Ints:
        """How many positions each part has had, before a position in each mixture.

        With a second axis, there are several positions for each mixture, and as many counts for each part.
        """
        tree = self._tree
        before = np.empty((len(self._totals), positions[0].size), np.int64)
        before[tree.roots] = positions.reshape(len(positions), -1)
        for nodes in tree.levels:
            here = before[nodes]
            column = nodes[:, None]
            taken, _ = scaled_divmod(here, self._shares[column], self._phases[column], self._totals[column])
            before[tree.halves[nodes, 0]] = taken
            before[tree.halves[nodes, 1]] = here - taken
        return before[: tree.parts].reshape(tree.parts, *positions.shape[1:])

    def _descend(self, nodes: Ints, places: Ints) -> tuple[Ints, Ints]:
        for _ in self._tree.levels:
            shares = self._shares.take(nodes)
            totals = self._totals.take(nodes)
            taken, remainders = scaled_divmod(places, shares, self._phases.take(nodes), totals)
            goes_second = remainders < totals - shares
            places = taken + goes_second * (places - 2 * taken)  # `np.where` is slow where the choice is random
            nodes = self._tree.halves.take(2 * nodes + goes_second)
        return nodes, places

    @cached_property
    def _rises(self) -> Ints:
        """Place `k` of a half of length `L` is position `(k * Q + rise) // L` of its group."""
        rises: Ints = np.zeros_like(self._totals)
        for nodes in self._tree.levels:
            first_halves, second_halves = self._tree.halves[nodes].T
            rises[first_halves] = self._totals[nodes] - self._phases[nodes] - 1
            rises[second_halves] = self._phases[nodes]
        return rises


def deal(total: int, weights: Sequence[Fraction | int]) -> list[int]:
    """Split `total` in proportion to exact weights. No share ever shrinks as `total` grows.

    The weights are halved as in `Interleave`, but with numbers of any size, and rounded to the nearest. The result
    depends on the proportions alone: 3 and 1 give what 3/4 and 1/4 give.
    """
    scale = math.lcm(*(weight.denominator for weight in weights))
    ends = [0, *accumulate(weight.numerator * (scale // weight.denominator) for weight in weights)]

    def shares(first: int, last: int, count: int) -> list[int]:
        if last - first == 1 or not count:
            return [count] * (last - first)
        middle = (first + last) // 2
        length = ends[last] - ends[first]
        taken = (count * (ends[middle] - ends[first]) + length // 2) // length
        return shares(first, middle, taken) + shares(middle, last, count - taken)

    return shares(0, len(weights), total)
