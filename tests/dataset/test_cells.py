"""Cells that hold or name a file, shapes from a column, and labels as numbers."""

import io
import pickle
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from lightning_latents import Field, Join, LatentDataModule, LatentDataset, LatentLoader, LatentsError, Source
from lightning_latents.cli import main
from tests.dataset.helpers import named, opened, ramp, read, written
from tests.dataset.training import _parser, data_module

KINDS = ["npy", "pt", "safetensors"]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(path="table.parquet", /, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def saved(kind, value):
    if kind == "safetensors":
        return safetensors.torch.save(value if isinstance(value, dict) else {"x": value})
    stream = io.BytesIO()
    if kind == "npy":
        np.save(stream, value)
    else:
        torch.save(value, stream)
    return stream.getvalue()


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cell_holds_or_names_a_file(kind):
    rows = [ramp(row, (1 + row, 3)) for row in range(4)]
    files = [saved(kind, row) for row in rows]
    paths = [written(Path(f"{number}.{kind}"), file).name for number, file in enumerate(files)]
    batch = read(table(held=files, path=paths), fields={"held": Field(load=kind), "path": Field(load="path")})
    assert_same(batch["held"], rows)
    assert_same(batch["path"], rows)


def test_the_other_settings_apply_to_what_is_loaded():
    rows = [ramp(row, (2, 3), dtype=torch.bfloat16) for row in range(2)]
    cells = [saved("npy", np.asfortranarray(row.view(torch.int16).numpy())) for row in rows]
    field = Field(load="npy", dtype="bfloat16", shape=[6], cast="float32", default=9)
    batch = read(table(x=[*cells, None]), fields={"x": field})
    assert batch["x"].tolist() == [*(row.flatten().tolist() for row in rows), [9] * 6]


def test_one_of_several_arrays_is_named_after_a_dot():
    path = table(item=[saved("pt", {"latents": torch.ones(2), "mask": torch.zeros(2), "caption": "a"})])
    assert read(path, fields={"mask": Field("item.mask", load="pt")})["mask"].tolist() == [[0, 0]]
    for name, message in [
        ("item", "and not one array"),
        ("item.typo", "and not 'typo'"),
        ("item.caption", "only arrays"),
    ]:
        with pytest.raises(LatentsError, match=rf"row 0 .*table\.parquet.*{message}"):
            opened(path, fields={"x": Field(name, load="pt")})


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("kind", ["npy", "pt"])
def test_nothing_in_a_cell_is_unpickled(kind):
    with pytest.raises(LatentsError, match="row 0"):
        opened(table(x=[saved(kind, np.array([Trap()]) if kind == "npy" else Trap())]), fields={"x": Field(load=kind)})
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("../secret.npy", "lies outside"),
        ("{outside}/secret.npy", "lies outside"),
        ("../data-old/a.npy", "lies outside"),
        ("lost.npy", r"lost\.npy is no file"),
        ("table.parquet", "lacks the extension"),
        ("other.npy", r"holds int64 in .*other\.npy, where others hold float64"),
        ("", "is empty, and has no default"),
    ],
)
def test_a_bad_path_is_refused_with_its_row(tmp_path, second, message):
    Path("data").mkdir()
    np.save("data/a.npy", np.zeros(2))
    np.save("data/other.npy", np.arange(2))
    np.save("secret.npy", np.ones(2))
    path = table("data/table.parquet", x=["a.npy", second.format(outside=tmp_path)])
    with pytest.raises(LatentsError, match=rf"row 1 .*table\.parquet.*{message}"):
        opened(path, fields={"x": Field(load="path")})


def test_paths_start_at_root_or_beside_the_joined_table(tmp_path):
    Path("tables").mkdir()
    np.save("a.npy", np.ones(2))
    np.save("tables/a.npy", np.zeros(2))
    path = table("tables/table.parquet", x=["a.npy", str(tmp_path / "a.npy")])
    assert read(path, fields={"x": Field(load="path", root=".")})["x"].tolist() == [[1, 1]] * 2
    join = Join(table("tables/join.parquet", x=["a.npy"]), fields={"x": Field(load="path")})
    assert read(table(y=[1]), join=join)["x"].tolist() == [[0, 0]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)])
def test_a_damaged_cell_gives_an_error_or_the_right_values(kind, seeds):
    """The damage spares the values themselves, which nothing here could vouch for."""
    row = ramp(1, (3, 5), dtype=torch.float32)
    whole = saved(kind, row)
    start = whole.index(row.numpy().tobytes())
    places = [*range(start), *range(start + row.nbytes, len(whole))]
    cells = [whole]
    for rng in map(random.Random, seeds):
        cell = bytearray(whole)
        if rng.random() < 0.2:
            del cell[rng.randrange(len(cell)) :]
        else:
            cell[rng.choice(places)] ^= 1 << rng.randrange(8)
        cells.append(bytes(cell))
    path = table(x=cells)
    field = Field(load=kind, shape=(3, 5))
    refused = 0
    for number in range(1, len(cells)):
        try:
            found = opened(path, rows=[0, number], fields={"x": field})[1]["x"]
        except LatentsError as error:
            assert f"row {number} " in str(error)
            refused += 1
        else:
            assert torch.equal(found, row), number
    assert refused > len(seeds) / 10


