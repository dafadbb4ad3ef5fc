"""Parquet and Arrow files."""

import datetime
import math

import numpy as np
import pyarrow as pa
import pytest

from lightning_latents import Field, LatentDataset, Source
from lightning_latents.formats.tables.arrow import decoded
from tests.formats.arrays_support import arrow_of, column, encode, latent, latents, refused, write, write_one
from tests.formats.indexed_support import assert_same, pick, random_array, random_text, read_all, read_shuffled

WRITERS = {
    "parquet": lambda columns: ("parquet", columns),
    "file": lambda columns: ("arrow", columns),
    "stream": lambda columns: ("arrow", arrow_of(columns, pa.ipc.new_stream)),
    "zstd": lambda columns: ("feather", arrow_of(columns, compression="zstd")),
}


@pytest.fixture(params=["parquet", "file"])
def save(request, tmp_path):
    def save(columns, stem="a"):
        extension, content = WRITERS[request.param](columns)
        return write_one(tmp_path, f"{stem}.{extension}", content)

    return save


def random_column(rng, rows):
    """An Arrow array, and the value that each row should have."""
    if rng.random() < 0.3:
        values = [random_text(rng) for _ in range(rows)]
        kind = pick(rng, [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()])
        values = values if "string" in str(kind) else [value.encode() for value in values]
        return pa.array(values, kind), values
    dtype = pick(rng, ["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])
    sizes = [pick(rng, [-1, -2, 1, 3]) for _ in range(rng.integers(4))]
    values = [random_array(rng, dtype, [rng.integers(1, 4) if n < 0 else n for n in sizes]) for _ in range(rows)]
    array = pa.array(np.concatenate([value.reshape(-1) for value in values]))
    for level, size in reversed(list(enumerate(sizes))):
        ends = np.cumsum([0, *(v.shape[level] for v in values for _ in range(math.prod(v.shape[:level])))]).tolist()
        if size > 0:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            array = (pa.ListArray if size == -1 else pa.LargeListArray).from_arrays(ends, array)
    return array, values


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("writer", WRITERS)
def test_random_schemas_read_back_bit_for_bit(writer, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(decoded, "_PIECE_ROWS", 3)
    rng = np.random.default_rng(seed)
    columns = {name: random_column(rng, 14) for name in "abc"}
    for number, rows in {1: slice(0, 0), 2: slice(0, 9), 10: slice(9, 14)}.items():
        extension, content = WRITERS[writer]({name: array[rows] for name, (array, _) in columns.items()})
        write_one(tmp_path, f"{number}.{extension}", content)
    assert_same(read_shuffled(tmp_path), [{name: columns[name][1][i] for name in columns} for i in range(14)])


def test_bytes_become_tensors(save):
    path = save({"raw": [latent(i, dtype="float16").tobytes() for i in range(9)]})
    rows = read_all(path, fields={"x": Field("raw", dtype="float16", shape=(2, -1, 3))})
    assert_same(rows, [{"x": latent(i, dtype="float16")} for i in range(9)])


def test_tensors_structs_categories_and_other_types(save):
    path = save(
        {
            "x": pa.FixedShapeTensorArray.from_numpy_ndarray(latents(range(2))),
            "meta": [{"size": {"h": 1}}, {"size": {"h": 2}}],
            "kind": pa.array(["a", "é"]).dictionary_encode(),
            "id": pa.array([b"ab", b"cd"], pa.binary(2)),
            "tags": [None, ["a", "b"]],
            "day": [None, datetime.date(2020, 1, 2)],
            "__index_level_0__": [7, 8],
        }
    )
    assert_same(read_all(path)[1], {"x": latent(1), "meta.size.h": 2, "kind": "é", "id": b"cd", "tags": ["a", "b"]})
    assert column(path, "day") == [None, "2020-01-02"]


def test_a_null_is_empty_or_nan_or_an_error_and_never_a_made_up_number(save):
    path = save({"x": [[1.0], None, []], "score": [1.0, None, 3.0], "label": [1, None, 3], "text": ["a", None, ""]})
    assert column(path, "x", where="size(x) > 0") == [[1.0]]
    refused(path, "row 1", fields=["x"])
    assert column(path, "x", exclude=[1]) == [[1.0], []]
    assert math.isnan(column(path, "score")[1])
    assert column(path, "text") == ["a", "", ""]
    refused(path, "row 1", fields=["label"])
    assert column(path, "label", where="size(label) > 0") == [1, 3]


@pytest.mark.parametrize("bad", [[[1], [2, 3, 4]], [[1, None], [2, 3]], [None, [2, 3]]])
def test_lists_that_are_no_array_are_named_and_can_be_left_out(bad, save):
    path = save({"x": [[[1, 2]], [[3, 4]], bad, [[5, 6]]]})
    refused(path, r"'x' of row 2 .*a\.")
    assert column(path, "x", exclude=[2]) == [[[1, 2]], [[3, 4]], [[5, 6]]]


def test_files_must_agree_on_the_columns_that_are_read(save, tmp_path):
    save({"x": [1], "y": [1]}, "1")
    save({"y": [2.5], "x": [2]}, "2")
    refused(tmp_path, r"disagree on the column 'y': 'float64 \(\)', 'int64 \(\)'")
    assert column(tmp_path, "x") == [1, 2]


def test_an_empty_first_file_does_not_set_the_types(save, tmp_path):
    save({"x": []}, "1")
    save({"x": [[1, 2]]}, "2")
    assert column(tmp_path, "x") == [[1, 2]]


def test_a_column_does_not_decode_those_that_its_name_starts(tmp_path):
    path = write_one(tmp_path, "a.parquet", {"a": [{"b": 1}], "a.c": [2], "": [3]})
    assert_same(read_all(path), [{"a.b": 1, "a.c": 2, "": 3}])


def test_only_what_is_read_and_cannot_be_mapped_is_cached(tmp_path):
    def cached(name, fields, size):
        path = write_one(tmp_path / str(size), name, {"large": [bytes(size)] * 3, "small": [1, 2, 3]})
        cache = tmp_path / f"cache-{size}-{name}"
        read_all(path, fields=fields, cache_dir=cache)
        return sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())

    assert cached("a.parquet", ["small"], 100_000) == cached("a.parquet", ["small"], 1)
    assert cached("a.arrow", ["large"], 100_000) == cached("a.arrow", ["large"], 1)
    assert cached("b.parquet", ["large"], 100_000) > 300_000


def test_what_hugging_face_datasets_caches_beside_its_shards_is_not_data(tmp_path):
    stream = arrow_of({"x": [1, 2]}, pa.ipc.new_stream)
    names = ["data-00000-of-00001", "cache-1c80317fa3b1799d", "cache-1c80317fa3b1799d_00000_of_00002"]
    write(tmp_path, {f"{name}.arrow": stream for name in names} | {"state.json": "{}"})
    assert len(LatentDataset(Source(tmp_path))) == 2
    assert len(LatentDataset(Source(tmp_path / f"{names[1]}.arrow"))) == 2


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("lost", [1, 8, 100])
def test_a_truncated_file_is_refused(writer, lost, tmp_path):
    extension, content = WRITERS[writer]({"x": [0] * 12})
    path = write_one(tmp_path, f"a.{extension}", encode(f"a.{extension}", content)[:-lost])
    refused(path, r"a\.arrow .*truncated" if writer == "stream" else r"a\..* is not a valid")


def test_a_stream_cut_between_batches_is_refused(tmp_path):
    four = arrow_of({"x": [0] * 4}, pa.ipc.new_stream)
    refused(write_one(tmp_path, "a.arrow", arrow_of({"x": [0] * 8}, pa.ipc.new_stream)[: len(four) - 8]), "truncated")
