"""What runs in a worker process."""

import multiprocessing
import os
import pickle
import threading
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Dataset, get_worker_info

from lightning_latents.loading.frameworks.internals import show_as_workers_dataset
from lightning_latents.loading.locating import Located, Locator
from lightning_latents.loading.options import Function
from lightning_latents.loading.shards import CachedShards
from lightning_latents.loading.user_code.finisher import Finisher
from lightning_latents.loading.workers.slots import Slots

_FILES_MAPPED_AT_START = 64


class Task(NamedTuple):
    """One batch for a worker to read."""

    run: int  # counts the runs of the pipeline, since a persistent worker serves many
    plan_factory: bytes  # pickled, so that a worker unpickles it only once in a run
    batch: int
    stop: int  # the batches before this one may be located along with it
    slot: int


class Worker(Dataset[bytes]):
    """Locates, copies and finishes the batch of each task. To PyTorch it is a dataset, whose indices are tasks."""

    def __init__(
        self,
        locator: Locator,
        finisher: Finisher,
        shards: CachedShards,
        slots: Slots,
        num_workers: int,
        init: Function | None,
    ) -> None:
        self._locator = locator
        self._finisher = finisher
        self._shards = shards
        self._slots = slots
        self._num_workers = num_workers
        self._init = init
        self._run = 0
        self._located: Located | None = None

    def __getitem__(self, task: Task) -> bytes:
        located = self._locate(task)
        index = located.batches.index(task.batch)
        self._slots.begin(task.slot)
        # The user's code may keep what it sees, so that must not lie in a slot.
        allocate = None if self._finisher.runs_user_code else self._slots.allocate
        batch = located.copy(index, allocate)
        return self._slots.pack(self._finisher(located, index, batch))

    def start(self, worker_id: int) -> None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        datasets = self._locator.lanes.datasets
        if datasets:
            show_as_workers_dataset(datasets[0] if len(datasets) == 1 else ConcatDataset(datasets))
        if self._init:
            self._init(worker_id)
        for files in self._locator.lanes.file_sets():
            files.map_local(_FILES_MAPPED_AT_START)

    def _locate(self, task: Task) -> Located:
        """The chunk that holds the task's batch. PyTorch deals a worker every `num_workers`-th batch."""
        last = self._located if task.run == self._run else None
        if last is not None and task.batch in last.batches:
            return last
        if last is None:
            plan = pickle.loads(task.plan_factory)(self._locator.lanes.recipe)
            count = 1
        else:
            plan = last.plan
            count = self._locator.next_count(last)
        own_batches = range(task.batch, task.stop, self._num_workers)
        self._located = self._locator.locate(plan, own_batches[:count], self._shards.unmap_unless_needed)
        self._run = task.run
        return self._located


def start_worker(worker_id: int) -> None:
    """The `worker_init_fn`. It finds the `Worker` that this process has got a copy of."""
    info: Any = get_worker_info()
    info.dataset.start(worker_id)


def _exit_with_parent() -> None:
    """PyTorch looks for a dead parent only between tasks, and under forkserver it watches the wrong process."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
