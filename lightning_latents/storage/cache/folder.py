"""One sub-folder of the cache: who writes a missing file, and how room is made for it."""

import errno
import hashlib
import io
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache import leftovers
from lightning_latents.storage.cache.eviction import SPARE_SHARE, Stored, choose_victims, eviction_order, spare_bytes
from lightning_latents.storage.cache.leases import RECALL_SECONDS, Leases
from lightning_latents.storage.cache.owners import Owner, Peer, Reservation, boot_id, living_peers, node_lock
from lightning_latents.storage.files.atomic import atomic_write
from lightning_latents.storage.progress import CacheWrite

SHARDS = "fetched"  # the sub-folder that evicts, and that `cache_limit` bounds
RIGHT_NOW = -1  # as a distance in batches: a reader is waiting

_SHARD_NAME = re.compile("[0-9a-f]{40}|[0-9a-f]{32}")  # the shorter ones are version 0.1's, and are evicted too
_MOST_ATTEMPTS = 4
_PAUSE_FOR_DELETION = 0.1
_LONGEST_PAUSE = 0.02
_LONGEST_WAIT_FOR_DOWNLOADS = 30.0
_LONGEST_STALL = 3600.0  # if a living process writes no byte for so long, another starts the file too
_SHARE_OF_QUOTA = 7 / 8
_QUOTA_REMEMBERED_SECONDS = 600.0


class NoRoom(Exception):
    """The disk is full, or all that could make room is in use or needed sooner. It may pass within `patience` s."""

    def __init__(self, patience: float = 0.0) -> None:
        self.patience = patience


class DiskFull(NoRoom):
    """A write was refused, by the disk or by a quota."""


def file_name(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:40]


@dataclass(frozen=True)
class CacheItem:
    """What a file of the cache is to hold. Unless it `is_exact`, `size` is a guess.

    `write` raises no `OSError` but the stream's, and may be called again after a failure.
    """

    name: str
    write: Callable[[BinaryIO], None]
    size: int
    is_exact: bool
    task: CacheWrite | None


