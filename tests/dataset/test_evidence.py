"""Joins and lists of rows go by what the files prove, and the advice in their messages gives the right rows."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_latents import Join, LatentsError, LatentsWarning
from tests.dataset.helpers import kept, named, opened, read, stacked, written

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

SHUFFLED = [2, 0, 3, 1]
IN_ORDER = [0, 1, 2, 3]


def table(path, **columns):
    """A table in the format of its extension. The column `index` is saved as pandas saves an index with no name."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        return _parquet(path, columns)
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".jsonl":
        return written(path, "\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows))
    header = ["" if name == "index" else name for name in columns]
    return written(path, "".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))


def _parquet(path, columns):
    index = columns.pop("index", None)
    described = []
    if isinstance(index, range):
        described = [{"kind": "range", "name": None, "start": index.start, "stop": index.stop, "step": index.step}]
    elif index is not None:
        described = ["__index_level_0__"]
        columns["__index_level_0__"] = index
    pq.write_table(pa.table(columns, metadata={"pandas": json.dumps({"index_columns": described})}), path)
    return path


def advised_keys(message):
    return re.findall(r"Join\(key='([^']+)'\)", str(message))


def labels(source, path, key=None, **arguments):
    return read(source, join=Join(path, key=key, fields=["label"]), **arguments)["label"].tolist()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("spell", [int, "img_{}".format], ids=["numbers", "names"])
def test_position_is_refused_against_a_column_that_both_sides_have(tmp_path, suffix, spell):
    source = table(tmp_path / "data.parquet", id=list(map(spell, IN_ORDER)))
    path = table(tmp_path / f"labels.{suffix}", id=list(map(spell, SHUFFLED)), label=SHUFFLED)
    for join in (path, Join(path, fields=["label"]), Join(path, fields={"their_id": "id"})):
        with pytest.raises(LatentsError, match=r"both have 'id'.* in row 0") as caught:
            opened(source, join=join)
    by_column, by_position = advised_keys(caught.value)
    assert labels(source, path, by_column) == IN_ORDER
    assert labels(source, path, by_position) == SHUFFLED


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([0, 1, 2, 3], [7, 0, 1, 2]), ([0, 0, 1, 1], [0, 1, 0, 1]), ([0.5, 1.5, 2.5, 3.5], [1.5, 0.5, 2.5, 3.5])],
    ids=["shifted rows", "shuffled classes", "shuffled scores"],
)
def test_any_shared_column_can_contradict_the_order(tmp_path, ours, theirs):
    with pytest.raises(LatentsError, match="both have 'shared'"):
        labels(stacked(tmp_path / "data", shared=ours), table(tmp_path / "t.csv", shared=theirs, label=IN_ORDER))


@pytest.mark.parametrize("theirs", [[4, 5, 6, 7], [9, 8, 7, 0], [1, 2, 3, 4]], ids=["none", "one", "counted from 1"])
def test_ids_with_little_in_common_are_joined_by_position_with_a_warning(tmp_path, theirs):
    source = stacked(tmp_path / "data", id=IN_ORDER)
    path = table(tmp_path / "t.csv", id=theirs, label=SHUFFLED)
    with pytest.warns(LatentsWarning, match="both have 'id'") as caught:
        assert labels(source, path) == SHUFFLED
    assert len(caught) == 1
    assert labels(source, path, "_row") == SHUFFLED


@pytest.mark.parametrize(
    ("ours", "theirs", "key"),
    [
        ("id", "ID", "id"),
        ("clip", "Clip", "clip"),
        ("id", "imageId", "id"),
        ("x", "index", "_row"),
        ("x", "idx", "_row"),
    ],
)
def test_shuffled_ids_under_another_name_are_a_warning_with_both_readings(tmp_path, ours, theirs, key):
    source = stacked(tmp_path / "data", **{ours: IN_ORDER})
    path = table(tmp_path / "t.jsonl", **{theirs: SHUFFLED}, label=SHUFFLED)
    with pytest.warns(LatentsWarning, match=f"its '{theirs}' .* rename that column to '{key}'") as caught:
        assert labels(source, path) == SHUFFLED
    assert len(caught) == 1
    assert advised_keys(caught[0].message) == ["_row", key]
    assert labels(source, path, "_row") == SHUFFLED
    assert labels(source, table(tmp_path / "renamed.csv", **{key: SHUFFLED}, label=SHUFFLED), key) == IN_ORDER


