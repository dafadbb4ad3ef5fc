"""Fetch shards before a rank needs them, and tell the node's cache when it will need the others.

It only ever saves time. A reader that finds a shard missing fetches it, and reports what goes wrong.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import TypeVar

import numpy as np

from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import LatentsError
from lightning_latents.loading.cached_shards import CachedShards
from lightning_latents.order.plan import Plan
from lightning_latents.order.training import TrainingPlan
from lightning_latents.storage.cache.shard_cache import Entry, ShardCache, Wishes
from lightning_latents.storage.cache.shelf import NoRoom

T = TypeVar("T")

_DOWNLOADS = 4
_PLANNED_ROWS = 16_384  # at a time
_MOST_ROWS_AHEAD = 2**25  # to find the next window
_MOST_ROWS_AHEAD_TO_EVICT = 2**21  # to find which of the cached shards are needed again
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 1.0


def fetching_ahead(
    lanes: Lanes, shards: CachedShards, plan: Plan, batches: range, items: Generator[T, None, None]
) -> Generator[T, None, None]:
    """Pass on one item for each of the plan's `batches`, while the shards of the next ones are fetched."""
    shards.check_room(plan)
    is_tight = shards.is_tight()
    fetcher = _Fetcher(shards, _Schedule(lanes, shards, plan, batches), shards.window(plan), is_tight)
    try:
        with closing(items):
            for item in items:
                fetcher.advance()
                yield item
    finally:
        fetcher.stop()
        if is_tight or not isinstance(plan, TrainingPlan):
            shards.release([])


