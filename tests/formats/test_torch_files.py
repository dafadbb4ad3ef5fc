"""Files from `torch.save`."""

import zipfile

import numpy as np
import pytest
import torch

from lightning_latents.formats.arrays import blobs
from tests.formats.arrays_support import column, encode, refused, write_one, zip_of
from tests.formats.indexed_support import assert_same, read_all, read_shuffled


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def saved(path, content, **options):
    torch.save(content, path, **options)
    return path


@pytest.mark.parametrize("is_zip", [True, False])
def test_views_and_shared_storage_read_as_torch_loads_them(is_zip, tmp_path):
    whole = torch.arange(48.0).reshape(8, 6)
    tensors = {
        "tail": whole[4:],
        "head": whole[:4],
        "strided": whole[::2, ::2],
        "transposed": whole[:, :4].T,
        "expanded": whole[:1].expand(4, 6),
        "parameter": torch.nn.Parameter(whole[:4].bfloat16()),
        "conjugate": torch.complex(whole[:4], whole[4:]).conj(),
        "mask": whole[:4] > 7,
    }
    path = saved(tmp_path / "a.pt", tensors, _use_new_zipfile_serialization=is_zip)
    expected = [{name: tensor[i].detach().resolve_conj().clone() for name, tensor in tensors.items()} for i in range(4)]
    assert_same(read_shuffled(path), expected)


def test_plain_tensors_are_mapped_where_they_lie(tmp_path):
    path = saved(tmp_path / "a.pth", (torch.ones(5, 2), torch.arange(5)))
    assert_same(read_all(path, cache_dir=tmp_path / "cache")[3], {"0": torch.ones(2), "1": 3})
    assert not (tmp_path / "cache").exists()


def test_nested_values_get_dotted_names_and_lists_give_a_value_to_each_row(tmp_path):
    content = {"image": {"mean": torch.ones(2, 3)}, "names": ["a", "é"], "labels": [4, 5], "tags": [["x"], []]}
    content |= {"scale": 0.18, "model": "vae", "dtype": torch.float16, "none": None}
    expected = {"image.mean": torch.ones(3), "names": "é", "labels": 5, "tags": []}
    assert_same(read_all(saved(tmp_path / "a.pt", content))[1], expected)


def test_a_list_of_tensors_is_a_list_of_rows(tmp_path):
    rows = [torch.full((1 + i % 3, 2), i) for i in range(12)]
    assert_same(read_all(saved(tmp_path / "emb.pt", rows)), [{"emb": row} for row in rows])


@pytest.mark.parametrize("is_strided", [False, True])
def test_files_that_share_a_pickle_do_not_share_values(is_strided, tmp_path):
    rows = [
        {"x": torch.full((4, 4), i), "y": torch.zeros(4, 4, dtype=torch.int64), "text": "ab"[i % 2]} for i in range(9)
    ]
    for i, row in enumerate(rows):
        saved(tmp_path / f"{'long' * i}{i}.pt", row | {"x": row["x"].T if is_strided else row["x"]})
    assert_same(read_all(tmp_path, layout="samples"), rows)


@pytest.mark.parametrize("is_zip", [True, False])
def test_nothing_is_unpickled_without_allow_pickle(is_zip, tmp_path):
    content = {"x": torch.ones(2), "other": Touches(tmp_path / "touched")}
    path = saved(tmp_path / "a.pt", content, _use_new_zipfile_serialization=is_zip)
    refused(path, r"a\.pt.*allow_pickle=True")
    assert not (tmp_path / "touched").exists()
    assert column(path, "x", allow_pickle=True) == [1, 1]
    assert (tmp_path / "touched").exists()


def test_numpy_arrays_need_allow_pickle(tmp_path):
    path = saved(tmp_path / "a.pt", {"x": np.arange(3).astype(">i4")})
    refused(path, "NumPy arrays")
    assert column(path, "x", allow_pickle=True) == [0, 1, 2]


def test_a_file_that_was_zipped_again_is_read_within_the_limit(tmp_path, monkeypatch):
    with zipfile.ZipFile(saved(tmp_path / "a.pt", torch.zeros(3, 1000))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    path = write_one(tmp_path, "x.pt", zip_of(members, zipfile.ZIP_DEFLATED))
    assert column(path, "x") == [[0] * 1000] * 3
    monkeypatch.setattr(blobs, "LARGEST_ROW_FILE", 10_000)
    refused(path, "the limit is 10,000")


def nested(depth):
    return {"a": nested(depth - 1)} if depth else torch.ones(2)


def branching(depth):
    return dict.fromkeys("ab", branching(depth - 1)) if depth else 1


def branching_list(depth):
    return [branching_list(depth - 1)] * 2 if depth else 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nested(40), "nested deeper"),
        (branching(30), "more values"),
        ({"x": torch.ones(2), "y": branching_list(30)}, "more values"),
        ({"x": torch.ones(2, 2).to_sparse()}, "not a dense tensor"),
        ({"x": torch.ones(1).expand(2**20, 2**20)}, "the limit is"),
        ({"a.b": torch.ones(2), "a": {"b": torch.ones(2)}}, "'a.b' twice"),
        (encode("a.pt", torch.ones(99))[:-40], "truncated"),
        (encode("a.tar", {"pickle": b"x"}), "is in the format 'tar'"),
    ],
    ids=["deep", "branching", "branching list", "sparse", "expanded", "twice", "cut", "tar"],
)
def test_a_bad_file_is_named_with_its_fault(content, message, tmp_path):
    path = write_one(tmp_path, "a.pt", content) if isinstance(content, bytes) else saved(tmp_path / "a.pt", content)
    refused(path, rf"a\.pt.*{message}")


SAMPLES = {
    "dicts": [{"x": torch.ones(2), "label": i} for i in range(5)],
    "tuples": [(torch.ones(2), i) for i in range(5)],
    "lists": {"x": [torch.ones(2, 3)] * 5, "mask": [torch.ones(2)] * 5},
    "by name": {f"{name}.jpg": {"x": torch.ones(2), "label": 1} for name in "abcdefgh"},
}


@pytest.mark.parametrize("name", ["data.pt", "shard_*.pt"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_separate_samples_are_not_taken_for_fields(tmp_path, kind, name):
    files = {saved(tmp_path / name.replace("*", number), SAMPLES[kind]) for number in "01"}
    refused(tmp_path / name, "look like [58] separate samples")
    assert len(read_all(tmp_path / name, layout="stacked")) == 2 * len(files)


def test_numbered_layers_beside_a_column_are_fields(tmp_path):
    path = saved(tmp_path / "a.pt", {"hidden": [torch.ones(4, 3)] * 12, "label": torch.arange(4)})
    assert [len(row) for row in read_all(path)] == [13] * 4


def test_a_tuple_is_fields_but_a_shard_that_lists_many_tensors_is_not(tmp_path):
    for number in range(2):
        saved(tmp_path / f"few_shard_{number}.pt", (torch.ones(4, 3),) * 3)
        saved(tmp_path / f"many_shard_{number}.pt", [torch.ones(4, 3)] * 9)
    assert [list(row) for row in read_all(tmp_path / "few_*")] == [["0", "1", "2"]] * 8
    refused(tmp_path / "many_*", "look like 9 separate samples")
