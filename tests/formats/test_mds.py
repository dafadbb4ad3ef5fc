"""MDS beyond the fixtures: codecs, empty things, sub-folders and encodings."""

import gzip
import io
import json
import os
import pickle
from decimal import Decimal

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_latents import Field, LatentDataset, LatentsError, Source
from lightning_latents.cli import main
from tests.formats.indexed_support import (
    COMPRESSORS,
    FIXTURES,
    assert_same,
    copy_fixture,
    edit_index,
    fingerprint,
    read_all,
    read_shuffled,
    u32,
    write_mds,
)

TEXT = {"x": ("str", None)}


def write_column(folder, encoding, values, size=None):
    return write_mds(folder / "data", {"x": (encoding, size)}, [[[value] for value in values]])


def column(path, **options):
    return [row["x"] for row in read_shuffled(path, **options)]


def labels(path):
    return [int(row["class"]) - 1000 for row in read_all(path)]


@pytest.mark.parametrize("compression", [None, *COMPRESSORS, "zstd:7"])
def test_every_codec_is_read_and_empty_shards_add_no_rows(compression, tmp_path):
    shards = [[], [[b"a"], [b""]], [], [], [[b"b" * 3_000_000]], []]
    assert column(write_mds(tmp_path / "data", TEXT, shards, compression)) == ["a", "", "b" * 3_000_000]


def test_empty_shards_of_fixed_size_rows_add_none(tmp_path):
    folder = write_mds(tmp_path / "data", {"x": ("uint8", 1)}, [[], [[b"\1"], [b"\2"]], [], [[b"\3"]]])
    assert column(folder) == [1, 2, 3]


def test_only_empty_shards_are_an_error(tmp_path):
    with pytest.raises(LatentsError, match="has 0 rows"):
        LatentDataset(write_mds(tmp_path / "data", {"x": ("ndarray", None)}, [[], []]))


