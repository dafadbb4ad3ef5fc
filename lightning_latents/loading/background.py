"""Read without workers: one thread locates the coming rows and requests their pages, and another copies batches."""

import weakref
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch

from lightning_latents.dataset.batch.chunk import Allocate
from lightning_latents.loading.prefetch import Prefetcher
from lightning_latents.loading.reading import BatchReader, Copies, RawBatch
from lightning_latents.order.plan import Plan
from lightning_latents.order.recipe import Layout
from lightning_latents.order.state import State
from lightning_latents.order.training import TrainingPlan
from lightning_latents.storage.cache.shard_cache import when_full

T = TypeVar("T")

_FILES_CHECKED_BETWEEN_EPOCHS = 128  # that is when people replace them


@dataclass(frozen=True)
class _Opening:
    """An epoch's first batches, and all that decides which rows they have."""

    state: State
    layout: Layout
    copies: Copies
    ready: list[RawBatch] = field(default_factory=list)  # the results of the first of them


class BackgroundReader:
    """An epoch's threads also locate the next one's first batches, and copy as many as they may.

    They end with their epoch, so that nothing touches the files, or is caught by a fork, once the last batch is out.
    """

    def __init__(self, reader: BatchReader, depth: int, timeout: float) -> None:
        self._reader, self._depth, self._timeout = reader, depth, timeout
        self._opening: _Opening | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_opening": None}

    def forget(self) -> None:
        self._opening = None

    def read(self, plan: Plan, batches: range, allocate: Allocate | None) -> Generator[RawBatch, None, None]:
        ready, located = self._take_opening(plan, batches)
        batches = batches[len(ready) :]
        # In a cache that has to evict, one chunk's shards may have to make room for the next one's.
        is_tight = bool(self._reader.cached) and self._reader.cached.is_tight()
        following: list[_Opening] = []
        copies = self._copies(plan, batches, allocate, located, None if is_tight else following)
        del located  # or its shards would stay mapped for the whole epoch
        ahead = Prefetcher(
            copies if is_tight else _one_ahead(copies),
            self._depth,
            timeout=self._timeout,
            # A copy in the caller's thread could not be timed out.
            shares=None if is_tight or self._timeout else _makes_plain_tensors,
        )
        left = len(batches)
        try:
            while ready:
                yield ready.pop(0)
            while left:
                batch = next(ahead)
                left -= 1
                yield batch
                del batch
        finally:
            rest = ahead.close()
            if following and not left:
                self._opening = replace(following[0], ready=rest)
                _with_openings[id(self)] = self

    def _take_opening(self, plan: Plan, batches: range) -> tuple[list[RawBatch], Copies | None]:
        opening, self._opening = self._opening, None
        if opening is None or not isinstance(plan, TrainingPlan) or batches.start:
            return [], None
        if (opening.state, opening.layout) != (plan.state, plan.layout):
            return [], None
        return opening.ready, opening.copies.without_first(len(opening.ready))

    def _copies(
        self,
        plan: Plan,
        batches: range,
        allocate: Allocate | None,
        located: Copies | None,
        following: list[_Opening] | None,
    ) -> Generator[Copies, None, None]:
        """The epoch's batches, of which the first are `located`. Then the next one's opening, added to `following`."""
        for reader in self._reader.lanes.readers:
            for files in reader.source.table.file_sets():
                files.check_some(_FILES_CHECKED_BETWEEN_EPOCHS)
        longest = len(located or ())
        if located:
            yield located
        del located
        for copies in self._reader.copies(plan, batches[longest:], allocate, max(2 * longest, 1)):
            longest = max(longest, len(copies))
            yield copies
            del copies
        # A download would hold up the end of this epoch.
        if following is not None and isinstance(plan, TrainingPlan) and self._reader.cached.are_all_mapped():
            plan = plan.following()
            count = max(min(longest // 2, len(plan) // 8), 1)  # little is wasted if that epoch never comes
            for copies in self._reader.copies(plan, range(count), allocate, count):
                following.append(_Opening(plan.state, plan.layout, copies))
                yield copies
                return


_with_openings: weakref.WeakValueDictionary[int, BackgroundReader] = weakref.WeakValueDictionary()


def _forget_openings() -> None:
    """Located rows keep their shards mapped, and so in the cache."""
    for reference in _with_openings.valuerefs():
        if reader := reference():
            reader.forget()


when_full.append(_forget_openings)


def _makes_plain_tensors() -> bool:
    """Inference mode and a default device hold for one thread. A batch must not depend on which thread copied it."""
    return not torch.is_inference_mode_enabled() and not torch.overrides.has_torch_function((None,))


def _one_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    def groups() -> Generator[Iterable[Callable[[], T]], None, None]:
        with closing(items):
            yield from ([partial(_same, item)] for item in items)

    with closing(Prefetcher(groups(), 1)) as ahead:
        while (item := next(ahead, None)) is not None:
            yield item


def _same(item: T) -> T:
    return item