@pytest.mark.parametrize(
    "columns", [{"ID": SHUFFLED}, {"index": IN_ORDER}, {"class_id": [1, 0, 1, 0]}, {"image_id": [70, 50, 90, 60]}]
)
def test_ids_under_another_name_that_show_no_other_order_are_silent(tmp_path, columns):
    path = table(tmp_path / "t.jsonl", **columns, label=IN_ORDER)
    assert labels(stacked(tmp_path / "data", id=SHUFFLED), path) == IN_ORDER


def test_two_rows_that_traded_places_are_found_among_many(tmp_path):
    ids = np.arange(20_000)
    source = stacked(tmp_path / "data", id=ids)
    ids[[12_345, 12_346]] = 12_346, 12_345
    with pytest.raises(LatentsError, match="in row 12345"):
        labels(source, table(tmp_path / "t.csv", id=ids, label=ids))


def test_a_sample_of_shards_that_must_be_fetched_shows_a_shuffle(tmp_path):
    names = [f"img_{row}" for row in range(2000)]
    for shard in range(2):
        table(tmp_path / "data" / f"part-{shard}.parquet", id=names[1000 * shard : 1000 * (shard + 1)])
    path = table(tmp_path / "t.csv", id=names[100:] + names[:100], label=range(2000))
    with pytest.raises(LatentsError, match="both have 'id'"):
        labels(tmp_path / "data", path, copy_to_cache=True, cache_limit="1GB")


def test_a_column_that_agrees_proves_the_order_and_comes_once(tmp_path):
    source = table(tmp_path / "data.parquet", id=[7, 5, 9, 6], label=[0, 0, 1, 1])
    path = table(tmp_path / "t.csv", id=[7, 5, 9, 6], label=[1, 0, 0, 1])
    assert read(source, join=Join(path, fields={"new": "label"}))["new"].tolist() == [1, 0, 0, 1]
    batch = read(source, join=table(tmp_path / "y.csv", id=[7, 5, 9, 6], y=IN_ORDER))
    assert (batch["id"].tolist(), batch["y"].tolist()) == ([7, 5, 9, 6], IN_ORDER)


def test_a_column_that_is_joined_to_replace_one_may_differ_from_it(tmp_path):
    source = table(tmp_path / "data.csv", caption=["a cat", "a dog"], score=[0.5, 0.25])
    path = table(tmp_path / "better.csv", caption=["a grey cat", "a small dog"], score=[0.75, 1.5])
    batch = read(source, join=Join(path, fields={"better": "caption"}))
    assert batch["better"] == ["a grey cat", "a small dog"]


def test_a_column_that_only_differs_is_a_warning_each_time(tmp_path):
    source = stacked(tmp_path / "data", group=[0, 0, 1, 1])
    path = table(tmp_path / "t.csv", group=[0, 1, 1, 1], label=IN_ORDER)
    for _ in range(2):  # The second time, the comparison comes from the cache.
        with pytest.warns(LatentsWarning, match="both have 'group'") as caught:
            assert labels(source, path) == IN_ORDER
        assert len(caught) == 1
    assert labels(source, path, *advised_keys(caught[0].message)) == IN_ORDER


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_pandas_index_is_a_key(tmp_path, suffix):
    path = table(tmp_path / f"t.{suffix}", index=list("cadb"), label=SHUFFLED)
    batch = read(named(tmp_path, "abcd"), join=path)
    assert [name for name in batch if not name.startswith("_")] == ["x", "label"]
    assert batch["label"].tolist() == IN_ORDER
    assert labels(table(tmp_path / "data.csv", name=list("abcd")), path, "name") == IN_ORDER


