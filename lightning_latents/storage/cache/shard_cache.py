"""Shards that are downloaded, copied or inflated into a bounded folder, once for all processes of a node."""

import errno
import hashlib
import io
import json
import logging
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.shelf import PARTIAL, WISHES, NoRoom, NoRoomYet, Shelf, shelf_at
from lightning_latents.storage.memory.maps import Map, MemoryMap
from lightning_latents.storage.memory.page_hints import available_memory
from lightning_latents.storage.progress import ProgressWriter, Task

logger = logging.getLogger("lightning_latents")

# A writer touches its file every second. One that stops for this long, or has written nothing after the longest
# heartbeat, loses the shard to whoever waits for it.
_SILENT_SECONDS = 20.0
_LONGEST_HEARTBEAT = 900
_MOST_ATTEMPTS = 4
_PAUSE_FOR_DELETION = 0.1
_LONGEST_WAIT_FOR_ROOM = 30.0
_SHARE_OF_MEMORY = 1 / 16

# Called when there is no room, to let go of shards that this process only keeps mapped in case it needs them again.
when_full: list[Callable[[], None]] = []

_in_memory: "weakref.WeakValueDictionary[str, MemoryMap]" = weakref.WeakValueDictionary()
_warned: set[Path] = set()


@dataclass(frozen=True)
class ShardCache:
    path: Path
    limit: int | None

    @contextmanager
    def shelf(self) -> Iterator[Shelf]:
        try:
            yield shelf_at(self.path)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise NoRoom from error
            raise LatentsError(
                f"Cannot write to the cache folder {self.path}: {error.strerror}. Set cache_dir to a local folder."
            ) from error


@dataclass(frozen=True)
class Entry:
    """How a file comes into the cache. `key` covers all that its content depends on.

    `write` raises no `OSError` but the stream's. Unless it `is_exact`, `size` is a guess.
    """

    cache: ShardCache
    key: str
    label: str
    size: int
    write: Callable[[BinaryIO], None]
    is_exact: bool = True
    name: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", hashlib.sha256(self.key.encode(errors="surrogateescape")).hexdigest()[:32])

    def stored_size(self) -> int | None:
        """None unless it is in the cache, and whole."""
        try:
            size = (self.cache.path / self.name).stat().st_size
        except OSError:
            return None
        return size if size == self.size or not self.is_exact else None

    def peek(self, offset: int, size: int) -> bytes | None:
        """Some bytes, if this node has the shard."""
        if memory := _in_memory.get(self.name):
            return memory.content[offset : offset + size]
        if (stored := self.stored_size()) is None:
            return None
        with suppress(NoRoom, LatentsError), self.cache.shelf() as shelf, open(shelf.path / self.name, "rb") as stream:
            stream.seek(offset)
            return stream.read(max(min(size, stored - offset), 0))
        return None

    def map(self) -> Map:
        """The shard stays in the cache for as long as the map lives. Waiting for other readers to make room could
        deadlock a node, so a shard that finds none goes to memory."""
        if memory := _in_memory.get(self.name):
            return memory
        with suppress(NoRoom):
            return self._map_stored()
        for release in when_full:
            release()
        with suppress(NoRoom):
            return self._map_stored()
        return self._map_in_memory()

    def fetch_ahead(self, distance: int) -> None:
        """Fetch it unless someone else does. `NoRoom` if that would evict what is needed as soon."""
        if self.stored_size() is None:
            with self.cache.shelf() as shelf:
                self._try_to_store(shelf, distance)

    def _map_stored(self) -> Map:
        for _ in range(_MOST_ATTEMPTS - 1):
            try:
                return self._try_to_map()
            except LatentsError as error:
                if not isinstance(error.__cause__, FileNotFoundError):  # else someone is deleting the cache
                    raise
                time.sleep(_PAUSE_FOR_DELETION)
        return self._try_to_map()

    def _try_to_map(self) -> Map:
        with self.cache.shelf() as shelf:
            with shelf.holds.turn():
                shelf.holds.take(self.name)
            release = partial(shelf.holds.release, self.name)
            try:
                attempts, pause, deadline = 0, 0.001, time.monotonic() + _LONGEST_WAIT_FOR_ROOM
                while (size := self.stored_size()) is None:
                    if attempts == _MOST_ATTEMPTS:
                        raise NoRoom
                    try:
                        if self._try_to_store(shelf_at(self.cache.path), -1):
                            attempts += 1
                            continue
                    except NoRoomYet:
                        if time.monotonic() > deadline:
                            raise
                    time.sleep(pause := min(pause * 1.2, 0.02))
                return Map(str(self.cache.path / self.name), size, self.label, release)
            except BaseException:
                release()
                raise

    def _try_to_store(self, shelf: Shelf, distance: int) -> bool:
        """False if another is at it. Even after True the shard is missing if another took the work over."""
        path = shelf.path / (self.name + PARTIAL)
        with shelf.holds.turn():
            if self.stored_size() is not None or _is_being_written(shelf, path):
                return False
            path.unlink(missing_ok=True)
            (shelf.path / self.name).unlink(missing_ok=True)
            shelf.make_room(self.size, self.cache.limit, distance)
            # Only a reader that waits shows a bar. The training's own bar has the line otherwise.
            stream = ProgressWriter(
                path, Task(self.label, self.size if self.is_exact else None) if distance < 0 else None
            )
            shelf.holds.take(path.name)
            status = os.fstat(stream.fileno())
            try:
                _reserve(stream, self.size)
            except OSError:
                stream.close()
                path.unlink()
                shelf.holds.release(path.name)
                raise
        is_whole = False
        try:
            with _heartbeat(stream):
                self._write(shelf, stream, distance)
                stream.flush()
            is_whole = True
        finally:
            try:
                # The stream is still open, so no new file can have its inode.
                with shelf.holds.turn(), suppress(FileNotFoundError):
                    if os.path.samestat(path.stat(), status):
                        path.replace(shelf.path / self.name) if is_whole else path.unlink()
            finally:
                shelf.holds.release(path.name)
                with suppress(OSError):
                    stream.close()
        return True

    def _write(self, shelf: Shelf, stream: BinaryIO, distance: int) -> None:
        if self.is_exact:
            self.write(stream)
            return
        content = self._content()
        with shelf.holds.turn():
            try:
                shelf.make_room(len(content) - self.size, self.cache.limit, distance)
            except NoRoomYet:  # it counts this very download, which must not wait for itself
                raise NoRoom from None
            _reserve(stream, len(content))
        stream.write(content)

    def _content(self) -> bytes:
        self.write(stream := io.BytesIO())
        return stream.getvalue()

    def _map_in_memory(self) -> Map:
        limit = "" if self.cache.limit is None else f" within cache_limit ({self.cache.limit:,} bytes)"
        problem = (
            f"The cache folder {self.cache.path} has no room for {self.label} ({self.size:,} bytes){limit}: "
            "its disk is full, or all of its shards are in use"
        )
        way_out = "Free the disk, raise cache_limit, or use a BlockShuffle with fewer window_blocks."
        held = sum(memory.size for memory in list(_in_memory.values()))
        if held + self.size > _SHARE_OF_MEMORY * available_memory():
            raise LatentsError(f"{problem}, and memory holds {held:,} bytes of shards already. {way_out}")
        if self.cache.path not in _warned:
            _warned.add(self.cache.path)
            logger.warning(f"{problem}. Each reader now fetches such shards into its own memory. {way_out}")
        memory = _in_memory[self.name] = MemoryMap(self._content())
        return memory


