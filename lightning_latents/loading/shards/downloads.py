"""Fetch shards before a rank needs them, and tell the node's cache when it will need the others.

It only ever saves time. A reader that finds a shard missing fetches it, and reports what goes wrong.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from lightning_latents.errors import LatentsError
from lightning_latents.loading.shards.cached import CachedShards
from lightning_latents.loading.shards.schedule import PLANNED_ROWS, ShardSchedule
from lightning_latents.order.plans.plan import Plan
from lightning_latents.storage.cache.folder import SHARDS, CacheFolder, NoRoom
from lightning_latents.storage.cache.shard import CachedShard
from lightning_latents.storage.files.versions import Outdated

_DOWNLOADS = 4
_MOST_ROWS_AHEAD = 2**25  # to find the next window
_MOST_ROWS_AHEAD_TO_EVICT = 2**21  # to find which of the cached shards are needed again
_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 1.0
_SHARDS_CHECKED_A_SECOND = 1000  # while all are in the cache

Distances = list[tuple[int, int]]  # in how many batches a shard is needed, and the shard
Publish = Callable[[Mapping[str, int]], None]


class Downloads:
    """One thread keeps a queue of the nearest shards that are missing, and up to four others download them."""

    def __init__(self, shards: CachedShards, plan: Plan, batches: range, window: int) -> None:
        self.has_all = False  # whether all shards were in the cache when it last looked
        self._shards = shards
        self._plan = plan
        self._batches = batches
        self._all_fit = shards.fit()
        self._depth = max(2 * window, _DOWNLOADS * int(shards.sizes.max()))  # the bytes to fetch ahead
        self._horizon = self._depth if self._all_fit else max(self._depth, shards.room())  # the bytes to plan ahead
        self._next_batch = batches.start
        self._wake_at = batches.start + 1
        self._wake = threading.Event()
        self._is_stopped = False
        self._files: dict[int, list[CachedShard]] = {}
        self._unseen: deque[int] = deque()  # see `_look_for_all`
        self._failed: set[int] = set()
        self._lock = threading.Lock()  # for the next two
        self._queue: deque[tuple[int, int]] = deque()
        self._downloaders = 0
        threading.Thread(target=self._run, name="lightning-latents-planner", daemon=True).start()

    def advance(self, next_batch: int) -> None:
        """All batches before `next_batch` are read."""
        self._next_batch = next_batch
        if next_batch >= self._wake_at:
            self._wake_at = sys.maxsize
            self._wake.set()

    def stop(self) -> None:
        """Downloads that are under way go on. They are mostly for the next epoch."""
        self._is_stopped = True
        self._wake.set()

    def _run(self) -> None:
        while not self._is_stopped:
            if not self._look_for_all():
                self._follow_plan()
            # Another loader may yet evict some.
            self._wake_at = sys.maxsize
            self._wake.clear()
            if not self._is_stopped:
                self._wake.wait(max(_LONGEST_PAUSE, len(self._shards.used) / _SHARDS_CHECKED_A_SECOND))

    def _look_for_all(self) -> bool:
        """Whether all shards are in the cache. A call goes on from the shard that the last one found missing."""
        if not self._all_fit:
            return False
        if not self._unseen:
            self._unseen.extend(self._shards.used.tolist())
        while self._unseen and not self._is_stopped and self._is_stored(self._unseen[0]):
            self._unseen.popleft()
        self.has_all = not self._unseen
        return self.has_all

    def _follow_plan(self) -> None:
        schedule = ShardSchedule(self._shards, self._plan, range(self._next_batch, self._batches.stop))
        folders = {source.cache.folder(SHARDS) for source in self._shards.sources.values()}
        with ExitStack() as stack:
            publishers = {folder: stack.enter_context(folder.leases.schedule()) for folder in folders}
            while not self._is_stopped and not self._look_for_all():
                self._wake.clear()
                next_batch = self._next_batch
                distances = schedule.distances(next_batch)
                has_begun = next_batch > self._batches.start
                self._publish(distances, publishers)
                self._enqueue(distances, has_begun)
                if self._look_further(schedule, distances, next_batch):
                    continue
                self._wake_at = schedule.next_departure() if has_begun else next_batch + 1
                if self._next_batch < self._wake_at and not self._is_stopped:
                    self._wake.wait(_LONGEST_PAUSE)  # others may make room meanwhile
                time.sleep(_SHORTEST_PAUSE)

    def _look_further(self, schedule: ShardSchedule, distances: Distances, next_batch: int) -> bool:
        """Plan more, if that is of use. The more is planned, the less urgent the rest, so a call adds a quarter."""
        known_bytes = self._shards.sizes[[shard for _, shard in distances]].sum()
        known_rows = schedule.rows_ahead(next_batch)
        most_rows = _MOST_ROWS_AHEAD_TO_EVICT if known_bytes > self._depth else _MOST_ROWS_AHEAD
        if known_bytes > self._horizon or known_rows > most_rows:
            return False
        if len(distances) == len(self._shards.used) and known_rows > PLANNED_ROWS:
            return False
        is_extended = False
        while not self._is_stopped and schedule.extend():
            is_extended = True
            if schedule.rows_ahead(next_batch) > max(known_rows, 0) * 1.25:
                break
        return is_extended

    def _publish(self, distances: Distances, publishers: Mapping[CacheFolder, Publish]) -> None:
        by_folder: dict[CacheFolder, dict[str, int]] = {folder: {} for folder in publishers}
        for distance, shard in distances:
            for file in self._files_of(shard):
                by_folder[file.folder][file.name] = distance
        for folder, names in by_folder.items():
            publishers[folder](names)

    def _files_of(self, shard: int) -> list[CachedShard]:
        files = self._files.get(shard)
        if files is None:
            files = []
            with suppress(LatentsError):
                files = self._shards.files(shard)
            self._files[shard] = files
        return files

    def _is_stored(self, shard: int) -> bool:
        return all(file.is_stored for file in self._files_of(shard))

    def _enqueue(self, distances: Distances, has_begun: bool) -> None:
        queue: deque[tuple[int, int]] = deque()
        bytes_ahead = 0
        for distance, shard in distances:
            bytes_ahead += int(self._shards.sizes[shard])
            # Until the first batch is out, nothing competes with its shards for the network.
            if distance and (bytes_ahead > self._depth or not has_begun):
                break
            if shard not in self._failed and not self._is_stored(shard):
                queue.append((distance, shard))
        with self._lock:
            self._queue = queue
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
                for file in self._files_of(shard):
                    file.prefetch(distance)
            except NoRoom:
                with self._lock:
                    self._queue.clear()
            except Outdated:  # its files now have other names in the cache
                self._files.pop(shard, None)
            except Exception:  # whatever it is, the reader meets it too, and this thread is needed for other shards
                self._failed.add(shard)
