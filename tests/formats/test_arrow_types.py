"""Every healthy Parquet or Arrow file is read as pyarrow reads it, or refused for its true cause."""

import ast
import datetime
import decimal
import re
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_latents import Join, LatentsError, LatentsWarning
from lightning_latents.cli import main
from tests.dataset.helpers import named, opened, read, written
from tests.formats.arrays_support import arrow_of, column, refused, write_one

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")


def refusal(path, **arguments):
    with pytest.raises(LatentsError) as caught:
        read(path, **arguments)
    message = str(caught.value).replace(str(path), "")
    assert not re.search("pickle|not a valid|damaged|truncated|Restore", message)
    return message


def advised_where(message):
    return ast.literal_eval(re.search(r"where=(.*)\.$", str(message))[1])


def stream_of(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


OBJECTS = {
    "decimal": (pa.array([decimal.Decimal("1.50"), None]), ["1.50", None]),
    "date": (pa.array([datetime.date(2020, 1, 2), None]), ["2020-01-02", None]),
    "duration": (pa.array([61, None], pa.duration("s")), ["0:01:01", None]),
    "interval": (pa.array([(1, 2, 3), None], pa.month_day_nano_interval()), [[1, 2, 3], None]),
    "map": (pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int32())), [[["a", 1]], None]),
    "list of nulls": (pa.array([[], [None]], pa.list_(pa.null())), [[], [None]]),
    "list of structs": (pa.array([[{"a": 1}], []]), [[{"a": 1}], []]),
    "union": (pa.UnionArray.from_sparse(pa.array([0, 1], "int8"), [pa.array([1, 2]), pa.array(["a", "b"])]), [1, "b"]),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_a_type_that_is_no_tensor_is_read_once_it_is_named(tmp_path, kind):
    array, values = OBJECTS[kind]
    path = write_one(tmp_path, "a.arrow", {"x": array})
    assert "fields=['x']" in refusal(path)
    assert column(path, "x") == values


@pytest.mark.parametrize("kind", [pa.timestamp("s"), pa.duration("s")], ids=str)
def test_a_value_beyond_python_is_called_so(tmp_path, kind):
    path = write_one(tmp_path, "a.arrow", {"x": pa.array([2**62], kind), "y": [1]})
    assert f"{kind} value that is too large" in refusal(path, fields=["x"])
    assert read(path)["y"].tolist() == [1]


NULLS = {
    "integers": (pa.array([1, None, 3]), [1, 3]),
    "booleans": (pa.array([True, None, False]), [True, False]),
    "lists": (pa.array([[1, 2], None, [3, 4]]), [[1, 2], [3, 4]]),
    "lists of one length": (pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)), [[1, 2], [3, 4]]),
    "categories": (pa.DictionaryArray.from_arrays([0, 1, 2], pa.array([1, None, 3])), [1, 3]),
}


@pytest.mark.parametrize("kind", NULLS)
def test_a_null_is_called_a_null_and_the_advice_leaves_it_out(tmp_path, kind):
    array, values = NULLS[kind]
    path = write_one(tmp_path, "a.arrow", {"my label": array})
    message = refusal(path)
    assert "'my label' is null in row 1" in message
    assert column(path, "my label", where=advised_where(message)) == values


@pytest.mark.parametrize("values", [[0.5, None, 1.5], ["a", None, "b"], [b"a", None, b"b"]], ids=str)
def test_a_null_that_has_a_stand_in_is_one_warning(tmp_path, values):
    path = write_one(tmp_path, "a.parquet", {"x": values})
    with pytest.warns(LatentsWarning, match="'x' is null in row 1") as caught:
        read(path, fields=["x"])
    assert len(caught) == 1
    assert column(path, "x", where=advised_where(caught[0].message)) == values[::2]


