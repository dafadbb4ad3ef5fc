"""Seeded corruption of every MDS and LitData parser ends in a `LatentsError`, or changes only the rows that it hit."""

import json
import struct

import numpy as np
import pytest
import torch

from lightning_latents import LatentsError
from tests.formats.indexed_support import assert_same, copy_fixture, pick, read_all, u32, write_litdata, write_mds

pytestmark = pytest.mark.filterwarnings("error")

TRIALS = 40
BLOCK = 16
NUMBERS = [0, 1, 2, 63, 255, 256, 2**16, 2**31 - 1, 2**31, 2**32 - 1]
JSON_VALUES = [None, True, -1, 0, 1, 7, 2**32, 2**70, 1.5, "", "x", "\ud800", [], [None], [[]], {}, {"a": 1}]
NAMES = [
    *("zstd", "gz", "snappy", "batch", "sample", "chunk", "TokensLoader", "tensor", "numpy", "json", "int", "str"),
    *("bytes", "no_header_tensor:3", "no_header_numpy:99", "pil", "ndarray", "ndarray:int8", "ndarray:int8:0"),
    *("builtins.dict", "builtins.list", "collections.defaultdict"),
]


def tagged(folder):
    values = [["a", "b"], [1, 2], [0.5], [True], [{"a": None, "b": "é", "c": 1}], [1, "a"], {"a": {"b": 1.0}}]
    return write_litdata(folder, [{"x": torch.ones(1), "value": value} for value in values], 7)


def arrow(folder, **options):
    samples = [{"text": "é" * 9 * i, "n": {"ids": [i] * i, "on": True}, "b": b"b", "tags": ["a"]} for i in range(9)]
    return write_litdata(folder, samples, 6, **options)


def mds(folder, compression=None):
    pixels = u32(2, 1, 1) + b"Lab"
    columns = {"a": ("ndarray", None), "b": ("json", None), "c": ("list[pil]", None), "d": ("str_decimal", None)}
    rows = [[b"\x08\x08\1\2ab", b'{"a": %d}' % row, u32(0, 1, len(pixels)) + pixels, b"1.5"] for row in range(40)]
    return write_mds(folder, columns, [rows[:30], rows[30:]], compression)


WRITTEN = {
    "tagged": tagged,
    "arrow": arrow,
    "arrow_zstd": lambda folder: arrow(folder, compression="zstd"),
    "mds_objects": mds,
    **{f"mds_{codec}": lambda folder, codec=codec: mds(folder, codec) for codec in ("gz", "bz2", "br", "snappy")},
}
COPIED = ["mds_ndarray", "mds_dynamic", "mds_zstd", "litdata_nested", "litdata_varlen", "litdata_dict_v0_2_17"]
COPIED += ["litdata_tuple", "litdata_zstd", "litdata_zstd_chunk", "litdata_zstd_sample", "litdata_tokens"]


def make(name, parent):
    return WRITTEN[name](parent / name) if name in WRITTEN else copy_fixture(name, parent)


def read_or_refuse(folder, cache):
    try:
        return read_all(folder, block_size=BLOCK if "tokens" in folder.name else None, cache_dir=cache)
    except LatentsError as error:
        assert folder.name in str(error)
        return None


