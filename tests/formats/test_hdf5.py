"""HDF5 files that h5py wrote give what h5py reads."""

import pickle
import sys

import h5py
import numpy as np
import pytest
import torch

from lightning_latents import Field, Join, LatentDataset, LatentLoader, LatentsError, LatentsWarning, Source
from lightning_latents.formats.detect import open_table
from lightning_latents.storage.files.fileset import FileSet
from tests.formats import hdf5_support as files
from tests.formats.hdf5_support import SLIDES, append_in_turns, bag, episode, values, write

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

IN_PLACE = {
    "contiguous": {},
    "chunks of a row": {"chunks": (1, 3, 4), "maxshape": (None, 3, 4)},
    "a last chunk that is not full": {"chunks": (32, 3, 4)},
    "one chunk": {"chunks": (100, 3, 4)},
}
CONVERTED = {
    "gzip": {"compression": "gzip", "shuffle": True},
    "lzf": {"compression": "lzf"},
    "checksums": {"fletcher32": True},
    "split rows": {"chunks": (7, 2, 4)},
    "chunks wider than rows": {"chunks": (7, 3, 8), "maxshape": (100, 3, None)},
    "big-endian": {"dtype": ">f4"},
}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        torch.testing.assert_close(found[name], torch.from_numpy(np.array(array)), rtol=0, atol=0)


@pytest.mark.parametrize("file_options", [{}, {"libver": "latest"}, {"userblock_size": 512}], ids=str)
@pytest.mark.parametrize("storage", IN_PLACE | CONVERTED)
def test_every_kind_of_storage_gives_its_values_as_slices_and_whole(tmp_path, storage, file_options):
    array = values((100, 3, 4))
    with h5py.File(tmp_path / "a.h5", "w", **file_options) as file:
        file.create_dataset("x", data=array, **(IN_PLACE | CONVERTED)[storage])
    cache = tmp_path / "cache"
    assert_same(LatentDataset(Source(tmp_path / "a.h5", cache_dir=cache))[::-1], {"x": array[::-1]})
    assert_same(LatentDataset(Source(tmp_path / "a.h5", cache_dir=cache, layout="samples"))[0], {"x": array})
    if storage == "contiguous" or "userblock_size" not in file_options:
        assert (cache / "shards").exists() == (storage in CONVERTED)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64"])
def test_each_type_of_number(tmp_path, dtype):
    arrays = {"group/x": values((9, 2), dtype), "y": values(9, dtype), "none": values((9, 0), dtype)}
    assert_same(LatentDataset(write(tmp_path / "a.hdf5", arrays))[:], arrays)


def test_shards_of_any_storage_are_one_series_of_rows(tmp_path):
    arrays = {"x": values((90, 5)), "label": np.arange(90)}
    parts = [{name: array[start : start + 30] for name, array in arrays.items()} for start in (0, 30, 60)]
    write(tmp_path / "shard_1.h5", parts[0] | {"scale": 0.5})
    write(tmp_path / "shard_2.h5", {"x": np.array([]), "label": np.array([])})
    append_in_turns(tmp_path / "shard_3.h5", parts[1], chunk_rows=2, step=4)
    write(tmp_path / "shard_4.h5", parts[2], compression="gzip")
    dataset = pickle.loads(pickle.dumps(LatentDataset(tmp_path)))
    for batch in LatentLoader(dataset, batch_size=9, num_workers=2, timeout=60):
        assert_same(batch, {name: array[batch["label"]] for name, array in arrays.items()})


