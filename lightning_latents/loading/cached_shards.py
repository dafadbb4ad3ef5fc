"""The shards of a loader that are read through the node's cache, and how many of them it needs at a time."""

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Table
from lightning_latents.loading.cache_claims import Claim, claimed_bytes
from lightning_latents.order.evaluation import EvaluationPlan
from lightning_latents.order.groups import groups
from lightning_latents.order.plan import Plan
from lightning_latents.order.recipe import Layout
from lightning_latents.order.training import TrainingPlan
from lightning_latents.storage.cache.cache import Cache, sizes_in_cache
from lightning_latents.storage.cache.shard_cache import Entry, ShardCache


@dataclass(frozen=True)
class _Part:
    """One source. Shards of the table that lie in the same files count as one here."""

    table: Table
    cache: ShardCache
    numbers: Ints  # of each of the table's shards, among all of the loader's
    largest: Ints  # the bytes of its 0, 1, 2, ... largest shards that hold selected rows
    shard_rows: float  # a shard's mean share of the sparsest lane
    homes: Ints  # pairs of a shard's number and one of its files
    claim: Claim

    def bytes_of(self, count: int) -> int:
        return int(self.largest[min(count, len(self.largest) - 1)])


class CachedShards:
    """Numbered end to end over the sources. With local sources alone there are none."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._parts: dict[int, _Part] = {}
        self._files: list[tuple[int, tuple[int, ...]]] = []  # each shard's source and the numbers of its files
        self.sizes = np.zeros(0, np.int64)
        self.used = np.zeros(0, np.int64)  # the shards that hold selected rows
        for source, reader in enumerate(lanes.readers):
            if reader.source.table.files.is_cached and reader.source.config.weight != 0:
                self._add(source, reader.source.table, Cache.of(reader.source.config).shards)
        self._demand = int(self.sizes[self.used].sum())

    def __bool__(self) -> bool:
        return bool(self._parts)

    def _add(self, source: int, table: Table, cache: ShardCache) -> None:
        lanes = [lane for lane in self._lanes.recipe.lanes if lane.source == source]
        if not lanes:
            return
        known: dict[tuple[int, ...], int] = {}
        shards = (tuple(table.shard_files(shard)) for shard in range(len(table.shard_rows)))
        numbers = len(self.sizes) + np.array([known.setdefault(files, len(known)) for files in shards])
        file_sizes = sizes_in_cache(table.files.files)
        first = len(self.sizes)
        homes = np.array([(first + place, number) for files, place in known.items() for number in files], np.int64)
        self._files += [(source, files) for files in known]
        self.sizes = np.append(self.sizes, [sum(file_sizes[number] for number in files) for files in known])

        filled = [np.diff(lane.shard_ends, prepend=0) > 0 for lane in lanes]
        used = np.unique(numbers[np.any(filled, axis=0)])
        self.used = np.append(self.used, used)
        shard_rows = min(lane.rows / np.count_nonzero(mask) for lane, mask in zip(lanes, filled, strict=True))
        largest = np.cumsum([0, *np.sort(self.sizes[used])[::-1]])
        ends = table.files.files[0].identity, table.files.files[-1].identity
        claim = Claim(cache.path, ends, self.sizes[first:] * np.isin(first + np.arange(len(known)), used))
        claim.register()
        self._parts[source] = _Part(table, cache, numbers, largest, float(shard_rows), homes.reshape(-1, 2), claim)

    def entries(self, shard: int) -> list[Entry]:
        source, numbers = self._files[shard]
        files = self._parts[source].table.files.files
        return [entry for number in numbers if (entry := files[number].entry())]

    def visits(self, sources: Ints, rows: Ints, bounds: list[int]) -> tuple[Ints, Ints, Ints]:
        """The shards that some batches read, and the first and the last of those batches that read each."""
        shards = np.full(len(rows), -1)
        for source, members in groups(sources):
            if part := self._parts.get(source):
                shards[members] = part.numbers[part.table.split(rows[members])[0]]
        batches = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))[shards >= 0]
        shards = shards[shards >= 0]
        firsts, lasts = np.full(len(self.sizes), len(bounds)), np.full(len(self.sizes), -1)
        np.minimum.at(firsts, shards, batches)
        np.maximum.at(lasts, shards, batches)
        found = np.flatnonzero(lasts >= 0)
        return found, firsts[found], lasts[found]

    def window(self, plan: Plan) -> int:
        """The bytes of the shards that this rank reads side by side."""
        layout = _layout(plan)
        ranks = range(layout.rank, layout.rank + 1)
        return sum(part.bytes_of(self._window_shards(part, plan, ranks)) for part in self._parts.values())

    def room(self) -> int:
        """The bytes that the caches may take. With no limit it is the free space, which errs on the low side."""
        caches = {part.cache.path: part.cache for part in self._parts.values()}.values()
        return sum(cache.limit or _disk(cache.path)[0] for cache in caches)

    def count_neighbours(self) -> None:
        """Take other loaders into account from now on. Workers cannot see them, and inherit the count."""
        for part in self._parts.values():
            part.claim.register()  # it may have been unpickled
        self._demand = claimed_bytes({part.cache.path for part in self._parts.values()})

    def is_tight(self) -> bool:
        """Whether shards will have to be evicted."""
        return self._demand > self.room()

    def are_all_mapped(self) -> bool:
        """Then nobody can evict them, so reading downloads nothing."""
        return bool(self._are_mapped()[self.used].all())

    def _are_mapped(self) -> npt.NDArray[np.bool_]:
        """A shard's other files may hold fields that are never read."""
        are_mapped: npt.NDArray[np.bool_] = self.sizes == 0
        for part in self._parts.values():
            shards, files = part.homes.T
            are_mapped[shards[part.table.files.are_mapped()[files]]] = True
        return are_mapped

    def check_room(self, plan: Plan) -> None:
        """A batch can straddle two windows, and the next window is fetched while one is read. So a node needs two."""
        layout = _layout(plan)
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or 1)
        first = layout.rank // per_node * per_node
        ranks = range(first, min(first + per_node, layout.world_size))
        for path in {part.cache.path for part in self._parts.values()}:
            parts = [part for part in self._parts.values() if part.cache.path == path]
            counts = [min(2 * self._window_shards(part, plan, ranks), len(part.largest) - 1) for part in parts]
            needed = sum(part.bytes_of(count) for part, count in zip(parts, counts, strict=True))
            limit = min((part.cache.limit for part in parts if part.cache.limit is not None), default=None)
            if limit is not None and limit < needed:
                have, more = f"cache_limit is {limit:,} bytes", f"Set cache_limit to {needed} or more"
            elif (disk := _disk(path)[1]) < needed:
                have, more = f"The disk of {path.parent} has {disk:,} bytes", "Set cache_dir to a larger disk"
            else:
                continue
            shuffle = self._shuffle(plan)
            reason, fewer = "the shards of two batches", "use a smaller batch"
            if shuffle is True:
                reason, fewer = "a full shuffle reads from all shards at once", 'set shuffle="block"'
            elif isinstance(shuffle, BlockShuffle):
                reason = f"two windows of {shuffle.window_blocks} blocks for each source and stripe that it reads"
                fewer = "lower window_blocks"
            raise LatentsError(
                f"{have}, but this node needs {needed:,} for {sum(counts):,} shards of "
                f"{examples(part.table.label for part in parts)}: {reason}. {more}, or {fewer}."
            )

    def hold(self, sources: Ints, rows: Ints, bounds: list[int], window: int, is_tight: bool) -> int:
        """How many of these batches to locate together, which maps all of their shards.

        That is as many as need one window of shards: of unmapped ones, or in a cache that `is_tight`, of any. There the
        maps of all other shards are released.
        """
        if not is_tight and self.are_all_mapped():
            return len(bounds) - 1
        shards, firsts, _ = self.visits(sources, rows, bounds)
        order = np.argsort(firsts, kind="stable")
        costs = np.cumsum((self.sizes[shards] * (is_tight | ~self._are_mapped()[shards]))[order])
        count = max(int(firsts[order][costs > window].min(initial=len(bounds) - 1)), 1)
        if is_tight:
            self.release(shards[firsts < count].tolist())
        return count

    def release(self, kept: list[int]) -> None:
        for source, part in self._parts.items():
            files = [number for shard in kept if self._files[shard][0] == source for number in self._files[shard][1]]
            part.table.files.keep_only(np.array(files, np.int64))

    def _shuffle(self, plan: Plan) -> BlockShuffle | bool:
        return isinstance(plan, TrainingPlan) and self._lanes.recipe.settings.shuffle

    def _window_shards(self, part: _Part, plan: Plan, ranks: range) -> int:
        shuffle, layout = self._shuffle(plan), _layout(plan)
        for_batch = math.ceil(layout.batch_size * len(ranks) / part.shard_rows)
        if not isinstance(shuffle, BlockShuffle):
            return len(part.largest) if shuffle else for_batch
        per_block = 1 if shuffle.block_rows is None else math.ceil(shuffle.block_rows / part.shard_rows) + 1
        first = ranks.start * shuffle.stripes // layout.world_size
        stop = -(-ranks.stop * shuffle.stripes // layout.world_size)
        if len(self._lanes.readers) > 1 or layout.global_batch_size % shuffle.stripes:
            # The stripes have unequal shares of a step, so the outer ranks also get rows of the neighbouring ones.
            first, stop = max(first - 1, 0), min(stop + 1, shuffle.stripes)
        return max(shuffle.window_blocks * per_block * (stop - first), for_batch)


def _layout(plan: Plan) -> Layout:
    assert isinstance(plan, TrainingPlan | EvaluationPlan)
    return plan.layout


def _disk(path: Path) -> tuple[int, int]:
    """The free and the total bytes."""
    usage = shutil.disk_usage(next(folder for folder in (path, *path.parents) if os.path.exists(folder)))
    return usage.free, usage.total
