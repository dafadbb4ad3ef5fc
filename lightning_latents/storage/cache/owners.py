"""The cache's lock scheme: every sign of work in a folder has an owner, and counts for as long as that owner lives.

An owner is one process at work in one folder. It has a random name, since host names and process ids repeat between
containers. All that it leaves in the folder's `.work` starts with that name:

    <owner>.alive                           locked by the process, and touched twice a second
    <owner>.leases/<file>                   one for each file that it has leased
    <owner>.recalls                         the files whose leases it last asked the others to give up
    <owner>.<random>.schedule               when one of its loaders needs which files
    <owner>.<random>.<file>.<size>.partial  a file that it is writing, and the room reserved for it

Locks may not reach other nodes, so the heartbeat decides whether an owner lives. The lock only shortens the wait for a
process of this node. The content of a file never depends on either: a wrong guess costs only a second download.
"""

import errno
import fcntl
import json
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_latents.errors import LatentsError

ALIVE = "alive"
LEASES = "leases"
RECALLS = "recalls"
SCHEDULE = "schedule"
PARTIAL = "partial"

HEARTBEAT_SECONDS = 0.5
_UNLOCKED_SECONDS = 3 * HEARTBEAT_SECONDS  # of silence. Then an owner of this node that holds no lock has ended
SILENT_SECONDS = 20.0  # then others take over what the owner is writing
_EXPIRY_SECONDS = 600.0  # then an owner on another node counts as ended
_LONGEST_WAIT_FOR_LOCK = 120.0

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def boot_id() -> str:
    """It names the running kernel, which all containers of a machine share."""
    try:
        return BOOT_ID.read_text().strip().replace("-", "")
    except OSError:
        return "unknown"


@dataclass(frozen=True)
class Reservation:
    """A file that is being written. All of its `size` counts as taken, so nothing has to be allocated on the disk."""

    name: str
    size: int
    written: int
    modified: float


@dataclass(frozen=True)
class Peer:
    """A living owner, and what it has in the folder."""

    name: str
    paths: list[Path]
    silence: float  # seconds since its last heartbeat

    @property
    def is_active(self) -> bool:
        """False for a process that is suspended, or whose node has just failed."""
        return self.silence < SILENT_SECONDS

    @property
    def boot(self) -> str:
        return self.name.partition("-")[0]

    def files(self, kind: str) -> list[Path]:
        return [path for path in self.paths if path.suffix == f".{kind}"]

    def reservations(self) -> list[Reservation]:
        found = []
        for path in self.files(PARTIAL):
            _, _, name, size, _ = path.name.split(".")
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append(Reservation(name, int(size), status.st_size, status.st_mtime))
        return found

    def schedules(self) -> list[dict[str, int]]:
        found = []
        for path in self.files(SCHEDULE):
            with suppress(OSError, ValueError):  # it is just being replaced
                found.append(json.loads(path.read_bytes()))
        return found

    def leases(self) -> list[str]:
        names: list[str] = []
        for folder in self.files(LEASES):
            with suppress(FileNotFoundError):
                names += os.listdir(folder)
        return names


