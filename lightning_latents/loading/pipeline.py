"""The way of a batch: plan, locate, copy, the user's code, the device."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_latents.dataset.batch.tensors import Allocate
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.loading.delivery import Delivery, OnSkips
from lightning_latents.loading.locating import Located, Locator
from lightning_latents.loading.memory import PinnedMemory, Recycler, needs_recycler, raise_malloc_threshold
from lightning_latents.loading.options import Function, Options
from lightning_latents.loading.prefetch import Prefetch
from lightning_latents.loading.shards import CachedShards, ShardPrefetcher
from lightning_latents.loading.threads import Copied, Threads
from lightning_latents.loading.user_code.finisher import Finished, Finisher
from lightning_latents.loading.workers.pool import Workers
from lightning_latents.order.plans.plan import Plan

_FILES_CHECKED_BETWEEN_EPOCHS = 128  # that is when people replace them
_BATCHES_OF_THE_CALLER = 2  # it holds the last one until it has the next


@dataclass
class _HeadStart:
    """The first chunk of an epoch, which the threads of the epoch before have located and begun to copy."""

    located: Located | None = None
    copied: list[Copied] = field(default_factory=list)

    def fits(self, plan: Plan, batches: range) -> bool:
        return self.located is not None and self.located.plan == plan and batches.start == 0


class Pipeline:
    """Turns the batch numbers of a plan into batches. It does not know where its loader stands.

    Between runs it keeps only what saves time: the next epoch's head start, spare memory, and persistent workers.
    """

    def __init__(self, lanes: Lanes, options: Options, training: bool) -> None:
        self._lanes = lanes
        self._options = options
        self._training = training
        self._cached_shards = CachedShards(lanes)
        self._locator = Locator(lanes, options, training)
        self._finisher = Finisher(self._locator, options)
        self._head_start = _HeadStart()
        self._recycler = Recycler()
        self._idle_workers: Workers | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_head_start": _HeadStart(), "_recycler": Recycler(), "_idle_workers": None}

    def run(
        self,
        plan: Plan,
        batches: range,
        *,
        device: torch.device | None,
        ranks_per_node: int,
        epoch_rows: int,
        worker_init_fn: Function | None,
        on_skips: OnSkips | None = None,
    ) -> Generator[Any, None, None]:
        """Yield these batches of the plan. This rank reads about `epoch_rows` rows or packs in a whole epoch.

        `on_skips` is told of a batch's skipped rows just before that comes, and takes the place of `max_skipped`.
        """
        prefetcher = ShardPrefetcher(self._cached_shards, plan, batches, ranks_per_node)
        deliver = Delivery(self._lanes, self._options, self._training, device, epoch_rows, on_skips)
        pinned = PinnedMemory(device) if deliver.pins else None
        if self._options.num_workers:
            finished = self._in_workers(plan, batches, prefetcher, pinned, worker_init_fn)
        else:
            finished = self._in_threads(plan, batches, prefetcher, pinned)

        # The leases end last, when nothing reads any more.
        with prefetcher, closing(finished):
            try:
                for number in batches[:-1]:
                    batch = deliver(next(finished))
                    prefetcher.release(number)
                    yield batch
                batch = deliver(next(finished))
            finally:
                prefetcher.stop()  # a thread may be waiting for it
        # Lightning never asks for a batch beyond the last, so everything has ended before that is handed out.
        deliver.report_skips()
        yield batch

    def close(self) -> None:
        """Let go of what was kept for the next run."""
        self._head_start = _HeadStart()
        self._recycler = Recycler()
        if self._idle_workers:
            self._idle_workers.close()
            self._idle_workers = None

    def _in_threads(
        self, plan: Plan, batches: range, prefetcher: ShardPrefetcher, pinned: PinnedMemory | None
    ) -> Generator[Finished, None, None]:
        """One thread locates and another copies. The user's code runs in the caller's thread."""
        next_head_start = _HeadStart()
        threads = self._start_threads(plan, batches, prefetcher, pinned, next_head_start)
        try:
            for _ in batches:
                yield self._finisher(*threads.take())
        finally:
            next_head_start.copied = threads.close()
            if threads.taken == len(batches):
                self._head_start = next_head_start

    def _start_threads(
        self,
        plan: Plan,
        batches: range,
        prefetcher: ShardPrefetcher,
        pinned: PinnedMemory | None,
        next_head_start: _HeadStart,
    ) -> Threads:
        allocate: Allocate | None = None
        batch_bytes = plan.largest_batch * self._lanes.item_bytes
        prefetch = Prefetch.suited_to(batch_bytes, self._lanes.field_count, self._options.prefetch_factor)
        if pinned and not self._finisher.works_on_rows:
            allocate = pinned
        elif needs_recycler(batch_bytes):
            allocate = self._recycler
        raise_malloc_threshold((prefetch.depth + _BATCHES_OF_THE_CALLER) * batch_bytes + self._locator.chunk_bytes)

        # Between runs the cache may have taken the head start's shards back.
        is_usable = self._head_start.fits(plan, batches) and prefetcher.has_all
        head_start = self._head_start if is_usable else _HeadStart()
        self._head_start = _HeadStart()
        chunks = self._locate(plan, batches, prefetcher, head_start.located, next_head_start)
        return Threads(chunks, head_start.copied, allocate, prefetch, self._options.timeout)

    def _locate(
        self,
        plan: Plan,
        batches: range,
        prefetcher: ShardPrefetcher,
        located: Located | None,
        next_head_start: _HeadStart,
    ) -> Generator[Located, None, None]:
        """Locate the batches, chunk by chunk, and then the next epoch's head start. The first chunk may be given."""
        for files in self._lanes.file_sets():
            files.check_anew(_FILES_CHECKED_BETWEEN_EPOCHS)

        longest = 0
        if located is not None:
            yield located
            longest = len(located)
            batches = batches[longest:]
        count = max(2 * longest, 1)  # a first chunk is small, so that the first batch comes soon
        while batches:
            # The next epoch's head start is located while the last chunk is copied, so that one must not be short.
            if count < len(batches) < 2 * count:
                count = len(batches) // 2
            count = prefetcher.acquire(batches[:count])
            located = self._locator.locate(plan, batches[:count])
            yield located
            longest = max(longest, count)
            batches = batches[count:]
            count = self._locator.next_count(located)

        following = plan.following()
        if following and prefetcher.has_all:  # a download would hold up the end of this epoch
            count = max(min(longest // 2, len(following) // 8), 1)  # little is wasted if that epoch never comes
            next_head_start.located = self._locator.locate(following, range(count))
            yield next_head_start.located

    def _in_workers(
        self,
        plan: Plan,
        batches: range,
        prefetcher: ShardPrefetcher,
        pinned: PinnedMemory | None,
        worker_init_fn: Function | None,
    ) -> Generator[Finished, None, None]:
        """Each worker locates and copies its own batches, and runs the user's code on them."""
        workers = self._idle_workers
        if workers is None:
            workers = Workers(self._locator, self._finisher, self._cached_shards, self._options, worker_init_fn)
        self._idle_workers = None
        try:
            yield from workers.read(plan, batches, prefetcher, pinned or self._recycler)
        except GeneratorExit:  # the run has ended without a fault of the workers
            if self._options.persistent_workers and self._idle_workers is None:
                self._idle_workers = workers
            raise
        finally:
            if self._idle_workers is not workers:
                workers.close()
