"""`Field(default=)` fills what a source or a row lacks, and `<field>_present` says where."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from lightning_latents import Choice, Field, LatentDataset, LatentLoader, LatentsError, Source
from lightning_latents.cli import main
from tests.dataset.helpers import everything, read, stacked, written
from tests.dataset.training import _parser


@pytest.fixture
def images(tmp_path):
    return stacked(tmp_path / "images", latent=np.zeros((4, 2), "f4"), size=np.arange(4))


@pytest.fixture
def clips(tmp_path):
    folder = stacked(tmp_path / "clips", latent=np.ones((4, 2), "f4"), audio=np.ones((4, 3, 5), "f2"))
    return Source(folder, fields=["latent", "audio"])


def table(path, **columns):
    pq.write_table(pa.table(columns), path / "table.parquet")
    return path / "table.parquet"


def files(folder, count, having):
    for row in range(count):
        extra = {"audio": np.full((2, 3), row, "f2")} if row in having else {}
        np.savez(folder / f"{row}.npz", latent=np.full(2, row), **extra)
    return Source(folder, layout="samples")


@pytest.mark.parametrize("audio", [Field(default=7.0, shape=(3, 5)), Field(default=7)])
def test_a_source_that_lacks_a_field_takes_the_type_of_those_that_have_it(images, clips, audio):
    batch = everything(LatentDataset([Source(images, fields={"latent": None, "audio": audio}), clips]))
    assert batch["audio_present"].tolist() == [False] * 4 + [True] * 4
    assert batch["audio"].dtype == torch.float16
    assert torch.equal(batch["audio"], torch.cat([torch.full((4, 3, 5), 7), torch.ones(4, 3, 5)]).half())


def test_buckets_can_go_by_presence(images, clips, tmp_path):
    (tmp_path / "some").mkdir()
    some = files(tmp_path / "some", 8, having=[0, 2, 3, 7])
    fields = {"latent": Field(cast="float32"), "audio": Field(default=0, shape=(-1,))}
    sources = [
        Source(images, fields={"latent": None, "audio": Field(default=0)}),
        Source(some.path, layout="samples", fields=fields),
    ]
    batches = list(LatentLoader(LatentDataset(sources), batch_size=4, bucket_by="audio_present"))
    assert sorted(batch["audio_present"].sum().item() for batch in batches) == [0, 0, 4]


def test_nulls_and_empty_cells_take_the_default(tmp_path):
    path = table(
        tmp_path,
        label=pa.array([3, None, 5], pa.uint8()),
        caption=["a", "", None],
        raw=[b"", np.ones(2, "f4").tobytes(), None],
        tokens=[[1, 2], None, [3]],
    )
    fields = {
        "label": Field(default=-100, cast="int64"),
        "caption": Field(default="none"),
        "raw": Field(dtype="float32", default=0.5),
        "tokens": Field(default=0, pad="longest"),
    }
    batch = read(path, fields=fields)
    assert (batch["label"].tolist(), batch["label_present"].tolist()) == ([3, -100, 5], [True, False, True])
    assert (batch["caption"], batch["caption_present"].tolist()) == (["a", "none", "none"], [True, False, False])
    assert batch["raw"].tolist() == [[0.5, 0.5], [1, 1], [0.5, 0.5]]
    assert batch["tokens_mask"].sum(1).tolist() == [2, 0, 1]


def test_stats_leaves_defaults_out(tmp_path, capsys):
    path = table(tmp_path, x=[[2.0], None, [4.0]], y=[None, 1.0, 7.0])
    assert main(["stats", str(path), "--fields", "{x: {default: 0}, y: {default: 0}}", "--json"]) == 0
    fields = json.loads(capsys.readouterr().out)["fields"]
    assert [np.mean(fields[name]["mean"]) for name in "xy"] == [3, 4]


def test_a_null_in_json_takes_the_default(tmp_path):
    for row, text in enumerate(["1234", "null", "5"]):
        np.save(tmp_path / f"{row}.npy", np.zeros(2))
        written(tmp_path / f"{row}.json", text)
    assert read(tmp_path, layout="samples", fields={"json": Field(default=-1)})["json"].tolist() == [1234, -1, 5]


def test_the_first_value_may_come_after_all_sampled_rows(tmp_path):
    path = table(tmp_path, raw=[b"\1\2" if row == 100 else None for row in range(1000)])
    batch = read(path, fields={"raw": Field(dtype="uint8", default=9)})
    assert batch["raw"][99:101].tolist() == [[9, 9], [1, 2]]


def test_a_value_in_a_file_that_opening_did_not_look_into_is_not_lost(tmp_path):
    source = files(tmp_path, 64, having=[1])
    with pytest.raises(LatentsError, match=r"1\.npz holds 'audio'.*Field\(dtype='float16', shape=\(2, 3\)\)"):
        read(source, fields={"audio": Field(default=0)})
    batch = read(source, fields={"audio": Field(default=0, dtype="float16", shape=(2, 3))})
    assert batch["audio"].sum((1, 2)).tolist() == [0, 6] + [0] * 62


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": Field(default=0.5)}, "holds int64, and cannot be filled with default=0.5"),
        ({"size": Field(default="none")}, "Give a number"),
        ({"size": Field(default=0), "size_present": "latent"}, "adds 'size_present', which is already a field"),
    ],
)
def test_a_default_that_does_not_fit_is_refused(images, fields, message):
    with pytest.raises(LatentsError, match=message):
        read(images, fields=fields)


def test_a_default_is_one_value_of_one_field():
    with pytest.raises(LatentsError, match="one number or a string"):
        Field(default=[0, 1])
    with pytest.raises(LatentsError, match="list of columns"):
        Field(["a", "b"], default=0)
    with pytest.raises(LatentsError, match="options of a Choice"):
        Choice(["a", Field("b", default=0)])


@pytest.mark.parametrize("default", [0, 0.5, 0.0, False, "", "none", -100])
def test_a_default_keeps_its_type_through_a_printed_config(default):
    parser = _parser()
    config = {"data": {"train": {"path": "x", "fields": {"a": {"default": default}}}}}
    printed = parser.dump(parser.parse_string(yaml.safe_dump(config)))
    found = yaml.safe_load(parser.dump(parser.parse_string(printed)))["data"]["train"]["fields"]["a"]["default"]
    assert (found, type(found)) == (default, type(default))
