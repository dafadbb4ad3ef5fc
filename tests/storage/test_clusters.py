"""The cache where clusters put it: shared between nodes, under a quota, in a container, or filled by version 0.1."""

import errno
import hashlib
import multiprocessing
import os
import socket
import time
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import save_file
from torch.utils.data import DataLoader

from lightning_latents import BlockShuffle, LatentDataset, LatentLoader, Source
from lightning_latents.storage.cache import folder as cache_folder
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.location import find_location
from tests.formats.arrays_support import exit_codes
from tests.remote.support import cached_files, partial_files, wait_for_fetchers
from tests.storage.clusters import after_each_write, bytes_under, move_to_node, set_disk, set_quota

FORK = multiprocessing.get_context("fork")
SHARDS, SHARD_ROWS, WIDTH = 16, 32, 256
ROWS = list(range(SHARDS * SHARD_ROWS))
SHARD_BYTES = SHARD_ROWS * WIDTH * 4 + 128  # at most


def values(rows):
    return (np.array(rows)[:, None] + np.arange(1, WIDTH + 1)).astype(np.float32)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Shards that are copied into the part that evicts, and ones that are converted into a part that does not."""
    copied, converted = tmp_path_factory.mktemp("copied"), tmp_path_factory.mktemp("converted")
    for shard in range(SHARDS):
        rows = values(ROWS[shard * SHARD_ROWS :][:SHARD_ROWS])
        save_file({"x": rows}, copied / f"shard{shard}.safetensors")
        np.save(converted / f"x_shard{shard}.npy", rows.astype(">f4"))
    return {"copied": copied, "converted": converted}


@pytest.fixture
def cache(tmp_path):
    yield tmp_path / "cache"
    wait_for_fetchers()


@pytest.fixture
def source(folders, cache):
    def source(kind="copied", **options):
        return Source(folders[kind], layout="stacked", cache_dir=cache, copy_to_cache=kind == "copied", **options)

    return source


def checked_rows(batches):
    found = []
    for batch in batches:
        (x,) = batch.values()
        rows = (x[:, 0].long() - 1).tolist()
        assert np.array_equal(x, values(rows))
        found += rows
    return found


def read_epoch(source):
    loader = LatentLoader(LatentDataset(source), batch_size=16, shuffle=BlockShuffle(window_blocks=2))
    assert sorted(checked_rows(loader)) == ROWS
    wait_for_fetchers()


@contextmanager
def running(function):
    process = FORK.Process(target=function)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize(
    ("kind", "limit", "boots", "locks"),
    [
        ("copied", None, "own", "local"),
        ("copied", 8 * SHARD_BYTES, "own", "local"),
        ("copied", None, "same", "local"),
        ("copied", None, "own", None),
        ("converted", None, "own", "local"),
        ("converted", None, "same", "local"),
    ],
)
def test_nodes_whose_locks_do_not_meet_read_the_right_values(source, tmp_path, monkeypatch, kind, limit, boots, locks):
    barrier = FORK.Barrier(3)

    def node():
        move_to_node(tmp_path, str(os.getpid()) if boots == "own" else None, locks)
        after_each_write(monkeypatch, lambda stream: time.sleep(0.01))  # so that the others meet half-written files
        barrier.wait(120)
        read_epoch(source(kind, cache_limit=limit))

    assert exit_codes(node, 3) == [0] * 3
    read_epoch(source(kind, cache_limit=limit))


@pytest.mark.parametrize("boot", ["other", None], ids=["another machine", "a clone of this one"])
def test_a_node_leaves_the_leased_and_half_written_shards_of_another_alone(source, cache, tmp_path, monkeypatch, boot):
    is_writing, may_finish = FORK.Event(), FORK.Event()

    def other_node():
        move_to_node(tmp_path, boot)
        folder = find_location(source()).folder
        leased, written = folder.file("shard14.safetensors"), folder.file("shard15.safetensors")
        with leased.cached_shard().lease():
            leased.map()
            after_each_write(monkeypatch, lambda stream: (is_writing.set(), may_finish.wait(120)))
            written.map()

    with running(other_node) as process:
        assert is_writing.wait(120)
        (leased,), partial = cached_files(cache), partial_files(cache)
        dataset = LatentDataset(source(cache_limit=4 * SHARD_BYTES, rows=range(14 * SHARD_ROWS)))
        assert checked_rows(LatentLoader(dataset, batch_size=16, mode="eval")) == ROWS[: 14 * SHARD_ROWS]
        wait_for_fetchers()
        assert leased in cached_files(cache)
        assert partial_files(cache) == partial != []
        may_finish.set()
        process.join(120)
        assert process.exitcode == 0
    read_epoch(source())


def test_what_a_failed_node_left_is_taken_over_and_removed(source, cache, tmp_path, monkeypatch):
    def failing_node():
        move_to_node(tmp_path, "failed")
        after_each_write(monkeypatch, lambda stream: os._exit(9))
        find_location(source()).folder.file("shard3.safetensors").map()

    assert exit_codes(failing_node) == [9]
    left = list(cache.glob("fetched/.work/failed-*"))
    assert len(left) == 3  # its sign of life, its leases and its partial file
    for path in left:
        os.utime(path, (time.time() - 3600,) * 2)
    read_epoch(source())
    assert not any(path.exists() for path in left)


def test_containers_may_have_the_same_process_id_and_host_name(source, cache, monkeypatch):
    """One is killed while it writes, and two that look just like it start together."""

    def enter_container():
        monkeypatch.setattr(os, "getpid", lambda: 1)
        monkeypatch.setattr(socket, "gethostname", lambda: "trainer-0")

    def killed():
        enter_container()
        after_each_write(monkeypatch, lambda stream: os._exit(9))
        find_location(source()).folder.file("shard3.safetensors").map()

    def restarted():
        enter_container()
        read_epoch(source())

    assert exit_codes(killed) == [9]
    assert len(partial_files(cache)) == 1
    assert exit_codes(restarted, 2) == [0, 0]
    assert len(cached_files(cache)) == SHARDS
    assert partial_files(cache) == []


@pytest.mark.parametrize(("has_progress", "content"), [(True, b"first"), (False, b"second")])
def test_a_wait_for_another_writer_lasts_as_long_as_it_has_progress(cache, monkeypatch, has_progress, content):
    monkeypatch.setattr(cache_folder, "_LONGEST_STALL", 0.6)
    is_writing = FORK.Event()

    def write_slowly(stream):
        is_writing.set()
        for _ in range(30):
            time.sleep(0.05 if has_progress else 4)
            stream.seek(0)
            stream.write(b"first")
            stream.flush()

    with running(lambda: Cache(cache).entry("tables", "key", write_slowly)):
        assert is_writing.wait(120)
        file = Cache(cache).entry("tables", "key", lambda stream: stream.write(b"second"))
    assert file.read(0, 10) == content


def test_the_last_shards_before_a_crash_are_not_trusted(source, cache, tmp_path):
    def before_the_crash():
        move_to_node(tmp_path, "crashed")
        read_epoch(source())

    assert exit_codes(before_the_crash) == [0]
    assert len(cached_files(cache)) == SHARDS
    for name, size in cached_files(cache).items():  # their pages never reached the disk
        path = cache / "fetched" / name
        written = path.stat().st_mtime_ns
        path.write_bytes(bytes(size))
        os.utime(path, ns=(written, written))
    read_epoch(source())


@pytest.mark.parametrize("kind", ["copied", "converted"])
def test_a_file_system_without_fallocate_or_hard_links_is_enough(source, cache, monkeypatch, caplog, kind):
    def refuse(*arguments):
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    monkeypatch.setattr(os, "link", refuse)
    read_epoch(source(kind))
    assert bytes_under(cache) >= len(ROWS) * WIDTH * 4
    assert "no room" not in caplog.text


def test_under_a_quota_shards_are_evicted_and_few_writes_fail(source, cache, monkeypatch, caplog):
    refused = set_quota(monkeypatch, cache, 8 * SHARD_BYTES)
    for _ in range(3):
        read_epoch(source())
    assert 0 < len(refused) <= 8  # of about 40
    assert "no room" not in caplog.text


def test_under_a_quota_shards_make_way_for_files_that_stay(source, cache, monkeypatch):
    read_epoch(source())
    set_quota(monkeypatch, cache, (SHARDS + 4) * SHARD_BYTES)
    read_epoch(source("converted"))
    assert len(cached_files(cache)) <= 4


@pytest.mark.parametrize("limit", [None, "1GB"])
def test_the_last_tenth_of_the_disk_stays_free(source, cache, monkeypatch, caplog, limit):
    total, taken = 100 * SHARD_BYTES, 80 * SHARD_BYTES
    set_disk(monkeypatch, cache, total, taken)
    sizes = []
    after_each_write(monkeypatch, lambda stream: sizes.append(bytes_under(cache)))
    read_epoch(source(cache_limit=limit))
    assert 0.85 * total < taken + max(sizes) <= 0.9 * total
    assert "no room" not in caplog.text


def test_a_disk_that_others_have_filled_beyond_that_still_caches(source, cache, monkeypatch):
    set_disk(monkeypatch, cache, total=1000 * SHARD_BYTES, taken=950 * SHARD_BYTES)
    read_epoch(source())
    assert len(cached_files(cache)) == SHARDS


def test_rows_outside_any_loader_stay_within_the_limit(source, cache, caplog):
    dataset = LatentDataset(source(cache_limit=3 * SHARD_BYTES))
    for row in np.random.default_rng(0).choice(ROWS, 60).tolist():
        assert np.array_equal(dataset[row]["x"], values([row])[0])
        assert sum(cached_files(cache).values()) <= 3 * SHARD_BYTES
    assert "no room" not in caplog.text


def test_a_job_gives_up_the_shards_that_it_is_not_reading(source, cache, caplog):
    limited, has_read, may_go_on = source(cache_limit=4 * SHARD_BYTES), FORK.Event(), FORK.Event()

    def idle_job():
        rows = ROWS[: 4 * SHARD_ROWS]
        batches = DataLoader(LatentDataset(limited), batch_size=16, sampler=rows)
        assert checked_rows(batches) == rows
        has_read.set()
        assert may_go_on.wait(120)
        assert checked_rows(batches) == rows

    with running(idle_job) as process:
        assert has_read.wait(120)
        held = set(cached_files(cache))
        assert np.array_equal(LatentDataset(limited)[ROWS[-1]]["x"], values(ROWS[-1:])[0])
        assert len(held - set(cached_files(cache))) == 1
        may_go_on.set()
        process.join(120)
        assert process.exitcode == 0
    assert "no room" not in caplog.text


def fill_as_the_release_did(folder, cache):
    """Zeros under the names that version 0.1 gave these shards."""
    (cache / "fetched").mkdir(parents=True)
    paths = []
    for shard in folder.iterdir():
        status = shard.stat()
        key = f"{shard}:{status.st_size}:{status.st_mtime_ns}:None"
        paths.append(cache / "fetched" / hashlib.sha256(key.encode()).hexdigest()[:32])
        paths[-1].write_bytes(bytes(status.st_size))
    return paths


def test_shards_of_the_release_are_not_read_and_are_evicted_first(source, folders, cache):
    old = fill_as_the_release_did(folders["copied"], cache)
    read_epoch(source(cache_limit=SHARDS * SHARD_BYTES))
    assert not any(path.exists() for path in old)


def test_files_of_the_release_are_removed_after_a_week_and_no_others(source, cache):
    (cache / "tables").mkdir(parents=True)
    old = [cache / "tables" / name for name in ("a" * 32, "a" * 32 + ".lock")]
    in_use, foreign = cache / "tables" / ("b" * 32), cache / "tables" / "scores.csv"
    for path in [*old, in_use, foreign]:
        path.write_text("0")
    for path in [*old, foreign]:
        os.utime(path, (time.time() - 8 * 24 * 3600,) * 2)
    read_epoch(source("converted"))
    assert set((cache / "tables").iterdir()) == {in_use, foreign}
