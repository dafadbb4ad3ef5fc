"""Arrays whose first axis is the rows: `.npy`, `.npz` and safetensors."""

import json
import struct

import numpy as np
import pytest
import safetensors.torch
import torch

from lightning_latents import Field, LatentDataset, LatentsError, Source
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.formats.arrays.parsers import npy
from tests.formats.arrays_support import (
    column,
    deflated_npz,
    encode,
    latent,
    latents,
    numbers,
    refused,
    write,
    write_one,
)
from tests.formats.indexed_support import LFS_POINTER, assert_same, pick, random_array, read_all, read_shuffled

NUMPY_DTYPES = [name for name in ITEM_SIZES if not name.startswith(("bfloat", "float8"))]
SHARDS = {0: range(5), 2: range(5, 10), 10: range(10, 13)}
ENDS = [0, 199, 200, 399, 400, 402]


def labelled(rows):
    return {"x": latents(rows), "y": np.array(rows)}


def rows_of(arrays):
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def npy_with_header(header, data=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + data


def safetensors_with_header(header, data=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("format", ["npy", "npz", "deflated", "safetensors", "pt"])
def test_random_schemas_read_back_bit_for_bit(format, seed, tmp_path):
    rng = np.random.default_rng(seed)
    dtypes = [name for name in NUMPY_DTYPES if format != "safetensors" or not name.startswith("complex")]
    dtypes = [name for name in dtypes if format != "pt" or name not in ("uint16", "uint32", "uint64")]
    schema = {name: (pick(rng, dtypes), rng.integers(0, 5, rng.integers(4))) for name in "abc"[: rng.integers(1, 4)]}
    expected = []
    for number, count in enumerate([3, *rng.integers(0, 6, rng.integers(1, 4))]):
        arrays = {name: random_array(rng, dtype, (count, *shape)) for name, (dtype, shape) in schema.items()}
        expected += rows_of(arrays)
        if format == "npy":
            write(tmp_path, {f"{name}_shard{number}.npy": array for name, array in arrays.items()})
        elif format == "deflated":
            write_one(tmp_path, f"shard{number}.npz", deflated_npz(arrays))
        else:
            write_one(tmp_path, f"shard{number}.{format}", arrays)
    assert_same(read_shuffled(tmp_path), expected)


def test_a_lone_array_takes_its_files_name(tmp_path):
    assert_same(read_all(write_one(tmp_path, "emb.npy", latents(range(4)))), rows_of({"emb": latents(range(4))}))


@pytest.mark.parametrize("format", ["npy", "pt"])
@pytest.mark.parametrize("pattern", ["{field}_{shard}", "{field}/{shard}", "part{shard}/{field}", "{shard:05}.{field}"])
def test_names_give_fields_and_shards_in_natural_order(pattern, format, tmp_path):
    for shard, rows in {0: range(200), 2: range(200, 400), 10: range(400, 403)}.items():
        arrays = labelled(rows)
        write(tmp_path, {f"{pattern.format(field=name, shard=shard)}.{format}": arrays[name] for name in arrays})
    assert [(row["x"][0, 0, 0], row["y"]) for row in read_all(tmp_path, rows=ENDS)] == [(i, i) for i in ENDS]


def test_shards_with_no_name_take_the_folders(tmp_path):
    folder = write(tmp_path / "emb", {f"shard_{number}.npy": latents(rows) for number, rows in SHARDS.items()})
    assert_same(read_all(folder), rows_of({"emb": latents(range(13))}))
    assert numbers(folder / "shard_*0.npy") == [0, 1, 2, 3, 4, 10, 11, 12]
    assert numbers([folder / "shard_10.npy", folder / "shard_0.npy"]) == [10, 11, 12, 0, 1, 2, 3, 4]
    refused([folder / "shard_0.npy"] * 2, "more than once")


@pytest.mark.parametrize("in_zip", [False, True])
@pytest.mark.parametrize("stored", [">f4", "F", ">F", "version 2", "version 3"])
def test_byte_order_memory_order_and_version_change_nothing(stored, in_zip, tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "_BLOCK_BYTES", 200)
    array = latents(range(7), (2, 3, 4))
    saved = array.astype(">f4" if ">" in stored else "<f4", order="F" if "F" in stored else "C")
    with open(path := tmp_path / "x.npy", "wb") as stream:
        np.lib.format.write_array(stream, saved, (int(stored[-1]), 0) if "version" in stored else None)
    if in_zip:
        path = write_one(tmp_path, "x.npz", deflated_npz({"x": path.read_bytes()}))
    assert_same(read_shuffled(path), rows_of({"x": array}))


def test_a_header_from_python_2_is_read(tmp_path):
    header = "{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 1L), }\n"
    assert column(write_one(tmp_path, "x.npy", npy_with_header(header, b"\1\0\2\0")), "x") == [[1], [2]]


def test_safetensors_hold_bfloat16_and_float8(tmp_path):
    tensors = {str(dtype)[6:]: torch.randn(3, 2).to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn)}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors", metadata={"a": "b" * 5000})
    assert_same(read_all(tmp_path), rows_of(tensors))


def test_an_element_that_numpy_cannot_name_is_declared(tmp_path):
    values = torch.randn(3, 2, 2).bfloat16()
    path = write_one(tmp_path, "x.npy", values.view(torch.int16).numpy().view("V2"))
    assert_same(read_all(path, fields={"x": Field(dtype="bfloat16")}), rows_of({"x": values}))


def test_strings_are_text(tmp_path):
    files = {
        "a.npy": np.array(["é", "", "猫 b"]),
        "b.npy": np.array([b"x", b"yz", b""]),
        "c.npy": np.array([["a", "b"]] * 3),
    }
    assert read_all(write(tmp_path, files))[1] == {"a": "", "b": "yz", "c": ["a", "b"]}
    assert column(tmp_path, "a") == ["é", "", "猫 b"]


def test_objects_are_unpickled_only_on_request(tmp_path):
    write(tmp_path, {"x.npy": latents(range(2)), "meta.npy": np.array([{"a": 1}, {"a": 2}])})
    assert list(read_all(tmp_path)[0]) == ["x"]
    assert column(tmp_path, "meta", allow_pickle=True) == [{"a": 1}, {"a": 2}]
    refused(tmp_path, "allow_pickle", fields=["meta"])  # although it is in the cache by now
    refused(tmp_path / "meta.npy", "allow_pickle")


def test_shards_may_differ_in_shape_even_at_equal_sizes(tmp_path):
    write(tmp_path, {"shard0.npz": {"x": latents([0], (2, 4))}, "shard1.npz": {"x": latents([1], (4, 2))}})
    assert_same(read_shuffled(tmp_path), [{"x": latent(0, (2, 4))}, {"x": latent(1, (4, 2))}])


def test_single_values_and_empty_shards_are_passed_over(tmp_path):
    write_one(tmp_path, "shard0.npz", {"x": np.array([]), "scale": np.float32(2)})
    write_one(tmp_path, "shard1.npz", {"x": latents(range(3)), "scale": np.float32(2)})
    assert_same(read_all(tmp_path), rows_of({"x": latents(range(3))}))
    refused(tmp_path, "'scale'.*single value", fields=["scale"])


def test_statistics_beside_the_rows_are_left_out_by_fields(tmp_path):
    write(tmp_path, {"x.npy": latents(range(5)), "mean.npy": np.zeros(2)})
    refused(tmp_path, r"'x' in .*x\.npy has 5 rows, but 'mean'.* has 2.*fields=")
    assert numbers(tmp_path, fields=["x"]) == list(range(5))
    refused(tmp_path, "Did you mean 'mean'", fields=["maen"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"shard0.npy": latents([0]), "shard1.npy": latents([1], dtype="float16")}, "float16 in .*shard1.*float32 in"),
        ({"shard0.npz": labelled([0]), "shard1.npz": {"x": latents([1])}}, "shard1.npz has the fields 'x', but"),
        ({f"{name}.npy": latents([0, 1]) for name in ("x_0", "x_1", "x_2", "y_0", "y_2")}, "'x_1.npy' have no partner"),
        ({f"{name}.npy": latents([0, 1]) for name in ("shard_1", "shard_01")}, "the same number"),
        ({"shard0.npy": latents([0]), "shard1.npy": latents([1]), "mean.npy": latents([0])}, "also 'mean.npy'"),
        ({f"a-0000{i}-of-00003.npz": labelled([0, 1]) for i in (0, 2)}, "2 shards.*there are 3"),
        ({"x.npy": np.zeros((0, 3))}, "0 rows"),
        ({"x.npy": np.float32(1)}, "single value"),
        ({"x.safetensors": {}}, "no array"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(files, message, tmp_path):
    refused(write(tmp_path, files), message)


def test_swapped_shards_of_one_field_are_refused(tmp_path):
    files = {
        "x_0.npy": latents(range(3)),
        "x_1.npy": latents(range(2)),
        "y_0.npy": np.arange(2),
        "y_1.npy": np.arange(3),
    }
    refused(write(tmp_path, files), r"y_0\.npy has 2 rows, but .*x_0\.npy has 3", layout="stacked")


def described(shape, descr="<f4"):
    return npy_with_header(f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}", bytes(8))


def entry(shape, first, last, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


GOOD = encode("x.npy", latents(range(4)))
BAD = {
    "cut.npy": (GOOD[:-1], "415 bytes, but its header needs 416.*truncated"),
    "appended.npy": (GOOD * 2, "several arrays were appended"),
    "empty.npy": (b"", "it is empty"),
    "page.npy": (b"<html>404</html>", "starts with b'<html>40'"),
    "long.npy": (b"\x93NUMPY\2\0\xff\xff\xff\xff", "the limit is 65,536"),
    "huge.npy": (described((2**50,)), "truncated"),
    "negative.npy": (described((-1, 2)), "shape"),
    "nothing.npy": (described((2**50, 0))[:-8], "claims"),
    "call.npy": (described("print(1)"), "cannot be parsed"),
    "nested.npy": (npy_with_header("(" * 60_000), "cannot be parsed"),
    "long.safetensors": (b"\xff" * 8 + b"{", "the limit is 100,000,000"),
    "nested.safetensors": (safetensors_with_header('{"a":' * 100_000), "not a valid safetensors"),
    "cut.safetensors": (safetensors_with_header({"x": entry([4], 0, 4)}, b"abc"), "truncated"),
    "longer.safetensors": (safetensors_with_header({"x": entry([2], 0, 2)}, b"abc"), "accounts for"),
    "overlap.safetensors": (
        safetensors_with_header({"x": entry([2], 0, 2), "y": entry([2], 1, 3)}, b"abc"),
        "'y' starts",
    ),
    "before.safetensors": (safetensors_with_header({"x": entry([2], -2, 0)}), "'x' starts"),
    "shape.safetensors": (safetensors_with_header({"x": entry([3], 0, 2)}, b"ab"), "needs 3"),
    "dtype.safetensors": (safetensors_with_header({"x": entry([2], 0, 1, "F4")}, b"a"), "'F4'"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_fault(name, tmp_path):
    refused(write_one(tmp_path, name, BAD[name][0]), f"{name}.*{BAD[name][1]}")


@pytest.mark.parametrize(
    "extension", ["npy", "npz", "safetensors", "pt", "zip", "tar", "tgz", "parquet", "arrow", "bin"]
)
def test_a_git_lfs_pointer_is_named(extension, tmp_path):
    refused(write_one(tmp_path, f"x.{extension}", LFS_POINTER), "git lfs pull")


def test_a_file_cut_after_opening_is_an_error_and_no_signal(tmp_path):
    dataset = LatentDataset(Source(path := write_one(tmp_path, "x.npy", latents(range(400)))))
    dataset[0]
    path.write_bytes(GOOD)
    with pytest.raises(LatentsError, match="truncated or replaced"):
        dataset[399]
