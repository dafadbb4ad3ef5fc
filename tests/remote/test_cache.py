"""Processes that share a node's cache, are killed in it, or find its disk full."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest

from lightning_latents import LatentsError, Source
from lightning_latents.storage.cache import owners, shard
from lightning_latents.storage.cache.owners import living_peers
from lightning_latents.storage.files.location import find_location
from tests.remote.support import (
    cache_size,
    cached_files,
    checked_ids,
    heavy,
    loader_of,
    partial_files,
    wait_for_fetchers,
)
from tests.storage.clusters import set_quota
from tests.support.waiting import wait_until

# Another job of the node: it leases and maps shards, says so, and keeps them until its input ends. It imports no torch.
HOLDER = """
import sys
from lightning_latents import Source
from lightning_latents.formats.detect import open_table
files = open_table(Source(sys.argv[1])).files.files
leases = [files[int(number)].cached_shard().lease() for number in sys.argv[2:]]
maps = [files[int(number)].map() for number in sys.argv[2:]]
print("mapped", flush=True)
sys.stdin.read()
"""


@contextmanager
def holder(url, *shards):
    command = [sys.executable, "-c", HOLDER, url, *map(str, shards)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def stalled_holder(small, proxy):
    """A job in the middle of the download of shard 1."""
    proxy.fault = lambda request: "stall in body" if request.is_download else None
    with holder(small.url, 1) as process:
        assert proxy.stalling.wait(120)
        proxy.fault = lambda request: None
        yield process


@heavy
def test_jobs_that_start_together_fetch_each_shard_once(small, proxy):
    with holder(small.url, 0, 1, 2, 3) as first, holder(small.url, 0, 1, 2, 3) as second:
        wait_until(lambda: proxy.requests)
        assert checked_ids(loader_of(small.url)) == checked_ids(loader_of(small.folder))
        assert first.stdout.readline() == second.stdout.readline() == "mapped\n"
    assert sorted(proxy.downloads()) == [path.name for path in small.shards]


def test_sigkill_during_a_download_leaves_nothing_that_blocks_or_fools_the_next_run(
    small, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr(owners, "SILENT_SECONDS", 1e9)  # so only the lock's end can free the shard
    with stalled_holder(small, proxy):
        pass
    assert len(partial_files(tmp_path / "cache")) == 1
    assert checked_ids(loader_of(small.url)) == checked_ids(loader_of(small.folder))
    wait_for_fetchers()
    assert partial_files(tmp_path / "cache") == []


@heavy
def test_a_reader_that_waits_takes_over_when_the_downloader_is_killed(small, proxy, monkeypatch):
    monkeypatch.setattr(owners, "SILENT_SECONDS", 1e9)
    loader = loader_of(small.url)
    with ThreadPoolExecutor(1) as pool, stalled_holder(small, proxy) as process:
        epoch = pool.submit(checked_ids, loader)
        assert wait([epoch], 0.5).not_done
        assert proxy.downloads().count(small.shards[1].name) == 1
        process.kill()
        assert epoch.result(60) == checked_ids(loader_of(small.folder))


@heavy
def test_a_suspended_downloader_is_taken_over_and_does_no_harm_when_it_wakes(small, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(owners, "SILENT_SECONDS", 1.5)
    expected = checked_ids(loader_of(small.folder))
    with stalled_holder(small, proxy) as process:
        process.send_signal(signal.SIGSTOP)
        assert checked_ids(loader_of(small.url)) == expected
        proxy.resume.set()
        process.send_signal(signal.SIGCONT)
        assert process.stdout.readline() == "mapped\n"
    assert checked_ids(loader_of(small.url)) == expected
    assert cache_size(tmp_path / "cache") == small.size


def test_a_shard_in_use_stays_until_its_reader_ends(data, tmp_path):
    def read_others(rows):
        checked_ids(loader_of(data.url, {"mode": "eval"}, rows=rows, cache_limit=data.size // 8))
        return cached_files(tmp_path / "cache")

    with holder(data.url, 31) as process:
        assert process.stdout.readline() == "mapped\n"
        (held,) = cached_files(tmp_path / "cache")
        assert held in read_others(range(6 * 64))
    wait_until(lambda: not living_peers(tmp_path / "cache/fetched/.work", None))
    assert held not in read_others(range(6 * 64, 12 * 64))


def test_a_reader_waits_for_the_room_that_a_download_ahead_has_taken(small, proxy, caplog):
    folder = find_location(Source(small.url, cache_limit=small.size // 3)).folder
    ahead, needed = (folder.file(path.name) for path in small.shards[:2])
    proxy.fault = lambda request: "stall" if len(proxy.downloads()) == 1 and not proxy.resume.is_set() else None
    with ThreadPoolExecutor(2) as pool:
        pool.submit(ahead.cached_shard().prefetch, 5)
        assert proxy.stalling.wait(60)
        mapping = pool.submit(needed.map)
        assert wait([mapping], 0.3).not_done
        proxy.resume.set()
        assert mapping.result(60).size == needed.size
        assert needed.cached_shard().is_stored
    assert "no room" not in caplog.text


def test_a_cached_shard_that_was_cut_short_or_deleted_is_fetched_again(small, proxy, tmp_path):
    expected = checked_ids(loader_of(small.url))
    wait_for_fetchers()
    cut, deleted, *_ = cached_files(tmp_path / "cache")
    (tmp_path / "cache/fetched" / cut).unlink()
    (tmp_path / "cache/fetched" / cut).write_bytes(b"short")
    (tmp_path / "cache/fetched" / deleted).unlink()
    assert checked_ids(loader_of(small.url)) == expected
    assert len(proxy.downloads()) == 6


def test_deleting_the_cache_during_an_epoch_loses_no_row(small, tmp_path):
    batches = iter(loader_of(small.url, {"mode": "eval"}))
    found = checked_ids(islice(batches, 2))
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert found + checked_ids(batches) == checked_ids(loader_of(small.folder, {"mode": "eval"}))


def test_a_cache_folder_that_cannot_be_made_is_named(small, tmp_path):
    (tmp_path / "file").touch()
    folder = find_location(Source(small.url, cache_dir=tmp_path / "file")).folder
    with pytest.raises(LatentsError, match=r"Cannot write to the cache folder .*file/fetched.*cache_dir"):
        folder.file(small.shards[0].name).map()


@pytest.fixture
def full_disk(monkeypatch, tmp_path):
    set_quota(monkeypatch, tmp_path / "cache", 0)


def test_a_full_disk_loses_no_row_and_warns_once(small, tmp_path, caplog, full_disk):
    assert checked_ids(loader_of(small.url)) == checked_ids(loader_of(small.folder))
    assert caplog.text.count("has no room") == 1
    assert cache_size(tmp_path / "cache") == 0


def test_a_full_disk_with_too_little_memory_is_an_error(small, monkeypatch, full_disk):
    monkeypatch.setattr(shard, "available_memory", lambda: 100_000)
    with pytest.raises(LatentsError, match=r"has no room for s3://data/small/.*Free the disk"):
        list(loader_of(small.url))


ON_A_SMALL_DISK = """
import sys
from contextlib import suppress
from itertools import islice
from tests.remote.support import checked_ids, loader_of
url, folder, disk = sys.argv[1:]
remote, local = loader_of(url, cache_dir=disk), loader_of(folder)
assert checked_ids(remote) == checked_ids(local)
print("The disk holds a third of the data.", file=sys.stderr)
found = checked_ids(islice(remote, 20))
with suppress(OSError), open(disk + "/other job", "wb", 0) as stream:
    while True:
        stream.write(bytes(4096))
