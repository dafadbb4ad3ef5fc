"""Tell the kernel which pages to read.

Its own read-ahead is best when the data fits in memory, since every page it reads is needed soon. When the data does
not fit, those pages are evicted unused, and asking for the next batches' rows alone is many times faster.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from lightning_latents.storage.memory.maps import libc
from lightning_latents.storage.memory.spans import Spans

_PIDFD_OPEN = 434
_PROCESS_MADVISE = 440  # the same on every architecture that torch runs on
_MOST_RANGES = 1024
# One request reads no more than the device's read-ahead size, which is at least this by default.
_LONGEST_RANGE = 128 * 1024

_reads_parts = ContextVar("reads_parts", default=False)


@contextmanager
def reading_parts() -> Iterator[None]:
    """Within this block, only parts of the located rows will be read. So rows are mapped, and not requested or read."""
    token = _reads_parts.set(True)
    try:
        yield
    finally:
        _reads_parts.reset(token)


def reads_parts() -> bool:
    return _reads_parts.get()


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that the page cache can use, within the container's limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError, IndexError, ValueError):
        meminfo = (root / "proc/meminfo").read_text()
        kilobytes = meminfo.split("MemAvailable:")[1].split()[0]
        limits.append(int(kilobytes) * 1024)
    with suppress(OSError, ValueError):
        limits += _room_in_groups((root / "proc/self/cgroup").read_text(), root / "sys/fs/cgroup")
    return max(min(limits), 0)


def _room_in_groups(membership: str, root: Path) -> Iterator[int]:
    """What is left of each memory limit of this process's control group and those above it, in versions 2 and 1."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            base = root
            names = ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            base = root / "memory"
            names = ["memory.limit_in_bytes"]
        else:
            continue
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = base / level
            for name in names:
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield int((folder / name).read_text()) - _held_by_programs(folder)


def _held_by_programs(group: Path) -> int:
    """A group's usage would also count its page cache, which can make way."""
    with suppress(OSError, ValueError):
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        names = ("total_rss", "total_shmem") if "total_rss" in counts else ("anon", "shmem")
        return sum(int(counts.get(name, 0)) for name in names)
    return 0


def request_pages(spans: Spans) -> None:
    """Start reading the spans' pages from disk, without waiting for them."""
    starts = spans.addresses - spans.addresses % mmap.PAGESIZE
    lengths = np.where(spans.sizes > 0, spans.addresses + spans.sizes - starts, 0)

    # A long span is cut into several ranges.
    counts = -(-lengths // _LONGEST_RANGE)
    firsts = np.cumsum(counts) - counts
    skipped = (np.arange(counts.sum()) - np.repeat(firsts, counts)) * _LONGEST_RANGE
    range_starts = np.repeat(starts, counts) + skipped
    range_lengths = np.minimum(np.repeat(lengths, counts) - skipped, _LONGEST_RANGE)
    ranges = np.stack([range_starts, range_lengths], axis=1)

    requested = _request_together(ranges)
    for start, length in ranges[requested:].tolist():
        libc.madvise(start, length, mmap.MADV_WILLNEED)


def _request_together(ranges: np.ndarray) -> int:
    """Linux takes many ranges in one call, where the kernel and sandbox allow. Returns how many it took."""
    if sys.platform != "linux":
        return 0
    process = libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, os.getpid(), 0)))  # conda's Python has no os.pidfd_open
    if process < 0:
        return 0
    try:
        for first in range(0, len(ranges), _MOST_RANGES):
            part = ranges[first : first + _MOST_RANGES]
            arguments = (_PROCESS_MADVISE, process, part.ctypes.data, len(part), mmap.MADV_WILLNEED, 0)
            if libc.syscall(*map(ctypes.c_long, arguments)) < 0:
                return first
        return len(ranges)
    finally:
        os.close(process)
