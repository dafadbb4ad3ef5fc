"""Find the bytes of a plan's batches, many batches at a time. None of the user's code runs here."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.chunk import Chunk
from lightning_latents.dataset.batch.columns import LARGEST_SMALL_ROW
from lightning_latents.dataset.batch.form import Batch, BatchForm
from lightning_latents.dataset.batch.tensors import Allocate
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.loading.options import Options
from lightning_latents.order.plans.plan import Draws, Plan
from lightning_latents.order.plans.training import TrainingPlan

# Each chunk has this many times the batches of the one before, up to the bounds below.
_GROWTH = 4
_MOST_BATCHES = 4096
_MOST_ROWS = 32_768
_MOST_BYTES = 256 * 2**20
# Each source of a chunk pays NumPy's overhead anew, which is as much as the copy of a hundred rows.
_ROWS_PER_SOURCE = 256
_MOST_ROWS_OF_A_MIXTURE = 2**18
# Locating is usually arithmetic. Where it reads or decodes the rows, it takes memory and holds up the next batch.
_MOST_BYTES_IF_SLOW = 16 * 2**20
_MOST_BYTES_COPIED = 32 * 2**20  # of the small fields, which a chunk copies at once


@dataclass(frozen=True)
class Located:
    """Some batches of a plan: which rows they have, and where the bytes of those lie. Any thread may copy them."""

    plan: Plan
    batches: range  # their numbers in the plan. An `index` below is a place in this range
    draws: Draws
    sources: Ints
    rows: Ints
    seeds: Ints
    keys: list[int]  # one for each batch
    chunk: Chunk
    counts: Ints | None  # what each row counts for in `loss_weight`
    unit_weights: list[float] | None  # for each batch, the loss weight of a count of 1

    def __len__(self) -> int:
        return len(self.batches)

    def places(self, index: int) -> slice:
        """Where one batch's rows are in `draws`, `sources`, `rows` and `seeds`."""
        return slice(*self.draws.bounds[index : index + 2])

    def copy(self, index: int, allocate: Allocate | None) -> Batch:
        return self.chunk.batch(index, allocate)


class Locator:
    """Locates the rows of one loader. It has no state, so threads and workers can share it."""

    def __init__(self, lanes: Lanes, options: Options, training: bool) -> None:
        self.lanes = lanes
        self.training = training
        transform = options.row_transform(training)
        seed_users = (transform, options.metadata, options.batch_transforms, options.device_transforms)
        self._needs_seeds = any(seed_users) or lanes.has_draws or bool(lanes.datasets)
        # A per-row transform may change a row's length, so its rows are padded afterwards, as they are collated.
        self._pad_longest = transform is None or options.collate_fn is not None
        self._packs_rows = transform is None and options.collate_fn is None

        self._most_rows = _most_rows(lanes)
        self.chunk_bytes = self._most_rows * _small_bytes(lanes)  # the most that it copies as it is located

    def locate(self, plan: Plan, batches: range, on_drawn: Callable[[Ints, Ints], None] | None = None) -> Located:
        """Draw the rows of these batches and find their bytes, which also requests their pages from the disk.

        `on_drawn` gets the sources and the rows before any of their files is mapped.
        """
        numbers = np.arange(batches.start, batches.stop, batches.step)
        draws = plan.draw(numbers)
        sources, rows = self.lanes.stored_rows(draws.lanes, draws.indices)
        seeds = plan.row_seeds(draws.lanes, draws.items, rows) if self._needs_seeds else rows
        if on_drawn:
            on_drawn(sources, rows)
        form = BatchForm(draws.bounds, self._pad_longest, draws.packs if self._packs_rows else None)
        chunk = self._chunk(sources, rows, seeds, form)
        keys = draws.batch_keys.tolist()
        counts = None
        unit_weights = None
        if self.lanes.loss_counts:
            counts = self.lanes.loss_counts.of_draws(plan.recipe, draws, chunk)
            unit_weights = _unit_weights(plan, numbers)
        return Located(plan, batches, draws, sources, rows, seeds, keys, chunk, counts, unit_weights)

    def next_count(self, last: Located) -> int:
        """How many batches the chunk after this one should have."""
        fitting = len(last) * self._most_rows // len(last.rows)
        return max(min(_GROWTH * len(last), fitting, _MOST_BATCHES), 1)

    def read_row(self, source: int, row: int, seed: int) -> Batch:
        """A batch of one row that no plan has drawn, such as a substitute."""
        form = BatchForm.single(1, pad_longest=self._pad_longest)
        return self._chunk(np.array([source]), np.array([row]), np.array([seed]), form).batch(0)

    def _chunk(self, sources: Ints, rows: Ints, seeds: Ints, form: BatchForm) -> Chunk:
        return self.lanes.chunk(sources, rows, seeds if self.training else None, form)


def _most_rows(lanes: Lanes) -> int:
    """In one chunk."""
    sources = len(lanes.sources)
    most = min(sources, 2) * _MOST_ROWS
    if lanes.locate_is_slow:
        return min(most, _MOST_BYTES_IF_SLOW // lanes.row_bytes)
    most = max(min(most, _MOST_BYTES // lanes.row_bytes), min(sources * _ROWS_PER_SOURCE, _MOST_ROWS_OF_A_MIXTURE))
    return min(most, _MOST_BYTES_COPIED // max(_small_bytes(lanes), 1))


def _small_bytes(lanes: Lanes) -> int:
    """What the small fields have in one row."""
    return sum(output.row_bytes for output in lanes.outputs.values() if output.row_bytes <= LARGEST_SMALL_ROW)


def _unit_weights(plan: Plan, batches: Ints) -> list[float]:
    """Frameworks take the mean over a step's batches, which the first factor undoes."""
    layout = plan.layout
    batches_per_step = layout.batches_per_step if isinstance(plan, TrainingPlan) else layout.world_size
    return [batches_per_step / count if count else 0.0 for count in plan.step_counts(batches).tolist()]
