"""The files of one table, mapped on demand by each process."""

import mmap
import os
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints, Mask, for_each, unrepeated
from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.leases import Lease
from lightning_latents.storage.files.base import File, LocalFile
from lightning_latents.storage.memory.maps import Map, live_addresses
from lightning_latents.storage.memory.page_hints import reads_parts, request_pages
from lightning_latents.storage.memory.spans import Spans, out_of_range
from lightning_latents.storage.remote.ranges import is_probe, probe

_FILES_ASKED_WHERE_THEY_LIE = 64

# Looking at a file costs a `stat`. So only small reads look at all their files each time, and others once a second.
_FEW_FILES = 16
_FILES_CHECKED_IN_TURN = 8
_MOST_FILES_RECHECKED = 512
_RECHECK_SECONDS = 1.0


class _Mapped:
    """One process's maps of one file set, by the files' numbers. Change it only under `_lock`.

    Dropping a map here unmaps it once no `Spans` uses it. A file from the cache also has a lease, which the cache
    recalls when it needs the room. A change returns the leases that it has ended, and the caller releases those
    outside the lock, so that no thread holds two.
    """

    def __init__(self, count: int) -> None:
        self.maps = np.full(count, None, object)
        self.addresses = np.zeros(count, np.int64)  # 0 for a file that is not mapped
        self.sizes = np.zeros(count, np.int64)
        self.leases: dict[int, Lease] = {}
        self.count = 0
        self.next_check = 0  # where `_check_in_turn` goes on
        self.checked: set[int] = set()  # the files that were found unchanged since `checked_since`
        self.checked_since = 0.0
        # A dataset has no `close`. Without this, one that is dropped would keep its leases until they are recalled.
        # No policy rests on when it runs, or whether: all of these leases can be recalled, so they hold no room that
        # anyone needs. It only lets the heartbeat thread end, and spares an evictor the wait for a recall.
        weakref.finalize(self, _release, self.leases.values()).atexit = False

    def add(self, files: Ints, maps: list[Map], leases: dict[int, Lease]) -> list[Lease]:
        ended = self.drop(files[self.addresses[files] != 0])  # another thread was quicker
        self.maps[files] = maps
        self.addresses[files] = [file_map.address for file_map in maps]
        self.sizes[files] = [file_map.size for file_map in maps]
        self.count += len(files)
        self.leases |= leases
        for number, lease in leases.items():
            lease.allow_recall(partial(_drop_recalled, weakref.ref(self), number))
        return ended

    def trust_nothing(self) -> None:
        self.checked = set()
        self.checked_since = time.monotonic()

    def drop(self, files: Ints) -> list[Lease]:
        self.count -= int(np.count_nonzero(self.addresses[files]))
        self.maps[files] = None
        self.addresses[files] = 0
        return [self.leases.pop(number) for number in self.leases.keys() & files.tolist()]


_lock = threading.RLock()
_mapped: "weakref.WeakKeyDictionary[FileSet, _Mapped]" = weakref.WeakKeyDictionary()


def _release(leases: Iterable[Lease]) -> None:
    for lease in leases:
        lease.release()


def _drop_recalled(reference: "weakref.ref[_Mapped]", number: int) -> None:
    mapped = reference()
    if mapped is None:
        return
    with _lock:
        ended = mapped.drop(np.array([number]))
    _release(ended)


def _forget_inherited_maps() -> None:
    global _lock
    _lock = threading.RLock()
    _mapped.clear()


os.register_at_fork(after_in_child=_forget_inherited_maps)


@cache
def map_limit() -> int:
    """Leave room under the kernel's limit for the rest of the program, and for maps that batches in flight hold."""
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_text()) // 2
    return 30_000


