"""Every row once, in stored order, with the same number of batches on every rank."""

from collections.abc import Callable
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.order.hashing import Stream, hash_arrays, hash_int
from lightning_latents.order.plans.plan import Draws, Plan, as_seeds, divide_up, split_evenly
from lightning_latents.order.recipe import Layout, Recipe


class EvaluationPlan(Plan):
    """Bucket after bucket, and within a bucket source after source.

    Nine rows on two ranks with batches of 4 give batches of 4 and 1 rows on rank 0, and of 3 and 1 on rank 1: the last
    round borrows from the one before it, so that no rank needs a repeated row. With `pad`, each batch then
    repeats its own rows until it has the full size.
    """

    def __init__(self, recipe: Recipe, layout: Layout, pad: bool = False) -> None:
        self.recipe = recipe
        self.layout = layout
        self.shuffle = False
        self._pad = pad

        order = sorted(range(len(recipe.lanes)), key=lambda n: (recipe.lanes[n].bucket, recipe.lanes[n].source))
        self._order = np.array(order)
        self._lane_starts = np.cumsum([0, *(recipe.lanes[number].rows for number in order)])
        names = [recipe.lanes[number].bucket for number in order]
        edges = [0, *(place for place in range(1, len(names)) if names[place] != names[place - 1]), len(names)]
        self._bucket_starts = self._lane_starts[edges]

        # In a round, each rank reads one batch.
        rows = np.diff(self._bucket_starts)
        self._round_rows = layout.batch_size * layout.world_size
        self._rounds = divide_up(rows, self._round_rows)
        self._round_starts = np.cumsum([0, *self._rounds])
        self._tails = rows - (self._rounds - 1) * self._round_rows
        can_borrow = (self._rounds > 1) & (layout.batch_size > 1)
        self._borrowed = np.where(can_borrow, np.maximum(layout.world_size - self._tails, 0), 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EvaluationPlan) and (other.layout, other._pad) == (self.layout, self._pad)

    def __len__(self) -> int:
        return int(self._round_starts[-1])

    @property
    def repeated_rows(self) -> int:
        if self._pad:
            return 0  # they were asked for, and are always marked
        return int(np.maximum(self.layout.world_size - self._tails - self._borrowed, 0).sum())

    @property
    def dropped_rows(self) -> dict[str, int]:
        return {}

    def following(self) -> None:
        return None

    def factory(self) -> Callable[[Recipe], Plan]:
        return partial(EvaluationPlan, layout=self.layout, pad=self._pad)

    def draw(self, batches: Ints) -> Draws:
        buckets = np.searchsorted(self._round_starts, batches, side="right") - 1
        rounds = batches - self._round_starts[buckets]
        firsts = self._edge(buckets, rounds)
        sizes = self._edge(buckets, rounds + 1) - firsts
        batch, slots, valid, bounds = split_evenly(sizes, self.layout.world_size, self.layout.rank)
        positions = firsts[batch] + slots
        if self._pad:
            positions, valid, bounds = _padded(positions, valid, bounds, self.layout.batch_size)
        places = np.searchsorted(self._lane_starts, positions, side="right") - 1
        indices = positions - self._lane_starts[places]
        keys = hash_arrays(Stream.BATCH, self.recipe.settings.seed, batches, self.layout.rank)
        return Draws(self._order[places], indices, indices, valid, bounds, keys)

    def row_seeds(self, lanes: Ints, items: Ints, rows: Ints) -> Ints:
        sources = np.array([lane.source for lane in self.recipe.lanes])
        return as_seeds(hash_arrays(Stream.ROW, self.recipe.settings.seed, sources[lanes], rows))

    def substitute(self, lane: int, item: int, key: int) -> int:
        return hash_int(Stream.SUBSTITUTE, key) % self.recipe.lanes[lane].rows

    def _edge(self, buckets: Ints, rounds: Ints) -> Ints:
        """The position at which a bucket's round starts."""
        borrowed = self._borrowed[buckets] * (rounds == self._rounds[buckets] - 1)
        edges: Ints = self._bucket_starts[buckets] + rounds * self._round_rows - borrowed
        return edges.clip(max=self._bucket_starts[buckets + 1])


def _padded(positions: Ints, valid: Mask, bounds: list[int], size: int) -> tuple[Ints, Mask, list[int]]:
    """Fill each batch to `size` rows with its own rows over again, marked invalid."""
    starts = np.array(bounds[:-1])[:, None]
    counts = np.diff(bounds)[:, None]
    slots = np.arange(size)
    places = (starts + slots % counts).ravel()
    is_first_time = (slots < counts).ravel()
    return positions[places], valid[places] & is_first_time, list(range(0, len(places) + 1, size))
