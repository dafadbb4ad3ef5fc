"""Whatever config `inspect` prints gives a first batch, as the trainer's own parser reads it."""

import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from lightning_latents import LatentWriter
from lightning_latents.cli import main
from tests.dataset.helpers import stacked, written
from tests.dataset.training import data_module
from tests.formats.indexed_support import write_mds

NO_CONFIG = "# No config is printed"
MISREAD_BY_YAML = ["007", "1e3", "null", "no", "~", "1:30", "2024-01-01", "[a]", "{a: 1}", "a: b", "-", "*x", "é\x1b"]
MISREAD_BY_YAML += ["class_path", "init_args", "options", "_row", "a.b", " a", "1_000", ".5", "True"]


@pytest.fixture
def inspect(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(path, *flags):
        assert main(["inspect", *flags, "--", str(path)]) == 0
        return capsys.readouterr().out

    return run


def pasted(text):
    assert NO_CONFIG not in text, text
    return data_module(written(Path("pasted.yaml"), text[text.index("\n# A config") :]))


def first_batch(text):
    return next(iter(pasted(text).train_dataloader()))


def ours(**fields):
    with LatentWriter("data") as writer:
        writer.write(fields)
    return "data"


def parquet(**columns):
    pq.write_table(pa.table(columns), "data.parquet")
    return "data.parquet"


def png():
    stream = io.BytesIO()
    Image.new("RGB", (2, 2)).save(stream, "PNG")
    return stream.getvalue()


def tar(members):
    with tarfile.open("data.tar", "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return "data.tar"


def mds(columns, rows):
    return write_mds(Path("data"), columns, [rows])


def uneven(count, *rest, dtype=torch.float32):
    return [torch.ones(1 + row % 5, *rest).to(dtype) for row in range(count)]


def csv_with_a_late_gap():
    lines = [f"{row},{'' if row == 100 else row}\n" for row in range(2000)]
    return written(Path("data.csv"), "x,y\n" + "".join(lines))


CASES = {
    "one row": (lambda: stacked(Path("data"), x=np.ones((1, 3)), y=[1]), {"x", "y"}),
    "uneven": (lambda: ours(x=uneven(7, 2)), {"x", "x_mask"}),
    "uneven with its mask": (lambda: ours(x=uneven(40, 2), x_mask=uneven(40, dtype=torch.bool)), {"x", "x_mask"}),
    "no two of one shape": (lambda: ours(x=[torch.ones(row, row) for row in range(1, 50)]), {"x"}),
    "two fields of two axes": (
        lambda: ours(
            x=[torch.ones(1 + row % 2, 1 + row % 2) for row in range(90)],
            y=[torch.ones(1 + row % 7, 1 + row % 7) for row in range(90)],
        ),
        {"x", "y"},
    ),
    "a rare shape": (lambda: ours(x=[torch.ones(2 + (row == 0)) for row in range(900)]), {"x", "x_mask"}),
    "empty rows": (lambda: ours(x=[torch.ones(row % 2) for row in range(9)]), {"x", "x_mask"}),
    "json": (lambda: ours(x=[{"a": row} for row in range(9)]), {"x"}),
    "whole numbers named moments": (lambda: ours(moments=torch.ones(9, 4, 2, 2, dtype=torch.uint8)), {"moments"}),
    "a negative spread in later rows": (
        lambda: ours(moments=torch.ones(9, 4, 2, 2) - 2 * (torch.arange(9) > 0).view(-1, 1, 1, 1)),
        {"moments"},
    ),
    "a pickle beside numbers": (
        lambda: mds({"a": ("pkl", None), "y": ("int", 8)}, [[pickle.dumps(1), bytes(8)]] * 3),
        {"y"},
    ),
    "decoded images": (lambda: mds({"image": ("png", None)}, [[png()]] * 3), {"image"}),
    "an image that does not decode": (
        lambda: mds({"image": ("png", None), "y": ("int", 8)}, [[b"no image", bytes(8)]] * 3),
        {"y"},
    ),
    "images as bytes": (lambda: mds({"image": ("bytes", None)}, [[png()]] * 3), {"image"}),
    "images in a tar": (lambda: tar({f"{row}.png": png() for row in range(3)}), {"png"}),
    "a null caption": (lambda: parquet(x=np.arange(9.0), y=[None, *"abcdefgh"]), {"x", "y"}),
    "a null in a list": (lambda: parquet(x=np.arange(9), y=[[None, 1], *[[1, 2]] * 8]), {"x"}),
    "mostly nulls": (lambda: parquet(x=np.arange(9), y=[1, *[None] * 8]), {"x"}),
    "only nulls": (lambda: parquet(x=np.arange(9), y=[None] * 9), {"x"}),
    "records": (lambda: parquet(x=np.arange(3), y=[{"a": 1}] * 3), None),
    "json lines": (lambda: written(Path("data.jsonl"), '{"x": [1], "y": 1}\n{"x": [1, 2]}\n'), None),
    "raw tokens": (lambda: written(Path("data.bin"), np.arange(5000, dtype="u2").tobytes()), {"tokens"}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_printed_config_gives_a_batch(inspect, case):
    write, fields = CASES[case]
    batch = first_batch(inspect(write()))
    assert batch.keys() == fields if fields else "x" in batch


@pytest.mark.parametrize("name", MISREAD_BY_YAML)
def test_a_name_that_yaml_would_misread_stays_a_name(inspect, name):
    """As a path, a padded field, a field in a list and a bucket."""
    Path(name).mkdir()
    pq.write_table(pa.table({name: [[1], [1, 2]]}), Path(name, "0.parquet"))
    assert first_batch(inspect(name))[name].sum() == 4

    assert first_batch(inspect(parquet(**{name: [1, 1], "_left out": [[None, 1]] * 2})))[name].tolist() == [1, 1]

    squares = [[[1] * size] * size for size in (1, 2, 2)]
    rows = first_batch(inspect(parquet(**{name: squares})))[name]
    if name in ("null", "~"):  # as `bucket_by`, the trainer's parser takes these for None, in quotes too
        assert rows[0].tolist() in squares
    else:
        assert rows.shape[1] in (1, 2)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16])
def test_labels_are_padded_with_what_losses_ignore(inspect, dtype):
    fields = {name: uneven(5, dtype=dtype) for name in ("input_ids", "attention_mask", "labels")}
    batch = first_batch(inspect(ours(**fields)))
    is_real = batch["attention_mask"].long() == 1
    assert sorted(is_real.sum(1).tolist()) == [1, 2, 3, 4, 5]
    assert torch.equal(batch["labels"], torch.where(is_real, 1, -100))


def test_where_nothing_can_be_read_the_reason_is_printed_and_no_config(inspect):
    text = inspect(mds({"a": ("pkl", None)}, [[pickle.dumps(1)]]))
    assert NO_CONFIG in text
    assert "allow_pickle" in text
    assert "data:" not in text
    assert first_batch(inspect("data", "--allow-pickle"))["a"].tolist() == [1]


def test_both_splits_give_the_model_the_same_field(inspect):
    stacked(Path("data"), train=np.zeros((40, 3)), val=np.ones((5, 3)))
    data = pasted(inspect("data"))
    assert next(iter(data.train_dataloader()))["train"].sum() == 0
    assert next(iter(data.val_dataloader()))["train"].sum() == 15


def test_a_validation_split_that_the_settings_do_not_read_is_left_out(inspect):
    stacked(Path("data/train"), x=np.zeros((4, 3)), y=np.arange(4))
    stacked(Path("data/val"), x=np.zeros((4, 3)), z=np.arange(4))
    text = inspect("data")
    assert "'data/val' is left out as `val`" in text
    assert "  val:" not in text
    assert first_batch(text).keys() == {"x", "y"}


def test_the_glob_of_a_split_matches_no_other_split(inspect):
    names = ["train_0", "train_1", "val_0", "val_1", "eval_0"]
    Path("data").mkdir()
    for number, name in enumerate(names):
        pq.write_table(pa.table({"x": [number]}), f"data/{name}.parquet")
    assert next(iter(pasted(inspect("data")).val_dataloader()))["x"].tolist() == [2, 3]
