"""Maps are bounded, hold no descriptor, belong to one process, and turn damage into errors."""

import multiprocessing
import os
import pickle
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from lightning_latents import LatentDataset, LatentLoader, LatentsError, Source
from lightning_latents.storage.files import fileset
from lightning_latents.storage.files.base import LocalFolder
from lightning_latents.storage.files.fileset import FileSet
from tests.support.data import flat, ids
from tests.support.descriptors import descriptors_under

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def file_set(folder, count):
    """File `n` holds the numbers from `100 * n` to `100 * n + 9`."""
    for number in range(count):
        (folder / f"{number}.bin").write_bytes((100 * number + np.arange(10, dtype="<i8")).tobytes())
    return FileSet([LocalFolder(str(folder)).file(f"{number}.bin") for number in range(count)])


def read(files, numbers, place=0):
    return files.numbers(np.array(numbers), 8 * place, "<i8", 1)[:, 0].tolist()


def maps_under(folder):
    return Path("/proc/self/maps").read_text().count(f"{folder}/")


def write_shards(folder, count):
    """Shard `n` holds one row, whose id is `n`."""
    header = save({"id": np.zeros(1, np.int64)})[:-8]
    for number in range(count):
        with open(f"{folder}/{number:05}.safetensors", "wb", buffering=0) as stream:
            stream.write(header + number.to_bytes(8, "little"))
    return Source(folder, layout="stacked")


def test_one_gather_spans_many_files_and_holds_no_descriptor(tmp_path):
    files = file_set(tmp_path, 50)
    numbers = np.random.default_rng(0).integers(50, size=500)
    assert read(files, numbers, 3) == (100 * numbers + 3).tolist()
    assert (maps_under(tmp_path), descriptors_under(tmp_path)) == (50, [])
    with open(tmp_path / "0.bin"):
        assert descriptors_under(tmp_path) == [str(tmp_path / "0.bin")]
    files.release()
    assert maps_under(tmp_path) == 0


def test_spans_outlive_the_release_and_the_deletion_of_their_files(tmp_path):
    files = file_set(tmp_path, 3)
    spans = files.spans(np.array([2, 0]), 8, 8)
    (tmp_path / "2.bin").unlink()
    files.check_some()
    files.release()
    assert spans.gather(8).view("<i8").tolist() == [[201], [1]]
    del spans
    assert maps_under(tmp_path) == 0


def test_maps_stay_under_the_limit_over_several_sets(tmp_path, monkeypatch):
    first = file_set(tmp_path, 40)
    second = FileSet(first.files)
    monkeypatch.setattr(fileset, "map_limit", lambda: 16)
    for start in range(0, 120, 4):
        numbers = [(start + step) % 40 for step in range(4)]
        assert read(first, numbers) == read(second, numbers) == [100 * number for number in numbers]
        assert maps_under(tmp_path) <= 16


def test_threads_that_drop_each_others_maps_still_read_right(tmp_path, monkeypatch):
    files = file_set(tmp_path, 30)
    monkeypatch.setattr(fileset, "map_limit", lambda: 8)
    requests = np.random.default_rng(0).integers(30, size=(300, 3))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda numbers: read(files, numbers), requests)) == (100 * requests).tolist()


def test_twenty_thousand_shards_are_read_with_few_descriptors(tmp_path):
    source, limits = write_shards(tmp_path, 20_000), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 16, limits[1]))
    try:
        rows = flat(ids(LatentLoader(LatentDataset(source), batch_size=500)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(rows) == list(range(20_000))


def test_neither_a_pickle_nor_a_forked_child_inherits_maps(tmp_path):
    files = file_set(tmp_path, 2)
    pickled = pickle.dumps(files)
    assert read(files, [0, 1]) == [0, 100]
    assert maps_under(tmp_path) == 2
    copy = pickle.loads(pickle.dumps(files))
    assert read(copy, [1]) == read(pickle.loads(pickled), [1]) == [100]
    assert maps_under(tmp_path) == 3

    results = multiprocessing.get_context("fork").SimpleQueue()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: results.put((maps_under(tmp_path), read(files, [1])))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert results.get() == (0, [100])


@pytest.mark.parametrize(("offset", "size"), [(73, 8), (-8, 8), (0, -1), (2**63 - 1, 8)])
def test_a_range_outside_its_file_names_the_file(tmp_path, offset, size):
    with pytest.raises(LatentsError, match=r"1\.bin is damaged.*but has 80"):
        file_set(tmp_path, 2).spans(np.array([0, 1]), np.array([0, offset]), np.array([8, size]))


def test_an_empty_file_gives_empty_spans(tmp_path):
    (tmp_path / "empty").touch()
    assert FileSet([LocalFolder(str(tmp_path)).file("empty")]).spans(np.array([0]), 0, 0).to_bytes() == [b""]


def test_a_file_that_changed_since_opening_is_named(tmp_path):
    files = file_set(tmp_path, 2)
    os.truncate(tmp_path / "0.bin", 40)
    (tmp_path / "1.bin").unlink()
    with pytest.raises(LatentsError, match=r"0\.bin has 40 bytes, but 80 were expected"):
        read(files, [0])
    with pytest.raises(LatentsError, match=r"Cannot open .*1\.bin"):
        read(files, [1])


def cut_short_while_mapped(folder):
    """Twenty files that were all read twice, of which the last is now empty."""
    files = file_set(folder, 20)
    for _ in range(2):
        files.check_some()
        files.spans(np.arange(20), 0, 8)
    (folder / "19.bin").write_bytes(b"")
    return files


def test_after_a_large_read_a_file_cut_short_is_found_by_checks_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_latents.storage.files.fileset._RECHECK_SECONDS", float("inf"))
    files = cut_short_while_mapped(tmp_path)
    with pytest.raises(LatentsError, match=r"19\.bin has 0 bytes, but 80"):
        for _ in range(3):
            files.check_some()


def test_a_small_read_looks_at_its_own_files_and_no_others(tmp_path):
    files = cut_short_while_mapped(tmp_path)
    files.check_anew(0)
    for number in range(19):
        files.check_some()
        files.spans(np.array([number]), 0, 8)
    files.check_some()
    with pytest.raises(LatentsError, match=r"19\.bin has 0 bytes, but 80"):
        files.spans(np.array([19]), 0, 8)
