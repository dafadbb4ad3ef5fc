import hashlib
import json
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_latents import LatentDataModule, LatentDataset, LatentWriter, Source
from lightning_latents.cli import main
from tests.writing.rows import expected_rows, read_rows, snapshot, write_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
THIRD_SHARD = "000000000016.latents.safetensors"


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(["verify", *map(str, arguments), "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["ok"] else 1)
        return report

    return run


@pytest.fixture
def data(tmp_path):
    """Five shards of eight rows."""
    return write_rows(tmp_path / "data", 40, shard_size=1000)


def listed(report):
    header, *rows = Path(report["bad_rows_file"]).read_text().split()
    assert header == "_row"
    return list(map(int, rows))


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def write_values(path, **fields):
    with LatentWriter(path, allow_nonfinite=True) as writer:
        writer.write(fields)
    return path


def test_sound_data_passes_and_nothing_is_written(verify, data, tmp_path):
    before = snapshot(tmp_path)
    assert verify(data) == {
        "ok": True,
        "complete": True,
        "rows": 40,
        "checksums": 5,
        "bad_rows": 0,
        "bad_rows_file": None,
        "problems": [],
    }
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["mds_dynamic", "mds_zstd", "mds_pickle", "litdata_varlen", "litdata_arrow"])
def test_other_formats_pass(verify, name):
    report = verify(FIXTURES / name)
    assert (report["ok"], report["rows"]) == (True, 60)


@pytest.mark.parametrize("seed", range(6))
def test_any_flipped_bit_in_a_shard_is_found(verify, data, seed):
    rng = random.Random(seed)
    first = rng.randrange(5) * 8
    shard = data / f"{first:012d}.latents.safetensors"
    flip(shard, rng.randrange(shard.stat().st_size))
    report = verify(data)
    assert [problem["kind"] for problem in report["problems"]] == ["file"]
    assert shard.name in report["problems"][0]["message"]
    assert listed(report) == list(range(first, first + 8))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 700), lambda path: flip(path, -1)])
def test_the_list_lets_the_rest_be_read(verify, data, damage):
    damage(data / THIRD_SHARD)
    report = verify(data)
    assert (report["rows"], report["bad_rows"]) == (40, 8)
    rest = [*range(16), *range(24, 40)]
    assert read_rows(Source(data, exclude=report["bad_rows_file"])) == expected_rows(rest)
    assert verify(data, "--exclude", report["bad_rows_file"])["ok"]


def test_a_filter_that_meets_a_lost_shard_works_after_a_second_run(verify, data):
    (data / THIRD_SHARD).unlink()
    report = verify(data, "--where", "id < 30")
    assert (report["complete"], listed(report)) == (False, list(range(16, 24)))
    report = verify(data, "--where", "id < 30", "--exclude", report["bad_rows_file"])
    assert (report["ok"], report["rows"]) == (True, 22)


@pytest.mark.parametrize("name", ["mds_ndarray", "mds_zstd"])
def test_the_checksums_of_mds_are_compared(verify, tmp_path, name):
    data = shutil.copytree(FIXTURES / name, tmp_path / "data")
    index = json.loads((data / "index.json").read_text())
    for shard in index["shards"]:
        stored = shard["zip_data"] or shard["raw_data"]
        stored["hashes"] = {"sha1": hashlib.sha1((data / stored["basename"]).read_bytes()).hexdigest()}
    (data / "index.json").write_text(json.dumps(index))
    assert (report := verify(data))["ok"] and report["checksums"] == 3
    flip(next(data.glob("shard.00001.*")), -1)
    assert listed(verify(data)) == list(range(23, 46))


def test_damage_without_a_checksum_is_pinned_to_its_rows(verify, tmp_path):
    data = shutil.copytree(FIXTURES / "litdata_dict", tmp_path / "data")
    flip(data / "chunk-0-1.bin", 0)  # the row count of the shard with rows 23 to 29
    chunk = data / "chunk-0-0.bin"
    flip(chunk, int(np.frombuffer(chunk.read_bytes(), "<u4", 24)[1 + 5]) + 2)  # a size in row 5
    report = verify(data)
    assert listed(report) == [5, *range(23, 30)]
    assert len(read_rows(Source(data, exclude=report["bad_rows_file"]))) == 52


