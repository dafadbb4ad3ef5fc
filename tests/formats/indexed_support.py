"""Helpers for the tests of MDS and LitData."""

import bz2
import gzip
import hashlib
import json
import shutil
import struct
from copy import deepcopy
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from lightning_latents import LatentDataset, LatentLoader, Source
from lightning_latents.dataset.dataset import opened_sources

FIXTURES = Path(__file__).parents[1] / "fixtures"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 6497\n"
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "br": lambda data: pa.compress(data, "brotli", asbytes=True),
    "snappy": lambda data: pa.compress(data, "snappy", asbytes=True),
}


def copy_fixture(name, parent):
    return Path(shutil.copytree(FIXTURES / name, parent / name, copy_function=shutil.copyfile))


def snapshot(folder):
    """Every name, time and content under a folder."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in [folder, *folder.rglob("*")]
    }


def read_all(path, **options):
    dataset = LatentDataset(Source(path, **options))
    return dataset.__getitems__(range(len(dataset)))


def read_shuffled(path, batch_size=7, loading=None, **options):
    """One training epoch, put back in stored order."""
    dataset = LatentDataset(Source(path, **options))
    rows = {}
    for batch in LatentLoader(dataset, batch_size=batch_size, drop_last=False, metadata=True, **(loading or {})):
        names = [name for name in batch if name not in ("_source", "_row", "_seed", "_valid")]
        for place, row in enumerate(batch["_row"].tolist()):
            assert row not in rows
            rows[row] = {name: batch[name][place] for name in names}
    return [rows[row] for row in sorted(rows)]


def fingerprint(path, **options):
    return opened_sources(LatentDataset(Source(path, **options)))[0].fingerprint


def assert_same(found, expected, where="rows"):
    """Numbers and arrays must come as tensors of the same dtype, shape and bits. All else must come as it is."""
    if isinstance(found, torch.Tensor):
        expected = expected if isinstance(expected, torch.Tensor) else torch.from_numpy(np.array(expected))
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        assert _bits(found) == _bits(expected), where
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key, value in expected.items():
            assert_same(found[key], value, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert (type(found), len(found)) == (list, len(expected)), where
        for place, value in enumerate(expected):
            assert_same(found[place], value, f"{where}[{place}]")
    elif hasattr(expected, "getbands"):
        assert (found.mode, found.size, found.tobytes()) == (expected.mode, expected.size, expected.tobytes()), where
    else:
        assert (type(found), found) == (type(expected), expected), where


def _bits(tensor):
    return tensor.flatten().clone().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def patch(path, offset, data):
    content = bytearray(path.read_bytes())
    content[offset : offset + len(data)] = data
    path.write_bytes(content)


def u32(*values):
    return struct.pack(f"<{len(values)}I", *values)


def row_start(path, row):
    return struct.unpack_from("<I", path.read_bytes(), 4 + 4 * row)[0]


def write_mds(folder, columns, shards, compression=None):
    """MDS from encoded values, since Mosaic's package needs an environment of its own. `tests/peers` compares the two.

    `columns` maps sorted names to (encoding, size). `shards` holds lists of rows, and a row the bytes of each column.
    """
    folder.mkdir(parents=True)
    encodings, sizes = map(list, zip(*columns.values(), strict=True))
    schema = {"column_encodings": encodings, "column_names": list(columns), "column_sizes": sizes}
    schema |= {"compression": compression, "format": "mds", "hashes": [], "size_limit": 2**26, "version": 2}
    entries = []
    for number, rows in enumerate(shards):
        parts = [json.dumps(schema).encode()]
        for row in rows:
            recorded = [len(value) for value, size in zip(row, sizes, strict=True) if size is None]
            parts.append(u32(*recorded) + b"".join(row))
        offsets = 8 + 4 * len(rows) + np.cumsum([len(part) for part in parts])
        name, data = f"shard.{number:05}.mds", u32(len(rows), *offsets) + b"".join(parts)
        entry = schema | {"samples": len(rows), "raw_data": _describe(name, data), "zip_data": None}
        if compression:
            codec = compression.partition(":")[0]
            name, data = f"{name}.{codec}", COMPRESSORS[codec](data)
            entry["zip_data"] = _describe(name, data)
        (folder / name).write_bytes(data)
        entries.append(entry)
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))
    return folder


def _describe(name, data):
    return {"basename": name, "bytes": len(data), "hashes": {}}


def write_litdata(folder, samples, chunk_size=4, **options):
    """LitData's own writer, in this process."""
    from litdata.streaming import Cache

    folder.mkdir(parents=True)
    cache = Cache(str(folder), chunk_size=chunk_size, **options)
    for number, sample in enumerate(samples):
        cache[number] = sample
    cache.done()
    cache.merge()
    return folder


def read_with_litdata(folder, **options):
    """LitData's own reader, on a copy, since it replaces compressed files."""
    from litdata import StreamingDataset

    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-copy"))
    # Its reader in 0.2.78 refuses the colon that its writer puts in a name such as chunk-0-0.zstd:3.bin.
    for chunk in list(copy.glob("*:*")):
        index, compression = copy / "index.json", chunk.suffixes[0][1:]
        index.write_text(index.read_text().replace(compression, "zstd"))
        chunk.rename(chunk.with_name(chunk.name.replace(compression, "zstd")))
    dataset = StreamingDataset(str(copy), **options)
    return [_owned(dataset[number]) for number in range(len(dataset))]


def _owned(value):
    """LitData's tensors and bytes lie in maps that it closes later."""
    if isinstance(value, dict):
        return {key: _owned(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_owned, value))
    return bytes(value) if isinstance(value, memoryview) else deepcopy(value)


def random_array(rng, dtype, shape):
    """Any bit pattern, NaN included."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape).copy()


def random_text(rng):
    return "".join('a Z\n\0é猫🙂"\\'[place] for place in rng.integers(10, size=rng.integers(6)))


def pick(rng, options):
    return options[rng.integers(len(options))]