def test_a_column_gives_each_rows_shape():
    rows = [ramp(0, (2, 3)), ramp(1, (3, 2)), ramp(2, (1, 2, 3)), ramp(3, (2, 3))]
    shapes = pa.array([row.shape for row in rows], pa.list_(pa.int32()))
    path = table(x=[row.numpy().tobytes() for row in rows], dims=shapes)
    fields = {"x": Field(dtype="float16", shape="dims")}
    assert_same(read(path, fields=fields)["x"], rows)
    assert_same(read(table("ids.parquet", id=range(4)), join=Join(path, fields=fields))["x"], rows)
    batches = LatentLoader(opened(path, fields=fields), batch_size=2, bucket_by="x", mode="eval")
    assert sorted(batch["x"].shape for batch in batches) == [(1, 1, 2, 3), (1, 3, 2), (2, 2, 3)]


@pytest.mark.parametrize("shape", [[2, 2], [-2, -3], [], [6] + [1] * 40, [2**62 + 3, 4, 2**62, 2], None])
def test_a_shape_that_does_not_fit_its_bytes_is_refused_with_its_row(shape):
    path = table(x=[bytes(12)] * 2, dims=[[2, 3], shape])
    with pytest.raises(LatentsError, match=r"row 1 .*table\.parquet"):
        opened(path, fields={"x": Field(dtype="float16", shape="dims")})


def test_labels_become_their_places_in_a_list():
    path = table(name=["dog", "cat", None, "dog"], code=[30, 4, 100, 4])
    fields = {"name": Field(classes=["dog", "owl", "cat"], default=-100), "code": Field(classes=True)}
    batch = read(path, fields=fields)
    assert (batch["name"].tolist(), batch["code"].tolist()) == ([0, 2, -100, 0], [1, 0, 2, 0])
    with pytest.raises(
        LatentsError, match=r"row 1 .*table\.parquet.* is 'cat', which classes= lacks. Did you mean 'cats'"
    ):
        opened(path, rows=[0, 1], fields={"name": Field(classes=["dog", "cats"])})
    with pytest.raises(LatentsError, match="missing values, in its rows 2"):
        opened(path, fields={"name": Field(classes=True)})


def test_no_filter_or_split_changes_a_labels_number(tmp_path):
    labels = written(Path("labels.csv"), "name,label\na,owl\nb,cat\nc,dog\n")
    fields = {"label": Field(classes=True)}
    assert read(labels, where="label != 'cat'", fields=fields)["label"].tolist() == [2, 1]
    assert read(named(tmp_path, "ac"), join=labels, fields=fields)["label"].tolist() == [2, 1]


def test_sources_and_splits_that_would_number_labels_differently_are_refused():
    fields = {"label": Field(classes=True)}
    train = Source(table("train.parquet", label=["cat", "dog"]), fields=fields)
    val = Source(table("val.parquet", label=["dog"]), fields=fields)
    with pytest.raises(LatentsError, match="their numbers would differ"):
        LatentDataset([train, val])
    with pytest.raises(LatentsError, match="their numbers would differ"):
        LatentDataModule(train, val=val, batch_size=1).setup("fit")


ALL_SETTINGS = """
data:
  batch_size: 2
  train:
    path: table.parquet
    fields:
      held: {load: npy, crop: {length: 2, scattered: true, group: g}, default: 0.5}
      named: {name: path, load: path, root: ., crop: 3}
      raw: {name: ra*, dtype: float16, shape: dims}
      label: {classes: true}
      code: {classes: ["007", "1.0"]}
      lacking: {default: none}
"""


@pytest.fixture
def all_settings():
    rows = [ramp(row, (5, 2)) for row in range(4)]
    np.save("a.npy", rows[0])
    arrays = {"held": [None, *(saved("npy", row) for row in rows[1:])], "raw": [row.numpy().tobytes() for row in rows]}
    table(**arrays, path=["a.npy"] * 4, dims=[[2, 5]] * 4, label=list("abab"), code=["007", "1.0"] * 2)
    return written(Path("config.yaml"), ALL_SETTINGS)


def test_the_settings_survive_a_printed_config_and_a_pickle(all_settings):
    parser = _parser()
    printed = written(Path("printed.yaml"), parser.dump(parser.parse_path(all_settings)))
    first, second = (data_module(config).train_dataloader().dataset for config in (all_settings, printed))
    expected = first[:]
    found = pickle.loads(pickle.dumps(second))[:]
    assert found.pop("lacking") == expected.pop("lacking") == ["none"] * 4
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found["code"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["stats"], ["pack", "out"]], ids=str)
def test_the_tools_take_the_settings(all_settings, command):
    assert main([command[0], str(all_settings), *command[1:]]) == 0
