"""Find a rank's rows in a mixture's step that is sorted by stripe, without planning the rest of the step.

A lane's item is in the stripe `item % pass_items % stripes`. So how many rows a stripe has between two positions
follows from how far each lane has come at both. Arrays with two axes have a line for each lane.
"""

import math

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.groups import ramps
from lightning_latents.order.plans.stretch import Parts, Stretch

_AT_ONCE = 2**15  # lanes or stripes, times parts
_FEWEST_ROWS = 2**15  # fewer are sorted in the time that a search takes to start


def search_pays(parts: Parts, slots: int, lanes: int, stripes: int) -> bool:
    """Whether finding so many slots in these parts of one bucket is quicker than sorting all their rows."""
    rows = int(parts.sizes.sum())
    stripes_met = min(len(parts.sizes) + slots * stripes * len(parts.sizes) // rows, slots)
    return rows > _FEWEST_ROWS + 4 * slots + 4 * lanes * stripes_met + stripes * len(parts.sizes)


class StripedMixture:
    """The lanes of one bucket. A row's turn is its place among the rows that its stripe has in its part."""

    def __init__(self, stretch: Stretch, bucket: int, stripes: int) -> None:
        lanes = stretch.lanes_of(bucket)
        self._mixture = stretch.mixture_of(bucket)
        self._starts = stretch.starts[lanes, None]
        self._pass_items = stretch.pass_items[lanes, None]
        self._stripes = stripes

    def positions(self, parts: Parts, rotations: Ints, owners: Ints, slots: Ints) -> Ints:
        """What these slots stand for, once each part is rotated and then sorted by stripe. `owners` must rise."""
        at_once = max(_AT_ONCE // max(len(self._starts), self._stripes), 1)
        found = np.empty_like(slots)
        for first in range(0, len(rotations), at_once):
            some = slice(first, first + at_once)
            own = slice(*np.searchsorted(owners, [some.start, some.stop]))
            found[own] = self._positions(parts[some], rotations[some], owners[own] - first, slots[own])
        return found

    def _positions(self, parts: Parts, rotations: Ints, owners: Ints, slots: Ints) -> Ints:
        ends = parts.firsts + parts.sizes
        # A part mostly starts where the one before it ends.
        borders, among_borders = np.unique(np.append(parts.firsts, ends), return_inverse=True)
        at_firsts, at_ends = np.split(among_borders, 2)
        items = self._items_at(borders)
        in_each = self._in_each_stripe(items)
        counts = (in_each[at_ends] - in_each[at_firsts]).ravel()
        count_ends = np.cumsum(counts)
        through_all = (np.cumsum(parts.sizes) - parts.sizes)[owners] + slots
        cells = np.searchsorted(count_ends, through_all, side="right")  # each is a part and a stripe
        turns = through_all - (count_ends - counts)[cells]

        met, which = np.unique(cells, return_inverse=True)
        met_parts, stripes = np.divmod(met, self._stripes)
        before = self._in_stripe(items[:, at_firsts[met_parts]], stripes)
        at_rotation = self._in_stripe(self._items_at((parts.firsts + rotations)[met_parts]), stripes)
        turns = (turns + (at_rotation - before).sum(axis=0)[which]) % counts[cells]

        # A run is consecutive turns of one cell. A batch has one, unless it meets another stripe or wraps round.
        starts_run = (np.diff(cells, prepend=-1) != 0) | (np.diff(turns, prepend=0) != 1)
        runs = np.cumsum(starts_run) - 1
        run_cells = which[starts_run]
        run_parts = met_parts[run_cells]
        run_stripes = stripes[run_cells]
        lows = before[:, run_cells]
        highs = self._in_stripe(items[:, at_ends[run_parts]], run_stripes)
        origins = lows.sum(axis=0)
        wanted = origins + turns[starts_run], origins + turns[np.append(starts_run[1:], True)]
        lows, highs = self._narrowed(run_stripes, wanted, (parts.firsts[run_parts], ends[run_parts]), (lows, highs))

        positions, run_starts = self._listed(run_stripes, lows, highs)
        places = (run_starts + origins - lows.sum(axis=0))[runs] + turns
        in_parts: Ints = positions[places] - parts.firsts[owners]
        return in_parts

    def _narrowed(
        self, stripes: Ints, wanted: tuple[Ints, Ints], positions: tuple[Ints, Ints], counts: tuple[Ints, Ints]
    ) -> tuple[Ints, Ints]:
        """Close in on the first and the last wanted row of each stripe, while that costs less than listing rows.

        `wanted` counts a stripe's rows from the start of all lanes. `counts` has each lane's at the two `positions`.
        """
        first, last = wanted
        start, stop = positions
        lows, highs = counts
        lanes = len(self._starts)
        margin = 2 * math.isqrt(lanes)  # rows. Each lane may be a row off its even share, but those mostly cancel
        while True:
            below = lows.sum(axis=0)
            rows = highs.sum(axis=0) - below
            if (rows - (last - first)).mean() <= 3 * margin + 8:
                return lows, highs
            spacing = (stop - start) / rows
            new_start = (start + (first - below - margin) * spacing).astype(np.int64).clip(start, stop)
            new_stop = (start + (last - below + margin + 2) * spacing).astype(np.int64).clip(start, stop)
            new_lows = self._in_stripe(self._items_at(new_start), stripes)
            new_highs = self._in_stripe(self._items_at(new_stop), stripes)
            holds_first = new_lows.sum(axis=0) <= first
            holds_last = new_highs.sum(axis=0) > last
            start = np.where(holds_first, new_start, start)
            lows = np.where(holds_first, new_lows, lows)
            stop = np.where(holds_last, new_stop, stop)
            highs = np.where(holds_last, new_highs, highs)
            margin = max(2 * margin, lanes)

    def _listed(self, stripes: Ints, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
        """The rising positions of each stripe's rows between two counts, end to end, and where each stripe's start."""
        counts = (highs - lows).T
        cells, steps = ramps(counts.ravel())
        runs, lanes = np.divmod(cells, len(self._starts))
        pass_items = self._pass_items[lanes, 0]
        passes, turns = np.divmod(lows[lanes, runs] + steps, self._in_pass(pass_items, stripes[runs]))
        items = passes * pass_items + turns * self._stripes + stripes[runs]
        positions = self._mixture.positions_of(lanes, items - self._starts[lanes, 0])
        run_offsets = runs * self._mixture.lengths[0]
        sizes = counts.sum(axis=1)
        return np.sort(run_offsets + positions) - run_offsets, np.cumsum(sizes) - sizes

    def _items_at(self, positions: Ints) -> Ints:
        """Each lane's next item at each position."""
        items: Ints = self._starts + self._mixture.counts(positions[None])
        return items

    def _in_pass(self, places: Ints, stripes: Ints) -> Ints:
        """How many of a pass's first `places` are in these stripes."""
        return (places + (self._stripes - 1 - stripes)) // self._stripes

    def _in_stripe(self, items: Ints, stripes: Ints) -> Ints:
        """How many of each lane's first `items` are in these stripes."""
        passes = items // self._pass_items
        places = items - passes * self._pass_items
        counts: Ints = passes * self._in_pass(self._pass_items, stripes) + self._in_pass(places, stripes)
        return counts

    def _in_each_stripe(self, items: Ints) -> Ints:
        """The same for all stripes, summed over the lanes. The result has a line for each column of `items`."""
        passes = items // self._pass_items
        places = items - passes * self._pass_items
        turns = places // self._stripes
        pass_turns, pass_rest = np.divmod(self._pass_items, self._stripes)
        # Beyond its whole turns, a run of places has one more in each stripe below its remainder.
        remainders = np.zeros(items.shape[1] * self._stripes, np.int64)
        columns = np.arange(items.shape[1]) * self._stripes
        np.add.at(remainders, (columns + places - turns * self._stripes).ravel(), 1)
        np.add.at(remainders, (columns + pass_rest).ravel(), passes.ravel())
        up_to = np.cumsum(remainders.reshape(-1, self._stripes), axis=1)
        counts: Ints = (passes * pass_turns + turns).sum(axis=0)[:, None] + up_to[:, -1:] - up_to
        return counts
