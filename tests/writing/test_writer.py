import hashlib
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

from lightning_latents import Choice, LatentDataset, LatentLoader, LatentsError, LatentWriter, Source
from lightning_latents.formats.latents.manifest import MANIFEST, SAFETENSORS_DTYPES
from tests.writing.rows import batch_of, comparable, expected_rows, read_rows, rows_of, snapshot, write_rows

FLOATS = [name for name in SAFETENSORS_DTYPES if "float" in name]


def write(path, *batches, **options):
    with LatentWriter(path, **options) as writer:
        for batch in batches:
            writer.write(batch)
    return path


def shards_of(path):
    return json.loads((path / MANIFEST).read_text())["shards"]


@given(sizes=st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(any), shard_size=st.integers(200, 3000))
def test_rows_come_back_for_any_batch_and_shard_sizes(tmp_path_factory, sizes, shard_size):
    ends = np.cumsum(sizes).tolist()
    batches = [batch_of(range(end - size, end)) for end, size in zip(ends, sizes, strict=True)]
    path = write(tmp_path_factory.mktemp("rows"), *batches, shard_size=shard_size)
    assert read_rows(path) == expected_rows(range(ends[-1]))
    # Each of the two offset tables has one entry more than there are rows.
    assert all(shard["size"] - shard["data_start"] <= shard_size + 16 for shard in shards_of(path))


def test_a_row_larger_than_a_shard_gets_its_own(tmp_path):
    write_rows(tmp_path, 5, shard_size=1)
    assert [shard["rows"] for shard in shards_of(tmp_path)] == [1] * 5
    assert read_rows(tmp_path) == expected_rows(range(5))


@pytest.mark.parametrize("name", SAFETENSORS_DTYPES)
def test_every_dtype_keeps_its_bits(tmp_path, name):
    dtype = getattr(torch, name)
    bits = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, (6, 3, 5 * dtype.itemsize), np.uint8)
    values = torch.from_numpy(bits).view(dtype)
    batch = {"even": values, "scalar": values[:, 0, 0], "uneven": [row[: i % 4] for i, row in enumerate(values)]}
    assert read_rows(write(tmp_path, batch, allow_nonfinite=True)) == rows_of(batch)


def test_the_stock_library_opens_the_shards(tmp_path):
    write_rows(tmp_path, 40)
    shards = shards_of(tmp_path)
    assert len(shards) > 1
    for shard in shards:
        path = tmp_path / shard["file"]
        tensors = load_file(path)
        expected = batch_of(range(shard["first_row"], shard["first_row"] + shard["rows"]))
        assert comparable(tensors["latent"]) == comparable(expected["latent"])
        tokens = tensors["tokens"].split(tensors["tokens:offsets"].diff().tolist())
        assert list(map(comparable, tokens)) == list(map(comparable, expected["tokens"]))
        assert tensors["tokens:shapes"].tolist() == [list(row.shape) for row in tokens]
        captions = tensors["caption"].split(tensors["caption:offsets"].diff().tolist())
        assert [bytes(caption.tolist()).decode() for caption in captions] == expected["caption"]
        with safe_open(path, "pt") as file:
            assert file.metadata()["first_row"] == str(shard["first_row"])
        assert hashlib.sha256(path.read_bytes()).hexdigest() == shard["sha256"]


def test_the_stock_library_opens_float8_and_empty_tensors(tmp_path):
    values = torch.arange(6.0).view(2, 3)
    batch = {name: values.to(getattr(torch, name)) for name in ("float8_e4m3fn", "float8_e5m2", "bool", "float64")}
    write(tmp_path, batch | {"empty": torch.empty(2, 0), "text": ["", ""]})
    tensors = load_file(tmp_path / shards_of(tmp_path)[0]["file"])
    assert [comparable(tensors[name]) for name in batch] == list(map(comparable, batch.values()))
    assert tensors["empty"].shape == (2, 0)