def test_a_source_that_does_not_open_fails_with_the_reason(verify, tmp_path):
    data = shutil.copytree(FIXTURES / "mds_ndarray", tmp_path / "data")
    os.truncate(data / "shard.00001.mds", 100)
    report = verify(data, "--bad-rows", "bad.txt")
    assert (report["ok"], report["complete"], report["bad_rows_file"]) == (False, False, None)
    assert "shard.00001.mds has 100 bytes" in report["problems"][0]["message"]


def test_rows_that_do_not_fit_their_declaration_are_listed(verify):
    fields = "{latents_512: {dtype: float16, shape: [4, 8, 8]}}"
    assert listed(verify(FIXTURES / "mds_bytes", "--fields", fields)) == list(range(3, 60, 7))


def test_a_rare_shape_that_would_stop_training_is_listed(verify, tmp_path):
    data = write_values(tmp_path / "data", z=[torch.ones(2 + (row == 100)) for row in range(1000)])
    report = verify(data)
    assert listed(report) == [100]
    assert "uneven=True" in report["problems"][0]["message"]
    assert verify(data, "--fields", "{z: {uneven: true}}")["ok"]
    assert listed(verify(data, "--fields", "{z: {pad: 2}}")) == [100]


def test_nonfinite_rows_are_listed_as_stored(verify, tmp_path):
    even, uneven = torch.ones(50, 2, 3).bfloat16(), [torch.ones(row % 4) for row in range(50)]
    even[[0, 30], 1, 2], uneven[7][2], uneven[49][0] = torch.nan, torch.inf, -torch.inf
    data = write_values(tmp_path / "data", even=even, uneven=uneven, id=torch.arange(50))
    report = verify(data)
    assert [(problem["kind"], problem["first_rows"]) for problem in report["problems"]] == [
        ("nonfinite", [0, 30]),
        ("nonfinite", [7, 49]),
    ]
    assert len(LatentDataset(Source(data, exclude=report["bad_rows_file"]))) == 46
    assert listed(verify(data, "--where", "id > 20")) == [30, 49]
    assert listed(verify(data, "--fields", "{z: {options: even, axis: 0}}")) == [0, 30]
    assert listed(verify(data, "--fields", "even", "--flatten")) == [1, 61]
    assert verify(data, "--allow-nonfinite")["ok"]


def test_a_cast_that_overflows_is_found(verify, tmp_path):
    data = write_values(tmp_path / "data", z=torch.tensor([[1.0], [7e4], [2.0]]))
    assert verify(data)["ok"]
    assert listed(verify(data, "--fields", "{z: {cast: float16}}")) == [1]


def test_the_new_list_can_replace_the_old_one(verify, data):
    Path("bad-rows.txt").write_text("_row\n3\n")
    (data / THIRD_SHARD).unlink()
    report = verify(data, "--exclude", "bad-rows.txt")
    assert (report["bad_rows_file"], listed(report)) == ("bad-rows-2.txt", [3, *range(16, 24)])
    assert Path("bad-rows.txt").read_text() == "_row\n3\n"


def test_a_named_list_is_written_even_if_empty(verify, data):
    assert listed(verify(data, "--bad-rows", "bad.csv")) == []
    assert len(LatentDataset(Source(data, exclude="bad.csv"))) == 40


