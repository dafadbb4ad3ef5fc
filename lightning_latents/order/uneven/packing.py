"""Packs of whole rows that are new in each pass, yet are found by arithmetic.

The rows are sorted by length and cut into strata of a few rows each. Best fit then packs the strata, each as long as
its longest row, and each bin becomes a template. A template stands for as many packs as a stratum has rows: its `j`-th
pack takes from each of its strata the row `j + offset`, where the offset is hashed from the stratum and the pass. So
every row comes once in a pass, and every pass has the same number of packs.
"""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lightning_latents.arrays import Column, Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.lazy import cached_property
from lightning_latents.order.hashing import Keys, Stream, below, hash_arrays

_FEWEST_PACKS_IN_REGION = 64  # fewer would leave much room unused


@dataclass(frozen=True)
class Packing:
    """The templates of one lane. They are numbered region by region, and their strata template by template."""

    rows: int
    sorted_indices: Column  # the lane's indices, region by region and longest first
    stratum_firsts: Column  # each stratum's place in `sorted_indices`
    stratum_rows: Column
    template_strata: Ints  # each template's first stratum, and at the end the number of strata
    template_packs: Ints  # likewise for packs
    region_ends: Ints  # how many packs lie up to each region's end

    @property
    def packs(self) -> int:
        return int(self.template_packs[-1])

    @property
    def region_bounds(self) -> Ints:
        """The index of each region's first row, and at the end the number of rows."""
        first_templates = np.searchsorted(self.template_packs, self.region_ends[:-1])
        firsts = self.stratum_firsts.take(self.template_strata[first_templates])  # its longest rows come first
        return np.concatenate([[0], firsts, [self.rows]])

    def contents(self, packs: Ints, pass_keys: Keys) -> tuple[Ints, Ints]:
        """The rows of these packs, end to end: the place in `packs` that each belongs to, and its index in the lane."""
        templates = np.searchsorted(self.template_packs, packs, side="right") - 1
        turns = packs - self.template_packs[templates]
        copies = self.template_packs[templates + 1] - self.template_packs[templates]
        first_strata = self.template_strata[templates]
        counts = self.template_strata[templates + 1] - first_strata

        owners = np.repeat(np.arange(len(packs)), counts)
        strata = np.arange(len(owners)) + (first_strata - (np.cumsum(counts) - counts))[owners]
        offsets = below(hash_arrays(pass_keys[owners], strata), copies[owners])
        places = (turns[owners] + offsets) % copies[owners]
        is_there = places < self.stratum_rows.take(strata)  # a region's last stratum may be short
        return owners[is_there], self.sorted_indices.take((self.stratum_firsts.take(strata) + places)[is_there])

    def packs_of(self, indices: Ints, pass_key: Keys) -> Ints:
        """The pack that holds each of these rows in one pass."""
        strata, places = (column[indices] for column in self._seats)
        templates = np.searchsorted(self.template_strata, strata, side="right") - 1
        copies = self.template_packs[templates + 1] - self.template_packs[templates]
        offsets = below(hash_arrays(pass_key, strata), copies)
        return np.asarray(self.template_packs[templates] + (places - offsets) % copies)

    @cached_property
    def _seats(self) -> tuple[Ints, Ints]:
        """Each row's stratum, and its place there. Only a search for a row needs these tables."""
        firsts = self.stratum_firsts.take(np.arange(self.template_strata[-1])).astype(np.int64)
        by_first = np.argsort(firsts)
        sorted_places = np.empty(self.rows, np.int64)
        sorted_places[self.sorted_indices.take(np.arange(self.rows))] = np.arange(self.rows)
        strata = np.repeat(by_first, np.diff(firsts[by_first], append=self.rows))[sorted_places]
        return strata, sorted_places - firsts[strata]


def pack_lane(lengths: Ints, capacity: int, shard_ends: Ints, shuffle: BlockShuffle | bool) -> Packing:
    """Make the templates for rows of these lengths, of which none is above `capacity`. All its columns are arrays."""
    sizes = np.maximum(lengths, 1)  # or one pack would get all the empty rows
    bounds = _region_bounds(sizes, capacity, shard_ends, shuffle)
    regions = [_pack_region(sizes[start:stop], capacity, start) for start, stop in pairwise(bounds)]
    sorted_indices, firsts, rows, strata, packs = (np.concatenate(column) for column in zip(*regions, strict=True))
    region_ends = np.cumsum([region[-1].sum() for region in regions])
    return Packing(len(lengths), sorted_indices, firsts, rows, _starts(strata), _starts(packs), region_ends)


def _region_bounds(sizes: Ints, capacity: int, shard_ends: Ints, shuffle: BlockShuffle | bool) -> list[int]:
    """Rows share a pack only within a region. Unless the shuffle is full, that is one block, or a few small ones."""
    rows = len(sizes)
    if shuffle is True:
        return [0, rows]
    block_ends = shard_ends[shard_ends > 0]
    if isinstance(shuffle, BlockShuffle) and shuffle.block_rows is not None:
        block_ends = np.arange(shuffle.block_rows, rows, shuffle.block_rows)
    sums = np.cumsum(sizes)
    at_ends = sums[block_ends - 1]
    least = _FEWEST_PACKS_IN_REGION * capacity

    bounds = [0]
    block = int(np.searchsorted(at_ends, least))
    while block < len(at_ends) and sums[-1] - at_ends[block] >= least:
        bounds.append(int(block_ends[block]))
        block = int(np.searchsorted(at_ends, at_ends[block] + least))
    return [*bounds, rows]


def _pack_region(sizes: Ints, capacity: int, start: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Its sorted indices; each stratum's first place and rows; and each template's number of strata and of packs."""
    # Rows of one length are mixed, or those that lie together would always share their packs.
    ties = below(hash_arrays(Stream.STRATA, np.arange(start, start + len(sizes))), 2**24)
    order = np.argsort(ties - (sizes.astype(np.int64) << 24), kind="stable")
    stratum_rows = _stratum_rows(int(sizes.sum()) // capacity)
    firsts = np.arange(0, len(sizes), stratum_rows)
    templates = _best_fit(sizes[order[firsts]].tolist(), capacity)

    firsts = firsts[np.argsort(templates, kind="stable")]
    rows = np.minimum(len(sizes) - firsts, stratum_rows)
    strata = np.bincount(templates)
    packs = np.maximum.reduceat(rows, _starts(strata)[:-1])
    return start + order, start + firsts, rows, strata, packs


def _stratum_rows(packs: int) -> int:
    """Strata of `m` rows waste about `m` packs, and two rows of a pack meet again in one pass of `m`.

    This balances the two, at 1% of waste and one pass in ten for 1,000 packs. With more packs, both get better.
    """
    return 1 if packs < 4 else max(math.isqrt(packs // 10) + 1, 2)


def _best_fit(sizes: list[int], capacity: int) -> Ints:
    """The bin of each size. Each goes where it leaves the least room, and they come longest first."""
    bins = []
    opened = 0
    rooms: list[tuple[int, int]] = []  # sorted: the room that is left in a bin, and its number
    for size in sizes:
        place = bisect_left(rooms, (size, 0))
        if place < len(rooms):
            room, number = rooms.pop(place)
        else:
            room, number = capacity, opened
            opened += 1
        bins.append(number)
        if room - size >= sizes[-1]:
            insort(rooms, (room - size, number))
    return np.array(bins, np.int64)


def _starts(counts: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)])
