"""Bad MDS and LitData input gets a `LatentsError` that names it."""

import json
import os
import struct

import pytest
import torch

from lightning_latents import LatentsError
from lightning_latents.formats.litdata import layouts
from tests.formats.indexed_support import (
    COMPRESSORS,
    FIXTURES,
    LFS_POINTER,
    copy_fixture,
    edit_index,
    patch,
    read_all,
    row_start,
    u32,
    write_litdata,
    write_mds,
)

MAPPED = ["mds_ndarray", "mds_dynamic", "litdata_dict", "litdata_tokens"]
PACKED = ["mds_zstd", "litdata_zstd", "litdata_zstd_chunk", "litdata_zstd_sample", "litdata_arrow"]


def read(folder):
    return read_all(folder, block_size=16 if "tokens" in folder.name else None)


def refused(folder, message):
    with pytest.raises(LatentsError, match=message):
        read(folder)


def shards_of(folder):
    return sorted(path for path in folder.iterdir() if path.name != "index.json")


def entries(index):
    return index.get("shards") or index["chunks"]


def rename_first(folder, name):
    def change(index):
        entry = entries(index)[0]
        (entry.get("zip_data") or entry.get("raw_data") or entry)["basename" if "raw_data" in entry else "filename"] = (
            name
        )

    edit_index(folder, change)


@pytest.mark.parametrize("name", MAPPED + PACKED)
@pytest.mark.parametrize("keep", [0, 3, 100, -1])
def test_a_truncated_shard_is_named(name, keep, tmp_path):
    shard = shards_of(folder := copy_fixture(name, tmp_path))[1]
    shard.write_bytes(shard.read_bytes()[:keep])
    refused(folder, shard.name)


@pytest.mark.parametrize("name", MAPPED + PACKED)
def test_a_missing_shard_is_named(name, tmp_path):
    (shard := shards_of(folder := copy_fixture(name, tmp_path))[1]).unlink()
    refused(folder, f"{shard.name}', which is missing")


@pytest.mark.parametrize("name", MAPPED + PACKED)
def test_swapped_shards_are_named(name, tmp_path):
    first, *_, last = shards_of(folder := copy_fixture(name, tmp_path))
    contents = first.read_bytes(), last.read_bytes()
    first.write_bytes(contents[1])
    last.write_bytes(contents[0])
    refused(folder, first.name)


def test_a_shard_of_the_same_size_from_another_dataset_is_named(tmp_path):
    folder = write_mds(tmp_path / "data", {"x": ("int32", 4)}, [[[b"1234"]]])
    other = write_mds(tmp_path / "other", {"y": ("int32", 4)}, [[[b"1234"]]])
    (other / "shard.00000.mds").replace(folder / "shard.00000.mds")
    refused(folder, r"shard.00000.mds is damaged or was replaced: its column_names are 'y', but the index has 'x'")


@pytest.mark.parametrize("name", ["mds_dynamic", "litdata_dict"])
@pytest.mark.parametrize("offset", [0, 2**31, 2**32 - 1])
@pytest.mark.parametrize("row", [0, 5, "end"])
def test_an_offset_outside_the_rows_is_named(name, offset, row, tmp_path):
    shard = shards_of(folder := copy_fixture(name, tmp_path))[0]
    patch(shard, 4 + 4 * (shard.read_bytes()[0] if row == "end" else row), u32(offset))
    refused(folder, shard.name)


@pytest.mark.parametrize("name", ["mds_bytes", "litdata_dict"])
def test_a_field_size_that_leaves_its_row_is_named(name, tmp_path):
    shard = shards_of(folder := copy_fixture(name, tmp_path))[0]
    patch(shard, row_start(shard, 5), u32(2**32 - 1))
    refused(folder, rf"Row 5 .*{shard.name}.* its fields need 4,294,9")


@pytest.mark.parametrize("name", MAPPED + PACKED)
@pytest.mark.parametrize("change", [-1, 1, 2**31])
def test_a_row_count_that_disagrees_with_the_shard_is_named(name, change, tmp_path):
    folder, key = copy_fixture(name, tmp_path), "samples" if "mds" in name else "chunk_size"
    edit_index(folder, lambda index: (entry := entries(index)[0]).update({key: entry[key] + change}))
    refused(folder, shards_of(folder)[0].stem)


def test_a_token_count_that_disagrees_with_the_chunk_is_named(tmp_path):
    folder = copy_fixture("litdata_tokens", tmp_path)
    edit_index(folder, lambda index: index["chunks"][0].update(dim=300))
    refused(folder, r"chunk-0-0.bin 1,052 bytes, but its 300 tokens of int32 need 1,300")


@pytest.mark.parametrize("name", ["mds_ndarray", "mds_zstd", "litdata_dict", "litdata_zstd_chunk"])
@pytest.mark.parametrize("prefix", ["../", "sub/../../", "{parent}/", "\0"])
def test_an_index_cannot_point_outside_its_folder(name, prefix, tmp_path):
    shard = shards_of(folder := copy_fixture(name, tmp_path))[0]
    (folder / "sub").mkdir()
    (tmp_path / shard.name).write_bytes(shard.read_bytes())
    rename_first(folder, prefix.format(parent=tmp_path) + shard.name)
    refused(folder, "lies outside its folder")


@pytest.mark.parametrize("name", ["mds_ndarray", "litdata_dict"])
def test_an_index_that_repeats_a_shard_is_refused(name, tmp_path):
    folder = copy_fixture(name, tmp_path)
    edit_index(folder, lambda index: entries(index).append(entries(index)[0]))
    refused(folder, f"{shards_of(folder)[0].name}' of .* listed more than once")


