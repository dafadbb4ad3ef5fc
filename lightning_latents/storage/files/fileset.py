"""The files of one table, mapped on demand by each process."""

import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.shard_cache import when_full
from lightning_latents.storage.files.base import File, LocalFile
from lightning_latents.storage.memory.maps import live_addresses
from lightning_latents.storage.memory.page_hints import request_pages
from lightning_latents.storage.memory.spans import Spans, out_of_range
from lightning_latents.storage.remote.ranges import is_probe, probe

_FILES_ASKED_WHERE_THEY_LIE = 64


class _Mapped:
    """One process's maps of one file set. Dropping a map here unmaps it only when no `Spans` still uses it."""

    def __init__(self, count: int) -> None:
        self.maps = np.full(count, None, object)
        self.addresses = np.zeros(count, np.int64)
        self.sizes = np.zeros(count, np.int64)
        self.count = 0
        self.next_check = 0

    def drop(self, files: Ints | slice) -> None:
        self.maps[files], self.addresses[files] = None, 0
        self.count = int(np.count_nonzero(self.addresses))


_lock = threading.RLock()
_mapped: "weakref.WeakKeyDictionary[FileSet, _Mapped]" = weakref.WeakKeyDictionary()


def _forget_inherited_maps() -> None:
    global _lock
    _lock = threading.RLock()
    _mapped.clear()


def _release_cached() -> None:
    with _lock:
        for file_set, mapped in list(_mapped.items()):
            if file_set.is_cached:
                mapped.drop(slice(None))


os.register_at_fork(after_in_child=_forget_inherited_maps)
when_full.append(_release_cached)


@cache
def map_limit() -> int:
    """Leave room under the kernel's limit for the rest of the program, and for maps that batches in flight hold."""
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_text()) // 2
    return 30_000


