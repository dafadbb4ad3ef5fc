"""All that the pipeline knows of the cache."""

import sys
import threading
from contextlib import suppress

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.loading.shards.cached import CachedShards, Visits
from lightning_latents.loading.shards.downloads import Downloads
from lightning_latents.loading.shards.room import check_room, ranks_of_node, window_bytes
from lightning_latents.order.plans.plan import Plan
from lightning_latents.storage.cache.leases import Lease

# Of the cache's room, what a node's ranks lease if that is more than their windows. Validation may need the rest.
_LEASED_SHARE = 1 / 8
_MOST_ROWS = 65_536  # in one call of `acquire`


class ShardPrefetcher:
    """Follows one trip through a plan: it downloads the coming shards, and leases those that are being read.

        with ShardPrefetcher(shards, plan, batches, ranks_per_node) as prefetcher:
            count = prefetcher.acquire(batches)
            for batch in batches[:count]:
                ...  # locate and copy its rows
                prefetcher.release(batch)

    One thread may acquire while another releases. With local sources it does nothing, and starts no thread.
    """

    def __init__(self, shards: CachedShards, plan: Plan, batches: range, ranks_per_node: int) -> None:
        self._shards = shards
        self._plan = plan
        self._batches = batches
        self._node = ranks_of_node(plan, ranks_per_node)
        self._downloads: Downloads | None = None
        self._leases: dict[int, list[Lease]] = {}
        self._needed_until = np.full(len(shards.sizes), -1)  # for a leased shard, the last batch that reads it
        self._next_batch = batches.start  # the first batch that is not released
        self._wake_at = sys.maxsize  # the `_next_batch` that `acquire` waits for
        self._changed = threading.Condition()
        self._is_stopped = False
        self._is_closed = False

    def __enter__(self) -> "ShardPrefetcher":
        """An error if the cache is too small for the plan."""
        if self._shards:
            check_room(self._shards, self._plan, self._node)
            self._window = window_bytes(self._shards, self._plan)
            share = int(self._shards.room() * _LEASED_SHARE) // len(self._node)
            self._budget = max(self._window, share)  # the bytes to lease at a time
            self._all_fit = self._shards.fit()
            self._is_ample = self._shards.total_size <= share
            # A plan remembers its last pass, so each thread needs its own.
            self._downloads = Downloads(self._shards, self._plan.copy(), self._batches, self._window)
            self._plan = self._plan.copy()
        return self

    def __exit__(self, *_: object) -> None:
        """Shards that all fit stay mapped for the next epoch, under leases that the cache can recall."""
        if self._downloads is None:
            return
        self.stop()
        self._is_closed = True
        self._end_leases(before=sys.maxsize)
        if not self._all_fit:
            self._shards.unmap_all_but(np.zeros(0, np.int64))

    def stop(self) -> None:
        """Start no more downloads, and make `acquire` fail, also one that is waiting. The leases stay."""
        if self._downloads is None:
            return
        self._downloads.stop()
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    @property
    def has_all(self) -> bool:
        """Whether every shard is mapped, in a cache with room to spare. Then any batch can be located at no cost."""
        if self._downloads is None:
            return True
        return self._is_ample and bool(self._shards.are_mapped()[self._shards.used].all())

    def acquire(self, batches: range, wait: bool = True) -> int:
        """Lease the shards of the first of these batches, at least one, and return for how many.

        If the cache has no room for them beside those of earlier batches, it waits for their `release`. A thread that
        has yet to release those itself must not `wait`.
        """
        if self._downloads is None:
            return len(batches)
        if self.has_all or (self._is_ample and self._downloads.has_all):
            self._lease(self._shards.used, self._batches.stop)
            return len(batches)

        batches = batches[: max(_MOST_ROWS // self._plan.largest_batch, 1)]
        visits = self._shards.visits(self._plan, batches)
        count = self._batches_within_budget(visits, len(batches))
        is_taken = visits.firsts < count
        shards = visits.shards[is_taken]
        if wait:
            self._wait_for_room(shards)
        self._lease(shards, batches.start + np.minimum(visits.lasts[is_taken], count - 1))
        self._end_leases(before=self._next_batch)
        if not self._all_fit:
            self._shards.unmap_all_but(np.flatnonzero(self._needed_until >= 0))
        return count

    def release(self, batch: int) -> None:
        """All batches up to this one are copied. Their leases end at the next `acquire`, unless it needs them again."""
        if self._downloads is None:
            return
        self._next_batch = batch + 1
        self._downloads.advance(self._next_batch)
        if self._next_batch >= self._wake_at:
            with self._changed:
                self._changed.notify_all()

    def _batches_within_budget(self, visits: Visits, most: int) -> int:
        """Locating waits for all of its shards, so it also takes no more than a window of those that are not mapped."""
        order = np.argsort(visits.firsts, kind="stable")
        shards = visits.shards[order]
        sizes = self._shards.sizes[shards]
        unmapped_sizes = sizes * ~self._shards.are_mapped()[shards]
        is_beyond = (np.cumsum(sizes) > self._budget) | (np.cumsum(unmapped_sizes) > self._window)
        return max(int(visits.firsts[order][is_beyond].min(initial=most)), 1)

    def _wait_for_room(self, shards: Ints) -> None:
        """Until these and the shards of the batches under way are within the budget, or no others are under way."""
        with self._changed:
            while not self._is_stopped:
                is_other = self._needed_until >= self._next_batch
                is_other[shards] = False
                size = self._shards.sizes[is_other].sum() + self._shards.sizes[shards].sum()
                if size <= self._budget or not is_other.any():
                    break
                self._wake_at = int(self._needed_until[is_other].min()) + 1
                if self._next_batch < self._wake_at:
                    self._changed.wait()
            self._wake_at = sys.maxsize

    def _lease(self, shards: Ints, until: Ints | int) -> None:
        """Hold these shards until the release of the given batch."""
        for shard in shards[self._needed_until[shards] < 0].tolist():
            with suppress(LatentsError):  # locating meets it again, if that file is read at all
                self._leases[shard] = [file.lease() for file in self._shards.files(shard)]
        self._needed_until[shards] = until
        if self._is_closed:  # by another thread, which may have missed these
            self._end_leases(before=sys.maxsize)
        if self._is_stopped:
            raise LatentsError("This iterator was closed while it was reading. Call iter() on the loader again.")

    def _end_leases(self, before: int) -> None:
        """Those of the shards whose last batch comes before this one."""
        shards = np.flatnonzero((self._needed_until >= 0) & (self._needed_until < before))
        self._needed_until[shards] = -1
        for shard in shards.tolist():
            for lease in self._leases.pop(shard, []):
                lease.release()
