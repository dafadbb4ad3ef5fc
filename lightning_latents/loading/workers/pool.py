"""The parent's side of the workers. A stock `DataLoader` starts, watches and stops them, and deals out our tasks."""

import gc
import pickle
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_latents.dataset.batch.tensors import Allocate
from lightning_latents.errors import LatentsError
from lightning_latents.loading.frameworks.internals import stop_workers
from lightning_latents.loading.locating import Locator
from lightning_latents.loading.options import Function, Options
from lightning_latents.loading.shards import CachedShards, ShardPrefetcher
from lightning_latents.loading.user_code.finisher import Finished, Finisher
from lightning_latents.loading.workers.slots import Slots
from lightning_latents.loading.workers.worker import Task, Worker, start_worker
from lightning_latents.order.plans.plan import Plan


class Workers:
    """The worker processes of one loader, and the slots through which their batches come back."""

    def __init__(
        self, locator: Locator, finisher: Finisher, shards: CachedShards, options: Options, init: Function | None
    ) -> None:
        self._lanes = locator.lanes
        # PyTorch hands out the next task before it returns a result, so one slot more is in use than it prefetches.
        self._slots = Slots(options.batches_ahead * options.num_workers + 1)
        self._sampler = _TaskSampler()
        self._results: Iterator[bytes] | None = None
        self._runs = 0
        self._loader = DataLoader(
            Worker(locator, finisher, shards, self._slots, options.num_workers, init),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=bytes,
            num_workers=options.num_workers,
            prefetch_factor=options.batches_ahead,
            persistent_workers=options.persistent_workers,
            multiprocessing_context=options.multiprocessing_context,
            worker_init_fn=start_worker,
            timeout=options.timeout,
            # Without a generator of its own, a DataLoader draws the workers' seed from the global one.
            generator=torch.Generator(),
        )

    def read(
        self, plan: Plan, batches: range, prefetcher: ShardPrefetcher, allocate: Allocate
    ) -> Generator[Finished, None, None]:
        """Have the workers read these batches, and copy each out of its slot."""
        self._runs += 1
        self._sampler.tasks = _tasks(self._runs, plan, batches, prefetcher, self._slots.count)
        first_key = plan.draw(np.array(batches[:1])).batch_keys[0]
        self._loader.generator.manual_seed(int(first_key))
        # Later epochs of persistent workers fork nothing, and counting frozen objects takes milliseconds.
        with _garbage_frozen() if self._results is None else nullcontext():
            self._results = iter(self._loader)

        for number in batches:
            try:
                packed = next(self._results)
            except RuntimeError as error:
                raise LatentsError(
                    f"No worker delivered the batch that starts with {self._first_row(plan, number)}: {error}",
                    "Run with num_workers=0 to see the cause, and check the memory and the timeout.",
                ) from None
            yield self._slots.unpack(number % self._slots.count, packed, allocate)

    def close(self) -> None:
        stop_workers(self._results)
        self._results = None
        self._slots.close()

    def _first_row(self, plan: Plan, number: int) -> str:
        draws = plan.draw(np.array([number]))
        sources, rows = self._lanes.stored_rows(draws.lanes, draws.indices)
        return self._lanes.describe(int(sources[0]), int(rows[0]))


class _TaskSampler:
    """A `DataLoader` keeps one sampler for life, so each run puts its tasks here."""

    def __init__(self) -> None:
        self.tasks: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


def _tasks(run: int, plan: Plan, batches: range, prefetcher: ShardPrefetcher, slots: int) -> Iterator[Task]:
    plan_factory = pickle.dumps(plan.factory())
    while batches:
        # This thread also releases the batches, so it cannot wait for that.
        acquired = batches[: prefetcher.acquire(batches, wait=False)]
        for number in acquired:
            yield Task(run, plan_factory, number, acquired.stop, number % slots)
        batches = batches[len(acquired) :]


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