@pytest.mark.parametrize("name", MAPPED + PACKED)
@pytest.mark.parametrize("which", ["shards", "all"])
def test_git_lfs_pointers_are_recognised(name, which, tmp_path):
    folder = copy_fixture(name, tmp_path)
    for path in shards_of(folder) if which == "shards" else folder.iterdir():
        path.write_bytes(LFS_POINTER)
    refused(folder, "is a Git LFS pointer.*git lfs pull")


@pytest.mark.parametrize("name", ["mds_ndarray", "litdata_dict"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no index.json"), ("", "not valid JSON"), ("[" * 100_000, "not valid JSON"), ("[]", "is damaged")],
    ids=["missing", "empty", "deep", "list"],
)
def test_an_unreadable_index_is_named(name, content, message, tmp_path):
    index = (folder := copy_fixture(name, tmp_path)) / "index.json"
    index.unlink() if content is None else index.write_text(content)
    refused(folder, message)


def test_a_shard_cannot_be_opened_without_its_index():
    refused(FIXTURES / "mds_ndarray" / "shard.00000.mds", "read through their index")
    refused(FIXTURES / "litdata_dict" / "*.bin", "read through their index")


def test_an_index_has_a_size_limit(tmp_path):
    os.truncate((folder := copy_fixture("mds_ndarray", tmp_path)) / "index.json", 2**30 + 1)
    refused(folder, "1,073,741,825 bytes, above the limit of 1,073,741,824")


def test_a_shards_schema_has_a_size_limit(tmp_path):
    folder = write_mds(tmp_path / "data", {"x": ("bytes", None)}, [[[bytes(2**24 + 9)]]])
    patch(folder / "shard.00000.mds", 4, u32(2**24 + 13))
    refused(folder, "rows start at byte 16,777,229, too far from its header")


def nested(value, depth):
    for _ in range(depth):
        value = {"a": value}
    return value


def test_samples_have_a_nesting_limit(tmp_path):
    assert len(read(write_litdata(tmp_path / "deep", [nested(torch.ones(2), 64)]))) == 1
    refused(write_litdata(tmp_path / "deeper", [nested(torch.ones(2), 65)]), "deeper than the limit of 64")


def test_json_values_have_a_nesting_limit(tmp_path):
    def write(depth):
        return write_litdata(tmp_path / str(depth), [{"x": torch.ones(2), "y": y} for y in ([], nested(1, depth))])

    assert read(write(64))[1]["y"] == nested(1, 64)
    refused(write(65), "'y' of row 1 .* deeper than the limit of 64")


def test_arrays_have_a_rank_limit(tmp_path):
    shard = (folder := write_litdata(tmp_path / "data", [{"x": torch.ones(20, 20)}])) / "chunk-0-0.bin"
    patch(shard, row_start(shard, 0) + 8, struct.pack(">I", 65))
    refused(folder, "claims 65 dimensions, above the limit of 64")


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_a_shard_inflates_no_further_than_its_index_says(codec, tmp_path):
    folder = write_mds(tmp_path / "data", {"x": ("bytes", None)}, [[[bytes(2**22)]]], codec)
    edit_index(folder, lambda index: index["shards"][0]["raw_data"].update(bytes=1000))
    with pytest.raises(LatentsError, match=r"inflates? to .*1,000"):
        read_all(folder, cache_dir=tmp_path / "cache")
    assert not any(path.stat().st_size for path in (tmp_path / "cache" / "shards").rglob("*") if path.is_file())


def test_an_index_cannot_claim_a_shard_of_4_gib(tmp_path):
    folder = copy_fixture("mds_zstd", tmp_path)
    edit_index(folder, lambda index: index["shards"][0]["raw_data"].update(bytes=2**32))
    refused(folder, "'bytes' is 4294967296, outside 0 to 4,294,967,295")


def test_frames_cannot_claim_a_chunk_of_4_gib(tmp_path):
    patch((folder := copy_fixture("litdata_zstd", tmp_path)) / "chunk-0-0.bin", 24 + 4 * 23, u32(2**32 - 1))
    refused(folder, "chunk-0-0.bin .* claims to inflate to more than 4,294,967,295 bytes")


def test_items_inflate_no_further_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "LARGEST_SHARD", 1000)  # the real limit would take 4 GiB of disk to reach
    refused(copy_fixture("litdata_zstd_sample", tmp_path), "inflates to more than 1,000 bytes")


def test_an_arrow_buffer_cannot_claim_4_gib(tmp_path):
    chunk = (folder := write_litdata(tmp_path / "data", [{"x": "a" * 5000}], compression="zstd")) / "chunk-0-0.bin"
    patch(chunk, chunk.read_bytes().index(struct.pack("<q", 5000) + layouts.ZSTD_MAGIC), struct.pack("<q", 2**40))
    refused(folder, "chunk-0-0.bin .* claims to inflate to 1,099,511,627,.* above the limit of 4,294,967,295")


def test_an_arrow_column_of_another_type_than_its_index_says_is_named(tmp_path):
    folder = copy_fixture("litdata_arrow", tmp_path)
    assert json.loads((folder / "index.json").read_text())["config"]["data_format"] == ["bytes", "str", "int"]
    edit_index(folder, lambda index: index["config"].update(data_format=["bytes", "str", "bytes"]))
    refused(folder, "chunk-0-0.bin .* cannot be read as its index describes it")