@pytest.mark.parametrize("index", [range(4), [0, 1, 0, 1], [1, 2, 3, 4]], ids=["from 0", "restarts", "from 1"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_index_that_only_counts_is_no_key_and_no_evidence(tmp_path, suffix, index):
    path = table(tmp_path / f"t.{suffix}", index=index, label=[10, 11, 12, 13])
    assert labels(stacked(tmp_path / "data", x=IN_ORDER), path) == [10, 11, 12, 13]
    with pytest.raises(LatentsError, match="not joined by position"):
        labels(named(tmp_path, "0123"), path)


@pytest.mark.parametrize(("suffix", "index"), [("csv", SHUFFLED), ("parquet", SHUFFLED), ("parquet", range(3, -1, -1))])
def test_a_shuffled_index_is_a_warning_with_both_readings(tmp_path, suffix, index):
    source = stacked(tmp_path / "data", x=np.zeros((4, 2)))
    path = table(tmp_path / f"t.{suffix}", index=index, label=list(index))
    with pytest.warns(LatentsWarning, match="by position") as caught:
        assert labels(source, path) == list(index)
    by_index, by_position = advised_keys(caught[0].message)
    assert labels(source, path, by_index) == IN_ORDER
    assert labels(source, path, by_position) == list(index)


def test_a_shuffled_index_of_the_source_is_a_warning_with_both_readings(tmp_path):
    source = table(tmp_path / "data.parquet", index=SHUFFLED, x=SHUFFLED)
    path = table(tmp_path / "t.csv", label=IN_ORDER)
    with pytest.warns(LatentsWarning, match="index of .*data.parquet is shuffled") as caught:
        assert labels(source, path) == IN_ORDER
    by_index, by_position = advised_keys(caught[0].message)
    assert labels(source, path, by_index) == SHUFFLED
    assert labels(source, path, by_position) == IN_ORDER


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_indexes_of_both_sides_must_agree(tmp_path, suffix):
    source = table(tmp_path / "data.parquet", index=[30, 10, 20], x=[3, 1, 2])
    assert labels(source, table(tmp_path / f"same.{suffix}", index=[30, 10, 20], label=[3, 1, 2])) == [3, 1, 2]
    path = table(tmp_path / f"sorted.{suffix}", index=[10, 20, 30], label=[1, 2, 3])
    with pytest.raises(LatentsError, match="both have a pandas index") as caught:
        labels(source, path)
    assert labels(source, path, advised_keys(caught.value)[0]) == [3, 1, 2]


def test_a_filtered_table_is_joined_by_its_index_as_advised(tmp_path):
    source = stacked(tmp_path / "data", x=np.zeros((6, 2)))
    path = table(tmp_path / "t.csv", index=[4, 2], label=[4, 2])
    with pytest.raises(LatentsError, match=r"has 6 rows, but .* has 2.*pandas index") as caught:
        labels(source, path)
    assert labels(source, path, *advised_keys(caught.value), rows=[2, 4]) == [2, 4]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("key", [None, "_key"])
def test_a_stored_key_works_on_both_sides(tmp_path, suffix, key):
    packed = table(tmp_path / f"packed.{suffix}", _key=list("abcd"), x=IN_ORDER)
    path = table(tmp_path / f"t.{suffix}", _key=list("cadb"), label=SHUFFLED)
    assert labels(packed, path, key) == IN_ORDER
    assert labels(named(tmp_path, "abcd"), path, key) == IN_ORDER
    folder = named(tmp_path / "twin", "cadb").path
    assert read(packed, join=Join(folder, key=key, fields={"place": "x"}))["place"][:, 0].tolist() == [1, 3, 0, 2]


def test_a_stored_key_matches_a_column_of_another_name(tmp_path):
    by_key = table(tmp_path / "by_key.parquet", _key=list("cadb"), label=SHUFFLED)
    by_name = table(tmp_path / "by_name.csv", name=list("abcd"), label=IN_ORDER)
    assert read(by_key, join=Join(by_name, fields={"y": "label"}))["y"].tolist() == SHUFFLED
    assert read(by_name, join=Join(by_key, key="name", fields={"y": "label"}))["y"].tolist() == IN_ORDER
    with pytest.warns(LatentsWarning, match="names its rows in '_key'") as caught:
        labels(table(tmp_path / "names.csv", name=list("abcd")), by_key)
    assert advised_keys(caught[0].message) == ["name", "_row"]


def test_a_stored_row_number_is_a_key_also_where_rows_have_names(tmp_path):
    path = table(tmp_path / "t.csv", _row=SHUFFLED, label=SHUFFLED)
    assert labels(stacked(tmp_path / "data", x=np.zeros((4, 2))), path, "_row") == IN_ORDER
    assert labels(named(tmp_path, "abcd"), path, "_row") == IN_ORDER


@pytest.mark.parametrize("argument", ["rows", "exclude"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "columns",
    [
        {"index": [4, 5], "label": [0, 1]},
        {"id": [4, 5], "label": [0, 1]},
        {"label": [0, 1], "score": [0.5, 0.25]},
        {"index": [4, 5], "keep": [True, False]},
    ],
    ids=" and ".join,
)
def test_a_list_is_never_one_of_several_columns_that_could_be_meant(tmp_path, argument, suffix, columns):
    source = stacked(tmp_path / "data", x=np.arange(6))
    with pytest.raises(LatentsError, match=r"not clear which one lists the rows.*Name that one '_row'"):
        opened(source, **{argument: table(tmp_path / f"list.{suffix}", **columns)})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "columns",
    [
        {"label": [0, 1], "_row": [4, 5]},
        {"index": [4, 5], "score": [0.5, 0.25]},
        {"index": [4, 5], "caption": ["a cat", "a dog"]},
        {"index": [4, 5], "id": [4, 5]},
        {"id": [4, 5]},
    ],
    ids=" and ".join,
)
def test_the_only_column_that_can_be_meant_lists_the_rows(tmp_path, suffix, columns):
    assert kept(stacked(tmp_path / "data", x=np.arange(6)), rows=table(tmp_path / f"t.{suffix}", **columns)) == [4, 5]


def test_numbers_beside_an_index_that_only_counts_are_the_list_with_a_warning(tmp_path):
    source = stacked(tmp_path / "data", x=np.arange(6))
    with pytest.warns(LatentsWarning, match=r"'label' is read as the list.*'_row'"):
        assert kept(source, rows=table(tmp_path / "t.csv", index=[0, 1], label=[4, 5])) == [4, 5]
    assert kept(source, rows=table(tmp_path / "named.csv", index=[0, 1], _row=[4, 5])) == [4, 5]


def test_a_first_line_0_may_be_the_header_of_pandas(tmp_path):
    source = stacked(tmp_path / "data", x=np.arange(6))
    with pytest.warns(LatentsWarning, match="starts with the line 0"):
        assert kept(source, rows=written(tmp_path / "a.csv", "0\n4\n5\n")) == [0, 4, 5]
    assert kept(source, rows=written(tmp_path / "b.csv", "_row\n0\n4\n5\n")) == [0, 4, 5]
    assert kept(source, rows=written(tmp_path / "c.csv", "0\n0\n5\n")) == [0, 5]


def test_keys_are_listed_by_the_one_column_that_holds_them(tmp_path):
    source = named(tmp_path, "abcd")
    assert kept(source, rows=table(tmp_path / "index.csv", index=["d", "b"], label=[0, 1])) == [1, 3]
    with pytest.raises(LatentsError, match=r"'anchor' .* 'positive' .* Name that one '_key'"):
        opened(source, rows=table(tmp_path / "pairs.csv", anchor=["a", "b"], positive=["c", "d"]))
    assert kept(source, rows=table(tmp_path / "named.csv", anchor=["a", "b"], _key=["c", "d"])) == [2, 3]


def test_labels_that_look_like_keys_do_not_stand_in_silently_for_keys_with_a_mistake(tmp_path):
    source = named(tmp_path, "012345")
    with pytest.warns(LatentsWarning, match="'label' is read as the list, which is a guess: 'name'"):
        opened(source, rows=table(tmp_path / "one.csv", name=[3, 4, 55], label=[0, 1, 2]))
    with pytest.warns(LatentsWarning, match="'label' is read as the list"):
        opened(source, exclude=table(tmp_path / "all.csv", name=["x3", "x4", "x5"], label=[0, 1, 1]))
    with pytest.raises(LatentsError, match=r"is missing .* '55'"):
        opened(source, rows=table(tmp_path / "named.csv", _key=[3, 4, 55], label=[0, 1, 2]))
    assert kept(source, rows=table(tmp_path / "right.csv", name=[3, 4, 5], label=[9, 1, 1])) == [3, 4, 5]


def test_a_column_of_ids_beside_the_index_of_a_filtered_table_is_the_list_with_a_warning(tmp_path):
    path = table(tmp_path / "t.csv", index=[2, 3], id=[4, 5])
    with pytest.warns(LatentsWarning, match=r"'id' is read as the list.*'Unnamed: 0' \('2', '3'\)"):
        assert kept(stacked(tmp_path / "data", x=np.arange(6)), rows=path) == [4, 5]


def test_the_entry_that_spoils_a_long_list_is_shown(tmp_path):
    with pytest.raises(LatentsError, match="but has 19, None"):
        opened(
            stacked(tmp_path / "data", x=np.arange(30)),
            rows=written(tmp_path / "a.json", json.dumps([*range(20), None])),
        )


def test_a_thousand_with_a_point_is_not_row_1(tmp_path):
    source = stacked(tmp_path / "data", x=np.arange(1001))
    with pytest.raises(LatentsError, match=r"'1\.000' .* thousands or decimals"):
        opened(source, exclude=written(tmp_path / "a.csv", "_row;why\n7;nan\n1.000;nan\n"))
    assert kept(source, rows=written(tmp_path / "b.txt", "7.000\n1.000\n")) == [1, 7]


def test_a_stored_key_can_be_listed(tmp_path):
    source = table(tmp_path / "packed.parquet", _key=["b", "a", "c"], x=[0, 1, 2])
    assert kept(source, rows=["a", "c"]) == [1, 2]
    assert kept(source, exclude=written(tmp_path / "keys.txt", "a\n")) == [0, 2]
    assert kept(source, rows=written(tmp_path / "indices.txt", "0\n2\n")) == [0, 2]


def test_numerals_that_may_be_stored_keys_are_indices_with_a_warning(tmp_path):
    source = table(tmp_path / "packed.parquet", _key=["2", "0", "1"], x=[0, 1, 2])
    with pytest.warns(LatentsWarning, match="_row for indices, or _key for keys"):
        assert kept(source, rows=written(tmp_path / "a.txt", "0\n")) == [0]
    assert kept(source, rows=written(tmp_path / "b.txt", "_row\n0\n")) == [0]
    assert kept(source, rows=written(tmp_path / "c.txt", "_key\n0\n")) == [1]


@pytest.mark.parametrize(("argument", "by_index", "by_id"), [("rows", [1, 2], [0, 1]), ("exclude", [0, 3], [2, 3])])
@pytest.mark.parametrize(("suffix", "header"), [("csv", "id"), ("csv", "ID"), ("parquet", "id")])
@pytest.mark.parametrize("spell", [int, str])
def test_a_header_that_names_a_stored_field_is_a_warning(tmp_path, argument, by_index, by_id, suffix, header, spell):
    source = table(tmp_path / "data.parquet", id=list(map(spell, [1, 2, 3, 4])))
    with pytest.warns(LatentsWarning, match="read as indices.* header to _row") as caught:
        assert kept(source, **{argument: table(tmp_path / f"list.{suffix}", **{header: [1, 2]})}) == by_index
    assert len(caught) == 1
    assert kept(source, where=re.search('where="(.*)"', str(caught[0].message))[1]) == by_id
    assert kept(source, **{argument: table(tmp_path / f"renamed.{suffix}", _row=[1, 2])}) == by_index


def test_a_header_may_name_a_field_that_holds_the_indices(tmp_path):
    assert kept(table(tmp_path / "data.parquet", id=IN_ORDER), rows=table(tmp_path / "list.csv", id=[3, 1])) == [1, 3]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(("index", "by_label"), [([1, 3, 4, 5, 7, 9], [2, 3]), ([1, 2, 3, 4, 5, 6], [3, 4])])
def test_the_pandas_index_of_a_list_is_matched_with_that_of_the_source(tmp_path, suffix, index, by_label):
    source = table(tmp_path / f"data.{suffix}", index=index, x=index)

    def listed(name, entries):
        return kept(source, rows=table(tmp_path / f"{name}{entries[0]}.{suffix}", **{name: entries}, score=[0.5, 0.25]))

    with pytest.warns(LatentsWarning, match="is matched with that of") as caught:
        assert listed("index", [4, 5]) == by_label
    assert len(caught) == 1
    assert listed("_key", [4, 5]) == by_label
    assert listed("_row", [4, 5]) == [4, 5]
    assert listed("index", [index[-1], 1]) == [0, 5]
    with pytest.raises(LatentsError, match=r"is missing \(1 of 2\): '0'"):
        listed("index", [3, 0])


@pytest.mark.parametrize("text", ["5.0e-01,1.5e+00\n2.5e+00,3.5e+00\n", "a.png,3\nb.png,4\n", "7\n8\n"])
def test_a_header_that_looks_like_a_row_is_a_warning(tmp_path, text):
    with pytest.warns(LatentsWarning, match="is read as its header, but looks like a row") as caught:
        assert len(opened(written(tmp_path / "bare.csv", text))) == 1
    assert len(caught) == 1
    header = "a,b\n" if "," in text else "a\n"
    assert len(opened(written(tmp_path / "named.csv", header + text))) == 2


@pytest.mark.parametrize("text", ["0,1\n5,6\n", "0\n5\n", ",7\n0,5\n", "land,2019,2020\na,5,6\n", "x,7\n5,6\n"])
def test_columns_may_be_named_by_numbers(tmp_path, text):
    assert len(opened(written(tmp_path / "t.csv", text))) == 1
