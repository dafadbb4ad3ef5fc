"""Which of a step's rows go to which rank. It never changes what the step holds."""

from collections.abc import Iterator

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.order.groups import distinct, groups
from lightning_latents.order.hashing import Stream, below, hash_arrays
from lightning_latents.order.plans.contents import Contents
from lightning_latents.order.plans.plan import MOST_PLANNED, divide_up, measured, split_evenly
from lightning_latents.order.plans.stretch import Parts, Stretch
from lightning_latents.order.plans.stripes import StripedMixture, search_pays
from lightning_latents.order.recipe import Recipe


class Dealer:
    """Orders the positions of each part, which are then cut into equal batches. A slot is a place in that order."""

    def __init__(self, recipe: Recipe, stretch: Stretch, contents: Contents) -> None:
        self._recipe = recipe
        self._stretch = stretch
        self._contents = contents

    def positions(self, parts: Parts, cells: Ints, owners: Ints, slots: Ints) -> Ints:
        """What these slots stand for, within the parts that `owners` name. A part is cut into so many `cells`."""
        shuffle = self._recipe.settings.shuffle
        lane = self._recipe.lanes[0]
        if isinstance(shuffle, BlockShuffle) and shuffle.stripes > 1:
            return self._by_stripe(parts, owners, slots, shuffle.stripes)
        if lane.work is not None and lane.packing is None:
            return self._by_work(parts, cells, owners, slots)
        return (slots + self._rotations(parts)[owners]) % parts.sizes[owners]

    def _rotations(self, parts: Parts) -> Ints:
        """Sources recur at fixed intervals, so without these a rank might never see one of them."""
        if len(self._recipe.sources) == 1:
            return np.zeros_like(parts.sizes)
        return below(hash_arrays(Stream.ROTATION, self._stretch.key, parts.buckets, parts.firsts), parts.sizes)

    def _by_stripe(self, parts: Parts, owners: Ints, slots: Ints, stripes: int) -> Ints:
        """Sort each part's rows by stripe, so that neighbouring ranks, which share a node, need the same blocks."""
        pass_items = self._stretch.pass_items
        dealt = np.empty_like(slots)
        is_open = np.ones(len(parts.sizes), bool)
        if len(self._recipe.sources) == 1:
            lanes, items = self._stretch.items(parts.buckets, parts.firsts)
            places = items % pass_items[lanes]
            is_open = places + parts.sizes > pass_items[lanes]  # a part that runs into the next pass
            dealt = _consecutive_by_stripe(owners, slots, places, parts.sizes, stripes)
        else:
            for bucket, members in groups(parts.buckets[owners]):
                own = np.arange(len(owners))[members]
                chosen, among_chosen = distinct(owners[own])
                some = parts[chosen]
                if search_pays(some, len(own), len(self._stretch.lanes_of(bucket)), stripes):
                    mixture = StripedMixture(self._stretch, bucket, stripes)
                    dealt[own] = mixture.positions(some, self._rotations(some), among_chosen, slots[own])
                    is_open[chosen] = False
        for chosen in _a_few_at_a_time(np.flatnonzero(is_open), parts):
            some = parts[chosen]
            runs, positions, _, bounds = split_evenly(some.sizes, 1, 0)
            positions = (positions + self._rotations(some)[runs]) % some.sizes[runs]
            lanes, items = self._stretch.items(some.buckets[runs], some.firsts[runs] + positions)
            order = np.argsort(runs * stripes + items % pass_items[lanes] % stripes, kind="stable")
            own = np.flatnonzero(np.isin(owners, chosen))
            starts = np.array(bounds)[np.searchsorted(chosen, owners[own])]
            dealt[own] = positions[order[starts + slots[own]]]
        return dealt

    def _by_work(self, parts: Parts, cells: Ints, owners: Ints, slots: Ints) -> Ints:
        """Deal each part's rows so that its batches get nearly equal work."""
        dealt = slots.copy()
        uneven = np.flatnonzero(parts.sizes > cells)
        for _, members in groups(parts.sizes[uneven] * (cells.max() + 1) + cells[uneven]):
            for chosen in _a_few_at_a_time(uneven[members], parts):
                some = parts[chosen]
                size = int(some.sizes[0])
                positions = (some.firsts[:, None] + np.arange(size)).ravel()
                rows = self._contents.rows(*self._stretch.items(np.repeat(some.buckets, size), positions))
                work = measured([lane.work for lane in self._recipe.lanes], rows)
                order = _balanced(work.reshape(-1, size), int(cells[chosen[0]]))
                own = np.flatnonzero(np.isin(owners, chosen))
                dealt[own] = order[np.searchsorted(chosen, owners[own]), slots[own]]
        return dealt


def _a_few_at_a_time(numbers: Ints, parts: Parts) -> Iterator[Ints]:
    """The whole of each of these parts is planned, which on many ranks is far more than this rank's batches."""
    at_once = max(MOST_PLANNED // int(parts.sizes.max()), 1)
    for start in range(0, len(numbers), at_once):
        yield numbers[start : start + at_once]


def _balanced(work: Ints, cells: int) -> Ints:
    """For each line of `work`, an order of its rows that `split_evenly` cuts into cells of nearly equal sums.

    In each round every cell gets one row, from the heaviest down, and the cell with the least so far chooses first.
    """
    count, size = work.shape
    firsts = divide_up(np.arange(cells + 1) * size, cells)
    rounds = size // cells
    heaviest_first = np.argsort(-work, axis=1, kind="stable")
    lines = np.arange(count)[:, None]
    order = np.empty_like(heaviest_first)
    loads = np.zeros((count, cells), np.int64)

    # Some cells hold one row more. They begin with the lightest rows.
    larger = np.flatnonzero(np.diff(firsts) > rounds)
    lightest = heaviest_first[:, rounds * cells :]
    order[:, firsts[larger] + rounds] = lightest
    loads[:, larger] = work[lines, lightest]
    for turn in range(rounds):
        rows = heaviest_first[:, turn * cells : (turn + 1) * cells]
        takers = np.argsort(loads, axis=1, kind="stable")
        order[lines, firsts[takers] + turn] = rows
        loads[lines, takers] += work[lines, rows]
    return order


def _consecutive_by_stripe(owners: Ints, slots: Ints, places: Ints, sizes: Ints, stripes: int) -> Ints:
    """The same sort by arithmetic, for parts whose rows are consecutive places of one pass, from `places` on."""
    turns, extra = np.divmod(sizes[owners], stripes)
    first = places[owners] % stripes

    def rows_before(stripe: Ints) -> Ints:
        """Each stripe has `turns` rows. The `extra` stripes from `first` on, wrapping round, have one more."""
        wrapped = np.maximum(first + extra - stripes, 0)
        count: Ints = stripe * turns + np.clip(stripe - first, 0, extra) + np.minimum(stripe, wrapped)
        return count

    stripe = np.zeros_like(slots)
    for bit in reversed(range(stripes.bit_length())):
        further = np.minimum(stripe + (1 << bit), stripes)
        stripe = np.where(rows_before(further) <= slots, further, stripe)
    dealt: Ints = (stripe - first) % stripes + (slots - rows_before(stripe)) * stripes
    return dealt
