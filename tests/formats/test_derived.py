"""The derived file: what is written comes back, from a map, in any process."""

import os
import pickle
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from lightning_latents import LatentsError
from lightning_latents.formats.derived import ColumnFile, ShardedColumn, byte_strings, derive, write_columns
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import LocalFile
from lightning_latents.storage.files.fileset import FileSet


def write(path, *pieces, **metadata):
    def fill(writer):
        for piece in pieces:
            writer.append(piece)
        writer.metadata.update(metadata)

    with open(path, "wb") as stream:
        write_columns(fill, stream)
    return LocalFile(str(path), path.stat())


def test_every_kind_of_column_comes_back_after_pickling(tmp_path):
    numbers = {
        "int": np.arange(5) - 2,
        "half": np.arange(5, dtype=np.float16),
        "bool": np.arange(5) % 2 == 0,
        "matrix": np.arange(30, dtype=np.uint16).reshape(5, 6)[:, ::2],
        "no columns": np.empty((5, 0), np.int64),
    }
    strings = {
        "text": pa.chunked_array([["cut", "a", None], ["é", "", "bc"]])[1:],
        'not "Unicode" \udcff': byte_strings([b"\0", b"", b"xy", b"\xff", b"z"]),
        "empty": byte_strings([b""] * 5),
    }
    file = pickle.loads(pickle.dumps(ColumnFile(write(tmp_path / "f", numbers | strings, total=2**64 - 1))))
    rows = np.array([4, 0, 2, 1, 4])
    assert (file.rows, file.names, file.metadata) == (5, [*numbers, *strings], {"total": 2**64 - 1})
    for name, written in numbers.items():
        assert np.array_equal(file.take(name, rows), written[rows])
    assert file.spans("text", rows).to_bytes() == [b"bc", b"a", "é".encode(), b"", b"bc"]
    assert file.spans('not "Unicode" \udcff', rows).to_bytes() == [b"z", b"\0", b"xy", b"", b"z"]
    assert file.spans("empty", rows).to_bytes() == [b""] * 5
    assert file.column("text").to_pylist() == ["a", "", "é", "", "bc"]


def test_pieces_are_written_as_they_come_and_read_as_one(tmp_path):
    count, step = 3_000_000, 250_000

    def fill(writer):
        for first in range(0, count, step):
            rows = np.arange(first, first + step)
            writer.append({"row": rows, "text": pa.array(rows).cast(pa.string())})
        assert (tmp_path / "f").stat().st_size > 8 * count

    with open(tmp_path / "f", "wb") as stream:
        write_columns(fill, stream)
    file = ColumnFile(LocalFile(str(tmp_path / "f"), (tmp_path / "f").stat()))
    edges = np.arange(0, count, step)
    rows = np.concatenate([edges, edges + step - 1])
    assert np.array_equal(file.take("row", rows), rows)
    assert file.spans("text", rows).to_bytes() == [b"%d" % row for row in rows]
    assert len(pickle.dumps(file)) < 4000


def test_a_file_may_have_no_rows_or_no_columns(tmp_path):
    empty = ColumnFile(write(tmp_path / "a", {"row": np.arange(0), "text": byte_strings([])}))
    assert empty.take("row", np.arange(0)).tolist() == []
    assert empty.spans("text", np.arange(0)).to_bytes() == []
    bare = ColumnFile(write(tmp_path / "b", answer="id"))
    assert (bare.rows, bare.names, bare.metadata) == (0, [], {"answer": "id"})


def test_a_file_is_made_once_and_keeps_no_descriptor(tmp_path):
    def fill(rows, writer):
        writer.append({"row": np.array(rows)})

    derive(Cache(tmp_path), "rows", "key", partial(fill, [7, 8]))
    before = len(os.listdir("/dev/fd"))
    again = derive(Cache(tmp_path), "rows", "key", partial(fill, [0, 0]))
    assert again.take("row", np.array([1, 0])).tolist() == [8, 7]
    assert len(os.listdir("/dev/fd")) <= before


def test_a_sharded_column_opens_only_the_shards_that_are_read(tmp_path):
    files = [
        write(tmp_path / "0", {"text": byte_strings([b"a", b"bb"])}),
        write(tmp_path / "1", {"other": np.arange(3)}),
        write(tmp_path / "2", {"text": byte_strings([b"gone"])}),
        write(tmp_path / "3", {"text": byte_strings([b"ccc"])}),
    ]
    (tmp_path / "2").unlink()
    column = ShardedColumn("text", FileSet(files), np.arange(4), np.array([2, 3, 1, 1]))
    assert column.spans(np.array([3]), np.array([0])).to_bytes() == [b"ccc"]
    assert column.spans(np.array([1, 0, 3, 0]), np.array([2, 1, 0, 0])).to_bytes() == [b"", b"bb", b"ccc", b"a"]


def test_a_file_that_was_cut_short_is_blamed_on_the_cache(tmp_path):
    size = write(tmp_path / "f", {"row": np.arange(100)}).size
    os.truncate(tmp_path / "f", size // 2)
    with pytest.raises(LatentsError, match="Delete the cache folder"):
        ColumnFile(LocalFile(str(tmp_path / "f"), (tmp_path / "f").stat()))
