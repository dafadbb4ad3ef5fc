"""What one rank reads, batch by batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_latents.arrays import Column, Ints, Mask
from lightning_latents.config import BlockShuffle
from lightning_latents.lazy import cached_property
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Keys
from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.order.steering.pace import batch_rows

MOST_PLANNED = 2**18  # items at a time, where whole steps are planned
_MOST_UNPACKED = 2**14  # packs at a time, since each is taken apart into its rows


@dataclass(frozen=True)
class Rows:
    """The rows that some items stand for. A row's index is its place among its lane's rows."""

    lanes: Ints
    items: Ints
    indices: Ints
    packs: Ints | None = None  # where items are packs: for each row, the place of its pack among the items

    def __getitem__(self, which: Ints) -> "Rows":
        packs = None if self.packs is None else self.packs[which]
        return Rows(self.lanes[which], self.items[which], self.indices[which], packs)


@dataclass(frozen=True)
class Draws:
    """The rows of several batches, end to end. Batch `i` is `bounds[i]:bounds[i + 1]`."""

    lanes: Ints
    items: Ints
    indices: Ints
    valid: Mask  # false for a repeated row that only keeps a rank in step
    bounds: list[int]
    batch_keys: Keys  # depend on the place in the order and the layout, not on where the run was resumed
    packs: Ints | None = None  # for each row, its pack's place in its batch. They rise, and no pack is empty

    @classmethod
    def of(cls, rows: Rows, valid: Mask, bounds: list[int], batch_keys: Keys) -> "Draws":
        """`valid` and `bounds` count items."""
        if rows.packs is None:
            return cls(rows.lanes, rows.items, rows.indices, valid, bounds, batch_keys)
        row_bounds = np.searchsorted(rows.packs, bounds)
        packs = rows.packs - np.repeat(bounds[:-1], np.diff(row_bounds))
        return cls(rows.lanes, rows.items, rows.indices, valid[rows.packs], row_bounds.tolist(), batch_keys, packs)

    @classmethod
    def join(cls, pieces: Sequence["Draws"]) -> "Draws":
        if len(pieces) == 1:
            return pieces[0]

        def joined(name: str) -> Any:
            return np.concatenate([getattr(piece, name) for piece in pieces])

        sizes = np.concatenate([np.diff(piece.bounds) for piece in pieces])
        bounds = [0, *np.cumsum(sizes).tolist()]
        packs = None if pieces[0].packs is None else joined("packs")
        keys = joined("batch_keys")
        return cls(joined("lanes"), joined("items"), joined("indices"), joined("valid"), bounds, keys, packs)


class Plan(ABC):
    """The rows of each batch that one rank reads in an epoch, or in what is left of one.

    A plan is arithmetic, and stores no list of rows. `len(plan)` is the same on every rank, and no batch is empty.
    Two plans of one recipe are equal if they give the same batches.
    """

    recipe: Recipe
    layout: Layout
    shuffle: BlockShuffle | bool  # false in evaluation, whatever the settings say

    @cached_property
    def largest_batch(self) -> int:
        """The most items that a batch can have, over all buckets and all stages of the batch size."""
        layout = self.layout
        default = max([layout.batch_size, *(-(-rows // layout.batches_per_step) for _, rows in layout.stages)])
        return max(batch_rows(self.recipe, layout, default).values())

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def draw(self, batches: Ints) -> Draws:
        """Plan many batches, in rising order, in one call: NumPy's overhead for one costs more than copying it."""

    @abstractmethod
    def draw_steps(self, steps: Ints) -> Draws:
        """Plan whole steps, over all ranks, each as one batch. In evaluation, a step is one batch of each rank."""

    @abstractmethod
    def steps_of(self, batches: Ints) -> Ints:
        """The step that each batch belongs to."""

    @abstractmethod
    def row_seeds(self, lanes: Ints, items: Ints, rows: Ints) -> Ints:
        """The seed of each row's random draws, in `[0, 2**63)`. It does not depend on the layout."""

    @abstractmethod
    def substitute(self, lane: int, item: int, key: int) -> int:
        """The index of another row of the lane, to stand in for one that was skipped."""

    @property
    @abstractmethod
    def repeated_rows(self) -> int:
        """How many rows, over all ranks, are repeats that keep the ranks in step."""

    @property
    @abstractmethod
    def dropped_rows(self) -> dict[str, int]:
        """The rows that `drop_last` leaves out of this epoch, by bucket."""

    @abstractmethod
    def following(self) -> "Plan | None":
        """The whole of the next epoch. It is None in evaluation, since nobody knows when that will run again."""

    @abstractmethod
    def factory(self) -> "Callable[[Recipe], Plan]":
        """A function that makes this plan from its recipe. It pickles small, so it can be sent to a worker."""

    def copy(self) -> "Plan":
        """An equal plan, for a reader at another place in the epoch. A plan caches the pass that it last drew from."""
        return self.factory()(self.recipe)

    def step_counts(self, batches: Ints) -> Ints:
        """What the rows of each batch's whole step count for in `loss_weight`. Any rank can work that out alone."""
        steps, which = np.unique(self.steps_of(batches), return_inverse=True)
        counts = [lane.counts for lane in self.recipe.lanes]
        most = MOST_PLANNED if self.recipe.settings.pack is None else _MOST_UNPACKED
        at_once = max(most // self.layout.global_batch_size, 1)
        totals = []
        for start in range(0, len(steps), at_once):
            draws = self.draw_steps(steps[start : start + at_once])
            totals.append(np.add.reduceat(measured(counts, draws), draws.bounds[:-1]))
        return np.concatenate(totals)[which]


def measured(columns: Sequence[Column | None], rows: Rows | Draws) -> Ints:
    """Each row's entry in its lane's column, or 1 where the lane has none."""
    values = np.ones_like(rows.indices)
    for lane, members in groups(rows.lanes):
        column = columns[lane]
        if column is not None:
            values[members] = column.take(rows.indices[members])
    return values


def unpacked(recipe: Recipe, packs: Rows, pass_keys: Keys) -> Rows:
    """The rows in these packs, whose indices count packs."""
    owners = []
    indices = []
    places = np.arange(len(packs.lanes))
    for lane, members in groups(packs.lanes):
        packing = recipe.lanes[lane].packing
        assert packing is not None
        own_places, own_indices = packing.contents(packs.indices[members], pass_keys[members])
        owners.append(places[members][own_places])
        indices.append(own_indices)
    unsorted = np.concatenate(owners)
    order = np.argsort(unsorted, kind="stable")
    owner = unsorted[order]
    return Rows(packs.lanes[owner], packs.items[owner], np.concatenate(indices, dtype=np.int64)[order], owner)


def split_evenly(sizes: Ints, cells: Ints | int, cell: Ints | int) -> tuple[Ints, Ints, Mask, list[int]]:
    """Cut each run of `sizes` slots into `cells` near-equal parts, and take part number `cell`.

    Ten slots in four cells give 0-2, 3-4, 5-7 and 8-9. An empty cell gets one repeated slot, marked invalid.
    Returns, for each slot taken, its run, the slot and its validity; and the bounds of each run's slots.
    """
    first = divide_up(cell * sizes, cells)
    last = divide_up((cell + 1) * sizes, cells)
    counts = np.maximum(last - first, 1)
    bounds = np.concatenate([[0], np.cumsum(counts)])
    runs = np.repeat(np.arange(len(sizes)), counts)
    slots = np.arange(bounds[-1]) + np.repeat(first % sizes - bounds[:-1], counts)
    return runs, slots, np.repeat(last > first, counts), bounds.tolist()


def divide_up(dividend: Ints, divisor: Ints | int) -> Ints:
    """Divide whole numbers, and round up."""
    return -(-dividend // divisor)


def as_seeds(keys: Keys) -> Ints:
    return (keys >> np.uint64(1)).view(np.int64)
