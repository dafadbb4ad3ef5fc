"""The working part of a `LatentLoader`: its place, and the readers that serve it."""

import copy
import logging
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch

from lightning_latents.config.values import whole
from lightning_latents.dataset.batch.chunk import Allocate
from lightning_latents.dataset.dataset import LatentDataset
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import warn
from lightning_latents.loading.background import BackgroundReader
from lightning_latents.loading.cached_shards import CachedShards
from lightning_latents.loading.delivery import Delivery
from lightning_latents.loading.fetch_ahead import fetching_ahead
from lightning_latents.loading.finishing import Finished, Finisher
from lightning_latents.loading.log import logger
from lightning_latents.loading.options import Batching, Function, Options
from lightning_latents.loading.ranks import agreement, find_rank
from lightning_latents.loading.reading import BatchReader
from lightning_latents.loading.recycling import Recycler
from lightning_latents.loading.workers import Workers
from lightning_latents.order.cursor import Cursor
from lightning_latents.order.evaluation import EvaluationPlan
from lightning_latents.order.plan import Plan
from lightning_latents.order.recipe import Layout
from lightning_latents.order.state import State
from lightning_latents.order.training import TrainingPlan, whole_epoch


class Feed:
    """It has no reference to its loader, so dropping the loader stops persistent workers at once.

    `training` chooses the transforms. A feed with a `cursor` follows the training order; one without starts at the top.
    While a Trainer runs, it keeps the place and sets the cursor for each epoch. Iterating then moves nothing, so a peek
    from a callback costs no batch.
    """

    def __init__(self, dataset: LatentDataset, options: Options, batching: Batching, *, training: bool, ordered: bool):
        self.options, self.batching = options, batching
        self.accumulate = 1
        self.ranks: tuple[int, int] | None = None
        self.device: torch.device | None = None
        self.lanes = Lanes(dataset, options.settings)
        self.cursor = Cursor(self.lanes.recipe, options.on_data_change) if ordered else None
        transform = options.transform if training else options.eval_transform
        needs_seeds = (
            any((transform, options.metadata, options.batch_transforms, options.device_transforms))
            or self.lanes.has_choices
        )
        pad_longest = transform is None or options.collate_fn is not None
        self.reader = BatchReader(self.lanes, training, needs_seeds, pad_longest, CachedShards(self.lanes))
        self._finisher = Finisher(self.reader, options)
        self._background = BackgroundReader(self.reader, options.prefetch_factor or 2, options.timeout)
        self._recycler = Recycler()
        self.trainer_state: Callable[[], State] | None = None
        self.epoch_length: int | None = None  # where a resumed epoch differs from a whole one
        self._iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._whole: tuple[Layout, Plan] | None = None
        self._idle_workers: Workers | None = None
        self._announced: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_idle_workers": None, "_iterators": None, "_recycler": None, "trainer_state": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _iterators=weakref.WeakSet(), _recycler=Recycler())

    def layout(self) -> Layout:
        rank, world_size = self.ranks or find_rank()
        exact = self.cursor is not None
        return self.batching.layout(rank, world_size, self.accumulate, self.options.drop_last, exact=exact)

    def whole_plan(self) -> Plan:
        """An epoch from its start."""
        layout, recipe = self.layout(), self.lanes.recipe
        if self._whole is None or self._whole[0] != layout:
            self._whole = layout, whole_epoch(recipe, layout) if self.cursor else EvaluationPlan(recipe, layout)
        return self._whole[1]

    def length(self) -> int:
        return self.epoch_length or len(self.whole_plan())

    def remaining(self, cursor: Cursor | None) -> tuple[Plan, range]:
        whole_plan = self.whole_plan()
        if cursor is None:
            return whole_plan, range(len(whole_plan))
        plan = cursor.plan(self.layout())
        return plan, range(cursor.taken, len(plan))

    @property
    def epoch(self) -> int:
        return self.cursor.epoch if self.cursor else 0

    def set_epoch(self, epoch: int) -> None:
        if self.cursor and not self.trainer_state:
            self.cursor.set_epoch(whole("epoch", epoch.__index__(), 0))

    def state_dict(self) -> dict[str, Any]:
        if self.trainer_state:
            return self.trainer_state().to_dict()
        return self.cursor.state(self.layout()).to_dict() if self.cursor else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.cursor and not self.trainer_state:
            self.resume(State.from_dict(state))

    def resume(self, saved: State) -> None:
        assert self.cursor is not None
        layout = self.layout()
        changes = self.cursor.load(saved, layout)
        if layout.rank == 0:
            changed = (
                f"on_data_change={self.options.on_data_change!r}: {'; '.join(changes)}" if changes else "Same data"
            )
            logger.log(
                logging.WARNING if changes else logging.INFO,
                f"Resuming the data in epoch {saved.epoch} after {self.cursor.state(layout).position:,} rows, on "
                f"{layout.world_size} rank(s) with a global batch of {layout.global_batch_size}. {changed}.",
            )

    def facts(self) -> dict[str, object]:
        """What all ranks must agree on. Names and paths may differ between nodes."""
        recipe, layout = self.lanes.recipe, asdict(self.layout())
        del layout["rank"]
        facts: dict[str, object] = {**asdict(recipe.settings), **layout, "batches": len(self.whole_plan())}
        for number, source in enumerate(recipe.sources):
            facts |= {f"source {number} {key}": getattr(source, key) for key in ("rows", "fingerprint", "weight")}
        for name, output in self.lanes.outputs.items():
            facts |= {f"field {key!r}": schema for key, schema in output.schema(name).items()}
        if self.cursor:
            state = self.cursor.state(self.layout())
            facts |= {"epoch": state.epoch, "position": state.position}
        return facts

    def check_ranks(self) -> None:
        with agreement() as facts:
            facts.update(self.facts())

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        self._background.forget()
        self._recycler = Recycler()
        if self._idle_workers:
            self._idle_workers.close()
            self._idle_workers = None

    def batches(self, worker_init_fn: Function | None) -> Iterator[Any]:
        """The rest of the epoch. Nothing is decided before the first `next()`, since a state may still be loaded."""
        iterator = self._batches(worker_init_fn)
        self._iterators.add(iterator)
        return iterator

    def _batches(self, worker_init_fn: Function | None) -> Generator[Any, None, None]:
        cursor, epoch = copy.copy(self.cursor) if self.trainer_state else self.cursor, self.epoch
        while cursor is None or cursor.epoch == epoch:
            plan, numbers = self.remaining(cursor)
            if cursor and not numbers:  # a larger global batch has left nothing of the resumed epoch
                cursor.set_epoch(epoch + 1)
                return
            self._announce(plan)
            layout = self.layout()
            delivery = Delivery(
                self.options,
                self.reader.training,
                self.device,
                len(self.whole_plan()) * layout.batch_size,
                self.lanes.outputs,
            )
            finished = self._finished(plan, numbers, delivery.pins, worker_init_fn)
            if cached := self.reader.cached:
                cached.count_neighbours()
                if cached.is_tight() or not cached.are_all_mapped():
                    finished = fetching_ahead(self.lanes, cached, plan, numbers, finished)
            with closing(finished):
                for number in numbers:
                    batch = delivery(next(finished))
                    if cursor:
                        cursor.take()
                    if number == numbers[-1]:
                        # Lightning never asks for a batch beyond the last, so tidy up before handing it out.
                        finished.close()
                        delivery.report()
                        yield batch
                        return
                    yield batch
                    if cursor and (cursor.taken != number + 1 or cursor.plan(layout) is not plan):
                        break  # another iterator or a loaded state has moved the place: go on from there

    def _finished(
        self, plan: Plan, numbers: range, pins: bool, worker_init_fn: Function | None
    ) -> Generator[Finished, None, None]:
        allocate: Allocate | None = _PinnedMemory(self.device) if pins else None
        if not self.options.num_workers:
            allocate = None if self._finisher.works_on_rows else allocate
            allocate = allocate or self._recycler.for_batches_of(self.layout().batch_size * self.lanes.row_bytes)
            with closing(self._background.read(plan, numbers, allocate)) as ahead:
                for raw in ahead:
                    yield self._finisher(plan, raw)
            return

        workers = self._idle_workers or Workers(self.reader, self._finisher, self.options, worker_init_fn)
        self._idle_workers, reusable = None, False
        try:
            yield from workers.read(plan, numbers, allocate or self._recycler)
        except GeneratorExit:
            reusable = self.options.persistent_workers and self._idle_workers is None
            raise
        finally:
            if reusable:
                self._idle_workers = workers
            else:
                workers.close()

    def _announce(self, plan: Plan) -> None:
        """Say once what the epoch repeats or leaves out."""
        layout = self.layout()
        if plan.repeated_rows and "repeats" not in self._announced:
            self._announced.add("repeats")
            warn(
                f"The last rows cannot give each of {layout.world_size} ranks a batch, so {plan.repeated_rows} row(s) "
                "are repeated to keep the ranks in step. With metadata=True, `_valid` is false for them."
            )
        dropped = plan.dropped_rows if isinstance(plan, TrainingPlan) and self.options.bucket_by is not None else {}
        if dropped and layout.rank == 0 and "dropped" not in self._announced:
            self._announced.add("dropped")
            listed = ", ".join(f"{rows} of {bucket!r}" for bucket, rows in list(dropped.items())[:8])
            logger.warning(
                f"drop_last=True leaves {sum(dropped.values()):,} rows of {len(dropped)} bucket(s) out of this epoch "
                f"({listed}). drop_last=False serves them all."
            )


class _PinnedMemory:
    """PyTorch's pinned allocator reuses a block only after the copies from it have finished."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device if device is not None and device.type == "cuda" else torch.cuda.current_device()

    def __call__(self, size: int) -> torch.Tensor:
        # A new thread starts on device 0, where pinning would create a context for every rank.
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)