def _is_being_written(shelf: Shelf, path: Path) -> bool:
    try:
        return abs(time.time() - path.stat().st_mtime) < _SILENT_SECONDS and shelf.holds.is_held(path.name)
    except FileNotFoundError:
        return False


def _reserve(stream: BinaryIO, size: int) -> None:
    """The size counts against the limit from now on, and a full disk shows before the download."""
    os.ftruncate(stream.fileno(), size)
    if size and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(stream.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise


@contextmanager
def _heartbeat(stream: BinaryIO) -> Iterator[None]:
    done, descriptor = threading.Event(), stream.fileno()

    def beat() -> None:
        for _ in range(_LONGEST_HEARTBEAT):
            if done.wait(1):
                return
            with suppress(OSError):
                os.utime(descriptor)

    thread = threading.Thread(target=beat, name="lightning-latents-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Wishes:
    """Tells all who evict from a cache in how many batches one loader needs each shard. It is only advice, so a
    cache that cannot take it is left to say so when a shard is read."""

    def __init__(self, cache: ShardCache) -> None:
        self._cache, self._name = cache, uuid.uuid4().hex + WISHES
        self._shelf: Shelf | None = None

    def publish(self, distances: Mapping[str, int]) -> None:
        with suppress(NoRoom, LatentsError), self._cache.shelf() as shelf, shelf.holds.turn():
            if shelf is not self._shelf:
                shelf.holds.take(self._name)
                self._shelf = shelf
            (shelf.path / self._name).write_text(json.dumps(distances))

    def withdraw(self) -> None:
        if self._shelf:
            with suppress(OSError):
                (self._shelf.path / self._name).unlink()
            self._shelf.holds.release(self._name)
            self._shelf = None