assert found + checked_ids(remote) == checked_ids(local)
with suppress(OSError), open(disk + "/other job", "ab", 0) as stream:
    while True:
        stream.write(bytes(4096))
assert checked_ids(loader_of(url, cache_dir=disk + "/empty")) == checked_ids(loader_of(folder))
"""


@heavy
def test_a_real_disk_that_is_small_and_then_fills_up_loses_no_row(data, tmp_path):
    """The disk is a tmpfs that only the child sees."""
    (disk := tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size={data.size // 3} tmpfs "$0" && exec "$@"'
    on_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
    if not shutil.which("unshare") or subprocess.run([*on_disk, "true"], capture_output=True, timeout=60).returncode:
        pytest.skip("this machine allows no private mount")
    result = run_python(ON_A_SMALL_DISK, data.url, data.folder, disk, prefix=on_disk)
    assert result.returncode == 0, result.stderr
    assert "has no room" in result.stderr.partition("a third of the data")[2]


@heavy
@pytest.mark.parametrize("fault", [None, "stall in body"])
def test_a_program_can_end_while_shards_are_fetched_ahead(data, proxy, fault):
    proxy.fault = lambda request: fault if request.is_download and len(proxy.downloads()) > 2 else None
    program = "import sys\nfrom tests.remote.support import loader_of\n"
    program += "batches = iter(loader_of(sys.argv[1]))\nnext(batches), next(batches)"
    result = run_python(program, data.url)
    assert (result.returncode, result.stderr) == (0, "")


def run_python(program, *arguments, prefix=()):
    command = [*prefix, sys.executable, "-c", program, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)
