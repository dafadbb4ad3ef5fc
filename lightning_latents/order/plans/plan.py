"""What one rank reads, batch by batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.config import BlockShuffle
from lightning_latents.order.hashing import Keys
from lightning_latents.order.recipe import Layout, Recipe


@dataclass(frozen=True)
class Draws:
    """The rows of several batches, end to end. Batch `i` is `bounds[i]:bounds[i + 1]`."""

    lanes: Ints
    items: Ints
    indices: Ints
    valid: Mask  # false for a repeated row that only keeps a rank in step
    bounds: list[int]
    batch_keys: Keys  # depend on the place in the order and the layout, not on where the run was resumed


class Plan(ABC):
    """The rows of each batch that one rank reads in an epoch, or in what is left of one.

    A plan is arithmetic, and stores no list of rows. `len(plan)` is the same on every rank, and no batch is empty.
    Two plans of one recipe are equal if they give the same batches.
    """

    recipe: Recipe
    layout: Layout
    shuffle: BlockShuffle | bool  # false in evaluation, whatever the settings say

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def draw(self, batches: Ints) -> Draws:
        """Plan many batches in one call: NumPy's overhead for a single one costs more than copying it."""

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
