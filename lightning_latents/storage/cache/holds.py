"""What the processes of a node tell each other about one folder, through locks on single bytes of one file.

The kernel drops a process's locks when it ends, however it ends, and a forked child inherits none. One descriptor
serves any number of names.
"""

import errno
import fcntl
import hashlib
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_latents.errors import LatentsError

_LONGEST_WAIT = 120.0


class Holds:
    """Closing any descriptor of the file would drop all of the process's locks, so there is one object per folder."""

    def __init__(self, path: Path) -> None:
        self._path, self._process = path, os.getpid()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, _close_if_deleted, self._descriptor).atexit = False
        self._turn = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._counting = threading.RLock()  # the garbage collector may call `release` at any point

    @property
    def is_deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Shut out all other threads and processes, briefly. `take` and `is_held` need it."""
        deadline = time.monotonic() + _LONGEST_WAIT
        if not self._turn.acquire(timeout=_LONGEST_WAIT):
            raise self._stuck()
        try:
            while not self._try_lock(0):
                if time.monotonic() > deadline:
                    raise self._stuck()
                time.sleep(0.001)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, 0)
        finally:
            self._turn.release()

    def take(self, name: str) -> None:
        with self._counting:
            self._counts[name] += 1
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, _byte(name))

    def release(self, name: str) -> None:
        if os.getpid() != self._process:
            return
        with self._counting:
            self._counts[name] -= 1
            if not self._counts[name]:
                del self._counts[name]
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _byte(name))

    def is_held(self, name: str) -> bool:
        with self._counting:
            if name in self._counts or not self._try_lock(_byte(name)):
                return True
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _byte(name))
            return False

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def _stuck(self) -> LatentsError:
        return LatentsError(
            f"Another process has had {self._path} locked for {_LONGEST_WAIT:.0f} seconds. It may be suspended: "
            "continue or end it, or set another cache_dir."
        )


def _close_if_deleted(descriptor: int) -> None:
    """A forked child drops the objects that it inherited, and must keep the locks that it has taken since."""
    if os.fstat(descriptor).st_nlink == 0:
        os.close(descriptor)


def _byte(name: str) -> int:
    return 1 + int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest(), "little")
