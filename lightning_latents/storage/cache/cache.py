"""The node's folder for what cannot be mapped where it lies. All ranks, workers and jobs of a node share it."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import filelock
import platformdirs

from lightning_latents.config import Source
from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.shard_cache import Entry, ShardCache
from lightning_latents.storage.files.base import Checksum, File, LocalFile
from lightning_latents.storage.memory.maps import Map
from lightning_latents.storage.progress import ProgressWriter, Task

_LONGEST_WAIT = 3600.0


@dataclass(frozen=True)
class Cache:
    path: Path
    limit: int | None = None

    @classmethod
    def of(cls, source: Source) -> "Cache":
        path = source.cache_dir or os.environ.get("LIGHTNING_LATENTS_CACHE")
        limit = None if source.cache_limit is None else int(source.cache_limit)
        return cls(Path(path or platformdirs.user_cache_dir("lightning-latents")).expanduser().absolute(), limit)

    @property
    def shards(self) -> ShardCache:
        """The part that `limit` bounds. What `entry` writes is small, or was asked for without a limit, and stays."""
        return ShardCache(self.path / "fetched", self.limit)

    def entry(self, kind: str, key: str, write: Callable[[BinaryIO], None], task: Task | None = None) -> LocalFile:
        """The file for `key`, which must cover all that its content depends on. One process per node calls `write`.

        The kernel frees a killed writer's lock, and the next writer overwrites its partial file.
        With a `task` the writer shows its progress, and an entry that has lost its size is made again.
        """
        path = self.path / kind / hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:32]
        try:
            if not _is_whole(path, task):
                path.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(path.with_suffix(".lock"), timeout=_LONGEST_WAIT):
                    if not _is_whole(path, task):
                        _write_whole(path, write, task)
            return LocalFile(str(path), path.stat())
        except filelock.Timeout as error:
            raise LatentsError(f"Another process has been writing {path} for an hour. End it and run again.") from error
        except OSError as error:
            raise LatentsError(
                f"Cannot write to the cache folder {self.path}: {error.strerror}. Make room, or set cache_dir."
            ) from error


def _is_whole(path: Path, task: Task | None) -> bool:
    """A copy that was cut short later would be blamed on the user's file."""
    try:
        size = path.stat().st_size
        if task is None or task.size is not None:
            return task is None or task.size == size
        return path.with_suffix(".size").read_bytes() == b"%d" % size
    except FileNotFoundError:
        return False


def _write_whole(path: Path, write: Callable[[BinaryIO], None], task: Task | None) -> None:
    unfinished = path.with_suffix(".partial")
    try:
        with ProgressWriter(unfinished, task) as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        if task and task.size is None:
            path.with_suffix(".size").write_bytes(b"%d" % unfinished.stat().st_size)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


class DerivedFile(File):
    """A mappable form of a file that cannot be mapped itself, made in the cache when it is first read.

    `convert(origin, stream)` writes it, and must be picklable. `recipe` names the conversion and its arguments.
    With no `size`, the file is made as soon as its size is needed. `place` is its number among the dataset's
    files and their count, for the progress bar.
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
        self.origin, self._cache, self._convert = origin, cache, convert
        self.label, self.identity = origin.label, f"{origin.identity}:{recipe}"
        self._size, self._place = size, place
        self.is_remote, self.is_cached = origin.is_remote, origin.is_cached or cache.limit is not None

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = self.map().size if self.is_cached else self._local().size
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        if not self.is_cached:
            return self._local().read(offset, size)
        entry = self._entry()
        file_map = entry.map()  # keeps it in the cache meanwhile
        if (content := entry.peek(offset, min(size, max(file_map.size - offset, 0)))) is None:
            raise LatentsError(f"The copy of {self.label} was deleted from {entry.cache.path} while in use. Run again.")
        return content

    def map(self) -> Map:
        return self._entry().map() if self.is_cached else Map(self._local().path, self.size, self.label)

    def entry(self) -> Entry | None:
        return self._entry() if self.is_cached else None

    def expect(self, checksum: Checksum | None) -> None:
        self.origin.expect(checksum)

    def _entry(self) -> Entry:
        size = self.origin.size if self._size is None else self._size
        write = partial(self._convert, self.origin)
        return Entry(self._cache.shards, self.identity, self.label, size, write, self._size is not None)

    def _local(self) -> LocalFile:
        task = Task(self.label, self._size, self._place)
        return self._cache.entry("shards", self.identity, lambda stream: self._convert(self.origin, stream), task)


def sizes_in_cache(files: Sequence[File]) -> list[int]:
    """The room that each file takes, without making any. Unknown sizes are scaled like the known ones."""
    derived = [file for file in files if isinstance(file, DerivedFile)]
    growth = max((file._size / max(file.origin.size, 1) for file in derived if file._size is not None), default=1.0)

    def size(file: File) -> int:
        if not isinstance(file, DerivedFile):
            return file.size
        return int(file.origin.size * growth) if file._size is None else file._size

    return [size(file) if file.is_cached else 0 for file in files]
