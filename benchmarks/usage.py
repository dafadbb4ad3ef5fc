"""What a process and its workers have used, from Linux's /proc; and the page cache's hold on a folder."""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_libc = ctypes.CDLL(None)


def family() -> list[int]:
    """This process's group."""
    members = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if os.getpgid(int(name)) == os.getpgrp():
                members.append(int(name))
    return members


def cpu_seconds(processes: list[int]) -> float:
    total, clock = 0.0, ctypes.c_int()
    for process in processes:
        if _libc.clock_getcpuclockid(process, ctypes.byref(clock)) == 0:
            with suppress(OSError):
                total += time.clock_gettime(clock.value)
    return total


def private_bytes(processes: list[int]) -> int:
    """Pages that were written since the fork, and shared memory. The page cache is not counted."""
    return 1024 * _total(processes, "smaps_rollup", ("Private_Dirty:", "Pss_Shmem:"))


def bytes_from_disk(processes: list[int]) -> int:
    return _total(processes, "io", ("read_bytes:",))


def stolen_seconds() -> float:
    """For how long, over all cores, the host has kept this virtual machine waiting."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache. Pages that some process has mapped stay."""
    for path in _files(folder):
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    """Into small pages, as a shuffled epoch leaves them. Reading ahead would give some files huge ones."""
    buffer = bytearray(2**22)
    for path in _files(folder):
        with path.open("rb", buffering=0) as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            while stream.readinto(buffer):
                pass


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _total(processes: list[int], file: str, keys: tuple[str, ...]) -> int:
    total = 0
    for process in processes:
        with suppress(OSError):
            lines = Path(f"/proc/{process}/{file}").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith(keys))
    return total