class _Schedule:
    """When each shard is read, in batches from the start of this iteration, up to the end of the next epoch."""

    def __init__(self, lanes: Lanes, shards: CachedShards, plan: Plan, batches: range) -> None:
        self._lanes, self._shards = lanes, shards
        self._steps = self._plan_in_steps(plan, batches)
        self._visits: dict[int, deque[list[int]]] = {}  # the first and last batch of each
        self._planned = self._previous = 0  # the end and the start of the last step
        self._batch_rows = 1

    def extend(self) -> bool:
        return next(self._steps, False)

    def rows_ahead(self, position: int) -> int:
        return (self._planned - position) * self._batch_rows

    def distances(self, position: int) -> list[tuple[int, int]]:
        """How many batches lie before each shard's next use, and the shard, nearest first."""
        for shard, visits in list(self._visits.items()):
            while visits and visits[0][1] < position:
                visits.popleft()
            if not visits:
                del self._visits[shard]
        return sorted((max(visits[0][0] - position, 0), shard) for shard, visits in self._visits.items())

    def next_departure(self) -> int:
        """The position at which the next shard falls behind."""
        return min((visits[0][1] + 1 for visits in self._visits.values()), default=self._planned)

    def _plan_in_steps(self, plan: Plan, batches: range) -> Iterator[bool]:
        if not isinstance(plan, TrainingPlan):
            yield from self._walk(plan, batches)
            return
        # A plan remembers its last pass, so the reader's is not shared.
        yield from self._walk(TrainingPlan(self._lanes.recipe, plan.state, plan.layout), batches)
        following = plan.following()
        yield from self._walk(following, range(len(following)))

    def _walk(self, plan: Plan, batches: range) -> Iterator[bool]:
        count = 1  # so that the first downloads start at once
        self._previous = self._planned  # no visit goes on from the epoch before
        while batches:
            numbers, batches = batches[:count], batches[count:]
            draws = plan.draw(np.arange(numbers.start, numbers.stop))
            found = self._shards.visits(*self._lanes.stored_rows(draws.lanes, draws.indices), draws.bounds)
            for shard, first, last in zip(*(column.tolist() for column in found), strict=True):
                visits = self._visits.setdefault(shard, deque())
                if visits and visits[-1][1] >= self._previous:
                    visits[-1][1] = self._planned + last
                else:
                    visits.append([self._planned + first, self._planned + last])
            self._previous, self._planned = self._planned, self._planned + len(numbers)
            self._batch_rows = len(draws.lanes) // len(numbers)
            count = max(min(8 * count, _PLANNED_ROWS // self._batch_rows), 1)
            yield True


class _Fetcher:
    """One thread keeps a queue of the nearest shards that are missing, and a few others download them."""

    def __init__(self, shards: CachedShards, schedule: _Schedule, window: int, is_tight: bool) -> None:
        self._shards, self._schedule, self._is_tight = shards, schedule, is_tight
        self._depth = max(2 * window, _DOWNLOADS * int(shards.sizes.max()))
        self._horizon = max(self._depth, shards.room() if is_tight else 0)
        self._position, self._wake_at = 0, 1
        self._is_stopped = False
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._queue: deque[tuple[int, int]] = deque()
        self._downloaders = 0
        self._failed: set[int] = set()
        self._entries: dict[int, list[Entry]] = {}
        self._stored: set[int] = set()  # seen in a cache that has room for all
        threading.Thread(target=self._run, name="lightning-latents-planner", daemon=True).start()

    def advance(self) -> None:
        self._position += 1
        if self._position >= self._wake_at:
            self._wake_at = 2**62
            self._wake.set()

    def stop(self) -> None:
        """Downloads that are under way go on. They are mostly for the next epoch."""
        self._is_stopped = True
        self._wake.set()

    def _run(self) -> None:
        wishes: dict[ShardCache, Wishes] = {}
        if not self._is_tight and all(map(self._is_stored, self._shards.used.tolist())):
            return
        try:
            while not self._is_stopped and len(self._stored) < len(self._shards.used):
                self._wake.clear()
                position = self._position
                distances = self._schedule.distances(position)
                self._publish(distances, wishes)
                self._enqueue(distances, position)
                if self._look_further(distances, position):
                    continue
                self._wake_at = self._schedule.next_departure() if position else 1
                if self._position < self._wake_at:
                    self._wake.wait(_LONGEST_PAUSE)  # others may make room meanwhile
                time.sleep(_SHORTEST_PAUSE)
        finally:
            for published in wishes.values():
                published.withdraw()

    def _look_further(self, distances: list[tuple[int, int]], position: int) -> bool:
        """The more is planned, the less urgent the rest, so each call plans a quarter more."""
        known, rows = self._shards.sizes[[shard for _, shard in distances]].sum(), self._schedule.rows_ahead(position)
        if known > self._horizon or rows > (_MOST_ROWS_AHEAD_TO_EVICT if known > self._depth else _MOST_ROWS_AHEAD):
            return False
        if len(distances) == len(self._shards.used) and rows > _PLANNED_ROWS:
            return False
        extended = False
        while not self._is_stopped and self._schedule.extend():
            extended = True
            if self._schedule.rows_ahead(position) > max(rows, 0) * 1.25:
                break
        return extended

    def _publish(self, distances: list[tuple[int, int]], wishes: dict[ShardCache, Wishes]) -> None:
        by_cache: dict[ShardCache, dict[str, int]] = {cache: {} for cache in wishes}
        for distance, shard in distances:
            for entry in self._entries_of(shard):
                by_cache.setdefault(entry.cache, {})[entry.name] = distance
        for cache, names in by_cache.items():
            wishes.setdefault(cache, Wishes(cache)).publish(names)

    def _entries_of(self, shard: int) -> list[Entry]:
        if shard not in self._entries:
            self._entries[shard] = []
            with suppress(LatentsError):
                self._entries[shard] = self._shards.entries(shard)
        return self._entries[shard]

    def _is_stored(self, shard: int) -> bool:
        return all(entry.stored_size() is not None for entry in self._entries_of(shard))

    def _enqueue(self, distances: list[tuple[int, int]], position: int) -> None:
        queue, ahead = [], 0
        for distance, shard in distances:
            ahead += int(self._shards.sizes[shard])
            # Until the first batch is out, nothing competes with its shards for the network.
            if distance and (ahead > self._depth or not position):
                break
            if not self._is_stored(shard):
                queue.append((distance, shard))
            elif not self._is_tight:
                self._stored.add(shard)
        with self._lock:
            self._queue = deque(queue)
            for _ in range(min(len(queue), _DOWNLOADS - self._downloaders)):
                self._downloaders += 1
                threading.Thread(target=self._download, name="lightning-latents-fetcher", daemon=True).start()

    def _download(self) -> None:
        while True:
            with self._lock:
                if self._is_stopped or not self._queue:
                    self._downloaders -= 1
                    return
                distance, shard = self._queue.popleft()
            if shard in self._failed:
                continue
            try:
                for entry in self._entries_of(shard):
                    entry.fetch_ahead(distance)
            except NoRoom:
                with self._lock:
                    self._queue.clear()
            except LatentsError:
                self._failed.add(shard)
