"""Long lists of rows, millions of keys and large globs are worked through once a node, or not at all."""

import time

import numpy as np
import pyarrow as pa
import pytest
import torch

from lightning_latents import Join, LatentDataset, LatentLoader, LatentsError, LatentsWarning, Source
from lightning_latents.dataset.dataset import opened_sources
from lightning_latents.dataset.join import partitions
from lightning_latents.dataset.select import listed
from lightning_latents.formats import detect
from lightning_latents.formats.indexed import rows as indexed_rows
from lightning_latents.formats.samples.folders import glob_listing
from tests.formats.indexed_support import write_litdata

ROWS = 20_000


@pytest.fixture
def numbers(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(ROWS))
    return tmp_path / "x.npy"


def values(source):
    return LatentDataset(source)[:]["x"].flatten().tolist()


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail(f"{name} was called again"))


@pytest.mark.parametrize("rows", [range(ROWS), range(7, 9000), range(5, ROWS, 3), range(ROWS - 1, 0, -2), range(3, 9)])
@pytest.mark.parametrize("exclude", [None, [0, 8, 11], range(6000, 12_000)])
def test_a_range_is_the_same_data_as_its_list(numbers, rows, exclude):
    as_range, as_list = (Source(numbers, rows=given, exclude=exclude) for given in (rows, list(rows)))
    assert values(as_range) == sorted(set(rows) - set(exclude or ()))
    states = [LatentLoader(LatentDataset(source), batch_size=2).state_dict() for source in (as_range, as_list)]
    assert states[0] == states[1]


def test_a_range_of_billions_of_rows_is_never_listed(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (10**10,))
    dataset = LatentDataset(Source(tmp_path / "x.npy", rows=range(10**9, 10**10), exclude=[10**9]))
    assert len(dataset) == 9 * 10**9 - 1
    assert next(iter(LatentLoader(dataset, batch_size=4, metadata=True, shuffle=False)))["_row"][0] == 10**9 + 1


@pytest.mark.parametrize(
    ("rows", "first"), [(range(10**30), ROWS), (range(-2, 9000), -2), (range(9000, -5, -1), -1), (range(-1, 3), -1)]
)
def test_a_range_beyond_the_rows_is_refused(numbers, rows, first):
    with pytest.raises(LatentsError, match=f"lists the rows {first},"):
        LatentDataset(Source(numbers, rows=rows))


@pytest.mark.parametrize("argument", ["rows", "exclude"])
def test_a_long_list_is_read_once_until_it_changes_and_all_ranks_warn(numbers, tmp_path, monkeypatch, argument):
    def check(rows):
        with pytest.warns(LatentsWarning, match="starts with the line 0"):
            found = values(Source(numbers, **{argument: path}))
        assert found == (rows if argument == "rows" else sorted(set(range(ROWS)) - set(rows)))

    monkeypatch.setattr(listed, "_LONG_LIST", 100)
    path = tmp_path / "list.csv"
    for rows in (list(range(0, ROWS, 2)), list(range(0, ROWS, 3))):
        path.write_text("\n".join(map(str, rows)))
        check(rows)
        with monkeypatch.context() as later_rank:
            forbid(later_rank, listed, "_from_file")
            check(rows)


def test_a_long_array_is_checked_against_each_source(numbers, tmp_path, monkeypatch):
    monkeypatch.setattr(listed, "_LONG_LIST", 100)
    rows = np.arange(ROWS)[::-2]
    assert values(Source(numbers, rows=rows)) == sorted(rows.tolist())
    assert values(Source(numbers, rows=rows, exclude=[1])) == sorted(rows.tolist())[1:]
    np.save(tmp_path / "short.npy", np.arange(100))
    with pytest.raises(LatentsError, match="has the rows 0 to 99"):
        LatentDataset(Source(tmp_path / "short.npy", rows=rows))


@pytest.mark.parametrize("suffix", ["", "é" * 100])
def test_keys_in_partitions_are_found_as_in_one_table(monkeypatch, suffix):
    monkeypatch.setattr(partitions, "_KEYS_IN_PARTITION", 16)
    monkeypatch.setattr(partitions, "_HASHED_AT_ONCE", 50)
    rng = np.random.default_rng(0)
    wanted, known = (
        [f"{'a' * (number % 20)}{number}{suffix}" if number % 50 else None for number in rng.integers(0, 900, 700)]
        for _ in range(2)
    )
    arrays = [pa.array(["cut off", *keys], pa.large_string())[1:] for keys in (wanted, known)]
    assert partitions.places_in(*arrays).tolist() == [
        known.index(key) if key and key in known else -1 for key in wanted
    ]
    assert partitions.count_distinct(arrays[1]) == len(set(known) - {None})


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Twenty rows in two folders, which count as many."""
    monkeypatch.setattr(glob_listing, "_FEWEST_FILES", 10)
    for row in range(20):
        add_row(tmp_path / "data" / "ab"[row // 10] / "deep", row)
    return tmp_path / "data"


def add_row(folder, row):
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / f"{row}.npz", x=np.array([row]))


def settled_values(source):
    time.sleep(0.1)  # The times of a folder that has just changed vouch for nothing.
    return values(source)


@pytest.mark.parametrize("pattern", ["*/deep/*.npz", "**/*.npz", "[a-c]/*/*"])
def test_a_large_glob_is_listed_once_until_a_folder_changes(files, monkeypatch, pattern):
    source = Source(files / pattern, layout="samples")
    assert settled_values(source) == list(range(20))
    with monkeypatch.context() as later_rank:
        forbid(later_rank, detect, "find_location")
        assert values(source) == list(range(20))

    (files / "c").mkdir()
    assert settled_values(source) == list(range(20))
    add_row(files / "c/deep", 20)
    assert settled_values(source) == list(range(21))
    (files / "a/deep/0.npz").unlink()
    assert values(source) == settled_values(source) == list(range(1, 21))


def test_a_large_glob_can_be_joined(files):
    time.sleep(0.1)
    pattern = files / "**/*.npz"
    batch = LatentDataset(Source(pattern, layout="samples", join=Join(pattern, fields={"y": "x"})))[:]
    assert torch.equal(batch["x"], batch["y"])


def test_a_small_field_of_wide_rows_is_requested_without_the_rest(tmp_path, monkeypatch):
    samples = [{"x": np.full(8, row), "wide": np.zeros(2**17, np.uint8)} for row in range(6)]
    write_litdata(tmp_path / "data", samples)
    requested = []
    monkeypatch.setattr(indexed_rows, "request_pages", lambda spans: requested.extend(spans.sizes))
    monkeypatch.setattr("lightning_latents.storage.files.fileset.request_pages", indexed_rows.request_pages)
    assert values(Source(tmp_path / "data", fields=["x"]))[::8] == list(range(6))
    assert 64 <= max(requested) < 1000

    for others in ({}, {"fields": ["x"], "read_ahead": "files"}):
        (source,) = opened_sources(LatentDataset(Source(tmp_path / "data", **others)))
        assert not source.table.files.request_rows
