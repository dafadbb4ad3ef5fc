"""Read-only maps that hold no descriptor. Python's own `mmap` keeps one open for each file before 3.13."""

import ctypes
import mmap
import os
import weakref
from typing import NamedTuple

from lightning_latents.errors import LatentsError

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

MAP_FAILED = ctypes.c_void_p(-1).value

live_addresses: set[int] = set()  # of this process's maps, whoever holds them


class Version(NamedTuple):
    """What tells a user's file, as it was when its header was read, from a later one at the same path."""

    modified: int
    inode: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_mtime_ns, status.st_ino, status.st_ctime_ns)

    def matches(self, status: os.stat_result) -> bool:
        # Either sign alone is harmless: some mounts make up inode numbers, and `chmod` moves the time of change.
        is_another_file = status.st_ino != self.inode and status.st_ctime_ns != self.changed
        return status.st_mtime_ns == self.modified and not is_another_file


def check_unchanged(label: str, size: int, version: Version | None, status: os.stat_result) -> None:
    """Refuse a file whose `status` shows another size or version. The cache's own files have no version."""
    if status.st_size != size:
        raise LatentsError(
            f"{label} has {status.st_size:,} bytes, but {size:,} were expected. "
            "It was truncated or replaced: restore it, or copy it again, and then start the run again."
        )
    if version is not None and not version.matches(status):
        raise LatentsError(
            f"{label} changed during the run: it was written, replaced or touched after the source was opened, so "
            "its header may no longer hold. Start the run again, which opens it anew."
        )


class Map:
    """A whole file in memory. It is unmapped when the last reference to it goes."""

    def __init__(self, path: str, size: int, label: str, version: Version | None = None) -> None:
        self.size = size
        self._path = path
        self._label = label
        self._version = version
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise LatentsError(
                f"Cannot open {label}: {error.strerror}. Restore the file or correct the path."
            ) from error
        # An empty file cannot be mapped. One page beyond its end can, and is never read.
        self._length = max(size, 1)
        try:
            self._status = os.fstat(descriptor)
            check_unchanged(label, size, version, self._status)
            self.address: int = libc.mmap(None, self._length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
            if self.address == MAP_FAILED:
                raise LatentsError(
                    f"Cannot map {label}: {os.strerror(ctypes.get_errno())}. "
                    "If its file system has no mmap, set copy_to_cache=True."
                )
        finally:
            os.close(descriptor)
        live_addresses.add(self.address)
        # At exit a reader thread may still be copying, and the process is about to lose its maps anyway.
        weakref.finalize(self, _unmap, self.address, self._length).atexit = False

    def advise(self, advice: int) -> None:
        libc.madvise(self.address, self._length, advice)

    def check(self) -> None:
        """Refuse a file that was written in place: the map shows its new bytes, and SIGBUS beyond its new end.

        A file that was deleted, or replaced by a rename, keeps its old bytes for as long as it is mapped.
        """
        try:
            status = os.stat(self._path)
        except OSError:
            return
        if os.path.samestat(status, self._status):
            check_unchanged(self._label, self.size, self._version, status)


class MemoryMap(Map):
    """Stands in for the map of a file that found no room on disk."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.size = len(content)
        self.address = ctypes.cast(content, ctypes.c_void_p).value or 0  # type: ignore[arg-type]

    def advise(self, advice: int) -> None:
        pass

    def check(self) -> None:
        pass


def _unmap(address: int, length: int) -> None:
    live_addresses.discard(address)
    libc.munmap(address, length)
