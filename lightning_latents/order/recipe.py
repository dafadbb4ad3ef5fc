"""What an order is computed from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Column, Ints
from lightning_latents.config import BlockShuffle, Buckets
from lightning_latents.lazy import cached_property
from lightning_latents.order.saving.records import Content, HeldOut, SkippedRows
from lightning_latents.order.steering.weights import WeightSchedule
from lightning_latents.order.uneven.packing import Packing
from lightning_latents.order.uneven.shares import RowShares

Stages = tuple[tuple[int, int], ...]  # steps from 0 on, each with the global batch size that holds from there


@dataclass(frozen=True)
class SourceFacts:
    """What a state records of a source, to know it again. A state of version 1 has nothing after `weight`."""

    name: str
    rows: int
    fingerprint: str
    weight: Fraction | None = None  # at step 0
    content: Content | None = None
    held_out: HeldOut | None = None
    schedule: WeightSchedule | None = None  # if the weight changes
    repeats: Fraction = Fraction(1)
    row_weights: str | None = None  # a digest of them
    skipped: SkippedRows | None = None

    def epoch_items(self, lane_items: int) -> int:
        """What one of its lanes serves in an epoch without weights, where a pass has so many items."""
        return lane_items if self.repeats == 1 else max(round(lane_items * self.repeats), 1)


class CompactEnds:
    """Rising numbers, which NumPy reads as an array. It holds their differences, which mostly fit a byte or two."""

    def __init__(self, ends: Ints) -> None:
        sizes = np.diff(ends, prepend=0)
        self.sizes = sizes.astype(np.min_scalar_type(sizes.max()) if ends[-1] < 2**32 else np.int64)

    def __array__(self, dtype: object = None, copy: object = None) -> Ints:
        return np.cumsum(self.sizes, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Lane:
    """The rows of one source in one bucket. An item is a row, or else a pack, or a slot of rows with weights."""

    source: int  # the place in `Recipe.sources`
    bucket: str
    rows: int
    shard_ends: Ints | CompactEnds = field(repr=False)  # how many of the lane's rows lie up to each shard's end
    packing: Packing | None = None
    shares: RowShares | None = None
    skipped: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # the rising indices that `skip_rows` names
    counts: Column | None = None  # what each row counts for in `loss_weight`, unless each counts 1
    work: Column | None = None  # what each row costs the model, if the ranks are to get equal work

    @property
    def items(self) -> int:
        """The items of one pass."""
        if self.packing:
            return self.packing.packs
        return self.shares.slots if self.shares else self.rows

    @cached_property
    def is_all_skipped(self) -> bool:
        """Whether `skip_rows` leaves no row that may come. One of weight 0 may not."""
        if self.shares and len(self.skipped):
            return int(self.shares.weights(self.skipped).sum()) == self.shares.total
        return len(self.skipped) == self.rows

    @cached_property
    def block_items(self) -> npt.NDArray[Any]:
        """The items in each shard or, with packs, in each region."""
        ends = self.shard_ends
        if self.packing:
            ends = self.packing.region_ends
        elif self.shares:
            ends = self.shares.slots_before(np.asarray(ends))
        return ends.sizes if isinstance(ends, CompactEnds) else np.diff(ends, prepend=0)


@dataclass(frozen=True)
class Settings:
    """The arguments that decide the order, apart from the data and the pace. A resume compares each of them."""

    seed: int = 0
    shuffle: BlockShuffle | bool = True
    epoch_size: int | None = None
    bucket_by: str | None = None  # in words, all that decides a row's bucket apart from `edges`
    edges: tuple[float, ...] | None = None
    pack: str | None = None  # in words, all that decides which rows share a pack


@dataclass(frozen=True)
class Recipe:
    """All that decides the order of a run, apart from the layout."""

    sources: tuple[SourceFacts, ...]
    lanes: tuple[Lane, ...]
    settings: Settings
    buckets: Buckets | None = None  # for its sizes, its budget and `per_step`
    costs: Mapping[str, float] = field(default_factory=dict)  # with a budget, what a row of each bucket takes of it
    skip_steps: Mapping[int, int] = field(default_factory=dict)

    @property
    def is_single_pass(self) -> bool:
        """Whether an epoch is one pass through every lane, or `repeats` passes."""
        return self.settings.epoch_size is None and self.sources[0].weight is None

    @property
    def has_bucket_sizes(self) -> bool:
        return self.buckets is not None and bool(self.buckets.sizes or self.buckets.budget)

    @property
    def epoch_size(self) -> int:
        return self.settings.epoch_size or sum(self.sources[lane.source].epoch_items(lane.items) for lane in self.lanes)


@dataclass(frozen=True)
class Layout:
    """Who reads which slice. Of all this, only the global batch sizes and `drop_last` decide the rows of a step."""

    batch_size: int  # at step 0
    rank: int = 0
    world_size: int = 1
    accumulate: int = 1
    drop_last: bool = True
    # Give an epoch's last step `accumulate` batches however few rows it has, for a loop that cannot step after fewer.
    even_steps: bool = False
    stages: Stages = ()  # only if the global batch size changes, or does not divide among the batches of a step
    sizes_are_global: bool = False  # whether the user gave sizes for a whole step, or for one batch

    @property
    def batches_per_step(self) -> int:
        return self.world_size * self.accumulate

    @property
    def global_batch_size(self) -> int:
        """At step 0."""
        return self.stages[0][1] if self.stages else self.batch_size * self.batches_per_step
