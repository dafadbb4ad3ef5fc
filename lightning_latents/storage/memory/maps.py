"""Read-only maps that hold no descriptor. Python's own `mmap` keeps one open for each file before 3.13."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable

from lightning_latents.errors import LatentsError

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.malloc.restype = ctypes.c_void_p
libc.malloc.argtypes = [ctypes.c_size_t]
libc.free.restype = None
libc.free.argtypes = [ctypes.c_void_p]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

MAP_FAILED = ctypes.c_void_p(-1).value

live_addresses: set[int] = set()  # of this process's maps, whoever holds them


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """While this stays the same, so does a file's content. If it changes, the content may still be the same."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def check_size(label: str, size: int, status: os.stat_result) -> None:
    if status.st_size != size:
        raise LatentsError(
            f"{label} has {status.st_size:,} bytes, but {size:,} were expected. "
            "It was truncated or replaced: restore it, or copy it again, and then start the run again."
        )


class Map:
    """A whole file in memory. It is unmapped when the last reference to it goes.

    `refuse_changes` is given a descriptor of the file, now and whenever the file has another time.
    """

    def __init__(self, path: str, size: int, label: str, refuse_changes: Callable[[int], None] | None = None) -> None:
        self.size = size
        self._path = path
        self._label = label
        self._refuse_changes = refuse_changes
        descriptor = self._open()
        # An empty file cannot be mapped. One page beyond its end can, and is never read.
        self._length = max(size, 1)
        try:
            self._status = os.fstat(descriptor)
            self._version = version_of(self._status)
            check_size(label, size, self._status)
            if refuse_changes is not None:
                refuse_changes(descriptor)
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
        version = version_of(status)
        if version == self._version or not os.path.samestat(status, self._status):
            return
        if self._refuse_changes is None:
            check_size(self._label, self.size, status)
            return
        descriptor = self._open()
        try:
            self._refuse_changes(descriptor)
        finally:
            os.close(descriptor)
        self._version = version

    def _open(self) -> int:
        try:
            return os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise LatentsError(
                f"Cannot open {self._label}: {error.strerror}. Restore the file or correct the path."
            ) from error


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