def rows_hit(name, entry, original, damaged):
    """The rows of the first shard that the damage may change. Neither format has a checksum for a row."""
    count = entry.get("samples") or entry["chunk_size"]
    if name in ("mds_gz", "mds_bz2"):  # these codecs have checksums
        return set()
    if any(packing in name for packing in ("zstd", "arrow", "_br", "snappy")):
        return set(range(count))
    changed = np.flatnonzero(np.frombuffer(original, "u1") != np.frombuffer(damaged, "u1"))
    offsets = struct.unpack_from(f"<{count + 1}I", original, 4)
    changed = changed[changed >= offsets[0]]  # damage to the header changes no row unnoticed
    if "tokens" in name:
        token_size = (offsets[-1] - offsets[0]) // entry["dim"]
        return set((changed - offsets[0]) // (BLOCK * token_size))
    return set(np.searchsorted(offsets, changed, side="right") - 1)


def shards_of(index):
    return index.get("shards") or index.get("chunks")


def meaning_of(index):
    """What an index alone says of the fields. With other words here, the same bytes rightly mean other values."""
    config = index.get("config", {})
    return [config.get(key) for key in ("data_format", "data_spec", "types")]


def corrupt_bytes(data, rng):
    """The size stays, so that the damage gets past the first check. Half of it falls where headers lie."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(len(data) if rng.random() < 0.5 else min(len(data), 160)))
        new = pick(rng, [bytes([data[at] ^ 1 << rng.integers(8)]), rng.bytes(8), u32(pick(rng, NUMBERS))])
        data[at : at + len(new)] = new[: len(data) - at]
    return data


def corrupt_json(value, rng):
    if isinstance(value, str) and value.startswith("["):  # JSON inside a string
        return json.dumps(corrupt_json(json.loads(value), rng))
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return pick(rng, NAMES if isinstance(value, str | None) and rng.random() < 0.5 else JSON_VALUES)
    key = pick(rng, list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = corrupt_json(value[key], rng)
    return value


@pytest.mark.parametrize("name", [*COPIED, *WRITTEN])
def test_a_corrupt_shard_is_refused_or_changes_only_the_rows_that_were_hit(name, tmp_path):
    folder = make(name, tmp_path)
    rng = np.random.default_rng(list(name.encode()))
    expected = read_or_refuse(folder, tmp_path / "cache")
    entry = shards_of(json.loads((folder / "index.json").read_text()))[0]
    shard = min(path for path in folder.iterdir() if path.name != "index.json")
    original = shard.read_bytes()
    refused = 0
    for trial in range(TRIALS):
        damaged = corrupt_bytes(original, rng)
        shard.write_bytes(damaged)
        rows = read_or_refuse(folder, tmp_path / f"cache{trial}")
        if rows is None:
            refused += 1
            continue
        assert len(rows) == len(expected)
        for row in set(range(len(rows))) - rows_hit(name, entry, original, damaged):
            assert_same(rows[row], expected[row], f"trial {trial}, row {row}")
    assert refused


@pytest.mark.parametrize(
    "name", ["mds_objects", "mds_zstd", "litdata_nested", "litdata_zstd_chunk", "litdata_tokens", "arrow"]
)
def test_a_corrupt_index_is_refused_or_gives_the_same_rows(name, tmp_path):
    folder = make(name, tmp_path)
    rng = np.random.default_rng(list(name.encode()))
    expected = read_or_refuse(folder, tmp_path / "cache")
    text = (folder / "index.json").read_text()
    original = json.loads(text)
    refused = compared = 0
    for trial in range(2 * TRIALS):
        damaged = corrupt_json(json.loads(text), rng)
        (folder / "index.json").write_text(json.dumps(damaged))
        rows = read_or_refuse(folder, tmp_path / "cache")
        if rows is None:
            refused += 1
        elif len(shards_of(damaged)) < len(shards_of(original)):  # a sound index of fewer shards
            assert len(rows) < len(expected)
        elif meaning_of(damaged) != meaning_of(original):
            assert len(rows) == len(expected)
        else:
            assert_same(rows, expected, f"trial {trial}")
            compared += 1
    assert refused and compared


@pytest.mark.parametrize("name", ["mds_objects", "mds_zstd", "litdata_nested", "litdata_zstd_chunk", "arrow"])
def test_a_shard_with_rows_that_the_index_calls_empty_is_refused(name, tmp_path):
    folder = make(name, tmp_path)
    index = json.loads((folder / "index.json").read_text())
    shards_of(index)[0]["samples" if "mds" in name else "chunk_size"] = 0
    (folder / "index.json").write_text(json.dumps(index))
    with pytest.raises(LatentsError, match=r"rows, but the index says 0|bytes, but its index says"):
        read_all(folder, cache_dir=tmp_path / "cache")


def test_a_damaged_count_in_a_json_value_is_refused_for_its_size(tmp_path):
    """LitData's own decoder would first make a list of this length, which takes 32 GiB."""
    folder = write_litdata(tmp_path / "data", [{"x": torch.zeros(1), "tags": ["abc"]}])
    (chunk,) = folder.glob("*.bin")
    chunk.write_bytes(chunk.read_bytes().replace(u32(1, 3) + b"abc", u32(2**32 - 1, 3) + b"abc"))
    with pytest.raises(LatentsError, match="its value needs 16 bytes, but has 12"):
        read_all(folder)
