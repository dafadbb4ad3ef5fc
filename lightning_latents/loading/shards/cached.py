"""The shards of a loader that are read through the node's cache."""

from dataclasses import dataclass

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.formats.base import Table
from lightning_latents.order.groups import groups
from lightning_latents.order.plans.plan import Plan
from lightning_latents.order.recipe import Lane
from lightning_latents.storage.cache.cache import Cache, sizes_in_cache
from lightning_latents.storage.cache.folder import SHARDS
from lightning_latents.storage.cache.shard import CachedShard


@dataclass(frozen=True)
class CachedSource:
    """One source's part of the shards. Shards of its table that lie in the same files count as one."""

    table: Table
    cache: Cache
    numbers: Ints  # of each of the table's shards, among all of the loader's
    pair_shards: Ints  # with `pair_files`: every pair of a shard's number and one of its files
    pair_files: Ints
    largest: Ints  # the bytes of its 0, 1, 2, ... largest shards that hold selected rows
    shard_items: float  # a shard's mean share of the sparsest lane, in rows or packs
    region_shards: int | None  # with packs, the most shards whose rows may share one

    @property
    def count(self) -> int:
        """How many of its shards hold selected rows."""
        return len(self.largest) - 1

    def bytes_of(self, count: int) -> int:
        """The most that `count` of its shards take."""
        return int(self.largest[min(count, self.count)])


@dataclass(frozen=True)
class Visits:
    """The shards that some batches read, and the first and the last of those batches that read each, counted from 0."""

    shards: Ints
    firsts: Ints
    lasts: Ints
    rows: int


class CachedShards:
    """A loader's shards that go through the cache, numbered end to end over the sources. False if there are none."""

    def __init__(self, lanes: Lanes) -> None:
        self.sources: dict[int, CachedSource] = {}
        self.sizes = np.zeros(0, np.int64)
        self.used = np.zeros(0, np.int64)  # the shards that hold selected rows
        self._lanes = lanes
        self._files: list[tuple[int, tuple[int, ...]]] = []  # each shard's source, and the numbers of its files
        for number, source in enumerate(lanes.sources):
            its_lanes = [lane for lane in lanes.recipe.lanes if lane.source == number]
            if its_lanes and source.table.files.is_cached and source.config.weight != 0:
                self._add(number, source.table, Cache.of(source.config), its_lanes)
        self.total_size = int(self.sizes[self.used].sum())

    def __bool__(self) -> bool:
        return bool(self.sources)

    def files(self, shard: int) -> list[CachedShard]:
        """How a shard's files come into the cache. Some formats have to ask the store for that."""
        source, numbers = self._files[shard]
        files = self.sources[source].table.files.files
        found = [files[number].cached_shard() for number in numbers]
        return [file for file in found if file is not None]

    def visits(self, plan: Plan, batches: range) -> Visits:
        draws = plan.draw(np.arange(batches.start, batches.stop))
        shards = self._shards_of(*self._lanes.stored_rows(draws.lanes, draws.indices))
        batch_of_row = np.repeat(np.arange(len(batches)), np.diff(draws.bounds))
        is_cached = shards >= 0
        firsts = np.full(len(self.sizes), len(batches))
        lasts = np.full(len(self.sizes), -1)
        np.minimum.at(firsts, shards[is_cached], batch_of_row[is_cached])
        np.maximum.at(lasts, shards[is_cached], batch_of_row[is_cached])
        found = np.flatnonzero(lasts >= 0)
        return Visits(found, firsts[found], lasts[found], len(shards))

    def room(self) -> int:
        """The bytes that the sources' caches may take together."""
        caches = {source.cache.path: source.cache for source in self.sources.values()}
        return sum(cache.folder(SHARDS).room(cache.limit) for cache in caches.values())

    def fit(self) -> bool:
        """Whether the cache can hold them all, so that they are best kept mapped."""
        return self.total_size <= self.room()

    def are_mapped(self) -> Mask:
        """For each shard, whether this process has mapped a file of it. Its others may hold only unread fields."""
        are_mapped: Mask = self.sizes == 0
        for source in self.sources.values():
            is_mapped = source.table.files.are_mapped()[source.pair_files]
            are_mapped[source.pair_shards[is_mapped]] = True
        return are_mapped

    def unmap_all_but(self, shards: Ints) -> None:
        for source in self.sources.values():
            source.table.files.keep_only(source.pair_files[np.isin(source.pair_shards, shards)])

    def unmap_unless_needed(self, sources: Ints, rows: Ints) -> None:
        """For a worker that is about to read these rows: give up the shards behind it, unless all fit."""
        if self and not self.fit():
            self.unmap_all_but(np.unique(self._shards_of(sources, rows)))

    def _shards_of(self, sources: Ints, rows: Ints) -> Ints:
        """Each row's shard, or -1 for a row of a local source."""
        shards = np.full(len(rows), -1)
        for number, members in groups(sources):
            if number in self.sources:
                source = self.sources[number]
                table_shards, _ = source.table.split(rows[members])
                shards[members] = source.numbers[table_shards]
        return shards

    def _add(self, source: int, table: Table, cache: Cache, lanes: list[Lane]) -> None:
        first = len(self.sizes)
        number_of: dict[tuple[int, ...], int] = {}
        numbers = np.zeros(len(table.shard_rows), np.int64)
        for shard in range(len(numbers)):
            numbers[shard] = number_of.setdefault(tuple(table.shard_files(shard)), first + len(number_of))
        pairs = [(number, file) for files, number in number_of.items() for file in files]
        pair_shards, pair_files = np.array(pairs, np.int64).reshape(-1, 2).T

        file_sizes = np.array(sizes_in_cache(table.files.files), np.int64)
        self.sizes = np.append(self.sizes, np.zeros(len(number_of), np.int64))
        np.add.at(self.sizes, pair_shards, file_sizes[pair_files])
        self._files += [(source, files) for files in number_of]

        filled = [np.diff(lane.shard_ends, prepend=0) > 0 for lane in lanes]
        used = np.unique(numbers[np.any(filled, axis=0)])
        self.used = np.append(self.used, used)
        pairs_of_lanes = zip(lanes, filled, strict=True)
        shard_items = min(_stored_items(lane) / int(np.count_nonzero(mask)) for lane, mask in pairs_of_lanes)
        region_shards = max(map(_region_shards, lanes)) if lanes[0].packing else None
        largest = np.cumsum([0, *np.sort(self.sizes[used])[::-1]])
        self.sources[source] = CachedSource(
            table, cache, numbers, pair_shards, pair_files, largest, shard_items, region_shards
        )


def _stored_items(lane: Lane) -> int:
    return lane.packing.packs if lane.packing else lane.rows


def _region_shards(lane: Lane) -> int:
    assert lane.packing is not None
    bounds = lane.packing.region_bounds
    shard_ends = np.unique(lane.shard_ends)
    firsts = np.searchsorted(shard_ends, bounds[:-1], side="right")
    lasts = np.searchsorted(shard_ends, bounds[1:])
    return int((lasts - firsts).max()) + 1
