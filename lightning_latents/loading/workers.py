"""Worker processes. A stock `DataLoader` starts, watches and stops them; batches travel through our slots."""

import gc
import multiprocessing
import os
import pickle
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import wait
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lightning_latents.dataset.batch.chunk import Allocate
from lightning_latents.errors import LatentsError
from lightning_latents.loading.finishing import Finished, Finisher
from lightning_latents.loading.options import Function, Options
from lightning_latents.loading.reading import BatchReader, RawBatch
from lightning_latents.loading.slots import Slots
from lightning_latents.order.evaluation import EvaluationPlan
from lightning_latents.order.plan import Plan
from lightning_latents.order.training import TrainingPlan

_FILES_MAPPED_AT_START = 64

Task = tuple[bytes, int, int]  # the pickled arguments of the plan, a batch of it, and the slot to fill


class _Work(Dataset[bytes]):
    """Each worker plans for itself, many batches at a time. PyTorch deals it every `num_workers`-th batch."""

    def __init__(self, reader: BatchReader, finisher: Finisher, slots: Slots, num_workers: int, init: Function | None):
        self.reader, self.init = reader, init
        self._finisher, self._slots, self._num_workers = finisher, slots, num_workers
        self._expected: tuple[bytes, int] | None = None
        self._reading: tuple[Plan, Iterator[RawBatch]] | None = None

    def __getitem__(self, task: Task) -> bytes:
        arguments, number, slot = task
        if self._reading is None or self._expected != (arguments, number):
            kind, values = pickle.loads(arguments)
            plan = kind(self.reader.lanes.recipe, *values)
            # Rows that a transform sees may be kept by it, so they must not lie in a slot.
            allocate = None if self._finisher.runs_user_code else self._slots.allocate
            self._reading = plan, self.reader.read(plan, range(number, len(plan), self._num_workers), allocate)
        self._expected = None
        self._slots.begin(slot)
        plan, batches = self._reading
        packed = self._slots.pack(self._finisher(plan, next(batches)))
        self._expected = arguments, number + self._num_workers
        return packed


class _Tasks:
    def __init__(self, slots: int) -> None:
        self.slots, self.arguments, self.batches = slots, b"", range(0)

    def __iter__(self) -> Iterator[Task]:
        return ((self.arguments, number, number % self.slots) for number in self.batches)


class Workers:
    def __init__(self, reader: BatchReader, finisher: Finisher, options: Options, init: Function | None) -> None:
        depth = options.prefetch_factor or 2
        # PyTorch hands out the next task before it returns a result, so one slot more is in use than it prefetches.
        self._slots = Slots(depth * options.num_workers + 1)
        self._reader, self._tasks = reader, _Tasks(self._slots.count)
        self._iterator: Iterator[bytes] | None = None
        self._loader = DataLoader(
            _Work(reader, finisher, self._slots, options.num_workers, init),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=bytes,
            num_workers=options.num_workers,
            prefetch_factor=depth,
            persistent_workers=options.persistent_workers,
            multiprocessing_context=options.multiprocessing_context,
            worker_init_fn=_start_worker,
            timeout=options.timeout,
            # Without a generator of its own, a DataLoader draws the workers' seed from the global one.
            generator=torch.Generator(),
        )

    def read(self, plan: Plan, batches: range, allocate: Allocate) -> Generator[Finished, None, None]:
        assert isinstance(plan, TrainingPlan | EvaluationPlan)
        values = (plan.state, plan.layout) if isinstance(plan, TrainingPlan) else (plan.layout,)
        self._tasks.arguments, self._tasks.batches = pickle.dumps((type(plan), values)), batches
        self._loader.generator.manual_seed(int(plan.draw(np.array(batches[:1])).batch_keys[0]))
        # Later epochs of persistent workers fork nothing, and counting frozen objects takes milliseconds.
        with _garbage_frozen() if self._iterator is None else nullcontext():
            self._iterator = iter(self._loader)
        for number in batches:
            try:
                packed = next(self._iterator)
            except RuntimeError as error:
                located = self._reader.locate(plan, np.array([number]))
                first = self._reader.lanes.describe(int(located.sources[0]), int(located.rows[0]))
                raise LatentsError(
                    f"No worker delivered the batch that starts with {first}: {error}",
                    "Run with num_workers=0 to see the cause, and check the memory and the timeout.",
                ) from None
            yield self._slots.unpack(number % self._slots.count, packed, allocate)

    def close(self) -> None:
        # Dropping the iterator stops the workers too, but a traceback may still refer to it.
        getattr(self._iterator, "_shutdown_workers", lambda: None)()
        self._iterator = None
        self._slots.close()


@contextmanager
def _garbage_frozen() -> Iterator[None]:
    """Keep a forked worker from collecting its parent's garbage: a CUDA tensor in it would abort the worker."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:  # `unfreeze` would also undo the user's own freeze
            gc.unfreeze()


def _start_worker(worker_id: int) -> None:
    info: Any = get_worker_info()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if info.dataset.init:
        info.dataset.init(worker_id)
    for reader in info.dataset.reader.lanes.readers:
        for files in reader.source.table.file_sets():
            files.map_local(_FILES_MAPPED_AT_START)


def _exit_with_parent() -> None:
    """PyTorch looks for a dead parent only between tasks, and under forkserver it watches the wrong process."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
