"""The node's folder for what cannot be mapped where it lies. All ranks, workers and jobs of a node share it."""

import functools
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import platformdirs

from lightning_latents.config import Source
from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache import leftovers
from lightning_latents.storage.cache.folder import SHARDS, CacheFolder, CacheItem, DiskFull, file_name, open_folder
from lightning_latents.storage.cache.shard import CachedShard
from lightning_latents.storage.files.base import Checksum, File, LocalFile
from lightning_latents.storage.files.versions import Outdated, again_if_outdated, same_identities
from lightning_latents.storage.memory.maps import Map
from lightning_latents.storage.progress import CacheWrite


@dataclass(frozen=True)
class Cache:
    """A cache folder, and the limit on its shards. It is picklable, and holds nothing open."""

    path: Path
    limit: int | None = None

    @classmethod
    def of(cls, source: Source) -> "Cache":
        path = source.cache_dir or os.environ.get("LIGHTNING_LATENTS_CACHE")
        limit = None if source.cache_limit is None else int(source.cache_limit)
        return cls(Path(path or platformdirs.user_cache_dir("lightning-latents")).expanduser().absolute(), limit)

    def folder(self, kind: str) -> CacheFolder:
        _remove_old_files_once(self.path)
        return open_folder(self.path / kind)

    def entry(
        self, kind: str, key: str, write: Callable[[BinaryIO], None], task: CacheWrite | None = None
    ) -> LocalFile:
        """A file that is never evicted. If it is missing, one process of the node calls `write` and the others wait.

        Args:
            kind: The sub-folder.
            key: Covers all that the content depends on.
            write: Fills the stream. It is called again if room had to be made.
            task: What the progress bar shows. With a task, a file that has lost its size is written again.
        """

        def write_from_same_files(stream: BinaryIO) -> None:
            with same_identities():
                write(stream)

        try:
            return self._entry(kind, key, write_from_same_files, task)
        except Outdated:
            # The key may hold a file's old identity, so the content gets a name that no other opening asks for.
            return self._entry(kind, f"{key} {uuid.uuid4().hex}", write, task)

    def _entry(self, kind: str, key: str, write: Callable[[BinaryIO], None], task: CacheWrite | None) -> LocalFile:
        size = None if task is None else task.size
        content = CacheItem(file_name(key), write, size or 0, is_exact=size is not None, task=task)
        folder = self.folder(kind)
        self._store_for_good(folder, content)
        path = folder.path / content.name
        return LocalFile(str(path), path.stat(), is_ours=True)

    def shard(self, key: str, label: str, write: Callable[[BinaryIO], None], size: int, is_exact: bool) -> CachedShard:
        """A file that can be evicted while it is not leased. Unless it `is_exact`, `size` is a guess."""
        content = CacheItem(file_name(key), write, size, is_exact, task=None)
        return CachedShard(self.folder(SHARDS), self.limit, content, label)

    def _store_for_good(self, folder: CacheFolder, content: CacheItem) -> None:
        """On a full disk, shards make way for it: twice as many each time, since its size may be unknown."""
        wanted = max(content.size, 1)
        while True:
            try:
                folder.store(content, None)
                return
            except DiskFull as error:
                freed = self.folder(SHARDS).shrink(wanted)
                if not freed:
                    cause = error.__cause__
                    assert isinstance(cause, OSError)
                    raise LatentsError(
                        f"Cannot write to the cache folder {self.path}: {cause.strerror}. Make room, or set cache_dir."
                    ) from cause
                wanted = 2 * freed


@functools.cache
def _remove_old_files_once(path: Path) -> None:
    leftovers.remove_old_files(path, unused_for=leftovers.OLD_FILES_STAY_SECONDS)


class DerivedFile(File):
    """A mappable form of a file that cannot be mapped itself, made in the cache when it is first read.

    `convert(origin, stream)` writes it, and must be picklable. `recipe` names the conversion and its arguments.
    With no `size`, the file is made as soon as its size is needed. `place` is its number among the dataset's
    files and their count, for the progress bar.

    It can be evicted if its origin is remote or the cache has a limit. Otherwise it stays.
    """

    def __init__(
        self,
        origin: File,
        cache: Cache,
        recipe: str,
        convert: Callable[[File, BinaryIO], None],
        size: int | None = None,
        place: tuple[int, int] | None = None,
    ) -> None:
        self.origin = origin
        self.label = origin.label
        self.is_remote = origin.is_remote
        self.is_cached = origin.is_cached or cache.limit is not None
        self._cache = cache
        self._recipe = recipe
        self._convert = convert
        self._size = size
        self._place = place

    @property
    def identity(self) -> str:  # type: ignore[override]
        """Not fixed at the start, since the origin may have to ask a store for its own, or get another."""
        return f"{self.origin.identity}:{self._recipe}"

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = self.map().size if self.is_cached else self._lasting_copy().size
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        if not self.is_cached:
            return self._lasting_copy().read(offset, size)
        return again_if_outdated(lambda: self._read_shard(offset, size))

    def _read_shard(self, offset: int, size: int) -> bytes:
        shard = self._shard()
        content = shard.peek(offset, size)
        if content is None:
            with shard.lease():
                shard.map()
                content = shard.peek(offset, size)
        if content is None:
            raise LatentsError(f"The copy of {self.label} was deleted from {self._cache.path} while in use. Run again.")
        return content

    def map(self) -> Map:
        if self.is_cached:
            return again_if_outdated(lambda: self._shard().map())
        return Map(self._lasting_copy().path, self.size, self.label)

    def cached_shard(self) -> CachedShard | None:
        return self._shard() if self.is_cached else None

    def expect(self, checksum: Checksum | None) -> None:
        self.origin.expect(checksum)

    def check_unchanged(self) -> None:
        self.origin.check_unchanged()

    def take_notes(self) -> str:
        return self.origin.take_notes()

    def add_notes(self, notes: str) -> None:
        self.origin.add_notes(notes)

    def _write(self, identity: str, stream: BinaryIO) -> None:
        """A library may read the origin by its path, and new content must never be stored under the old identity."""
        self.check_identity(identity)
        self._convert(self.origin, stream)
        self.check_identity(identity)

    def _shard(self) -> CachedShard:
        size = self.origin.size if self._size is None else self._size
        identity = self.identity
        write = functools.partial(self._write, identity)
        return self._cache.shard(identity, self.label, write, size, is_exact=self._size is not None)

    def _lasting_copy(self) -> LocalFile:
        task = CacheWrite(self.label, self._size, self._place)

        def store() -> LocalFile:
            identity = self.identity
            return self._cache._entry("shards", identity, functools.partial(self._write, identity), task)

        return again_if_outdated(store)


def sizes_in_cache(files: Sequence[File]) -> list[int]:
    """The room that each file takes, without making any. Unknown sizes are scaled like the known ones."""
    derived = [file for file in files if isinstance(file, DerivedFile)]
    growths = [file._size / max(file.origin.rough_size, 1) for file in derived if file._size is not None]
    growth = max(growths, default=1.0)

    def size(file: File) -> int:
        if not isinstance(file, DerivedFile):
            return file.rough_size
        return int(file.origin.rough_size * growth) if file._size is None else file._size

    return [size(file) if file.is_cached else 0 for file in files]