class FileSet:
    """Numbered files, whose byte ranges it turns into `Spans`. A file is mapped when it is first read.

    The maps live outside this object, so neither a pickle nor a forked child inherits them.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self.request_rows = False  # read only the pages that are asked for: see `page_hints`
        self._is_cached: bool | None = None

    @property
    def is_remote(self) -> bool:
        """Whether reading every row would download every file."""
        return len(self.files) > 0 and self.files[0].is_remote

    @property
    def is_cached(self) -> bool:
        """Whether files are mapped from the part of the cache that evicts. There may be millions, so some are asked."""
        if self._is_cached is None:
            step = len(self.files) // _FILES_ASKED_WHERE_THEY_LIE + 1
            self._is_cached = any(self.files[number].is_cached for number in range(0, len(self.files), step))
        return self._is_cached

    def spans(self, files: Ints, offsets: Ints | int, sizes: Ints | int) -> Spans:
        """Byte ranges of the numbered files. A range outside its file is an error that names the file."""
        sizes = for_each(sizes, len(files))
        if self.is_cached and is_probe(len(files)):
            chosen = self._checked_files(files, offsets, sizes)
            return probe(chosen, np.broadcast_to(offsets, files.shape), sizes)
        if not self.is_cached and not self._has_room(files):
            return self._copy(files, offsets, sizes)
        is_one_file = len(files) > 0 and files[0] == files[-1] and (unrepeated(files) == files[0]).all()
        maps, addresses, file_sizes = self._maps(files[:1] if is_one_file else files)
        self._check_ranges(files, offsets, sizes, file_sizes)
        spans = Spans(addresses + for_each(offsets, len(files)), sizes, (maps,))
        if self.request_rows and not reads_parts():
            request_pages(spans)
        return spans

    def numbers(self, files: Ints, offsets: Ints | int, dtype: str, count: int) -> np.ndarray[Any, Any]:
        """`count` numbers of a NumPy dtype at each offset, as a matrix. For offset tables and row headers."""
        size = np.dtype(dtype).itemsize * count
        return self.spans(files, offsets, size).gather(size).view(dtype)

    def map_local(self, most: int) -> None:
        """Map a small set of local files now. Others are mapped when they are first read."""
        if 0 < len(self.files) <= most and all(isinstance(file, LocalFile) for file in self.files):
            self._maps(np.arange(len(self.files)))

    def check_some(self) -> None:
        """Call this before a read, which looks whether its mapped files were written in place.

        After a read of a few files, nothing is trusted. After a larger one, what was found is trusted for a second,
        and a few files are looked at now, in turn.
        """
        mapped = _mapped.get(self)
        if mapped is None:
            return
        is_large = len(mapped.checked) > _FEW_FILES
        if not is_large or time.monotonic() - mapped.checked_since > _RECHECK_SECONDS:
            mapped.trust_nothing()
        if is_large:
            _check_in_turn(mapped, _FILES_CHECKED_IN_TURN)

    def check_anew(self, most: int) -> None:
        """Trust nothing that was found earlier, and look at `most` mapped files now."""
        mapped = _mapped.get(self)
        if mapped is not None:
            mapped.trust_nothing()
            _check_in_turn(mapped, most)

    def are_mapped(self) -> Mask:
        with _lock:
            mapped = _mapped.get(self)
            return np.zeros(len(self.files), bool) if mapped is None else mapped.addresses != 0

    def release(self) -> None:
        """Drop all maps, and their leases."""
        self.keep_only(np.zeros(0, np.int64))

    def keep_only(self, files: Ints) -> None:
        """Drop the maps and the leases of all other files, so that the cache can evict those."""
        with _lock:
            mapped = _mapped.get(self)
            if mapped is None:
                return
            ended = mapped.drop(np.setdiff1d(np.flatnonzero(mapped.addresses), files))
        _release(ended)

    def _checked_files(self, files: Ints, offsets: Ints | int, sizes: Ints) -> list[File]:
        chosen = [self.files[number] for number in files.tolist()]
        self._check_ranges(files, offsets, sizes, np.array([file.size for file in chosen], np.int64))
        return chosen

    def _check_ranges(self, files: Ints, offsets: Ints | int, sizes: Ints, file_sizes: Ints) -> None:
        outside = out_of_range(offsets, sizes, file_sizes)
        if outside.any():
            first = int(outside.argmax())
            start = int(for_each(offsets, len(files))[first])
            size = int(np.broadcast_to(file_sizes, files.shape)[first])
            raise LatentsError(
                f"{self.files[files[first]].label} is damaged: it refers to bytes {start:,} to "
                f"{start + int(sizes[first]):,}, but has {size:,}. Restore it, or write it again."
            )

    def _has_room(self, files: Ints) -> bool:
        """Whether the process may map them all. Rows in flight hold their maps, so dropping others is not enough."""
        room = map_limit() * 7 // 4 - len(live_addresses)
        if min(len(files), len(self.files)) <= room:
            return True
        unmapped = files[~self.are_mapped()[files]]
        return len(np.unique(unmapped)) <= max(room, 0)

    def _copy(self, files: Ints, offsets: Ints | int, sizes: Ints) -> Spans:
        """Read the ranges without a map."""
        chosen = self._checked_files(files, offsets, sizes)
        ranges = zip(chosen, np.broadcast_to(offsets, files.shape).tolist(), sizes.tolist(), strict=True)
        spans = Spans.of_values([file.read(offset, size) for file, offset, size in ranges])
        is_short = spans.sizes != sizes
        if is_short.any():
            raise LatentsError(f"{chosen[is_short.argmax()].label} was truncated or replaced. Restore it.")
        return spans

    def _maps(self, files: Ints) -> tuple[object, Ints, Ints]:
        """What keeps the files mapped, and each one's address and size."""
        distinct = self._distinct(files)
        with _lock:
            mapped = _mapped.get(self) or _mapped.setdefault(self, _Mapped(len(self.files)))
            maps = mapped.maps[distinct]
            missing = distinct[mapped.addresses[distinct] == 0]
            addresses = mapped.addresses[files]
            sizes = mapped.sizes[files]
        _recheck(mapped, distinct, maps)
        if not len(missing):
            return maps, addresses, sizes

        new_maps = self._map_files(mapped, missing)
        unmapped = np.flatnonzero(addresses == 0)
        which = np.searchsorted(missing, files[unmapped])
        addresses[unmapped] = np.array([file_map.address for file_map in new_maps])[which]
        sizes[unmapped] = np.array([file_map.size for file_map in new_maps])[which]
        return (maps, new_maps), addresses, sizes

    def _distinct(self, files: Ints) -> Ints:
        """`np.unique`, without its sort where the rows outnumber the files."""
        if len(files) == 1:
            return files
        if len(self.files) > 8 * len(files):
            return np.unique(files)
        is_read = np.zeros(len(self.files), bool)
        is_read[files] = True
        return np.flatnonzero(is_read)

    def _map_files(self, mapped: _Mapped, files: Ints) -> list[Map]:
        """This holds no lock while it maps, because mapping a file may first download it."""
        maps: list[Map] = []
        leases: dict[int, Lease] = {}
        with ExitStack() as unless_kept:
            for number in files.tolist():
                file_map, lease = _map_with_lease(self.files[number])
                maps.append(file_map)
                if lease is not None:
                    leases[number] = unless_kept.enter_context(lease)
                if self.request_rows:
                    maps[-1].advise(mmap.MADV_RANDOM)
            with _lock:
                ended = _make_room(len(maps))
                ended += mapped.add(files, maps, leases)
            unless_kept.pop_all()
        _release(ended)
        return maps


