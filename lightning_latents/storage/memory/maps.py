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
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

MAP_FAILED = ctypes.c_void_p(-1).value

live_addresses: set[int] = set()  # of this process's maps, whoever holds them


class Map:
    """A whole file in memory. It is unmapped when the last reference to it goes."""

    def __init__(self, path: str, size: int, label: str, on_close: Callable[[], None] | None = None) -> None:
        self._path, self.size, self._label = path, size, label
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise LatentsError(
                f"Cannot open {label}: {error.strerror}. Restore the file or correct the path."
            ) from error
        try:
            self._status = os.fstat(descriptor)
            self._check_size(self._status.st_size)
            # An empty file cannot be mapped. One page beyond its end can, and is never read.
            self.address: int = libc.mmap(None, max(size, 1), mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
            if self.address == MAP_FAILED:
                raise LatentsError(
                    f"Cannot map {label}: {os.strerror(ctypes.get_errno())}. "
                    "If its file system has no mmap, set copy_to_cache=True."
                )
        finally:
            os.close(descriptor)
        live_addresses.add(self.address)
        # At exit a reader thread may still be copying, and the process is about to lose its maps anyway.
        weakref.finalize(self, _close, self.address, max(size, 1), on_close).atexit = False

    def advise(self, advice: int) -> None:
        libc.madvise(self.address, max(self.size, 1), advice)

    def check(self) -> None:
        """Reading beyond the end of a file that was cut short would end the process with SIGBUS."""
        try:
            status = os.stat(self._path)
        except OSError:
            return  # A deleted file stays whole for as long as it is mapped.
        if os.path.samestat(status, self._status):
            self._check_size(status.st_size)

    def _check_size(self, size: int) -> None:
        if size != self.size:
            raise LatentsError(
                f"{self._label} has {size:,} bytes, but {self.size:,} were expected. "
                "It was truncated or replaced: restore it, or copy it again."
            )


class MemoryMap(Map):
    """Stands in for the map of a file that found no room on disk."""

    def __init__(self, content: bytes) -> None:
        self.content, self.size = content, len(content)
        self.address = ctypes.cast(content, ctypes.c_void_p).value or 0  # type: ignore[arg-type]

    def advise(self, advice: int) -> None:
        pass

    def check(self) -> None:
        pass


def _close(address: int, length: int, on_close: Callable[[], None] | None) -> None:
    live_addresses.discard(address)
    libc.munmap(address, length)
    if on_close:
        on_close()
