"""The order of a pass during which rows were appended: the rest of the old rows as planned, and then the new ones."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Keys
from lightning_latents.order.recipe import Lane, Recipe
from lightning_latents.order.saving.state import Extent, OpenPass, State
from lightning_latents.order.shuffles.lane import LaneOrders


class _Part(NamedTuple):
    """The rows that a lane had at first, or that one append gave it. They are ordered as a lane of their own."""

    lane: int  # among the lanes of all parts
    first_row: int
    items: range  # of the grown lane
    shift: int  # from those items to the items of the part's own lane


class GrownLaneOrders(LaneOrders):
    """Like `LaneOrders`, where the open pass of some lanes is cut into parts."""

    def __init__(self, recipe: Recipe, state: State) -> None:
        super().__init__(recipe, state)
        self._parts: dict[int, list[_Part]] = {}
        lanes: list[Lane] = []
        states = []
        for number, (lane, place) in enumerate(zip(recipe.lanes, state.lanes, strict=True)):
            open_pass = place.open_pass
            if not open_pass or not open_pass.earlier:
                continue
            first_item = open_pass.end - lane.rows
            whole = Extent(lane.rows, len(np.asarray(lane.shard_ends)))
            for before, after in pairwise([Extent(0, 0), *open_pass.earlier, whole]):
                rows = after.rows - before.rows
                own_first_item = first_item // lane.rows * rows  # the same pass
                items = range(first_item + before.rows, first_item + after.rows)
                part = _Part(len(lanes), before.rows, items, own_first_item - items.start)
                self._parts.setdefault(number, []).append(part)
                lanes.append(Lane(lane.source, lane.bucket, rows, _shard_ends(lane, before, after)))
                own_pass = OpenPass(own_first_item + rows, open_pass.seed, open_pass.shuffle)
                states.append(replace(place, rows=rows, open_pass=own_pass))
        self._of_parts = LaneOrders(replace(recipe, lanes=tuple(lanes)), replace(state, lanes=tuple(states)))

    def indices(self, lanes: Ints, items: Ints) -> Ints:
        indices = super().indices(lanes, items)
        for part, members in self._in_parts(lanes, items):
            own_lanes = np.full_like(members, part.lane)
            indices[members] = part.first_row + self._of_parts.indices(own_lanes, items[members] + part.shift)
        return indices

    def substitutes(self, lane: int, items: Ints, keys: Keys) -> Ints:
        indices = super().substitutes(lane, items, keys)
        for part, members in self._in_parts(np.full_like(items, lane), items):
            found = self._of_parts.substitutes(part.lane, items[members] + part.shift, keys[members])
            indices[members] = part.first_row + found
        return indices

    def items_of(self, lane: int, indices: Ints, start: int, stop: int) -> Ints:
        parts = self._parts.get(lane)
        if not parts:
            return super().items_of(lane, indices, start, stop)
        found = [super().items_of(lane, indices, max(start, parts[-1].items.stop), stop)]
        for part in parts:
            own = indices - part.first_row
            own = own[(own >= 0) & (own < len(part.items))]
            first = max(start, part.items.start) + part.shift
            last = min(stop, part.items.stop) + part.shift
            found.append(self._of_parts.items_of(part.lane, own, first, last) - part.shift)
        return np.sort(np.concatenate(found))

    def _in_parts(self, lanes: Ints, items: Ints) -> Iterator[tuple[_Part, Ints]]:
        """Each part that has any of these items, with their places."""
        for lane, members in groups(lanes):
            places = np.arange(len(items))[members] if isinstance(members, slice) else members
            for part in self._parts.get(lane, ()):
                inside = places[(items[places] >= part.items.start) & (items[places] < part.items.stop)]
                if len(inside):
                    yield part, inside


def lane_orders(recipe: Recipe, state: State) -> LaneOrders:
    has_grown = any(lane.open_pass and lane.open_pass.earlier for lane in state.lanes)
    return GrownLaneOrders(recipe, state) if has_grown else LaneOrders(recipe, state)


def _shard_ends(lane: Lane, before: Extent, after: Extent) -> Ints:
    """They end with the part's last row also if the shards have been cut anew since."""
    rows = after.rows - before.rows
    ends = np.asarray(lane.shard_ends)[before.shards : after.shards - 1] - before.rows
    return np.append(ends.clip(0, rows), rows)