@pytest.mark.parametrize("name", ["notes.txt", "bad.json", "nowhere/bad.txt", "data"])
def test_a_list_that_cannot_be_written_is_refused_before_the_pass(data, tmp_path, capsys, name):
    (tmp_path / "notes.txt").write_text("mine\n")
    assert main(["verify", str(data), "--bad-rows", str(tmp_path / name)]) == 2
    assert "Verifying" not in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "mine\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_text_names_the_damage_and_shows_progress(data, tmp_path, capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("FORCE_COLOR", "1") if is_terminal else monkeypatch.delenv("FORCE_COLOR", raising=False)
    (data / THIRD_SHARD).unlink()
    assert main(["verify", str(data), "--bad-rows", str(tmp_path / "bad.txt")]) == 1
    out, err = capsys.readouterr()
    assert f"'{THIRD_SHARD}' is missing" in out and f"exclude='{tmp_path}/bad.txt'" in out
    assert ("40/40" if is_terminal else "Verifying: 40 of 40 rows") in err


def test_a_misspelt_argument_is_told_before_the_pass(data, capsys):
    assert main(["verify", str(data), "--where", "idd > 3"]) == 1
    told = capsys.readouterr().err
    assert told.index("'idd'") < told.index("Verifying")


def test_the_advice_for_a_run_under_way_keeps_its_order_and_its_split(tmp_path, capsys):
    data = write_values(tmp_path / "data", id=torch.arange(100), x=1 / (torch.arange(100) - 3))
    assert main(["verify", str(data), "--bad-rows", str(tmp_path / "bad.txt")]) == 1
    advice = re.search("out of a new run.*\nFor a run under way.*skip_rows='(.*)'", capsys.readouterr().out)

    def ids(loader):
        return [row for batch in loader for row in batch["id"].tolist()]

    before = LatentDataModule(data, batch_size=4, val_fraction=0.2)
    batches = iter(before.train_dataloader())
    next(batches)
    after = LatentDataModule(Source(data, skip_rows=advice[1]), batch_size=4, val_fraction=0.2)
    after.load_state_dict(before.state_dict())
    planned = ids(batches)
    served = ids(after.train_dataloader())
    held_out = ids(before.val_dataloader())
    assert [old for old, new in zip(planned, served, strict=True) if old != new] == [3]
    assert ids(after.val_dataloader()) == held_out
    assert not set(served) & set(held_out)


def test_skipped_rows_are_not_checked_again_and_stay_on_the_list(verify, data, tmp_path):
    (data / THIRD_SHARD).unlink()
    config = tmp_path / "source.yaml"
    config.write_text(f"path: {data}\nskip_rows: {list(range(16, 24))}")
    assert (verify(config)["ok"], verify(config)["rows"]) == (True, 32)
    config.write_text(f"path: {data}\nskip_rows: [2, 16]")
    assert listed(verify(config)) == [2, *range(16, 24)]


def write_parquet(path, values):
    """Values that are stored as they are, so that only the checksum of their page can show a change."""
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({path.stem[0]: values}), path, write_page_checksum=True, **options)


def test_a_changed_value_in_parquet_fails_its_page_checksum(verify, tmp_path):
    (tmp_path / "data").mkdir()
    for shard in range(3):
        write_parquet(tmp_path / f"data/x{shard}.parquet", np.arange(10) + 1000 * shard)
    assert verify("data")["checksums"] == 3
    damaged = tmp_path / "data/x1.parquet"
    flip(damaged, damaged.read_bytes().index(np.int64(1004).tobytes()))
    report = verify("data")
    assert "x1.parquet" in report["problems"][0]["message"]
    assert listed(report) == list(range(10, 20))
    rest = LatentDataset(Source("data", exclude=report["bad_rows_file"]))
    assert [int(row["x"]) for row in rest] == [*range(10), *range(2000, 2010)]


def test_the_checksums_of_a_joined_table_are_compared_too(verify, data, tmp_path):
    labels = tmp_path / "labels.parquet"
    write_parquet(labels, np.arange(40) + 1000)
    assert verify(data, "--join", labels)["checksums"] == 6
    flip(labels, labels.read_bytes().index(np.int64(1004).tobytes()))
    report = verify(data, "--join", labels)
    assert not report["complete"]
    assert "labels.parquet" in report["problems"][0]["message"]
