"""What cannot be mapped is inflated once per node, whoever else is at it and whoever was killed at it."""

import ctypes
import multiprocessing
import os
import signal
import time

import pytest

from lightning_latents import LatentsError
from tests.formats.indexed_support import (
    FIXTURES,
    assert_same,
    copy_fixture,
    read_all,
    read_shuffled,
    snapshot,
    write_mds,
)
from tests.storage.clusters import after_each_write

PLAIN_TWINS = {
    "mds_zstd": "mds_ndarray",
    "litdata_zstd": "litdata_dict",
    "litdata_zstd_chunk": "litdata_dict",
    "litdata_zstd_sample": "litdata_dict",
    "litdata_arrow": "litdata_arrow",
}
SHARDS = 3
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def start():
    """Starts a function in a process of its own, and ends whatever still runs after the test."""
    processes = []

    def start(function):
        processes.append(FORK.Process(target=function))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def exit_code(process):
    process.join(120)
    return process.exitcode


def entries(cache):
    """The whole and the half-written files."""
    whole = [path for path in (cache / "shards").iterdir() if path.is_file() and not path.suffix]
    return whole + list(cache.glob("shards/.work/*.partial"))


@pytest.mark.parametrize("name", PLAIN_TWINS)
def test_many_processes_at_once_inflate_each_shard_once(name, tmp_path, monkeypatch, start):
    expected, log, barrier = read_all(FIXTURES / PLAIN_TWINS[name]), tmp_path / "log", FORK.Barrier(8)

    def note_slowly(stream):
        if not hasattr(stream, "noted"):
            stream.noted = True
            with log.open("a") as lines:
                print(os.path.basename(stream.name), file=lines)
            time.sleep(0.1)  # so that the others arrive while the shard is half written

    def read():
        barrier.wait(120)
        assert_same(read_all(FIXTURES / name, cache_dir=tmp_path / "cache"), expected)

    after_each_write(monkeypatch, note_slowly)
    assert [exit_code(process) for process in [start(read) for _ in range(8)]] == [0] * 8
    written = log.read_text().split()
    assert len(written) == len(set(written)) == len(entries(tmp_path / "cache")) == SHARDS


@pytest.mark.parametrize("name", ["mds_zstd", "litdata_zstd_sample"])
@pytest.mark.parametrize("is_waited_for", [False, True])
def test_a_writer_that_is_killed_leaves_nothing_that_is_read(name, is_waited_for, tmp_path, monkeypatch, start):
    expected, cache, is_writing = read_all(FIXTURES / PLAIN_TWINS[name]), tmp_path / "cache", FORK.Semaphore(0)

    def stop_halfway(stream):
        stream.truncate(100)
        is_writing.release()
        time.sleep(120)

    def read():
        assert_same(read_all(FIXTURES / name, cache_dir=cache), expected)

    with monkeypatch.context() as patched:
        after_each_write(patched, stop_halfway)
        writer = start(read)
    assert is_writing.acquire(timeout=120)
    assert [path.suffix for path in entries(cache)] == [".partial"]
    if is_waited_for:
        reader = start(read)
        reader.join(0.3)
        assert reader.is_alive()
    writer.kill()
    assert exit_code(writer) == -signal.SIGKILL
    assert exit_code(reader if is_waited_for else start(read)) == 0
    assert [path.suffix for path in entries(cache)] == [""] * SHARDS


def obey_permissions():
    """Root ignores modes, so this process gives up its capabilities."""
    if os.geteuid() == 0:
        version_3_and_own_pid, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3_and_own_pid, nothing) == 0


@pytest.mark.parametrize("name", PLAIN_TWINS)
def test_a_read_only_folder_is_read(name, tmp_path, start):
    folder, expected = copy_fixture(name, tmp_path), read_all(FIXTURES / PLAIN_TWINS[name])
    for path in folder.iterdir():
        path.chmod(0o444)
    folder.chmod(0o555)
    before = snapshot(folder)

    def read():
        obey_permissions()
        with pytest.raises(PermissionError):
            (folder / "new").touch()
        assert_same(read_all(folder, cache_dir=tmp_path / "cache"), expected)

    assert exit_code(start(read)) == 0
    assert snapshot(folder) == before
    folder.chmod(0o755)


