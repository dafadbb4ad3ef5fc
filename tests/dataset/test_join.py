import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_latents import Field, Join, LatentsError
from tests.dataset.helpers import FIXTURES, kept, named, opened, ramp, read, stacked, written

RECORDS = [
    {"name": name, "label": label, "energy": label / 4} for name, label in (("c", 2), ("z", 9), ("a", 0), ("b", 1))
]


def save(path):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(RECORDS), path)
        return path
    if path.suffix == ".jsonl":
        return written(path, "\n".join(map(json.dumps, RECORDS)))
    lines = [RECORDS[0], *(record.values() for record in RECORDS)]
    return written(path, "\n".join(("," if path.suffix == ".csv" else "\t").join(map(str, line)) for line in lines))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
@pytest.mark.parametrize("key", ["name", None])
def test_a_table_in_another_order_is_joined_by_key(tmp_path, suffix, key):
    batch = read(named(tmp_path, "abc"), join=Join(save(tmp_path / f"labels.{suffix}"), key=key))
    assert batch["x"][:, 0].tolist() == batch["label"].tolist() == [0, 1, 2]
    assert (batch["name"], batch["energy"].tolist()) == (["a", "b", "c"], [0, 0.25, 0.5])


def test_several_columns_stack_into_one_field_and_others_stay_for_filters():
    folder = FIXTURES / "npz_stored"
    join = Join(folder / "labels.csv", key="name", fields={"target": Field(["energy", "label"], cast="float32")})
    batch = read(folder / "clouds.npz", layout="samples", join=join, where="group == 'b'")
    assert [name for name in batch if not name.startswith("_")] == ["clouds", "target"]
    assert batch["target"].tolist() == [[i / 4, 1000 + i] for i in range(1, 60, 3)]
    for i, cloud in zip(range(1, 60, 3), batch["clouds"], strict=True):
        assert torch.equal(cloud, ramp(i, (3 + i % 5, 4), dtype=torch.float32))


def test_twin_folders_are_joined_by_name():
    batch = read(FIXTURES / "npy_dirs/features", join=FIXTURES / "npy_dirs/labels")
    assert batch["labels"].tolist() == [[1000 + i] for i in range(60)]
    assert torch.equal(batch["features"], torch.stack([ramp(i, (1, 4, 4, 4), dtype=torch.float32) for i in range(60)]))


def test_datasets_in_other_formats_and_shards_are_joined_by_position_or_by_a_stored_field(tmp_path):
    join = Join(FIXTURES / "mds_bytes", fields={"text": Field("caption_latents", dtype="float16", shape=(5, 6))})
    batch = read(FIXTURES / "safetensors_shards", fields={"labels": None, "words": "text"})
    assert torch.equal(read(FIXTURES / "litdata_tuple", join=join)["text"], batch["words"].half())

    backwards = stacked(tmp_path, label=np.arange(1059, 999, -1), score=np.arange(59, -1, -1))
    assert read(FIXTURES / "litdata_dict", join=Join(backwards, key="label"))["score"].tolist() == list(range(60))


