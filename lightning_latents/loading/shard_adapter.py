"""All that the pipeline knows of the node's cache."""

import threading
from collections.abc import Generator

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.loading import cached_shards
from lightning_latents.loading.fetch_ahead import fetching_ahead
from lightning_latents.order.plan import Plan

_MOST_ROWS = 32_768


class CachedShards(cached_shards.CachedShards):
    def unmap_unless_needed(self, sources: Ints, rows: Ints) -> None:
        if self and self.is_tight():
            self.release(self.visits(sources, rows, [0, len(rows)])[0].tolist())


class ShardPrefetcher:
    """Fetches the shards of these batches of a plan before they are needed."""

    def __init__(self, shards: CachedShards, plan: Plan, batches: range) -> None:
        self._lanes = shards._lanes
        self._plan = plan
        self._batches = batches
        self._cached = shards
        self._fetching: Generator[int, None, None] | None = None
        self._progress = threading.Condition()
        self._released = batches.start - 1
        self._is_stopped = False
        self.has_all = not self._cached

    def __enter__(self) -> "ShardPrefetcher":
        cached = self._cached
        if cached:
            cached.count_neighbours()
            if cached.is_tight() or not cached.are_all_mapped():
                steps = (step for step in range(len(self._batches) + 1))
                self._fetching = fetching_ahead(self._lanes, cached, self._plan, self._batches, steps)
                next(self._fetching)
        return self

    def __exit__(self, *_: object) -> None:
        with self._progress:
            self._is_stopped = True
            self._progress.notify_all()
        if self._fetching:
            self._fetching.close()

    def acquire(self, batches: range, wait: bool = True) -> int:
        """Wait until the first of these batches can be located. Returns how many can."""
        if self._fetching is None:
            return len(batches)
        is_tight = self._cached.is_tight()
        if is_tight and wait:
            with self._progress:
                self._progress.wait_for(lambda: self._is_stopped or self._released + 1 >= batches.start)
        if self._is_stopped:
            raise LatentsError("The iterator was closed.")
        batches = batches[: max(_MOST_ROWS // self._plan.layout.batch_size, 1)]
        draws = self._plan.draw(np.array(batches))
        sources, rows = self._lanes.stored_rows(draws.lanes, draws.indices)
        return self._cached.hold(sources, rows, draws.bounds, self._cached.window(self._plan), is_tight)

    def release(self, batch: int) -> None:
        """All batches up to this one are copied."""
        if self._fetching is None:
            return
        if batch > self._batches.start:
            next(self._fetching)
        with self._progress:
            self._released = batch
            self._progress.notify_all()
