"""Read without workers: one thread locates the coming rows and requests their pages, and another copies batches."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from lightning_latents.dataset.chunk import Allocate
from lightning_latents.loading.prefetch import Prefetcher
from lightning_latents.loading.reading import BatchReader, Copies, RawBatch
from lightning_latents.order.plan import Plan
from lightning_latents.order.recipe import Layout
from lightning_latents.order.state import State
from lightning_latents.order.training import TrainingPlan

T = TypeVar("T")


@dataclass(frozen=True)
class _Opening:
    """An epoch's first batch, and all that decides which rows it has."""

    state: State
    layout: Layout
    batch: RawBatch


class BackgroundReader:
    """An epoch's threads also read the next one's first batch. They end with their epoch, so that nothing touches the
    user's files, or is caught by a fork, once the last batch is out.
    """

    def __init__(self, reader: BatchReader, depth: int, timeout: float) -> None:
        self._reader, self._depth, self._timeout = reader, depth, timeout
        self._opening: _Opening | None = None
        self._longest_chunk = 0  # in batches

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_opening": None}

    def forget(self) -> None:
        self._opening = None

    def read(self, plan: Plan, batches: range, allocate: Allocate | None) -> Generator[RawBatch, None, None]:
        ready = self._take_opening(plan, batches)
        batches, following = batches[len(ready) :], list[TrainingPlan]()
        # In a cache that has to evict, one chunk's shards may have to make room for the next one's.
        is_tight = bool(self._reader.cached) and self._reader.cached.is_tight()
        copies = self._copies(plan, batches, allocate, bool(ready), None if is_tight else following)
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
                yield ready.pop()
            while left:
                batch = next(ahead)
                left -= 1
                yield batch
                del batch
        finally:
            rest = ahead.close()
            if rest and not left:
                self._opening = _Opening(following[0].state, following[0].layout, rest[0])

    def _take_opening(self, plan: Plan, batches: range) -> list[RawBatch]:
        opening, self._opening = self._opening, None
        if opening is None or not isinstance(plan, TrainingPlan) or batches.start:
            return []
        return [opening.batch] if (opening.state, opening.layout) == (plan.state, plan.layout) else []

    def _copies(
        self,
        plan: Plan,
        batches: range,
        allocate: Allocate | None,
        has_time: bool,
        following: list[TrainingPlan] | None,
    ) -> Generator[Copies, None, None]:
        """The epoch's batches, then perhaps the next one's first. Its plan is then added to `following`."""
        count = max(self._longest_chunk // 4, 1) if has_time else 1
        self._longest_chunk = 0
        for copies in self._reader.copies(plan, batches, allocate, count):
            self._longest_chunk = max(self._longest_chunk, len(copies))
            yield copies
            del copies
        # A download would hold up the end of this epoch.
        if following is not None and isinstance(plan, TrainingPlan) and self._reader.cached.has_read_all():
            following.append(plan.following())
            yield from self._reader.copies(following[0], range(1), allocate)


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
