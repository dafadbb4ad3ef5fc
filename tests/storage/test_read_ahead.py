"""Which pages are read from disk, and how the policy follows from the data's size and the memory."""

import ctypes
import mmap
import os
import sys
import time

import numpy as np
import pytest

from lightning_latents import LatentDataset, LatentLoader, LatentsError, Source
from lightning_latents.dataset import dataset as dataset_module
from lightning_latents.dataset.dataset import opened_sources
from lightning_latents.storage.files.base import LocalFolder
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory import page_hints as read_ahead
from lightning_latents.storage.memory.maps import Map, libc
from lightning_latents.storage.memory.page_hints import available_memory
from tests.support.data import ids, numbered

MB, PAGE = 2**20, mmap.PAGESIZE
MEMINFO = {"proc/meminfo": "MemTotal: 921600 kB\nMemFree: 1024 kB\nMemAvailable:  512000 kB\nCached: 9 kB\n"}
GROUPS = "sys/fs/cgroup"

MACHINES = {
    "no container": ({}, 500),
    "no limit": ({"proc/self/cgroup": "0::/\n", f"{GROUPS}/memory.max": "max\n"}, 500),
    "limit above the machine": ({"proc/self/cgroup": "0::/\n", f"{GROUPS}/memory.max": 800 * MB}, 500),
    "docker": ({"proc/self/cgroup": "0::/\n", f"{GROUPS}/memory.max": 100 * MB}, 100),
    "throttled": ({"proc/self/cgroup": "0::/\n", f"{GROUPS}/memory.max": "max", f"{GROUPS}/memory.high": 70 * MB}, 70),
    "slurm limits the job, not the step": (
        {
            "proc/self/cgroup": "0::/job:7/step\n",
            f"{GROUPS}/job:7/step/memory.max": "max\n",
            f"{GROUPS}/job:7/memory.max": 200 * MB,
            f"{GROUPS}/job:7/memory.stat": f"anon {50 * MB}\nfile {140 * MB}\nshmem {10 * MB}\n",
        },
        140,
    ),
    "version 1, whose group is mounted as the root": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n",
            f"{GROUPS}/memory/memory.limit_in_bytes": 300 * MB,
            f"{GROUPS}/memory/memory.stat": f"rss 1\nshmem 1\ntotal_cache {200 * MB}\ntotal_rss {20 * MB}\n",
        },
        280,
    ),
    "over its soft limit": (
        {"proc/self/cgroup": "0::/\n", f"{GROUPS}/memory.high": MB, f"{GROUPS}/memory.stat": f"anon {2 * MB}\n"},
        0,
    ),
    "unknown layout": ({"proc/self/cgroup": "something else\n"}, 500),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_available_memory_is_the_least_that_any_limit_leaves(tmp_path, machine):
    files, megabytes = MACHINES[machine]
    for name, content in (MEMINFO | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert available_memory(tmp_path) == megabytes * MB


def test_without_proc_the_physical_memory_counts(tmp_path):
    assert available_memory(tmp_path) == PAGE * os.sysconf("SC_PHYS_PAGES") >= available_memory() > 0


def policies(sources):
    return ["rows" if each.table.files.request_rows else "files" for each in opened_sources(LatentDataset(sources))]


def test_the_policy_follows_from_the_size_of_all_sources_together(tmp_path, monkeypatch):
    first, second = (numbered(tmp_path / name, 1000) for name in "ab")  # 20 KB each
    monkeypatch.setattr(dataset_module, "available_memory", lambda: 40_000)
    assert policies(first) == ["files"]
    assert policies([first, second]) == ["rows", "rows"]
    assert policies([Source(first, read_ahead="files"), second]) == ["files", "rows"]
    assert policies(Source(first, read_ahead="rows")) == ["rows"]
    with pytest.raises(LatentsError, match="read_ahead"):
        Source(first, read_ahead="random")


@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_policy_does_not_change_the_batches(tmp_path, num_workers):
    folder = numbered(tmp_path, 3000)
    by_rows = LatentLoader(LatentDataset(Source(folder, read_ahead="rows")), batch_size=50, num_workers=num_workers)
    assert ids(by_rows) == ids(LatentLoader(LatentDataset(folder), batch_size=50))


def cached_pages(path):
    file_map = Map(str(path), path.stat().st_size, "file")
    flags = np.zeros(-(-file_map.size // PAGE), np.uint8)
    arguments = ctypes.c_void_p(file_map.address), ctypes.c_size_t(file_map.size), ctypes.c_void_p(flags.ctypes.data)
    assert libc.mincore(*arguments) == 0
    return set(np.flatnonzero(flags & 1).tolist())


def evict(path):
    if sys.platform != "linux":
        pytest.skip("needs posix_fadvise")
    with path.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(path):
        pytest.skip("this file system keeps its files in memory")


def once_cached(path, pages):
    deadline = time.monotonic() + 30
    while not pages <= cached_pages(path) and time.monotonic() < deadline:
        time.sleep(0.01)
    return cached_pages(path)


@pytest.mark.parametrize("in_one_call", [True, False])
def test_rows_are_requested_before_they_are_copied_and_no_other_page_is_read(tmp_path, monkeypatch, in_one_call):
    path = tmp_path / "data"
    path.write_bytes(bytes(1024 * PAGE))
    evict(path)
    if not in_one_call:
        monkeypatch.setattr(read_ahead, "_PROCESS_MADVISE", -1)  # as in a sandbox that forbids it
    files = FileSet([LocalFolder(str(tmp_path)).file("data")])
    files.request_rows = True
    offsets, sizes = np.array([(10 * PAGE - 1, 2), (50 * PAGE + 5, 0), (300 * PAGE, 400 * PAGE), (1023 * PAGE, PAGE)]).T
    spans = files.spans(np.zeros(4, np.int64), offsets, sizes)
    wanted = {9, 10, *range(300, 700), 1023}
    assert once_cached(path, wanted) == wanted
    spans.to_bytes()
    assert cached_pages(path) == wanted


def test_the_pages_of_later_batches_arrive_while_the_first_one_trains(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.ones((2000, PAGE), np.uint8))
    dataset = LatentDataset(Source(path, read_ahead="rows"))
    order = list(LatentLoader(dataset, batch_size=4).sampler)
    evict(path)
    batches = iter(LatentLoader(dataset, batch_size=4, prefetch_factor=2))
    next(batches)
    # Only three batches have been copied by now. A row lies on two pages, because of the header.
    wanted = {row + page for row in order[: 4 * 12] for page in (0, 1)}
    assert wanted <= once_cached(path, wanted) <= {row + page for row in order[: 4 * 50] for page in (0, 1)}