@pytest.mark.parametrize("keep_compressed", [True, False])
def test_a_shard_that_mosaic_inflated_is_read_where_it_lies(keep_compressed, tmp_path):
    folder = write_mds(tmp_path / "data", TEXT, [[[b"a"], [b"b"]], [[b"c"]]], "gz")
    before = fingerprint(folder)
    for path in folder.glob("*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        if not keep_compressed:
            path.unlink()
    assert column(folder, cache_dir=tmp_path / "cache") == ["a", "b", "c"]
    assert not (tmp_path / "cache" / "shards").exists()
    assert fingerprint(folder) == before


def test_a_half_inflated_shard_is_passed_over(tmp_path):
    folder = write_mds(tmp_path / "data", TEXT, [[[b"a"], [b"b"]]], "gz")
    (folder / "shard.00000.mds").write_bytes(b"\2\0")
    assert column(folder) == ["a", "b"]


def test_compressed_shards_of_equal_sizes_differ_in_fingerprint(tmp_path):
    folders = [write_mds(tmp_path / text, TEXT, [[[text.encode()]]], "snappy") for text in "XY"]
    assert len({(folder / "index.json").read_text() for folder in folders}) == 1
    assert fingerprint(folders[0]) != fingerprint(folders[1])


def test_unmerged_sub_folders_are_read_in_natural_order(tmp_path):
    folder = copy_fixture("mds_merged", tmp_path)
    (folder / "index.json").unlink()
    (folder / "logs").mkdir()
    (folder / ".DS_Store").write_bytes(b"\0")
    assert labels(folder) == labels(folder / "*" / "index.json") == list(range(60))
    assert fingerprint(folder) == fingerprint(FIXTURES / "mds_merged")


def test_one_part_or_a_list_of_parts_can_be_named():
    folder = FIXTURES / "mds_merged"
    assert labels(folder / "2") == labels(folder / "2" / "index.json") == list(range(25, 32))
    assert labels([folder / "2" / "index.json", folder / "0" / "index.json"]) == [*range(25, 32), *range(25)]


def test_a_merged_index_together_with_its_parts_is_refused():
    with pytest.raises(LatentsError, match=r"shard.00000.mds.* listed more than once"):
        LatentDataset(FIXTURES / "mds_merged" / "**" / "index.json")


def test_an_unfinished_part_is_not_passed_over(tmp_path):
    folder = copy_fixture("mds_merged", tmp_path)
    (folder / "index.json").unlink()
    (folder / "2" / "index.json").unlink()
    with pytest.raises(LatentsError, match=r"mds_merged/2 has no index.json"):
        LatentDataset(folder)


def test_splits_are_not_read_as_one_dataset(tmp_path):
    for split in ("train", "val"):
        write_mds(tmp_path / split, TEXT, [[[split.encode()]]])
    with pytest.raises(LatentsError, match="'train', 'val', which look like different splits"):
        LatentDataset(tmp_path)
    assert column(tmp_path / "*" / "index.json") == ["train", "val"]


def test_parts_with_other_columns_are_refused(tmp_path):
    write_mds(tmp_path / "0", {"x": ("int32", 4)}, [[[b"1234"]]])
    write_mds(tmp_path / "1", {"x": ("float32", 4)}, [[[b"1234"]]])
    with pytest.raises(LatentsError, match=r"1/shard.00000.mds belongs to another dataset.*'float32'.*'int32'"):
        LatentDataset(tmp_path)


def test_odd_paths_linked_shards_and_a_bom_change_nothing(tmp_path, monkeypatch):
    folder = tmp_path / "mes données [v2]"
    folder.mkdir()
    for path in (FIXTURES / "mds_zstd").glob("shard*"):
        (folder / path.name).symlink_to(path)
        (folder / f"._{path.name}").write_bytes(b"\0\5\26\7")
    index = json.loads((FIXTURES / "mds_zstd" / "index.json").read_text())
    (folder / "index.json").write_text(json.dumps(index, indent=2), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert labels(f"~/{folder.name}") == list(range(60))


@pytest.mark.parametrize(("encoding", "prefix"), [("ndarray", b"\x11"), ("ndarray:int16", b"")])
def test_dynamic_arrays_of_any_rank_and_header_width_with_empty_rows(encoding, prefix, tmp_path):
    arrays = [np.arange(size, dtype=np.int16).reshape(shape) for size, shape in [(6, (2, 3)), (300, (300,))]]
    arrays.append(np.ones((2**16, 1), np.int16))
    headers = [b"\x08\2\3", b"\x05\x2c\1", b"\x0a" + u32(2**16, 1)]
    values = [prefix + header + array.tobytes() for header, array in zip(headers, arrays, strict=True)]
    folder = write_column(tmp_path, encoding, [b"", *values, b""])
    assert_same(column(folder), [np.empty(0, np.int16), *arrays, np.empty(0, np.int16)])
    assert_same(column(folder, where="size(x) > 0"), arrays)


def test_a_late_row_of_another_shape_but_equal_size_is_an_error(tmp_path):
    values = [b"\x08\2\3abcdef"] * 1000
    values[100] = b"\x08\3\2abcdef"
    folder = write_column(tmp_path, "ndarray:uint8", values)
    with pytest.raises(LatentsError, match=r"row 100 .* has shape \(3, 2\).*\(2, 3\).*uneven=True"):
        read_all(folder)
    assert column(folder, fields={"x": Field(uneven=True)})[100].shape == (3, 2)


def test_a_row_of_another_dtype_is_an_error(tmp_path):
    folder = write_column(tmp_path, "ndarray", [b"\x22\4\1abcd", b"\x21\4\1abcd"])
    with pytest.raises(LatentsError, match=r"'x' of row 1 .* holds int32, but the field is float32"):
        read_all(folder)


def png(image):
    image.save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


IMAGE = Image.frombytes("RGB", (2, 1), b"abcdef")
PIXELS = u32(2, 1, 3) + b"RGBabcdef"


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("str", "é猫".encode(), "é猫"),
        ("bytes", b"", b""),
        ("json", b'{"a": [1, null]}', {"a": [1, None]}),
        ("json", b"3", torch.tensor(3)),
        ("str_int", b"-12", torch.tensor(-12)),
        ("str_int", b"1" + b"0" * 30, 10**30),
        ("str_float", b"0.1", torch.tensor(0.1, dtype=torch.float64)),
        ("str_decimal", b"0.10", Decimal("0.10")),
        ("pil", PIXELS, IMAGE),
        ("png", png(IMAGE), IMAGE),
        ("list[pil]", u32(0, 2, 21, 21) + PIXELS * 2, [IMAGE, IMAGE]),
        ("list[png]", u32(0, 0), []),
        ("jpeg_array", u32(1, len(png(IMAGE))) + png(IMAGE), [IMAGE]),
        ("int16", b"\1\0\2\0", np.array([1, 2], np.int16)),
        ("somebody's own", b"abc", b"abc"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_encoding_is_decoded(encoding, stored, expected, tmp_path):
    assert_same(column(write_column(tmp_path, encoding, [stored] * 2)), [expected] * 2)


@pytest.mark.parametrize(
    ("encoding", "stored", "problem"),
    [
        ("str", b"\xff", "utf-8"),
        ("json", b"[" * 100_000, "recursion"),
        ("pil", u32(60_000, 60_000, 3) + b"RGB", "cannot hold 60,000 by 60,000 pixels"),
        ("list[pil]", u32(0, 2**30), "buffer"),
        ("jpeg", b"%!PS-Adobe-3.0 EPSF-3.0\n", "cannot identify"),
        ("ndarray:uint8", b"\x0b" + b"\xff" * 16, "more than a shard can hold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_names_its_field_row_and_file(encoding, stored, problem, tmp_path):
    with pytest.raises(LatentsError, match=rf"'x' of row 0 .*shard.00000.mds.*{problem}"):
        read_all(write_column(tmp_path, encoding, [stored]))


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_is_unpickled_without_allow_pickle(tmp_path):
    witness = tmp_path / "unpickled"
    columns = {"a": ("pkl", None), "x": ("str", None)}
    folder = write_mds(tmp_path / "data", columns, [[[pickle.dumps(MakesFolder(witness)), b"safe"]]])
    assert read_all(folder) == [{"x": "safe"}]
    for options in ({"fields": ["a"]}, {"where": "a > 0"}):
        with pytest.raises(LatentsError, match="'a'"):
            read_all(folder, **options)
    assert read_all(folder, fields=["x"], allow_pickle=True) == [{"x": "safe"}]
    assert not witness.exists()
    LatentDataset(Source(folder, allow_pickle=True))
    assert witness.exists()


def test_the_strongest_checksum_of_the_stored_file_is_compared(tmp_path, capsys):
    folder = write_mds(tmp_path / "data", TEXT, [[[b"a"]], [[b"b"]]], "gz")
    hashes = {"md5": "aa", "sha256": "bb", "xxh64": "cc"}
    edit_index(folder, lambda index: index["shards"][1]["zip_data"].update(hashes=hashes))
    assert main(["verify", str(folder), "--json", "--bad-rows", str(tmp_path / "bad.txt")]) == 1
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert problem["first_rows"] == [1]
    assert "sha256 checksum" in problem["message"]
    assert "says 'bb'" in problem["message"]


def test_block_size_is_refused_where_no_column_holds_tokens(tmp_path):
    path = write_mds(tmp_path / "data", {"text": ("str", None)}, [[[b"words"]]])
    with pytest.raises(LatentsError, match=r"block_size=16 .* holds whole rows \(mds\)"):
        LatentDataset(Source(path, block_size=16))


def test_a_misspelt_field_gets_the_nearest_name():
    with pytest.raises(LatentsError, match="Did you mean 'features'"):
        LatentDataset(Source(FIXTURES / "mds_ndarray", fields=["feature"]))