class FileSet:
    """The maps live outside this object, so neither a pickle nor a forked child inherits them."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self.request_rows = False  # read only the pages that are asked for: see `read_ahead`
        self._is_cached: bool | None = None

    @property
    def is_remote(self) -> bool:
        """Whether reading every row would download every file."""
        return len(self.files) > 0 and self.files[0].is_remote

    @property
    def is_cached(self) -> bool:
        """Whether files are mapped from the bounded shard cache. There may be millions, so only some are asked."""
        if self._is_cached is None:
            step = len(self.files) // _FILES_ASKED_WHERE_THEY_LIE + 1
            self._is_cached = any(self.files[number].is_cached for number in range(0, len(self.files), step))
        return self._is_cached

    def spans(self, files: Ints, offsets: Ints | int, sizes: Ints | int) -> Spans:
        """Byte ranges of the numbered files. A range outside its file is an error that names the file."""
        sizes = np.broadcast_to(np.asarray(sizes, np.int64), files.shape)
        if self.is_cached and is_probe(len(files)):
            chosen = [self.files[number] for number in files.tolist()]
            self._check_ranges(files, offsets, sizes, np.array([file.size for file in chosen], np.int64))
            return probe(chosen, np.broadcast_to(offsets, files.shape), sizes)
        if not self.is_cached and not self._has_room(files):
            return self._copy(files, offsets, sizes)
        maps, addresses, file_sizes = self._maps(files)
        self._check_ranges(files, offsets, sizes, file_sizes)
        spans = Spans(addresses + offsets, sizes, (maps,))
        if self.request_rows:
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

    def check_some(self, most: int = 8) -> None:
        """Look at a few mapped files, in turn, for one that was cut short since it was mapped."""
        with _lock:
            if (mapped := _mapped.get(self)) is None:
                return
            start = mapped.next_check if max(mapped.next_check, most) < len(mapped.maps) else 0
            mapped.next_check = start + most
            maps = mapped.maps[start : mapped.next_check].tolist()
        for file_map in filter(None, maps):
            file_map.check()

    def are_mapped(self) -> np.ndarray[Any, Any]:
        with _lock:
            mapped = _mapped.get(self)
            return np.zeros(len(self.files), bool) if mapped is None else mapped.addresses != 0

    def release(self) -> None:
        with _lock:
            _mapped.pop(self, None)

    def keep_only(self, files: Ints) -> None:
        """Release all other maps, so that the cache can evict their files."""
        with _lock:
            if (mapped := _mapped.get(self)) is not None:
                mapped.drop(np.setdiff1d(np.flatnonzero(mapped.addresses), files))

    def _check_ranges(self, files: Ints, offsets: Ints | int, sizes: Ints, file_sizes: Ints) -> None:
        if (outside := out_of_range(offsets, sizes, file_sizes)).any():
            first = int(outside.argmax())
            start = int(np.broadcast_to(offsets, files.shape)[first])
            raise LatentsError(
                f"{self.files[files[first]].label} is damaged: it refers to bytes {start:,} to "
                f"{start + int(sizes[first]):,}, but has {int(file_sizes[first]):,}. Restore it, or write it again."
            )

    def _has_room(self, files: Ints) -> bool:
        """Rows in flight hold their maps, so dropping others does not bound them: each field may have its own files."""
        room = map_limit() * 7 // 4 - len(live_addresses)
        if min(len(files), len(self.files)) <= room:
            return True
        with _lock:
            mapped = _mapped.get(self)
            return len(np.unique(files if mapped is None else files[mapped.addresses[files] == 0])) <= max(room, 0)

    def _copy(self, files: Ints, offsets: Ints | int, sizes: Ints) -> Spans:
        chosen = [self.files[number] for number in files.tolist()]
        self._check_ranges(files, offsets, sizes, np.array([file.size for file in chosen], np.int64))
        ranges = zip(chosen, np.broadcast_to(offsets, files.shape).tolist(), sizes.tolist(), strict=True)
        spans = Spans.of_values([file.read(offset, size) for file, offset, size in ranges])
        if (short := spans.sizes != sizes).any():
            raise LatentsError(f"{chosen[short.argmax()].label} was truncated or replaced. Restore it.")
        return spans

    def _maps(self, files: Ints) -> tuple[object, Ints, Ints]:
        """What keeps the files mapped, and each one's address and size."""
        with _lock:
            mapped = _mapped.get(self) or _mapped.setdefault(self, _Mapped(len(self.files)))
            addresses, sizes = mapped.addresses[files], mapped.sizes[files]
            # A reference for each file is cheaper than one for each row, unless files outnumber rows.
            owners = mapped.maps.copy() if len(mapped.maps) <= len(files) else mapped.maps[files]
            if self.is_cached and len(mapped.maps) <= len(files):  # a map keeps its file from being evicted
                owners = owners[np.flatnonzero(np.bincount(files))]
        if addresses.all():
            return owners, addresses, sizes

        # Outside the lock, because mapping a file may first download it.
        unmapped = np.flatnonzero(addresses == 0)
        missing, which = np.unique(files[unmapped], return_inverse=True)
        maps = [self.files[number].map() for number in missing.tolist()]
        if self.request_rows:
            for file_map in maps:
                file_map.advise(mmap.MADV_RANDOM)
        new_addresses, new_sizes = np.array([(file_map.address, file_map.size) for file_map in maps]).T
        addresses[unmapped], sizes[unmapped] = new_addresses[which], new_sizes[which]
        with _lock:
            _make_room(len(maps))
            mapped.count += int(np.count_nonzero(mapped.addresses[missing] == 0))
            mapped.maps[missing], mapped.addresses[missing], mapped.sizes[missing] = maps, new_addresses, new_sizes
        return (owners, maps), addresses, sizes


def _make_room(count: int) -> None:
    """Under a full shuffle no map is likelier to be needed than another, so any will do to drop."""
    everything = sorted(_mapped.values(), key=lambda mapped: -mapped.count)
    excess = sum(mapped.count for mapped in everything) + count - map_limit()
    for mapped in everything:
        if excess <= 0:
            return
        victims = np.flatnonzero(mapped.addresses)[:excess]
        mapped.drop(victims)
        excess -= len(victims)