def test_texts_and_lists_of_any_length(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["caption"] = ["a café", "", "snow"]
        file["id"] = np.array(["a", "bcd", "ef"], "S")
        file["tags"] = [["a", "b"], ["c", "d"], ["e", "é"]]
        tokens = file.create_dataset("tokens", (3,), h5py.vlen_dtype(np.int32))
        for row in range(3):
            tokens[row] = np.arange(row + 1)
    batch = LatentDataset(tmp_path / "a.h5")[:]
    assert [row.tolist() for row in batch.pop("tokens")] == [[0], [0, 1], [0, 1, 2]]
    tags = [["a", "b"], ["c", "d"], ["e", "é"]]
    assert batch == {"caption": ["a café", "", "snow"], "id": ["a", "bcd", "ef"], "tags": tags}
    whole = LatentDataset(Source(tmp_path / "a.h5", layout="samples"))[0]
    assert (whole["tags"], whole["tokens"]) == (tags, [[0], [0, 1], [0, 1, 2]])


@pytest.mark.parametrize("project", [files.trident, files.clam])
def test_a_slide_is_a_row_with_a_name_and_its_patches_are_rows_too(tmp_path, project):
    folder = project(tmp_path)
    join = Join(tmp_path / "labels.csv", key="slide_id", fields=["case_id"])
    fields = ["features", "coords", "_key", "case_id"]
    rows = LatentDataset(Source(folder, layout="samples", join=join, fields=fields)).__getitems__(range(len(SLIDES)))
    for row in rows:
        slide = row.pop("_key")
        if slide == "blank":
            assert (row["features"].shape, row["features"].dtype) == ((0, files.WIDTH), torch.float32)
        else:
            assert row.pop("case_id") == f"case_{list(SLIDES).index(slide) // 2}"
            assert_same(row, bag(slide))

    listed = [folder / f"{slide}.h5" for slide in SLIDES]
    patches = {name: np.concatenate([bag(slide)[name] for slide in SLIDES]) for name in ("features", "coords")}
    assert_same(LatentDataset(Source(listed, layout="stacked"))[:], patches)
    with pytest.warns(LatentsWarning, match=r'read as a row per file.*layout="stacked" for rows of shape \(2,\)'):
        assert len(LatentDataset(Source(listed))) == len(SLIDES)


def test_any_part_of_a_bag_is_found_and_no_more_is_read(tmp_path, monkeypatch):
    arrays = bag("tumor_1", 2000)
    table = open_table(Source(append_in_turns(tmp_path / "a.h5", arrays, 1, 100), layout="samples"))
    whole = arrays["features"].tobytes()
    starts, stops = np.sort(np.random.default_rng(0).integers(0, len(whole) + 1, (2, 40)), axis=0)
    stops[:10] = np.minimum(starts[:10] + np.arange(10) * 20, len(whole))
    read = []
    spans = FileSet.spans

    def counted(self, numbers, offsets, sizes):
        read.extend(sizes if self is table.files else ())
        return spans(self, numbers, offsets, sizes)

    monkeypatch.setattr(FileSet, "spans", counted)
    parts = table.locate(np.zeros(40, np.int64), ["features"])["features"].spans.narrow(starts, stops - starts)
    assert parts.to_bytes() == [whole[start:stop] for start, stop in zip(starts, stops, strict=True)]
    assert sum(read) == (stops - starts).sum()
    assert len(read) > 40


@pytest.mark.parametrize("count", [3, 12])
def test_an_episode_is_a_row_with_its_attributes(tmp_path, count):
    path = files.robomimic(tmp_path / "lift.hdf5", count)
    dataset = LatentDataset(path)
    assert len(dataset) == count
    for number in range(count):
        assert_same(dataset[number], episode(number))
    fields = {"key": "_key", "task": "@task"}
    long_ones = LatentDataset(Source(path, where="`@num_samples` == 5", fields=fields))[:1]
    assert long_ones == {"key": ["data/demo_2"], "task": ["lift 2"]}


def test_groups_of_several_files_and_bare_datasets_are_rows(tmp_path):
    for name in "ab":
        write(tmp_path / "clips" / f"{name}.h5", {f"clip{row}": np.full((row + 1, 2), row) for row in range(10)})
    batch = LatentDataset(Source(tmp_path / "clips", fields=["_key", "clips"]))[9:11]
    assert batch["_key"] == ["a/clip9", "b/clip0"]
    assert [clip.tolist() for clip in batch["clips"]] == [[[9, 9]] * 10, [[0, 0]]]


def test_a_few_groups_that_every_file_has_are_fields(tmp_path):
    for row in range(3):
        write(
            tmp_path / f"{row}.h5", {f"cam{n}/{kind}": values((4 + n, 2)) for n in (0, 1) for kind in ("rgb", "depth")}
        )
    assert list(LatentDataset(tmp_path).schema) == ["cam0/depth", "cam0/rgb", "cam1/depth", "cam1/rgb"]
    assert len(LatentDataset(Source(tmp_path, layout="groups"))) == 6


def test_splits_in_one_file_are_not_mixed_unasked(tmp_path):
    path = write(tmp_path / "a.h5", {f"{split}/{row}/x": [row] for split in ("train", "val") for row in range(5)})
    with pytest.raises(LatentsError, match="different splits"):
        LatentDataset(path)
    assert len(LatentDataset(Source(path, layout="groups", where="_folder == 'val'"))) == 5


def test_h5py_is_called_once_and_again_when_a_file_changes(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", {"x": np.arange(50)}, chunks=(4,))
    LatentDataset(path)
    with monkeypatch.context() as patched:
        patched.delattr(h5py, "File")
        dataset = LatentDataset(path)
        assert dataset[:]["x"].tolist() == list(range(50))
    write(path, {"x": np.arange(50) + 1}, chunks=(4,))
    with pytest.raises(LatentsError, match="changed during the run"):
        dataset[:]
    assert LatentDataset(path)[0]["x"] == 1


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_files_are_read_through_a_bounded_cache(tmp_path, compression):
    for shard in range(4):
        write(tmp_path / "in" / f"shard{shard}.h5", {"x": np.arange(500) + 500 * shard}, compression=compression)
    source = Source(tmp_path / "in", copy_to_cache=True, cache_dir=tmp_path / "cache", cache_limit=25_000)
    batches = LatentLoader(LatentDataset(source), batch_size=100, mode="eval")
    assert torch.cat([batch["x"] for batch in batches]).tolist() == list(range(2000))


@pytest.mark.parametrize("options", [{}, {"chunks": (2,)}])
def test_values_that_were_never_written_are_read_with_a_warning(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=0 if options else 512) as file:
        file.create_dataset("x", (6,), "int32", fillvalue=7, **options)
        if options:
            file["x"][:2] = 1
        expected = file["x"][:]
    with pytest.warns(LatentsWarning, match=r"'/x' in .*a\.h5 were never written"):
        assert_same(LatentDataset(tmp_path / "a.h5")[:], {"x": expected})


def test_nothing_outside_the_file_is_read(tmp_path):
    other = write(tmp_path / "other.h5", {"x": np.arange(4)})
    (tmp_path / "raw").write_bytes(bytes(4))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["own"] = np.arange(4)
        file["same"] = file["own"]
        file["link"] = h5py.ExternalLink(other, "x")
        file.create_dataset("external", (4,), "uint8", external=[(tmp_path / "raw", 0, 4)])
        layout = h5py.VirtualLayout((4,), "int64")
        layout[:] = h5py.VirtualSource(other, "x", (4,))
        file.create_virtual_dataset("virtual", layout)
    with pytest.warns(LatentsWarning, match="lie in other files"):
        assert list(LatentDataset(tmp_path / "a.h5").schema) == ["own", "same"]
    with pytest.raises(LatentsError, match=r"'/virtual' in .*a\.h5 is not read"):
        LatentDataset(Source(tmp_path / "a.h5", fields=["virtual"]))


@pytest.mark.parametrize(
    ("second", "layout", "message"),
    [
        ({"x": np.ones(3, "int8"), "y": np.ones(3)}, "stacked", r"'x' is int8 in .*b\.h5"),
        ({"x": np.ones(3, "int8"), "y": np.ones(3)}, "samples", r"'x' is not float64 in .*b\.h5"),
        ({"x": np.ones(3), "y": np.ones(2)}, "stacked", r"'y' in .*b\.h5 has 2 rows"),
        ({"x": np.ones(3)}, "samples", r"'y'.*b\.h5"),
        ({}, "samples", r"b\.h5 holds no dataset"),
    ],
)
def test_files_that_disagree_are_named(tmp_path, second, layout, message):
    write(tmp_path / "a.h5", {"x": np.ones(3), "y": np.ones(3)})
    write(tmp_path / "b.h5", second)
    with pytest.raises(LatentsError, match=message):
        LatentDataset(
            Source(tmp_path, layout=layout, fields={"x": None, "y": Field(shape=(3,))} if layout == "samples" else None)
        )[:]


def test_other_formats_in_a_folder_stay_its_data(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(7))
    write(tmp_path / "raw_0.h5", {"y": np.arange(3)})
    write(tmp_path / "raw_1.h5", {"y": np.arange(3)})
    with pytest.warns(LatentsWarning, match="is passed over"):
        assert len(LatentDataset(tmp_path)) == 7
    assert len(LatentDataset(Source(tmp_path, format="hdf5", layout="stacked"))) == 6


def test_the_extra_is_named_where_h5py_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "lightning_latents.formats.hdf5.datasets", raising=False)
    with pytest.raises(LatentsError, match=r"lightning-latents\[hdf5\]"):
        import lightning_latents.formats.hdf5.datasets  # noqa: F401