def test_the_advice_on_a_null_keeps_the_filter_that_the_source_has(tmp_path):
    path = write_one(tmp_path, "a.parquet", {"meta": [{"y": 1}, None, {"y": 3}, {"y": 4}], "n": [0, 1, 2, 3]})
    message = refusal(path, where="n == 1 or n > 2")
    assert "'meta.y' is null in row 1" in message
    assert column(path, "meta.y", where=advised_where(message)) == [4]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.parquet", {"name": ["b", "a"], "y": [None, 1]}),
        ("t.csv", "name,y\nb,\na,1\n"),
        ("t.jsonl", '{"name": "b", "y": null}\n{"name": "a", "y": 1}\n'),
    ],
    ids=["parquet", "csv", "jsonl"],
)
def test_a_null_in_a_joined_table_is_named_by_its_key_and_its_own_row(tmp_path, name, content):
    source = named(tmp_path, "ab")
    join = Join(write_one(tmp_path, name, content), fields={"label": "y"})
    message = refusal(source, join=join)
    assert re.search(rf"for the keys 'b'\. 'y' is null.* in row 0 \(.*{name}\)", message)
    assert read(source, join=join, where=advised_where(message))["label"].tolist() == [1]


def test_a_column_of_nothing_but_nulls_can_be_left_out(tmp_path):
    path = write_one(tmp_path, "a.parquet", {"x": pa.nulls(2, pa.int32()), "y": [1, 2]})
    assert "leave the field out" in refusal(path)
    assert column(path, "y") == [1, 2]


def test_verify_lists_the_rows_that_are_no_arrays_as_advised(tmp_path):
    path = write_one(tmp_path, "a.parquet", {"x": [[1, 2], [3, None], [5, 6], [None, 8]]})
    assert "`lightning-latents verify` lists all such rows" in refusal(path)
    listed = tmp_path / "bad.txt"
    main(["verify", str(path), "--bad-rows", str(listed)])
    assert column(path, "x", exclude=listed) == [[1, 2], [5, 6]]


def test_a_repeated_name_is_refused_only_if_it_is_read(tmp_path):
    table = pa.table([[1], [2], [3]], names=["a", "a", "b"])
    path = written(tmp_path / "a.arrow", stream_of(table))
    assert "several columns of one name" in refusal(path)
    assert "several columns of one name" in refusal(path, fields=["a"])
    assert column(path, "b") == [3]
    assert read(write_one(tmp_path, "x.parquet", {"x": [0]}), join=Join(path, fields=["b"]))["b"].tolist() == [3]


def test_a_stream_from_before_arrow_0_15_is_read(tmp_path):
    content = stream_of(pa.table({"x": [1, 2, 3]}), use_legacy_format=True, metadata_version=pa.MetadataVersion.V4)
    assert column(written(tmp_path / "a.arrow", content), "x") == [1, 2, 3]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_stream_that_ends_after_a_batch_is_refused_even_if_that_ends_in_zeros(tmp_path, is_old):
    content = stream_of(pa.table({"x": [0, 0]}), use_legacy_format=is_old)
    refused(written(tmp_path / "a.arrow", content[: -4 if is_old else -8]), "truncated or never closed")


def test_streams_that_were_put_end_to_end_are_not_read_in_part(tmp_path):
    stream = partial(arrow_of, new=pa.ipc.new_stream)
    path = written(tmp_path / "a.arrow", stream({"x": [1]}) + stream({"x": [2]}))
    assert "after the end of its Arrow stream" in refusal(path)


def test_the_row_groups_count_where_the_footer_has_a_wrong_total(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": range(53)}), path, write_statistics=False)
    # In Thrift, 0x16 starts the total, which is doubled, and 0x19 starts the list of row groups that follows it.
    total = bytes([0x16, 2 * 53, 0x19, 0x1C])
    written(path, path.read_bytes().replace(total, bytes([0x16, 0, 0x19, 0x1C])))
    assert pq.read_metadata(path).num_rows == 0
    assert column(path, "x") == list(range(53))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.parquet", b"PARE" + bytes(20) + b"PARE", "encrypted"), ("a.feather", b"FEA1" + bytes(20), "version 1")],
    ids=["encrypted", "feather 1"],
)
def test_a_variant_that_is_not_read_is_named(tmp_path, name, content, cause):
    with pytest.raises(LatentsError, match=cause):
        opened(written(tmp_path / name, content))