def test_python_values_arrays_and_nested_fields(tmp_path):
    batch = {
        "int": [1, 2**62 + 1],
        "float": (0.1, 2),
        "flag": [True, False],
        "blob": [b"\0\xff", bytearray()],
        "names": np.array(["a", "né\n"]),
        "swapped": np.array([[1, 2], [3, 4]], ">i2"),
        "ids": [[], [5, 6]],
        "image": {"mean": torch.arange(6.0, requires_grad=True).view(3, 2).T},
        "meta": [{"tags": ("a",), "score": None}, None],
    }
    assert read_rows(write(tmp_path, batch)) == rows_of(
        {
            "int": torch.tensor([1, 2**62 + 1]),
            "float": torch.tensor([0.1, 2], dtype=torch.float64),
            "flag": torch.tensor([True, False]),
            "blob": [b"\0\xff", b""],
            "names": ["a", "né\n"],
            "swapped": torch.tensor([[1, 2], [3, 4]], dtype=torch.int16),
            "ids": [torch.empty(0, dtype=torch.int64), torch.tensor([5, 6])],
            "image.mean": torch.tensor([[0.0, 2, 4], [1, 3, 5]]),
            "meta": [{"tags": ["a"], "score": None}, None],
        }
    )


def test_several_captions_a_row_serve_a_choice(tmp_path):
    write(tmp_path, {"captions": [["a", "b"], ["c", "d", "e"]]})
    dataset = LatentDataset(Source(tmp_path, fields={"caption": Choice("captions", axis=0)}))
    loader = LatentLoader(dataset, batch_size=2)
    assert {caption for _ in range(30) for batch in loader for caption in batch["caption"]} == set("abcde")


def test_an_uneven_field_takes_a_stacked_batch_later(tmp_path):
    write(tmp_path, {"z": [torch.ones(2, 3)]}, {"z": torch.zeros(2, 3, 2)})
    assert read_rows(tmp_path) == rows_of({"z": [torch.ones(2, 3), *torch.zeros(2, 3, 2)]})


def test_a_batch_may_be_reused_at_once(tmp_path):
    values = torch.zeros(4, 8)
    with LatentWriter(tmp_path, shard_size=300) as writer:
        for number in range(20):
            writer.write({"z": values.fill_(number)})
    assert [row["z"][0].item() for row in LatentDataset(tmp_path)] == [row // 4 for row in range(80)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latent": torch.zeros(2, 2, 3, 4)}, "'latent' of row 3 is float32 .* earlier rows hold bfloat16"),
        ({"latent": torch.zeros(2, 2, 4, 3).bfloat16()}, r"\(2, 4, 3\).*\(2, 3, 4\).*list of tensors"),
        ({"id": torch.arange(3)}, "different row counts"),
        ({"id": torch.tensor(1)}, "has no rows"),
        ({"id": [1, 2.5]}, "float64 .* int64"),
        ({"id": [1, None]}, "row 4 is NoneType"),
        ({"id": [1, 2**70]}, "cannot be stored"),
        ({"id": ["1", "2"]}, "earlier rows hold int64"),
        ({"id": torch.eye(2).to_sparse()}, "cannot be stored"),
        ({"caption": "ab"}, "has no rows"),
        ({"caption": ["a", b"b"]}, "row 4 is bytes"),
        ({"caption": ["a", "\ud800"]}, "row 4 is not valid Unicode"),
        ({"caption": [1, 2]}, "earlier rows hold text"),
        ({"tokens": [[1], [[2]]]}, "row 4 .* uneven 1-dimensional int32"),
        ({"tokens": [[1], [2**40]]}, "row 4 is int64"),
        ({"more": [1, 2]}, "same fields"),
        ({"_row": [1, 2]}, "reserved"),
        ({"tokens:offsets": [1, 2]}, "reserved"),
        ({3: [1, 2]}, "printable string"),
    ],
)
def test_a_refused_batch_leaves_no_trace(tmp_path, change, message):
    with LatentWriter(tmp_path) as writer:
        writer.write(batch_of(range(3)))
        with pytest.raises(LatentsError, match=message):
            writer.write(batch_of([3, 4]) | change)
        assert writer.rows == 3
        writer.write(batch_of([3, 4]))
    assert read_rows(tmp_path) == expected_rows(range(5))


