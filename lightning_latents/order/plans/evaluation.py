"""Every row once, in stored order, with the same number of batches on every rank."""

from collections.abc import Callable
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.order.hashing import Stream, hash_arrays, hash_int
from lightning_latents.order.plans.plan import Draws, Plan, Rows, as_seeds, divide_up, split_evenly, unpacked
from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.order.steering.pace import batch_rows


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
        self._lane_starts = np.cumsum([0, *(recipe.lanes[number].items for number in order)])
        names = [recipe.lanes[number].bucket for number in order]
        edges = [0, *(place for place in range(1, len(names)) if names[place] != names[place - 1]), len(names)]
        self._bucket_starts = self._lane_starts[edges]

        # In a round, each rank reads one batch.
        rows = np.diff(self._bucket_starts)
        sizes = batch_rows(recipe, layout, layout.batch_size)
        self._batch_sizes = np.array([sizes[names[edge]] for edge in edges[:-1]])
        self._round_rows = self._batch_sizes * layout.world_size
        self._rounds = divide_up(rows, self._round_rows)
        self._round_starts = np.cumsum([0, *self._rounds])
        self._tails = rows - (self._rounds - 1) * self._round_rows
        can_borrow = (self._rounds > 1) & (self._batch_sizes > 1)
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
        buckets, firsts, sizes = self._rounds_at(batches)
        batch, slots, valid, bounds = split_evenly(sizes, self.layout.world_size, self.layout.rank)
        positions = firsts[batch] + slots
        if self._pad:
            positions, valid, bounds = _padded(positions, valid, bounds, self._batch_sizes[buckets])
        keys = hash_arrays(Stream.BATCH, self.recipe.settings.seed, batches, self.layout.rank)
        return Draws.of(self._rows_at(positions), valid, bounds, keys)

    def draw_steps(self, steps: Ints) -> Draws:
        _, firsts, sizes = self._rounds_at(steps)
        owners, slots, valid, bounds = split_evenly(sizes, 1, 0)
        return Draws.of(self._rows_at(firsts[owners] + slots), valid, bounds, np.zeros(len(steps), np.uint64))

    def steps_of(self, batches: Ints) -> Ints:
        return batches

    def row_seeds(self, lanes: Ints, items: Ints, rows: Ints) -> Ints:
        sources = np.array([lane.source for lane in self.recipe.lanes])
        return as_seeds(hash_arrays(Stream.ROW, self.recipe.settings.seed, sources[lanes], rows))

    def substitute(self, lane: int, item: int, key: int) -> int:
        return hash_int(Stream.SUBSTITUTE, key) % self.recipe.lanes[lane].rows

    def _rounds_at(self, batches: Ints) -> tuple[Ints, Ints, Ints]:
        """The bucket, the first position and the size of each batch's round."""
        buckets = np.searchsorted(self._round_starts, batches, side="right") - 1
        rounds = batches - self._round_starts[buckets]
        firsts = self._edge(buckets, rounds)
        return buckets, firsts, self._edge(buckets, rounds + 1) - firsts

    def _rows_at(self, positions: Ints) -> Rows:
        places = np.searchsorted(self._lane_starts, positions, side="right") - 1
        indices = positions - self._lane_starts[places]
        rows = Rows(self._order[places], indices, indices)
        if self.recipe.lanes[0].packing is None:
            return rows
        return unpacked(self.recipe, rows, np.zeros(len(indices), np.uint64))

    def _edge(self, buckets: Ints, rounds: Ints) -> Ints:
        """The position at which a bucket's round starts."""
        borrowed = self._borrowed[buckets] * (rounds == self._rounds[buckets] - 1)
        edges: Ints = self._bucket_starts[buckets] + rounds * self._round_rows[buckets] - borrowed
        return edges.clip(max=self._bucket_starts[buckets + 1])


def _padded(positions: Ints, valid: Mask, bounds: list[int], sizes: Ints) -> tuple[Ints, Mask, list[int]]:
    """Fill each batch to its size with its own rows over again, marked invalid."""
    batch, slots, _, full_bounds = split_evenly(sizes, 1, 0)
    counts = np.diff(bounds)[batch]
    places = np.array(bounds)[batch] + slots % counts
    return positions[places], valid[places] & (slots < counts), full_bounds
