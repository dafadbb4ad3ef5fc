"""Keep a second writer out of a folder, for as long as any process of the first one lives.

These are POSIX record locks, and not `filelock`'s: the ranks of one job share them, and a forked loader worker does
not inherit them, so a killed job's lingering workers cannot hold up its rerun.
"""

import errno
import fcntl
import os
import threading
import weakref
from pathlib import Path

from lightning_latents.errors import warn
from lightning_latents.writing.targets.base import LOCK, busy

# A process's own record locks never conflict, and closing any descriptor of the file would drop them.
_held: set[Path] = set()
_guard = threading.Lock()


def _forget_inherited_locks() -> None:
    global _guard
    _guard = threading.Lock()
    _held.clear()


os.register_at_fork(after_in_child=_forget_inherited_locks)


class FolderLock:
    """One process's hold on a folder. The first process of a job takes a free folder, and its other ranks `join`."""

    def __init__(self, folder: Path, *, join: bool) -> None:
        self._path = folder.resolve() / LOCK
        with _guard:
            if self._path in _held:
                raise busy(folder)
            descriptor = os.open(self._path, os.O_RDWR | (0 if join else os.O_CREAT), 0o666)
            _held.add(self._path)
        self._close = weakref.finalize(self, _release, self._path, descriptor)
        try:
            if not join:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            # A writer that finished just now has removed the file that was opened.
            is_ours = os.path.samestat(os.fstat(descriptor), self._path.stat())
        except OSError as error:
            is_ours = error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
            if is_ours:
                warn(f"The file system of {folder} has no locks. Start no second writer there.")
        if not is_ours:
            self._close()
            raise busy(folder)

    def release(self, *, remove: bool = False) -> None:
        if remove and self._close.alive:
            self._path.unlink(missing_ok=True)
        self._close()


def _release(path: Path, descriptor: int) -> None:
    os.close(descriptor)
    _held.discard(path)