class CacheFolder:
    """This process's view of one sub-folder. Get it from `open_folder`.

    Only the folder of shards evicts. The files of the others stay, and are synced when they are written.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / ".work"
        self._evicts = path.name == SHARDS
        self.leases = Leases(self._work)
        self._reserving = threading.Lock()
        self._seen: dict[str, Stored] = {}
        self._quota = 0  # what the folder could hold when a write was last refused
        self._quota_expiry = 0.0
        if self._evicts:
            with suppress(OSError):
                self._remove_torn_shards()

    def stored_size(self, content: CacheItem) -> int | None:
        """None unless the file is there, and whole. A copy that was cut short would be blamed on the user's file."""
        path = self.path / content.name
        try:
            size = path.stat().st_size
            if content.is_exact:
                return size if size == content.size else None
            if self._records_size(content) and path.with_suffix(".size").read_bytes() != b"%d" % size:
                return None
        except OSError:
            return None
        return size

    def store(self, content: CacheItem, limit: int | None) -> None:
        """Write the file, or wait for the process that is at it."""
        attempts = 0
        pause = 0.001
        started = time.monotonic()
        while self.stored_size(content) is None:
            if attempts == _MOST_ATTEMPTS:
                raise LatentsError(
                    f"{self.path / content.name} was written {attempts} times, and is still missing or not whole. "
                    "Stop whatever deletes files from the cache, or set another cache_dir."
                )
            try:
                if self.try_to_store(content, limit, RIGHT_NOW):
                    attempts += 1
                    continue
                started = time.monotonic()
            except DiskFull:
                attempts += 1
                if attempts == _MOST_ATTEMPTS or not self._evicts:
                    raise
            except NoRoom as error:
                if time.monotonic() - started >= error.patience:
                    raise
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE)

    def try_to_store(self, content: CacheItem, limit: int | None, distance: int) -> bool:
        """Write a file that is needed in `distance` batches. False if another has, or is at it.

        Even after True it is missing if the cache was deleted meanwhile.
        """
        try:
            with self.leases.at_work() as owner:
                return self._write_unless_taken(owner, content, limit, distance)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                time.sleep(_PAUSE_FOR_DELETION)
                return True
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                if self._evicts:
                    self.shrink(content.size, distance)
                raise DiskFull from error
            raise LatentsError(
                f"Cannot write to the cache folder {self.path}: {error.strerror}. Set cache_dir to a local folder."
            ) from error

    def shrink(self, size: int, distance: int = RIGHT_NOW) -> int:
        """After a refused write: evict `size` bytes and an eighth, and stay that small. Returns the bytes freed.

        A quota cannot be asked for in a portable way, and the disk looks free meanwhile.
        """
        freed = leftovers.remove_old_files(self.path.parent, unused_for=0)
        with suppress(OSError), self._reserving:
            peers = self._peers()
            written = sum(reservation.written for reservation in _reservations(peers))
            used = sum(file.size for file in self._stored().values()) + written
            self._quota = int((used + freed) * _SHARE_OF_QUOTA)
            self._quota_expiry = time.monotonic() + _QUOTA_REMEMBERED_SECONDS
            freed += self._evict(peers, required=0, desired=used + size - self._quota, distance=distance)
        return freed

    def room(self, limit: int | None) -> int:
        """The bytes that the folder may grow to. With no limit that leaves out what it holds, and so errs low."""
        disk = self.disk_usage()
        room = disk.free - spare_bytes(disk.total, disk.free) if limit is None else limit
        if time.monotonic() < self._quota_expiry:
            room = min(room, self._quota)
        return max(room, 0)

    def disk_usage(self) -> "shutil._ntuple_diskusage":
        return shutil.disk_usage(next(folder for folder in (self.path, *self.path.parents) if os.path.exists(folder)))

    def _write_unless_taken(self, owner: Owner, content: CacheItem, limit: int | None, distance: int) -> bool:
        with self._reserving, node_lock(self._work):
            # In this order, since a writer renames its file without the lock.
            peers = self._peers()
            if _is_being_written(content.name, peers, owner.now()) or self.stored_size(content) is not None:
                return False
            if (self.path / content.name).exists() and self.stored_size(content) is None:
                (self.path / content.name).unlink(missing_ok=True)
            self._make_room(content.size, limit, distance, peers)
            partial = owner.reserve(content.name, content.size)
        # Another node would go on reading a torn shard after a crash of this one.
        sync = not self._evicts or any(peer.boot != boot_id() for peer in peers)
        try:
            write = content.write
            if self._evicts and not content.is_exact:
                # The limit holds at every moment, so the true size is reserved before a byte is written.
                buffer = io.BytesIO()
                content.write(buffer)
                partial = self._reserve_again(owner, partial, content, len(buffer.getbuffer()), limit, distance)
                write = _writer_of(buffer)
            self._write(content, write, partial, sync)
        finally:
            with suppress(OSError):
                partial.unlink()
        return True

    def _reserve_again(
        self, owner: Owner, partial: Path, content: CacheItem, size: int, limit: int | None, distance: int
    ) -> Path:
        with self._reserving, node_lock(self._work):
            partial.unlink()
            self._make_room(size, limit, distance, self._peers())
            return owner.reserve(content.name, size)

    def _write(self, content: CacheItem, write: Callable[[BinaryIO], None], partial: Path, sync: bool) -> None:
        path = self.path / content.name
        with atomic_write(path, partial, sync=sync, overwrite=False, task=content.task) as stream:
            write(stream)
            stream.flush()
            if self._records_size(content):
                with atomic_write(path.with_suffix(".size"), sync=False) as note:
                    note.write(b"%d" % os.fstat(stream.fileno()).st_size)
            if not sync:
                leftovers.note_unsynced_write(self._work)

    def _records_size(self, content: CacheItem) -> bool:
        """For copies of users' data, which are the files that come with a progress bar."""
        return not self._evicts and not content.is_exact and content.task is not None

    def _make_room(self, size: int, limit: int | None, distance: int, peers: Sequence[Peer]) -> None:
        if not self._evicts:
            return
        reservations = _reservations(peers)
        disk = self.disk_usage()
        free = disk.free - sum(max(reservation.size - reservation.written, 0) for reservation in reservations)
        has_quota = time.monotonic() < self._quota_expiry
        if limit is None and not has_quota and free - size >= SPARE_SHARE * disk.total:
            return

        stored = self._stored()
        reserved = sum(reservation.size for reservation in reservations if reservation.name not in stored)
        used = sum(file.size for file in stored.values()) + reserved
        required = size - free
        desired = size - free + spare_bytes(disk.total, free + used)
        if limit is not None:
            required = max(required, used + size - limit)
        if has_quota:
            desired = max(desired, used + size - self._quota)
            if distance != RIGHT_NOW:  # only a reader that waits tries its luck
                required = max(required, used + size - self._quota)
        self._evict(peers, required, desired, distance, reserved)

    def _evict(self, peers: Sequence[Peer], required: int, desired: int, distance: int, reserved: int = 0) -> int:
        """Evict from the files last seen, and return the bytes freed. `NoRoom` if they would be under `required`."""
        if max(required, desired) <= 0:
            return 0
        own = self.leases.owner
        others = [peer for peer in peers if own is None or peer.name != own.name]
        leased = {name for peer in others for name in peer.leases()}
        order = eviction_order(self._seen, [schedule for peer in peers for schedule in peer.schedules()])
        candidates = (candidate for candidate in order if self.leases.can_recall(candidate[0]))
        victims = choose_victims(candidates, self._seen, leased, required=required, desired=desired, distance=distance)

        if victims.leased_names and victims.size < max(required, desired):
            # All of them, since the first few may be in use.
            names = [name for name, its_distance in order if name in leased and its_distance > max(2 * distance, 0)]
            self.leases.recall(names)
            self.leases.ask_others_to_recall(names)
        if victims.size < required:
            if victims.size + victims.leased_size + reserved < required:
                raise NoRoom
            raise NoRoom(_LONGEST_WAIT_FOR_DOWNLOADS if reserved else RECALL_SECONDS)
        self.leases.recall(victims.names)
        self._remove(victims.names)
        return victims.size

    def _remove_torn_shards(self) -> None:
        peers = self._peers()
        for note in leftovers.notes_of_stopped_machines(self._work, peers):
            leased = {name for peer in peers if peer.is_active for name in peer.leases()}
            self._remove([name for name in leftovers.possibly_torn(note, self._stored()) if name not in leased])
            note.unlink(missing_ok=True)

    def _remove(self, names: Sequence[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            self._seen.pop(name, None)

    def _peers(self) -> list[Peer]:
        return living_peers(self._work, self.leases.owner)

    def _stored(self) -> dict[str, Stored]:
        """The whole files. A name stands for one content, so each is looked at only once."""
        seen = {}
        for name in filter(_SHARD_NAME.fullmatch, os.listdir(self.path)):
            with suppress(FileNotFoundError):
                seen[name] = self._seen.get(name) or _stored(self.path / name)
        self._seen = seen
        return seen


def _stored(path: Path) -> Stored:
    status = path.stat()
    return Stored(status.st_mtime, status.st_size)


def _reservations(peers: Sequence[Peer]) -> list[Reservation]:
    return [reservation for peer in peers if peer.is_active for reservation in peer.reservations()]


def _is_being_written(name: str, peers: Sequence[Peer], now: float) -> bool:
    return any(other.name == name and now - other.modified < _LONGEST_STALL for other in _reservations(peers))


def _writer_of(buffer: io.BytesIO) -> Callable[[BinaryIO], None]:
    def write(stream: BinaryIO) -> None:
        stream.write(buffer.getbuffer())

    return write


_folders: dict[str, CacheFolder] = {}
_opening = threading.RLock()


def open_folder(path: Path) -> CacheFolder:
    """The one object for a folder in this process, by whichever path it is reached."""
    with _opening:
        if str(path) not in _folders:
            real = os.path.realpath(path)
            if real not in _folders:
                _folders[real] = CacheFolder(path)
            _folders[str(path)] = _folders[real]
        return _folders[str(path)]


def _forget_the_parents_folders() -> None:
    global _opening
    _opening = threading.RLock()
    _folders.clear()


os.register_at_fork(after_in_child=_forget_the_parents_folders)
