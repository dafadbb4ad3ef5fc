import os

import numpy as np
import pytest

from lightning_latents import Field, LatentLoader, LatentsError
from tests.dataset.helpers import FIXTURES, caption, kept, opened, stacked, written
from tests.support.ranks import run_ranks

COUNT = 40


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    i, folder = np.arange(COUNT), tmp_path_factory.mktemp("where")
    arrays = {"height": (8 * i).astype(np.int16), "width": (250 - i).astype(np.uint8), "ok": i % 3 == 0}
    arrays |= {"score": (i / 10).astype(np.float32), "class": i % 4, "latent": np.zeros((COUNT, 2), np.float16)}
    lines = [f"{'abc'[n % 3]}{n},{'' if n % 5 == 0 else n},{n / 2}" for n in i]
    table = written(folder / "meta.csv", "\n".join(["tag,votes,odd name", *lines]))
    return {"path": stacked(folder / "data", **arrays), "join": table, "fields": ["latent"]}


@pytest.mark.parametrize(
    ("where", "passes"),
    [
        ("height >= 32", lambda i: i >= 4),
        ("16 < height <= 64 or not ok", lambda i: 2 < i <= 8 or i % 3),
        ("height * width > 40000", lambda i: 8 * i * (250 - i) > 40_000),
        ("width - 240 > 0", lambda i: i < 10),
        ("width > -1 and width < 300", lambda i: True),
        ("min(height, width) >= 220 and abs(-height) < 300", lambda i: 28 <= i <= 30),
        ("score == 0.3 or score in [0.7, 1.1]", lambda i: i in (3, 7, 11)),
        ("score <= 0.3", lambda i: i <= 3),
        ("class in (1, 2) and class not in [2]", lambda i: i % 4 == 1),
        ("height\xa0>=\t296", lambda i: i >= 37),
        ("ok", lambda i: i % 3 == 0),
        ("ok == true AND height > 0", lambda i: i % 3 == 0 and i),
        ("size(latent) == 4 and height // 8 % 2 == 1", lambda i: i % 2),
        (
            "tag == 'a3' or tag.startswith('b1') or tag.endswith(\"9\")",
            lambda i: i in (3, 1, 10, 13, 16) or i % 10 == 9,
        ),
        ("'c' in tag and len(tag) == 2", lambda i: i in (2, 5, 8)),
        ("tag in ['a0', 'height']", lambda i: i == 0),
        ("votes is None", lambda i: i % 5 == 0),
        ("votes < 7", lambda i: i < 7 and i % 5),
        ("votes != 7", lambda i: i != 7 and i % 5),
        ("`odd name` > 18", lambda i: i > 36),
        ("height >= 32\n  and height < 48  # two rows", lambda i: i in (4, 5)),
    ],
)
def test_where_keeps_the_rows_that_python_would(source, where, passes):
    assert kept(**source, where=where) == [i for i in range(COUNT) if passes(i)]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("height = 3", "Compare with =="),
        ("", "is not an expression|cannot compute"),
        ("hieght > 3", "Did you mean 'height'"),
        ("tag == a3", "Quote text"),
        ("tag > 3", "compares the text"),
        ("height", "as true or false"),
        ("(height > 3) & ok", "Write and, or and not"),
        ("latent > 0", "holds 2 values"),
        ("int(tag) > 0", "cannot convert"),
        ("height > 99999", "none is selected"),
        ("height + 99999999999999999999 > 0", "64 bits"),
        ("print('x')", "cannot compute"),
        ("tag.upper() == 'A0'", "cannot compute"),
        ("[1, 2][0] > 0", "cannot compute"),
        ("not " * 5000 + "ok", "too deeply|too long|not an expression"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_filter_says_what_is_wrong(source, where, message):
    with pytest.raises(LatentsError, match=message):
        opened(**source, where=where)


def test_size_leaves_out_empty_fields():
    fields = {"z": Field("latents_512", dtype="float16", shape=(4, 8, 8))}
    rows = kept(FIXTURES / "mds_bytes", fields=fields, where="size(latents_512) > 0 and caption.endswith('!')")
    assert rows == [i for i in range(60) if i % 7 != 3 and caption(i).endswith("!")]


def test_where_reaches_nested_leaves_and_json_members():
    assert kept(FIXTURES / "litdata_nested", where="meta.even and meta.size.1 > 55") == [56, 58]
    assert kept(FIXTURES / "mds_dynamic", where="tokens[299] > 330 or tokens[0] in[1]") == [1, 39, 59]
    assert kept(FIXTURES / "mds_pickle", where="meta.id < 2") == [0, 1]
    assert kept(FIXTURES / "mds_uint8", where="int(label) >= 1058") == [58, 59]


def lists_in(cache):
    """The cached lists of rows. One that was written again has another inode."""
    return {(path, path.stat().st_ino) for path in cache.glob("**/rows/[!.]*") if path.stat().st_size > 200}


def test_a_filter_is_computed_once_and_changing_it_rewrites_nothing(tmp_path):
    folder = stacked(tmp_path / "data", x=np.arange(10_000))
    before = (folder / "x.npy").stat()
    lists = set()
    for where, rows in [("x >= 10", 9990), ("x >= 10", 9990), ("x < 5", 5), ("x >= 10", 9990)]:
        assert len(opened(folder, where=where, cache_dir=tmp_path / "cache")) == rows
        lists |= lists_in(tmp_path / "cache")
    assert len(lists) == 2
    assert os.listdir(folder) == ["x.npy"]
    assert (folder / "x.npy").stat().st_mtime_ns == before.st_mtime_ns


def test_a_cached_filter_notices_changed_data_lists_and_tables(tmp_path):
    folder = stacked(tmp_path / "data", x=[0, 1, 2, 3])
    assert kept(folder, where="x >= 2") == [2, 3]
    assert kept(folder, where="x >= 2", exclude=[3]) == [2]
    stacked(folder, x=[3, 2, 1, 0])
    os.utime(folder / "x.npy", (1, 1))
    assert kept(folder, where="x >= 2") == [0, 1]
    for number, (text, rows) in enumerate([("y\n1\n0\n0\n0", [0]), ("y\n0\n0\n0\n1", [3])]):
        os.utime(written(tmp_path / "y.csv", text), (number, number))
        assert kept(folder, join=tmp_path / "y.csv", where="y == 1") == rows


def open_and_find_lists(folder, cache):
    return len(opened(folder, where="x % 3 == 0", cache_dir=cache)), lists_in(cache)


def test_the_ranks_of_a_node_share_one_list_of_rows(tmp_path):
    results = run_ranks(open_and_find_lists, 3, stacked(tmp_path / "data", x=np.arange(300_000)), tmp_path / "cache")
    (cached,) = lists_in(tmp_path / "cache")
    assert results == [(100_000, {cached})] * 3


def test_ranks_get_equal_batch_counts_when_a_filter_empties_most_of_a_shard():
    dataset = opened(FIXTURES / "mds_ndarray", where="class >= 1021")
    loaders = [LatentLoader(dataset, batch_size=4, rank=r, world_size=3, drop_last=False) for r in range(3)]
    batches = [[batch["class"].tolist() for batch in loader] for loader in loaders]
    assert [len(own) for own in batches] == [4, 4, 4]
    assert sorted(label for own in batches for batch in own for label in batch) == list(range(1021, 1060))


def test_an_array_takes_one_index_through_all_its_axes(tmp_path):
    folder = stacked(tmp_path / "data", box=np.arange(12).reshape(3, 2, 2))
    assert kept(folder, where="box[3] == 7") == [1]
    with pytest.raises(LatentsError, match="gives 'box' several indices"):
        kept(folder, where="box[1][1] == 7")