def test_a_join_may_use_a_column_of_an_earlier_one(tmp_path):
    images = written(tmp_path / "images.csv", "name,synset\nb,n02\na,n01\nc,n01\n")
    classes = written(tmp_path / "classes.csv", "synset,label\nn02,1\nn01,0\n")
    join = [
        Join(images, key="name"),
        Join(classes, key="synset"),
        Join(save(tmp_path / "e.csv"), key="name", fields=["energy"]),
    ]
    batch = read(named(tmp_path, "abc"), join=join, fields={"y": Field("label", cast="uint8"), "energy": None})
    assert (batch["y"].dtype, batch["y"].tolist(), batch["energy"].tolist()) == (torch.uint8, [0, 1, 0], [0, 0.25, 0.5])


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["007", "008"], ["007", "008"]),
        (["007", "008"], ["7", "8"]),
        (["7", "8"], ["7.0", "8.0"]),
        (["07", "7"], ["07", "7"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["a", "b"], ["a.jpg", "b.PNG"]),
        (["a.v1", "b.v2"], ["a.v1.jpg", "b.v2.jpg"]),
        (["cat/1", "dog/1"], ["/data/cat/1.jpg", "/data/dog/1.jpg"]),
        (["cat/1", "dog/2"], ["1.jpg", "2.jpg"]),
        (["cafe\u0301", "thé"], ["café", "the\u0301"]),
        (["NA", "null"], ["NA", "null"]),
    ],
)
def test_keys_match_as_other_programs_write_them(tmp_path, names, keys):
    table = written(tmp_path / "labels.csv", f"name,label\n{keys[1]},1\n{keys[0]},0\n")
    batch = read(named(tmp_path, names), join=Join(table, key="name"))
    assert batch["label"].tolist() == batch["x"][:, 0].tolist()


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["train/1", "train/2"], ["val/1", "val/2"]),
        (["cat/1", "dog/1"], ["1", "2"]),
        (["07", "007"], ["7", "8"]),
        (["a.left", "b.left"], ["a.right", "b.right"]),
        (["a", "b"], ["a.jpg", "a.png", "b.jpg"]),
    ],
)
def test_keys_that_could_name_other_rows_never_match(tmp_path, names, keys):
    table = written(tmp_path / "labels.csv", "name,label\n" + "".join(f"{key},1\n" for key in keys))
    with pytest.raises(LatentsError, match="is missing the keys"):
        opened(named(tmp_path, names), join=Join(table, key="name"))


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("name,y\na,1\nd,2\n", {"key": "name"}, r"missing the keys of 2 of the 3 rows .* such as 'b', 'c'"),
        ("name,y\na,1\nb,2\nc,3\na,4\n", {"key": "name"}, r"duplicate keys \(1\): 'a'"),
        ("name,y\na,1\nb,\nc,3\n", {"key": "name"}, r"missing values, for the keys 'b'.*where='y is not None'"),
        ("name,y\na,1\nb,2\nc,3\n", {"key": "nme"}, "Did you mean 'name'"),
        ("name,label\na,1\nb,2\nc,3\n", {"key": "name", "fields": ["lable"]}, "Did you mean 'label'"),
        ("name,x\na,1\nb,2\nc,3\n", {"key": "name"}, "both have 'x'"),
        ("y\n1\n2\n3\n", {}, "not joined by position"),
        ("name,y\na,1\nB,2\nc,3\n", {}, "'name' comes nearest, and lacks 1: 'b'"),
        ("one,two\na,c\nb,b\nc,a\n", {}, "2 of the columns"),
    ],
)
def test_a_join_that_is_incomplete_or_unclear_is_refused_with_examples(tmp_path, text, arguments, message):
    with pytest.raises(LatentsError, match=message):
        opened(named(tmp_path, "abc"), join=Join(written(tmp_path / "labels.csv", text), **arguments))


def test_rows_that_are_left_out_need_no_match_and_no_value(tmp_path):
    join = Join(written(tmp_path / "labels.csv", "name,y\na,1\nb,\n"), key="name")
    assert kept(named(tmp_path, "abc"), join=join, exclude=["c"], where="y is not None") == [0]


def test_position_is_used_only_when_neither_side_has_keys_and_the_lengths_agree(tmp_path):
    folder = stacked(tmp_path / "data", z=[5, 6, 7])
    assert read(folder, join=written(tmp_path / "y.csv", "y\n1\n2\n3\n"))["y"].tolist() == [1, 2, 3]
    with pytest.raises(LatentsError, match=r"has 3 rows, but .* has 2"):
        opened(folder, join=written(tmp_path / "short.csv", "y\n1\n2\n"))
    with pytest.raises(LatentsError, match="their orders may differ"):
        opened(folder, join=FIXTURES / "npy_dirs/labels")
