"""Globs as the names of fields, patterns in keys, and `Join(on=)`."""

import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from lightning_latents import Field, Join, LatentsError, Source
from tests.dataset.helpers import named, opened, read, written
from tests.dataset.training import data_module


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["folder", "tar"])
def rows_of(request):
    """Makes a source with a row for each dict of arrays."""

    def make(rows):
        Path("rows").mkdir()
        with tarfile.open("rows.tar", "w") as archive:
            for number, arrays in enumerate(rows):
                np.savez(f"rows/{number}.npz", **arrays)
                archive.add(f"rows/{number}.npz", f"{number}.npz")
        return Source("rows" if request.param == "folder" else "rows.tar", layout="samples")

    return make


def test_a_glob_finds_each_rows_own_name(rows_of):
    """There are more names than opening looks at files."""
    source = rows_of([{f"z_{row}": np.full(row + 1, row), "other": 0} for row in range(40)])
    assert [row.tolist() for row in read(source, fields={"z": "z_*"})["z"]] == [[row] * (row + 1) for row in range(40)]


def test_a_glob_that_matches_two_names_is_refused_with_the_file(rows_of):
    source = rows_of([{"z_1": [1]}, {"z_1": [1], "z_2": [2]}])
    with pytest.raises(LatentsError, match=r"'z_\*' matches 'z_1', 'z_2' in .*(1\.npz|row 1 \('1' in .*rows\.tar)"):
        read(source, fields={"z": "z_*"})


def test_a_row_that_a_glob_misses_is_refused_or_takes_the_default(rows_of):
    source = rows_of([{"z_1": [1]}, {"y": [2]}, {"z_2": [3]}])
    with pytest.raises(LatentsError, match=r"'z_\*' is absent in row 1 \(.*(1\.npz|rows\.tar)"):
        read(source, fields={"z": "z_*"})
    with pytest.raises(LatentsError, match=r"no field 'x_\*', nor one that matches it in .*(0\.npz|rows\.tar)"):
        read(source, fields={"z": "x_*"})
    assert read(source, fields={"z": Field("z_*", default=0)})["z"].tolist() == [[1], [0], [3]]


def test_globs_in_shards_and_columns():
    np.savez("shard0.npz", z_2=np.zeros((1, 2)))
    np.savez("shard1.npz", z_3=np.ones((1, 3)))
    assert [row.tolist() for row in read("shard*.npz", fields={"z": "z_*"})["z"]] == [[0, 0], [1, 1, 1]]
    pq.write_table(pa.table({"a_x": [1], "b[0]": [2], "b0": [3]}), "table.parquet")
    batch = read("table.parquet", fields={"a": "a_*", "b": "b[0]"})
    assert (batch["a"].item(), batch["b"].item()) == (1, 2)
    with pytest.raises(LatentsError, match=r"matches 'b\[0\]', 'b0' in every row of .*table\.parquet"):
        opened("table.parquet", fields={"b": "b*"})


def test_patterns_pair_the_files_of_one_folder():
    names = ["a_b_0-9_64x64", "a_b_9-9_64x64", "a_0-9_32x32"]
    for name in names:
        np.savez(f"{name}_vae.npz", latent=np.zeros(2))
    for length, name in enumerate(["a", "a_b"], 1):
        np.savez(f"{name}_text.npz", **{f"t5_{length}": np.ones((length + 1, 4))})
    join = Join("*_text.npz", key_pattern="(.*)_text", fields={"text": "t5_*"})
    batch = read("*_vae.npz", layout="samples", key_pattern=r"(.*)_\d+-\d+_", join=join, fields=["_key", "text"])
    assert [(key[:3], len(text)) for key, text in zip(batch["_key"], batch["text"], strict=True)] == [
        ("a_0", 2),
        ("a_b", 3),
        ("a_b", 3),
    ]


