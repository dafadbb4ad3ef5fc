"""When a loader will need each shard."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from lightning_latents.loading.shards.cached import CachedShards
from lightning_latents.order.plans.plan import Plan

PLANNED_ROWS = 16_384  # at a time


@dataclass(slots=True)
class _Visit:
    """A run of batches that read one shard."""

    first: int
    last: int


class ShardSchedule:
    """The coming visits to each shard, as far as they are planned: at most to the end of the next epoch.

    Batches are numbered as in this epoch's plan, and on through the next one's. `next_batch` is the first unread one.
    """

    def __init__(self, shards: CachedShards, plan: Plan, batches: range) -> None:
        self._shards = shards
        self._steps = self._plan_in_steps(plan, batches)
        self._visits: dict[int, deque[_Visit]] = {}
        self._planned = batches.start  # the batch up to which the visits are known
        self._batch_rows = 1

    def extend(self) -> bool:
        """Plan some more batches. False if there are none."""
        return next(self._steps, False)

    def rows_ahead(self, next_batch: int) -> int:
        return (self._planned - next_batch) * self._batch_rows

    def distances(self, next_batch: int) -> list[tuple[int, int]]:
        """How many batches lie before each shard's next use, and the shard, nearest first."""
        for shard, visits in list(self._visits.items()):
            while visits and visits[0].last < next_batch:
                visits.popleft()
            if not visits:
                del self._visits[shard]
        return sorted((max(visits[0].first - next_batch, 0), shard) for shard, visits in self._visits.items())

    def next_departure(self) -> int:
        """The batch at which the next shard falls behind."""
        return min((visits[0].last + 1 for visits in self._visits.values()), default=self._planned)

    def _plan_in_steps(self, plan: Plan, batches: range) -> Iterator[bool]:
        yield from self._walk(plan, batches)
        following = plan.following()
        if following is not None:
            yield from self._walk(following, range(len(following)))

    def _walk(self, plan: Plan, batches: range) -> Iterator[bool]:
        count = 1  # so that the first downloads start at once
        last_step = self._planned  # a visit that reaches into it goes on, but none from the epoch before
        while batches:
            step = batches[:count]
            batches = batches[count:]
            found = self._shards.visits(plan, step)
            firsts = (self._planned + found.firsts).tolist()
            lasts = (self._planned + found.lasts).tolist()
            for shard, first, last in zip(found.shards.tolist(), firsts, lasts, strict=True):
                visits = self._visits.setdefault(shard, deque())
                if visits and visits[-1].last >= last_step:
                    visits[-1].last = last
                else:
                    visits.append(_Visit(first, last))
            last_step = self._planned
            self._planned += len(step)
            self._batch_rows = found.rows // len(step)
            count = max(min(8 * count, PLANNED_ROWS // self._batch_rows), 1)
            yield True