def test_a_second_run_writes_nothing(tmp_path):
    read_all(FIXTURES / "mds_zstd", cache_dir=tmp_path)
    before = snapshot(tmp_path)
    assert_same(read_all(FIXTURES / "mds_zstd", cache_dir=tmp_path), read_all(FIXTURES / "mds_ndarray"))
    assert snapshot(tmp_path) == before


def test_only_the_shards_that_are_read_are_inflated(tmp_path):
    folder = write_mds(tmp_path / "data", {"x": ("str", None)}, [[[b"%d" % number]] for number in range(9)], "gz")
    assert read_all(folder, rows=[4], cache_dir=tmp_path) == [{"x": "4"}]
    assert len(entries(tmp_path)) == 3  # the fingerprint samples the first and the last


def test_a_rewritten_shard_of_the_same_size_is_inflated_anew(tmp_path):
    for time_ns, text in enumerate("XY"):
        written = write_mds(tmp_path / text, {"x": ("str", None)}, [[[text.encode()]]], "snappy")
        (tmp_path / "data").mkdir(exist_ok=True)
        for path in written.iterdir():
            os.utime(path.replace(tmp_path / "data" / path.name), ns=(time_ns, time_ns))
        assert read_all(tmp_path / "data", cache_dir=tmp_path) == [{"x": text}]


@pytest.mark.parametrize("name", PLAIN_TWINS)
def test_entries_that_were_cut_short_or_deleted_are_made_again(name, tmp_path):
    expected = read_all(FIXTURES / name, cache_dir=tmp_path)
    cut, deleted, _ = entries(tmp_path)
    os.truncate(cut, 200)
    deleted.unlink()
    assert_same(read_all(FIXTURES / name, cache_dir=tmp_path), expected)


@pytest.mark.parametrize("name", PLAIN_TWINS)
def test_a_bounded_cache_gives_the_same_rows(name, tmp_path):
    rows = read_shuffled(FIXTURES / name, cache_dir=tmp_path, cache_limit="1MB")
    assert_same(rows, read_all(FIXTURES / PLAIN_TWINS[name]))


@pytest.mark.parametrize("name", ["mds_bytes", "litdata_dict", "litdata_tokens"])
def test_what_can_be_mapped_needs_no_cache(name, tmp_path):
    read_all(FIXTURES / name, block_size=16 if "tokens" in name else None, cache_dir=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_the_folder_is_cache_dir_or_the_variable_or_the_platforms(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "platform"))
    monkeypatch.setenv("LIGHTNING_LATENTS_CACHE", str(tmp_path / "variable"))
    read_all(FIXTURES / "mds_zstd", cache_dir=tmp_path / "argument")
    assert os.listdir(tmp_path) == ["argument"]
    read_all(FIXTURES / "mds_zstd")
    assert sorted(os.listdir(tmp_path)) == ["argument", "variable"]
    monkeypatch.delenv("LIGHTNING_LATENTS_CACHE")
    read_all(FIXTURES / "mds_zstd")
    assert len(entries(tmp_path / "platform" / "lightning-latents")) == SHARDS


def test_a_cache_that_cannot_be_written_names_the_way_out(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LatentsError, match=r"Cannot write to the cache folder .*file/cache.*cache_dir"):
        read_all(FIXTURES / "mds_zstd", cache_dir=tmp_path / "file" / "cache")


@pytest.mark.parametrize("name", PLAIN_TWINS)
def test_a_full_disk_is_not_blamed_on_the_shard(name, tmp_path, monkeypatch):
    def fail(stream):
        raise OSError(28, "No space left on device")

    after_each_write(monkeypatch, fail)
    with pytest.raises(LatentsError, match=r"cache folder .*No space left"):
        read_all(FIXTURES / name, cache_dir=tmp_path)
    assert entries(tmp_path) == []