class Owner:
    """This process, as the others in a folder see it. Until `close`, a thread calls `on_heartbeat(now)`."""

    def __init__(self, work: Path, on_heartbeat: Callable[[float], None]) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self._work = work
        self.name = _node(work) + uuid.uuid4().hex
        self._descriptor = os.open(self.path(ALIVE), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        _wait_for_lock(self._descriptor, self.path(ALIVE))
        # Unlike an event, a plain lock can be released from a finalizer, in whichever thread that interrupts.
        self._open = threading.Lock()
        self._open.acquire()
        thread = threading.Thread(target=self._beat, args=[on_heartbeat], name="lightning-latents-heartbeat")
        thread.daemon = True
        thread.start()

    def path(self, *parts: object) -> Path:
        return self._work / ".".join(map(str, (self.name, *parts)))

    @property
    def is_deleted(self) -> bool:
        """Someone has deleted the cache, or has taken this process for ended."""
        return not self.path(ALIVE).exists()

    def reserve(self, name: str, size: int) -> Path:
        """An empty file to write `name` in. No other writer ever has the same one."""
        partial = self.path(uuid.uuid4().hex, name, size, PARTIAL)
        partial.touch()
        return partial

    def now(self) -> float:
        """Show a sign of life. Returns its time by the file system's clock, since those of the nodes may differ."""
        os.utime(self.path(ALIVE))
        return self.path(ALIVE).stat().st_mtime

    def close(self) -> None:
        self._open.release()
        _remove(self.path(LEASES))
        _remove(self.path(RECALLS))
        _remove(self.path(ALIVE))
        os.close(self._descriptor)

    def _beat(self, on_heartbeat: Callable[[float], None]) -> None:
        while not self._open.acquire(timeout=HEARTBEAT_SECONDS):
            with suppress(OSError):
                on_heartbeat(self.now())


def living_peers(work: Path, own: Owner | None) -> list[Peer]:
    """The owners that still live, `own` among them. What the others have left behind is removed."""
    paths: dict[str, list[Path]] = {}
    with suppress(FileNotFoundError):
        for file in os.listdir(work):
            if file.rpartition(".")[2] in (ALIVE, LEASES, RECALLS, SCHEDULE, PARTIAL):
                paths.setdefault(file.partition(".")[0], []).append(work / file)
    now = own.now() if own else time.time()
    peers = []
    for name, its_paths in paths.items():
        if own and name == own.name:  # closing any descriptor of our own file would drop its lock
            peers.append(Peer(name, its_paths, silence=0.0))
            continue
        silence, has_ended = _look_at(work / f"{name}.{ALIVE}", now)
        if has_ended:
            for path in its_paths:
                _remove(path)
        else:
            peers.append(Peer(name, its_paths, silence))
    return peers


def _look_at(alive: Path, now: float) -> tuple[float, bool]:
    """For how long an owner has been silent, and whether it has ended."""
    try:
        # Opening it also makes a network disk ask the server for its times again.
        with alive.open("rb") as stream:
            silence = now - os.fstat(stream.fileno()).st_mtime
            # A free lock alone proves nothing: the owner may be just starting, or on a clone of this machine.
            if silence > _UNLOCKED_SECONDS and alive.name.startswith(_node(alive.parent)):
                with suppress(_NoLocks):
                    return silence, _try_lock(stream.fileno(), fcntl.LOCK_SH)
            return silence, silence > _EXPIRY_SECONDS
    except OSError as error:
        return _EXPIRY_SECONDS, error.errno in (errno.ENOENT, errno.ESTALE)


def _node(work: Path) -> str:
    """How the names of the owners start whose locks we see. Two mounts of a network disk may not see each other's."""
    return f"{boot_id()}-{work.stat().st_dev}-"


@contextmanager
def node_lock(work: Path) -> Iterator[None]:
    """Shut out the node's other processes for a moment. Only one thread of a process may be in here."""
    path = work / "lock"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _wait_for_lock(descriptor, path)
        yield
    finally:
        os.close(descriptor)


class _NoLocks(Exception):
    """The file system has none, as Lustre without its `flock` option. The heartbeat then decides on this node too."""


def _wait_for_lock(descriptor: int, path: Path) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_FOR_LOCK
    with suppress(_NoLocks):
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise LatentsError(
                    f"Another process has had {path} locked for {_LONGEST_WAIT_FOR_LOCK:.0f} seconds. It may be "
                    "suspended: continue or end it, or set another cache_dir."
                )
            time.sleep(0.001)


def _try_lock(descriptor: int, mode: int) -> bool:
    """The kernel drops such a lock when its process ends, however it ends, and a forked child inherits none."""
    try:
        fcntl.lockf(descriptor, mode | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        raise _NoLocks from error
    return True


def _remove(path: Path) -> None:
    if path.suffix == f".{LEASES}":
        shutil.rmtree(path, ignore_errors=True)
        return
    with suppress(OSError):
        path.unlink()