def _map_with_lease(file: File) -> tuple[Map, Lease | None]:
    shard = file.cached_shard()
    if shard is None:
        return file.map(), None
    with shard.lease():
        file_map = file.map()
        # A file that turns out to have been touched is mapped from a shard of another name.
        mapped_shard = file.cached_shard() or shard
        return file_map, mapped_shard.lease()


def _check_in_turn(mapped: _Mapped, most: int) -> None:
    with _lock:
        start = mapped.next_check if max(mapped.next_check, most) < len(mapped.maps) else 0
        mapped.next_check = start + most
        maps = mapped.maps[start : mapped.next_check].tolist()
    for file_map in filter(None, maps):
        file_map.check()
    mapped.checked.update(range(start, start + len(maps)))


def _recheck(mapped: _Mapped, files: Ints, maps: np.ndarray[Any, Any]) -> None:
    """Look at the mapped files that are about to be read, unless `check_some` still trusts them."""
    if len(mapped.checked) >= _MOST_FILES_RECHECKED:
        return
    for number, file_map in zip(files[:_MOST_FILES_RECHECKED].tolist(), maps, strict=False):
        if file_map is not None and number not in mapped.checked:
            file_map.check()
            mapped.checked.add(number)


def _make_room(count: int) -> list[Lease]:
    """Stay within `map_limit`. Under a full shuffle no map is likelier to be needed than another, so any will do."""
    everything = sorted(_mapped.values(), key=lambda mapped: -mapped.count)
    excess = sum(mapped.count for mapped in everything) + count - map_limit()
    ended: list[Lease] = []
    for mapped in everything:
        if excess <= 0:
            break
        victims = np.flatnonzero(mapped.addresses)[:excess]
        ended += mapped.drop(victims)
        excess -= len(victims)
    return ended
