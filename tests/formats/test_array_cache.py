"""What archives, odd arrays and columns put in the cache is made once per node, and never in their folder."""

import os
import signal
import time
import zipfile

import numpy as np
import pytest

from tests.formats.arrays_support import FORK, deflated_npz, exit_codes, latent, latents, numbers, write, zip_of
from tests.formats.indexed_support import read_shuffled, snapshot
from tests.storage.test_cache import after_each_write, obey_permissions

HALVES = list(enumerate([range(5), range(5, 10)]))
SOURCES = {
    "big-endian": {f"shard{n}.npy": latents(rows).astype(">f4") for n, rows in HALVES},
    "npz": {f"shard{n}.npz": deflated_npz({"x": latents(rows)}) for n, rows in HALVES},
    "zip": {f"{n}.zip": zip_of({f"{i}.npy": latent(i) for i in rows}, zipfile.ZIP_DEFLATED) for n, rows in HALVES},
    "tgz": {f"{n}.tgz": {f"{i}.npy": latent(i) for i in rows} for n, rows in HALVES},
    "parquet": {f"{n}.parquet": {"x": latents(rows).tolist()} for n, rows in HALVES},
    "files": {f"{i}.npy": latent(i) for i in range(10)},
}
ROWS = list(range(10))


@pytest.fixture(params=SOURCES)
def folder(request, tmp_path):
    return write(tmp_path / "data", SOURCES[request.param])


def entries(cache):
    """The whole and the half-written files."""
    whole = [path for path in cache.glob("*/*") if path.is_file() and not path.suffix]
    return whole + list(cache.glob("*/.work/*.partial"))


def test_many_processes_at_once_write_each_entry_once(folder, tmp_path, monkeypatch):
    log, barrier = tmp_path / "log", FORK.Barrier(4)

    def note_slowly(stream):
        if not hasattr(stream, "noted"):
            stream.noted = True
            with log.open("a") as lines:
                print(stream.name, file=lines)
            time.sleep(0.05)  # so that the others arrive while the entry is half written

    def read():
        barrier.wait(120)
        assert numbers(folder, cache_dir=tmp_path / "cache") == ROWS

    after_each_write(monkeypatch, note_slowly)
    assert exit_codes(read, 4) == [0] * 4
    written = log.read_text().splitlines()
    assert len(written) == len(set(written)) == len(entries(tmp_path / "cache"))


def test_a_writer_that_is_killed_leaves_nothing_that_is_read(folder, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    with monkeypatch.context() as patched:
        after_each_write(patched, lambda stream: os.kill(os.getpid(), signal.SIGKILL))
        assert exit_codes(lambda: numbers(folder, cache_dir=cache)) == [-signal.SIGKILL]
    assert {path.suffix for path in entries(cache)} == {".partial"}
    assert numbers(folder, cache_dir=cache) == ROWS
    assert {path.suffix for path in entries(cache)} == {""}


def test_a_read_only_folder_is_read(folder, tmp_path):
    for path in folder.iterdir():
        path.chmod(0o444)
    folder.chmod(0o555)
    before = snapshot(folder)

    def read():
        obey_permissions()
        with pytest.raises(PermissionError):
            (folder / "new").touch()
        assert numbers(folder, cache_dir=tmp_path / "cache") == ROWS

    assert exit_codes(read) == [0]
    assert snapshot(folder) == before
    folder.chmod(0o755)


def test_a_bounded_cache_gives_the_same_rows(folder, tmp_path):
    rows = read_shuffled(folder, cache_dir=tmp_path / "cache", cache_limit="1MB")
    assert np.array_equal([next(iter(row.values())).numpy() for row in rows], latents(ROWS))
