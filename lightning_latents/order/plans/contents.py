"""The rows that a training run's items stand for, once they are shuffled, unpacked, and rid of `skip_rows`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.errors import LatentsError
from lightning_latents.lazy import cached_property
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Keys, Stream, below, hash_arrays
from lightning_latents.order.plans.plan import Rows, unpacked
from lightning_latents.order.recipe import Recipe
from lightning_latents.order.saving.state import State
from lightning_latents.order.shuffles.grown import lane_orders

_NEARBY_TRIES = 16


class Contents:
    """Maps items to rows, for all the stretches of one epoch."""

    def __init__(self, recipe: Recipe, state: State) -> None:
        self._recipe = recipe
        self._orders = lane_orders(recipe, state)
        self._pace = state.known_pace
        self._is_packed = any(lane.packing for lane in recipe.lanes)
        self._has_skips = any(len(lane.skipped) for lane in recipe.lanes)

    def rows(self, lanes: Ints, items: Ints) -> Rows:
        rows = Rows(lanes, items, self._orders.indices(lanes, items))
        if self._is_packed:
            rows = unpacked(self._recipe, rows, self._orders.pack_keys(lanes, items))
        return self._without_skipped(rows) if self._has_skips else rows

    def items_with(self, lane: int, index: int, starts: Sequence[int], stops: Sequence[int]) -> Rows:
        """Each time that a row comes, among every lane's items from its start up to its stop.

        It may come in its own place, or in that of a skipped row.
        """
        lanes = []
        items = []
        for number, own in enumerate(self._recipe.lanes):
            skipped = own.skipped
            stands_in = len(skipped) > 0 and self._stand_in(number) == lane
            suspects = np.append(skipped if stands_in else skipped[:0], np.full(int(number == lane), index))
            if len(suspects):
                items.append(self._orders.items_of(number, suspects, starts[number], stops[number]))
                lanes.append(np.full_like(items[-1], number))
        own_lanes = np.concatenate(lanes)
        own_items = np.concatenate(items)
        if not len(own_items):
            return Rows(own_lanes, own_items, own_items)
        rows = self.rows(own_lanes, own_items)
        places = np.flatnonzero((rows.lanes == lane) & (rows.indices == index))
        owners = places if rows.packs is None else rows.packs[places]
        return Rows(own_lanes[owners], own_items[owners], rows.indices[places])

    def substitute(self, lane: int, item: int, key: int) -> int:
        items = np.array([item])
        return int(self._substitutes(lane, items, hash_arrays(Stream.SUBSTITUTE, key, items))[0])

    @cached_property
    def _skipped(self) -> tuple[Ints, Ints]:
        """With the rows of all lanes end to end: where each lane starts, and the skipped rows."""
        lanes = self._recipe.lanes
        first_rows = np.cumsum([0, *(lane.rows for lane in lanes[:-1])])
        return first_rows, np.concatenate([first + lane.skipped for first, lane in zip(first_rows, lanes, strict=True)])

    def _without_skipped(self, rows: Rows) -> Rows:
        """A skipped row gets a substitute. In a pack it is left out, since another might not fit, unless all are."""
        first_rows, skipped = self._skipped
        is_skipped = _is_among(skipped, first_rows[rows.lanes] + rows.indices)
        if rows.packs is not None:
            is_first = np.diff(rows.packs, prepend=-1) > 0
            is_emptied = np.bincount(rows.packs, ~is_skipped) == 0
            kept = np.flatnonzero(~is_skipped | (is_first & is_emptied[rows.packs]))
            rows = rows[kept]
            is_skipped = is_skipped[kept]

        lanes = rows.lanes.copy()
        indices = rows.indices.copy()
        places = np.flatnonzero(is_skipped)
        for number, members in groups(rows.lanes[places]):
            own = places[members]
            stand_in = self._stand_in(number)
            keys = hash_arrays(Stream.SKIPPED, self._orders.key(number), rows.items[own])
            lanes[own] = stand_in
            indices[own] = self._substitutes(stand_in, rows.items[own], keys)
        return replace(rows, lanes=lanes, indices=indices)

    def _substitutes(self, number: int, items: Ints, keys: Keys) -> Ints:
        """Hashed rows that are not skipped. Drawing until one fits keeps them the same when more rows are skipped."""
        lane = self._recipe.lanes[number]
        draw = partial(self._orders.substitutes, number)
        indices = draw(items, keys)
        pending = np.flatnonzero(_is_among(lane.skipped, indices))
        for attempt in range(_NEARBY_TRIES):
            if not pending.size:
                return indices
            indices[pending] = draw(items[pending], hash_arrays(keys[pending], attempt))
            pending = pending[_is_among(lane.skipped, indices[pending])]
        if lane.shares:
            indices[pending] = lane.shares.draw(keys[pending], without=lane.skipped)
            return indices
        among_kept = below(keys[pending], lane.rows - len(lane.skipped))
        kept_before = lane.skipped - np.arange(len(lane.skipped))
        indices[pending] = among_kept + np.searchsorted(kept_before, among_kept, side="right")
        return indices

    def _stand_in(self, number: int) -> int:
        """The lane that a lane's substitutes come from: itself, unless all its rows are skipped.

        Then it is one of the same bucket. If that is all skipped too, its steps go to the bucket with the largest size,
        whose rows are the likeliest to fit.
        """
        recipe = self._recipe
        own = recipe.lanes[number]
        if not own.is_all_skipped:
            return number
        sizes = {**self._pace.budgeted, **self._pace.named}

        def fitness(place: int) -> tuple[bool, float, int, str, str]:
            lane = recipe.lanes[place]
            fingerprint = recipe.sources[lane.source].fingerprint  # breaks ties however the sources are listed
            return lane.bucket == own.bucket, sizes.get(lane.bucket, np.inf), lane.rows, lane.bucket, fingerprint

        candidates = [
            place
            for place, lane in enumerate(recipe.lanes)
            if not lane.is_all_skipped and (lane.source == own.source or recipe.sources[lane.source].weight != 0)
        ]
        if not candidates:
            name = recipe.sources[own.source].name
            raise LatentsError(f"skip_rows names every row of source {name!r}, so none is left to stand in for them.")
        return max(candidates, key=fitness)


def _is_among(sorted_values: Ints, values: Ints) -> Mask:
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    places = np.searchsorted(sorted_values, values)
    return np.asarray(sorted_values.take(places, mode="clip") == values)