def test_a_pattern_that_misses_a_key_is_refused_with_the_row(tmp_path):
    labels = written(Path("labels.csv"), "name,label\nimg-a,1\nb,2\n")
    source = named(tmp_path, ["a_1", "b"])
    with pytest.raises(LatentsError, match=r"finds nothing in 'b', the key of row 1 \(.*b\.npy\)"):
        opened(source, join=labels, key_pattern="(.*)_1")
    with pytest.raises(LatentsError, match=r"finds nothing in 'b', the key of row 1 \(.*labels\.csv\)"):
        opened(source, join=Join(labels, key="name", key_pattern="img-(.*)"))


def test_a_changed_pattern_is_matched_anew(tmp_path):
    labels = written(Path("labels.csv"), "name,label\na,1\nb,2\n")
    source = named(tmp_path, ["a_b", "b_a"])
    assert read(source, join=labels, key_pattern="(.)_")["label"].tolist() == [1, 2]
    assert read(source, join=labels, key_pattern="_(.)")["label"].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"key_pattern": "(a)"}, "has no join"), ({"key_pattern": "a"}, "no group"), ({"key_pattern": "("}, "no regular")],
)
def test_a_pattern_that_can_do_nothing_is_refused(arguments, message):
    with pytest.raises(LatentsError, match=message):
        Source("x", **arguments)


@pytest.mark.parametrize(
    ("join", "ages"),
    [
        ({"key": "id", "on": "patient"}, [70, 50, 70]),
        ({"on": "patient"}, [70, 50, 70]),
        ({"key": "_row", "on": "place"}, [60, 60, 50]),
        ({"key": "slide", "on": "_row"}, [70, 60, 50]),
    ],
)
def test_on_names_the_sources_side_of_a_join(join, ages):
    slides = written(Path("slides.csv"), "id,patient,place\np1,p3,1\np2,p1,1\np3,p3,0\n")
    patients = written(Path("patients.csv"), "id,age,slide\np1,50,2\np2,60,1\np3,70,0\n")
    assert read(slides, join=Join(patients, fields=["age"], **join))["age"].tolist() == ages


def test_on_works_from_yaml_in_quotes():
    written(Path("slides.csv"), "patient\np2\np1\n")
    written(Path("patients.csv"), "id,age\np1,50\np2,60\n")
    text = 'data: {batch_size: 2, val: {path: slides.csv, join: {path: patients.csv, key: id, "on": patient}}}'
    assert next(iter(data_module(written(Path("config.yaml"), text)).val_dataloader()))["age"].tolist() == [60, 50]
    with pytest.raises(LatentsError, match='write "on" in quotes'):
        Source("slides.csv", join=yaml.safe_load("{path: patients.csv, on: patient}"))


def test_rows_with_no_match_take_the_defaults_of_a_join(tmp_path):
    captions = written(Path("captions.csv"), "name,caption,score\nc,a cow,3\na,an ant,1\n")
    join = Join(captions, key="name", fields={"caption": Field(default=""), "score": Field(default=0)})
    source = named(tmp_path, "abc")
    batch = read(source, join=join)
    assert (batch["caption"], batch["score"].tolist()) == (["an ant", "", "a cow"], [1, 0, 3])
    assert batch["caption_present"].tolist() == [True, False, True]
    assert read(source, join=join, where="score is None")["_row"].tolist() == [1]
    with pytest.raises(LatentsError, match="is missing the keys of 1 of the 3 rows"):
        opened(source, join=Join(captions, key="name", fields={"caption": Field(default=""), "score": None}))


def test_a_range_in_a_path_stands_for_its_files():
    for number in range(12):
        np.save(f"shard-{number:02}.npy", np.full((1, 2), number))
    assert next(iter(read("shard-{08..10}.npy").values()))[:, 0].tolist() == [8, 9, 10]
    assert next(iter(read("shard-{0..1}{0..1}.npy").values()))[:, 0].tolist() == [0, 1, 10, 11]
    with pytest.raises(LatentsError, match=r"shard-12\.npy does not exist"):
        opened("shard-{10..12}.npy")
    for braces in ("{3..1}", "{0..99999999999}"):
        with pytest.raises(LatentsError, match="must count up, to at most"):
            opened(f"shard-{braces}.npy")
    np.save("shard-{0..1}.npy", np.zeros((5, 2)))
    assert len(opened("shard-{0..1}.npy")) == 5
