"""Parts of MDS and LitData at any depth get advice that reads the right rows."""

import ast
import json
import re
import shutil

import pytest

from lightning_latents import LatentDataset, LatentsError, LatentsWarning, Source
from tests.formats.indexed_support import FIXTURES

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

ROWS = 60  # in each fixture


@pytest.fixture(params=["mds_ndarray", "litdata_dict"])
def parts(request, tmp_path):
    def write(*names):
        for name in names:
            shutil.copytree(FIXTURES / request.param, tmp_path / "data [1]" / name, copy_function=shutil.copyfile)
        return tmp_path / "data [1]"

    return write


def advised_paths(message):
    return list(map(ast.literal_eval, re.findall(r"(?:the path:?|give) ('[^']+'|\[.+?'\])", str(message))))


def refusal(path, **arguments):
    with pytest.raises(LatentsError) as raised:
        LatentDataset(Source(path, **arguments))
    return str(raised.value)


@pytest.mark.parametrize(
    ("names", "read"),
    [
        (["a/0"], 1),
        (["a/0", "a/1", "b/0"], 3),
        (["x/a/b/0", "x/a/b/1"], 2),
        (["a/0", "b/c/0", "b/d/e/0"], 3),
        (["train/0", "train/1", "val/0"], 2),
        (["en/train", "en/val", "fr/train", "fr/val"], 2),
        (["train", "val"], 1),
        (["a/train", "b/c/train", "b/val"], 2),
        (["train_0", "train_1", "val_0"], 2),
    ],
)
def test_the_advised_path_reads_each_part_once_and_one_split(parts, names, read):
    path = advised_paths(refusal(parts(*names)))[0]
    assert len(LatentDataset(Source(path))) == read * ROWS


def test_a_merged_index_stands_for_the_parts_below_it(tmp_path):
    for name in ("x/a", "x/b"):
        shutil.copytree(FIXTURES / "mds_merged", tmp_path / name)
    for arguments in ({}, {"format": "mds"}):
        (path,) = advised_paths(refusal(tmp_path, **arguments))
        assert len(LatentDataset(Source(path))) == 2 * ROWS


def test_an_unfinished_part_is_named_and_never_left_out(parts):
    folder = parts("a/0", "a/1")
    (folder / "a/1/index.json").unlink()
    assert f"{folder}/a/1 has no index.json" in refusal(folder)


def test_parts_further_down_than_the_others_get_a_warning(parts):
    with pytest.warns(LatentsWarning) as warned:
        assert len(LatentDataset(parts("a", "b", "c/0", "c/1"))) == 2 * ROWS
    (warning,) = warned
    assert [len(LatentDataset(Source(path))) for path in advised_paths(warning.message)] == [2 * ROWS, 4 * ROWS]


def test_an_unrelated_index_further_down_is_no_part(parts):
    folder = parts("a")
    (folder / "notes/old").mkdir(parents=True)
    (folder / "notes/old/index.json").write_text(json.dumps({"title": "notes"}))
    assert len(LatentDataset(folder)) == ROWS


@pytest.mark.parametrize(("name", "format"), [("mds_ndarray", "litdata"), ("litdata_dict", "mds")])
def test_an_index_of_the_other_format_is_not_called_damaged(name, format):
    message = refusal(FIXTURES / name, format=format)
    assert "without format=" in message
    assert "damaged" not in message
