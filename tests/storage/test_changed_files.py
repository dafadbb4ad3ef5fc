"""A file that gets other content during a run gives its old values or an error. One that keeps it is read on."""

import os
import pickle
import re
import shutil

import numpy as np
import pytest
import torch

from lightning_latents import LatentDataset, LatentLoader, LatentsError, LatentWriter, Source
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import LocalFolder
from tests.formats.arrays_support import deflated_npz, write
from tests.formats.indexed_support import write_mds

SHARDS = 20  # more than the few that each read looks at in turn
CHANGED = r"changed during the run|truncated or replaced|is not the shard"


def as_files(files):
    return lambda folder, x: write(folder, {name: data for n in range(SHARDS) for name, data in files(n, x).items()})


def as_mds(folder, x):
    write_mds(folder, {"x": ("ndarray:int32:4", 16)}, [[[row.tobytes()] for row in x]] * SHARDS)


def as_ours(folder, x):
    with LatentWriter(folder, shard_size=x.nbytes) as writer:
        for _ in range(SHARDS):
            writer.write({"x": x})


FORMATS = {
    "npy": as_files(lambda n, x: {f"x_shard{n:02}.npy": x}),
    "big-endian npy": as_files(lambda n, x: {f"x_shard{n:02}.npy": x.astype(x.dtype.newbyteorder(">"))}),
    "safetensors": as_files(lambda n, x: {f"shard{n:02}.safetensors": {"x": x}}),
    "pt": as_files(lambda n, x: {f"shard{n:02}.pt": {"x": torch.from_numpy(x)}}),
    "deflated npz": as_files(lambda n, x: {f"shard{n:02}.npz": deflated_npz({"x": x})}),
    "tar": as_files(lambda n, x: {f"{n:02}.tar": {f"{n}-{row}.x.npy": x[row] for row in range(len(x))}}),
    "parquet": as_files(lambda n, x: {f"{n:02}.parquet": {"x": list(x)}}),
    "arrow": as_files(lambda n, x: {f"{n:02}.arrow": {"x": list(x)}}),
    "mds": as_mds,
    "latents": as_ours,
}


def replace(new, old):
    """Even the size and the time of modification may stay, as with `rsync -t`."""
    status = old.stat()
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
    while new.stat().st_ctime_ns == status.st_ctime_ns:  # the clock may not tick during a quick test
        os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
    new.replace(old)


def touch(path):
    os.utime(path, (2e9, 2e9))


def copy_anew(path):
    shutil.copyfile(path, f"{path}.new")
    os.replace(f"{path}.new", path)


def rewrite(new, old):
    shutil.copyfile(new, old)


@pytest.fixture
def opened(tmp_path):
    """Opens shards of ones. The function that comes with them swaps a late shard for other bytes of another dtype."""

    def opened(format="safetensors", **options):
        old, new = tmp_path / "old", tmp_path / "new"
        FORMATS[format](old, np.ones((3, 4), np.int32))
        FORMATS[format](new, np.full((3, 4), 7, np.float32))
        name = sorted(path.name for path in old.iterdir() if path.suffix != ".json" and path.is_file())[-2]
        os.utime(old / name, (1e9, 1e9))  # the clock may not tick during a quick test
        dataset = LatentDataset(Source(old, cache_dir=tmp_path / "cache", **options))
        return dataset, lambda how: how(new / name, old / name)

    return opened


def assert_old_values_or_an_error(batches):
    try:
        for batch in batches:
            assert batch["x"].unique().tolist() == [1]
    except LatentsError as error:
        assert re.search(CHANGED, str(error))


@pytest.mark.parametrize("how", [replace, rewrite])
@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_changed_shard_is_never_read_with_the_old_header(opened, format, is_mapped, how):
    dataset, change = opened(format)
    if is_mapped:
        assert [dataset[row]["x"].tolist() for row in range(len(dataset))] == [[1] * 4] * len(dataset)
    change(how)
    assert_old_values_or_an_error(dataset[row] for row in reversed(range(len(dataset))))


@pytest.mark.parametrize("how", [touch, copy_anew])
@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_files_that_are_touched_or_copied_anew_are_read_on(opened, tmp_path, format, is_mapped, how):
    dataset, _ = opened(format)
    ones = [[1] * 4] * len(dataset)
    if is_mapped:
        assert [dataset[row]["x"].tolist() for row in range(len(dataset))] == ones
    for path in list((tmp_path / "old").glob("*.*")):
        how(path)
    assert [dataset[row]["x"].tolist() for row in range(len(dataset))] == ones


@pytest.mark.parametrize("options", [{}, {"copy_to_cache": True}], ids=str)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_goes_on_when_all_files_are_touched(opened, tmp_path, options, workers):
    dataset, _ = opened(**options)
    loader = LatentLoader(dataset, batch_size=3, num_workers=workers)
    for how in (touch, copy_anew):
        for path in list((tmp_path / "old").iterdir()):
            how(path)
        assert sum(int(batch["x"].sum()) for batch in loader) == SHARDS * 12


@pytest.mark.parametrize("format", ["tar", "arrow"])
def test_a_change_is_noticed_where_opening_found_the_index_in_the_cache(opened, tmp_path, format):
    _, change = opened(format)
    dataset = LatentDataset(Source(tmp_path / "old", cache_dir=tmp_path / "cache"))
    change(replace)
    assert_old_values_or_an_error(dataset[row] for row in reversed(range(len(dataset))))


