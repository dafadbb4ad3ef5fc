"""Write with Mosaic's own writer, and compare with its own reader."""

import json
import re
import shutil
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from streaming import MDSWriter
from streaming.base.compression import decompress
from streaming.base.format import reader_from_json
from streaming.base.format.mds.encodings import get_mds_encodings
from streaming.base.util import merge_index

from lightning_latents import LatentDataModule, LatentDataset, LatentsError
from lightning_latents.dataset.dataset import opened_sources
from tests.formats.indexed_support import (
    COMPRESSORS,
    assert_same,
    pick,
    random_array,
    random_text,
    read_all,
    read_shuffled,
    snapshot,
    write_mds,
)
from tests.support.commands import ROOT

DTYPES = ["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
COMPRESSIONS = [None, None, None, "zstd", "zstd:7", "gz", "gz:1", "bz2", "br", "br:3", "snappy"]


def random_shape(rng):
    shape = rng.integers(1, 4, rng.integers(1, 5))
    shape[0] = rng.choice([shape[0], 256, 2**16], p=[0.9, 0.09, 0.01])  # the header's dimensions widen
    return tuple(shape.tolist())


def random_image(rng, modes=("L", "RGB", "RGBA")):
    mode, size = pick(rng, modes), tuple(rng.integers(1, 9, 2).tolist())
    return Image.frombytes(mode, size, rng.bytes(size[0] * size[1] * len(mode)))


def random_images(rng, modes=("L", "RGB", "RGBA")):
    return [random_image(rng, modes) for _ in range(rng.integers(3))]


def random_jpeg_files(rng):
    from streaming.base.format.mds.encodings import JPEG

    return [JPEG().encode(random_image(rng, ["RGB"])) for _ in range(rng.integers(1, 3))]


VALUES = {
    **{dtype: partial(lambda dtype, rng: random_array(rng, dtype, ())[()], dtype) for dtype in DTYPES},
    "bytes": lambda rng: rng.bytes(rng.integers(9)),
    "str": random_text,
    "int": lambda rng: int(rng.integers(-(2**63), 2**63)),
    "str_int": lambda rng: int(rng.integers(-(2**63), 2**63)),
    "str_float": lambda rng: rng.normal() * 10.0 ** int(rng.integers(-30, 30)),
    "str_decimal": lambda rng: Decimal(int(rng.integers(10**9))) / 1000,
    "json": lambda rng: {"text": random_text(rng), "list": [None, True, rng.normal()][: rng.integers(4)]},
    "pkl": lambda rng: (random_text(rng), {int(rng.integers(9))}),
    "pil": random_image,
    "png": random_image,
    "jpeg": partial(random_image, modes=["L", "RGB"]),
    "list[pil]": random_images,
    "list[png]": random_images,
    "list[jpeg]": partial(random_images, modes=["L", "RGB"]),
    "jpeg_array": random_jpeg_files,
    "jpegarray": random_jpeg_files,
}


def random_column(rng):
    """An encoding, and a function that draws its values."""
    if rng.random() < 0.6:
        encoding = pick(rng, list(VALUES))
        return encoding, VALUES[encoding]
    dtype, shape, is_even = pick(rng, DTYPES), random_shape(rng), rng.random() < 0.5
    encoding = pick(rng, ["ndarray", f"ndarray:{dtype}", f"ndarray:{dtype}:{','.join(map(str, shape))}"])
    is_even = is_even or encoding.count(":") == 2
    return encoding, lambda rng: random_array(rng, dtype, shape if is_even else random_shape(rng))


def write(folder, columns, rows, **options):
    with MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for row in rows:
            writer.write(row)
    return folder


def read_with_mosaic(folder):
    """Its shard readers, on a copy. `StreamingDataset` adds only shared memory that outlives a killed test."""
    copy = shutil.copytree(folder, folder.with_name("copy"))
    rows = []
    for entry in json.loads((copy / "index.json").read_text())["shards"]:
        if entry["compression"]:
            packed = (copy / entry["zip_data"]["basename"]).read_bytes()
            (copy / entry["raw_data"]["basename"]).write_bytes(decompress(entry["compression"], packed))
        shard = reader_from_json(str(copy), None, entry)
        rows += [shard[number] for number in range(len(shard))]
    return rows


def test_every_encoding_that_mosaic_has_is_covered():
    assert get_mds_encodings() == {*VALUES, "ndarray"}


@pytest.mark.parametrize("encoding", VALUES)
def test_each_encoding_reads_as_mosaic_reads_it(encoding, tmp_path):
    rng = np.random.default_rng(0)
    folder = write(tmp_path / "data", {"x": encoding}, [{"x": VALUES[encoding](rng)} for _ in range(9)])
    assert_same(read_all(folder, allow_pickle=True), read_with_mosaic(folder))


@pytest.mark.parametrize("seed", range(120))
def test_a_random_schema_reads_as_mosaic_reads_it(seed, tmp_path):
    rng = np.random.default_rng(seed)
    columns = {f"{random_text(rng)}{number}": random_column(rng) for number in range(rng.integers(1, 7))}
    encodings = {name: encoding for name, (encoding, _) in columns.items()}
    folder, parts = tmp_path / "data", [[""], ["0", "2", "10"]][seed % 2]
    for part in parts:
        rows = [{name: draw(rng) for name, (_, draw) in columns.items()} for _ in range(rng.integers(1, 20))]
        options = {"compression": pick(rng, COMPRESSIONS), "size_limit": pick(rng, [1, 900, 5000, None])}
        write(folder / part, encodings, rows, hashes=pick(rng, [None, ["sha1", "xxh64"]]), **options)
    unmerged = read_all(folder, allow_pickle=True)
    if len(parts) > 1:
        merge_index([str(folder / part / "index.json") for part in parts], str(folder), keep_local=True)

    before, expected = snapshot(folder), read_with_mosaic(folder)
    assert_same(unmerged, expected)
    assert_same(read_shuffled(folder, allow_pickle=True), expected)
    assert snapshot(folder) == before


def test_a_first_row_above_the_size_limit_leaves_an_empty_shard(tmp_path):
    rows = [{"x": bytes([number]) * 2000} for number in range(3)]
    folder = write(tmp_path / "data", {"x": "bytes"}, rows, size_limit=1000)
    assert opened_sources(LatentDataset(folder))[0].table.shard_rows.tolist() == [0, 1, 1, 1]
    assert_same(read_shuffled(folder), rows)


def test_a_part_with_no_rows_adds_none(tmp_path):
    write(tmp_path / "0", {"x": "str"}, [])
    write(tmp_path / "1", {"x": "str"}, [{"x": "only"}])
    assert read_all(tmp_path) == [{"x": "only"}]


def test_other_shard_formats_are_refused(tmp_path):
    from streaming import JSONWriter

    with JSONWriter(out=str(tmp_path / "data"), columns={"x": "int"}) as writer:
        writer.write({"x": 1})
    with pytest.raises(LatentsError, match=r"format 'json'.*MDSWriter"):
        LatentDataset(tmp_path / "data")


@pytest.mark.parametrize("compression", [None, *COMPRESSORS])
def test_the_main_suites_writer_makes_the_shards_that_mosaic_makes(compression, tmp_path):
    rows = [{"a": b"", "b": 7, "c": "é"}, {"a": b"xyz", "b": -1, "c": ""}]
    real = write(tmp_path / "real", {"a": "bytes", "b": "int8", "c": "str"}, rows, compression=compression)
    columns = {"a": ("bytes", None), "b": ("int8", 1), "c": ("str", None)}
    ours = write_mds(tmp_path / "ours", columns, [[[b"", b"\x07", "é".encode()], [b"xyz", b"\xff", b""]]], compression)
    (real_shard,), (our_shard,) = real.glob("shard.*"), ours.glob("shard.*")
    assert our_shard.name == real_shard.name
    assert decompress(compression, our_shard.read_bytes()) == decompress(compression, real_shard.read_bytes())
    assert_same(read_all(real), read_with_mosaic(ours))


def test_the_manuals_before_and_after_give_the_same_rows(monkeypatch):
    monkeypatch.chdir(ROOT)
    section = (ROOT / "docs/migrating.md").read_text().split("\n## From Mosaic\n")[1].split("\n## ")[0]
    fitted = []
    trainer = SimpleNamespace(fit=lambda model, data: fitted.append(data))
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(code, {"trainer": trainer, "model": None, "LatentDataModule": LatentDataModule})
    before, after = fitted
    ids = [
        sorted(n for batch in loader for n in batch["class"].tolist()) for loader in (before, after.train_dataloader())
    ]
    assert ids[0] == ids[1] != []