@pytest.mark.parametrize("batch", [None, {}, torch.zeros(2), [{"z": 1}], {"z": [{"a": torch.ones(1)}]}])
def test_what_is_no_batch_is_refused(tmp_path, batch):
    with pytest.raises(LatentsError, match=r"must be a mapping|cannot be stored as JSON"):
        write(tmp_path, batch)


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64"])
@pytest.mark.parametrize("is_list", [False, True])
def test_nonfinite_values_are_refused_with_their_row(tmp_path, dtype, is_list):
    values = torch.ones(4, 3)
    values[2, 2] = torch.nan
    good, bad = (list(rows) if is_list else rows for rows in values.to(getattr(torch, dtype)).split(2))
    with pytest.raises(LatentsError, match=r"'z' of row 4 holds NaN or infinity.*allow_nonfinite"):
        write(tmp_path, {"z": good}, {"z": good}, {"z": bad})
    write(tmp_path, {"z": bad}, allow_nonfinite=True)
    assert read_rows(tmp_path) == rows_of({"z": bad})


@pytest.mark.parametrize("batch", [{"z": [1.0, float("-inf")]}, {"z": [{"a": 1}, {"a": float("nan")}]}])
def test_nonfinite_python_numbers_are_refused(tmp_path, batch):
    with pytest.raises(LatentsError, match="'z' of row 1"):
        write(tmp_path, batch)


def test_memory_does_not_grow_with_the_dataset(tmp_path):
    batch = {"z": torch.zeros(64, 1024), "tokens": [torch.arange(i) for i in range(64)]}
    shard_size = 2**20
    tracemalloc.start()
    try:
        write(tmp_path, *[batch] * 150, shard_size=shard_size)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(shard["size"] for shard in shards_of(tmp_path)) > 35 * shard_size
    assert shard_size < peak < 6 * shard_size


def test_the_same_rows_give_the_same_files(tmp_path):
    assert snapshot(write_rows(tmp_path / "a", 50)) == snapshot(write_rows(tmp_path / "b", 50))


def test_expect_checks_the_provenance(tmp_path):
    provenance = {"encoder": "vae", "scale": 0.18215, "resize": {"size": (256, 256), "crop": True}}
    write_rows(tmp_path, 4, provenance=provenance)
    for expect in (provenance, {"scale": 0.18215}, {"resize": {"crop": True}}):
        assert len(LatentDataset(Source(tmp_path, expect=expect))) == 4
    with pytest.raises(LatentsError, match=r"'scale' is 0\.18215, not 0\.13025"):
        LatentDataset(Source(tmp_path, expect={"encoder": "vae", "scale": 0.13025}))
    with pytest.raises(LatentsError, match="has no 'revision'"):
        LatentDataset(Source(tmp_path, expect={"revision": "abc"}))
    with pytest.raises(LatentsError, match="records no provenance"):
        LatentDataset(Source(write_rows(tmp_path / "bare", 4), expect={"encoder": "vae"}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "https://example.com/latents"}, "starts with s3://"),
        ({"path": Path("s3://bucket/latents")}, "Give the URL as a string"),
        ({"path": "s3://bucket/latents", "storage_options": {"secret_access_key": "x"}}, "must not hold"),
        ({"storage_options": {"region": "eu-west-1"}}, "is for a URL"),
        ({"path": ""}, "path of a folder"),
        ({"provenance": "vae"}, "must be a mapping"),
        ({"provenance": {"scale": torch.ones(1)}}, "only strings, numbers"),
        ({"provenance": {"scale": float("nan")}}, "only strings, numbers"),
        ({"shard_size": 0}, "shard_size"),
        ({"overwrite": "false"}, "true or false"),
        ({"overwrite": True, "resume": True}, "Choose one"),
    ],
)
def test_bad_settings_are_refused_at_once(tmp_path, options, message):
    with pytest.raises(LatentsError, match=message):
        LatentWriter(**{"path": tmp_path} | options)


def test_writing_needs_an_open_block(tmp_path):
    writer = LatentWriter(tmp_path)
    with pytest.raises(LatentsError, match="not open"):
        writer.write(batch_of([0]))
    with writer:
        writer.write(batch_of([0]))
    with pytest.raises(LatentsError, match="not open"):
        writer.write(batch_of([1]))


@pytest.mark.gpu
def test_tensors_on_a_device_are_taken(tmp_path):
    batch = batch_of(range(6))
    write(tmp_path, batch | {"latent": batch["latent"].cuda(), "tokens": [row.cuda() for row in batch["tokens"]]})
    assert read_rows(tmp_path) == expected_rows(range(6))