def test_a_change_far_into_a_long_header_is_noticed(tmp_path):
    write(tmp_path, {"shard.safetensors": {f"field{n:03}": np.ones((2, 1), np.int32) for n in range(500)}})
    dataset = LatentDataset(Source(tmp_path, layout="stacked"))
    content = (tmp_path / "shard.safetensors").read_bytes()
    at = content.index(b"I32", content.index(b"field250"))
    (tmp_path / "shard.safetensors").write_bytes(content[:at] + b"F" + content[at + 1 :])
    touch(tmp_path / "shard.safetensors")
    with pytest.raises(LatentsError, match="changed during the run"):
        dataset[0]


@pytest.mark.parametrize("options", [{}, {"copy_to_cache": True}], ids=str)
def test_new_shards_are_not_read_with_the_old_index(opened, tmp_path, options):
    dataset, change = opened("mds", **options)
    index = tmp_path / "old" / "index.json"
    index.write_text(index.read_text().replace(":int32", ":uint32"))
    change(lambda new, old: copy_anew(old))
    with pytest.raises(LatentsError, match=r"index\.json has .* bytes"):
        pickle.loads(pickle.dumps(dataset))[len(dataset) - 4]


@pytest.mark.parametrize("options", [{}, {"copy_to_cache": True}], ids=str)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_names_the_shard_that_was_replaced(opened, options, workers):
    dataset, change = opened(**options)
    loader = LatentLoader(dataset, batch_size=3, shuffle=False, num_workers=workers)
    change(replace)
    with pytest.raises(LatentsError, match=r"shard18\.safetensors changed during the run"):
        for batch in loader:
            assert batch["x"].unique().tolist() == [1]


def test_a_shard_that_is_rewritten_between_epochs_is_noticed_among_many(tmp_path):
    write(tmp_path, {f"x_shard{n:03}.npy": np.ones((2, 4), np.int32) for n in range(300)})
    os.utime(tmp_path / "x_shard290.npy", (1e9, 1e9))
    loader = LatentLoader(LatentDataset(Source(tmp_path, layout="stacked")), batch_size=20, mode="eval")
    assert len(list(loader)) == 30
    np.save(tmp_path / "x_shard290.npy", np.full((2, 4), 7, np.float32))
    with pytest.raises(LatentsError, match=r"x_shard290\.npy changed during the run"):
        for batch in loader:
            assert batch["x"].unique().tolist() == [1]


def test_a_replaced_shard_keeps_its_values_until_its_map_is_dropped(opened):
    dataset, change = opened()
    row = len(dataset) - 4
    assert dataset[row]["x"].tolist() == [1] * 4
    change(replace)
    assert dataset[row]["x"].tolist() == [1] * 4
    with pytest.raises(LatentsError, match=r"shard18\.safetensors changed during the run"):
        pickle.loads(pickle.dumps(dataset))[row]  # a copy has no maps


def test_new_permissions_or_a_backup_by_hard_link_are_no_change(opened, tmp_path):
    dataset, change = opened()
    change(lambda new, old: (old.chmod(0o444), os.link(old, tmp_path / "backup")))
    assert dataset[len(dataset) - 4]["x"].tolist() == [1] * 4


def swap_unnoticed(folder, dtype):
    """Writes shards of ones. Its functions put sevens where opening does not look, and move the ones back."""
    ones = np.ones((32, 1024), dtype)
    write(folder, {f"x_shard{n:03}.npy": ones for n in range(100)})
    path, kept = folder / "x_shard055.npy", folder.parent / "kept"
    os.utime(path, (1e9, 1e9))

    def swap():
        path.rename(kept)
        ones[3:9] = 7
        np.save(path, ones)

    return swap, lambda: kept.replace(path)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("<i4", {"copy_to_cache": True}), (">i4", {}), (">i4", {"cache_limit": 2**28}), (">i4", {"copy_to_cache": True})],
    ids=str,
)
def test_a_change_that_escapes_is_not_cached_for_the_earlier_file(tmp_path, dtype, options):
    def largest(dataset):
        return max(int(batch["x"].max()) for batch in LatentLoader(dataset, batch_size=64))

    swap, restore = swap_unnoticed(tmp_path / "data", dtype)
    source = Source(tmp_path / "data", layout="stacked", cache_dir=tmp_path / "cache", **options)
    dataset = LatentDataset(source)
    swap()
    assert largest(dataset) == 7
    restore()
    assert largest(LatentDataset(source)) == 1


def test_an_index_of_a_file_that_changed_meanwhile_is_not_cached_for_the_earlier_file(tmp_path):
    def derived(file):
        entry = Cache(tmp_path / "cache").entry("indexes", file.identity, lambda stream: stream.write(file.read(0, 3)))
        return entry.read(0, 3)

    path = tmp_path / "file"
    path.write_bytes(b"old")
    found = LocalFolder(str(tmp_path)).file("file")
    path.rename(tmp_path / "kept")
    path.write_bytes(b"new")
    touch(path)
    assert derived(found) == b"new"
    (tmp_path / "kept").replace(path)
    assert derived(LocalFolder(str(tmp_path)).file("file")) == b"old"
