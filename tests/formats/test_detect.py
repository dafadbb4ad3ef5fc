"""The format and the files are found from the files, or the error says what to set."""

import unicodedata

import numpy as np
import pytest

from tests.formats.arrays_support import encode, latent, latents, numbers, refused, write, write_one


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


def many(count, name, content):
    return {name.format(i=i): content(i) if callable(content) else content for i in range(count)}


CLUTTER = {".DS_Store": b"x", "._shard1.NPY": b"x", "__MACOSX/shard7.npy": b"x", "README.md": "x", "Thumbs.db": b"x"}


@pytest.mark.parametrize("name", ["shard{}.NPY", "{}.NPY"])
def test_files_as_people_keep_them(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    place = unicodedata.normalize("NFD", "mes données [v2]")
    folder = write(tmp_path / place, {name.format(i): latents([i]) for i in range(1, 11)} | CLUTTER)
    (folder / name.format(0)).symlink_to(write_one(tmp_path, "blob", encode("x.npy", latents([0]))))
    (folder / "loop").symlink_to(folder)
    assert numbers(f"~/{place}/") == list(range(11))
    assert numbers(f"~/{place}/*.NPY") == list(range(11))


def test_statistics_in_another_format_are_not_data(tmp_path):
    write(tmp_path, {"shard0.safetensors": {"x": latents(range(3))}, "latents_stats.pt": {"mean": latent(0)}})
    assert numbers(tmp_path) == [0, 1, 2]


def test_a_file_with_no_extension_is_known_by_its_start_or_by_format(tmp_path):
    assert numbers(write_one(tmp_path, "a", encode("x.npy", latents(range(3))))) == [0, 1, 2]
    path = write_one(tmp_path, "b", encode("x.safetensors", {"x": latents(range(3))}))
    refused(path, "set format=")
    assert numbers(path, format="safetensors") == [0, 1, 2]


def test_two_series_in_two_formats_need_a_choice(tmp_path):
    write(tmp_path, many(2, "shard{i}.npy", latents([0])) | many(2, "part{i}.parquet", {"x": [7]}))
    refused(tmp_path, "several formats.*format=")
    assert numbers(tmp_path, format="parquet") == [7, 7]


@pytest.mark.parametrize(
    "pattern", ["{split}_shard{i}.npy", "{split}/{i}.npy", "{split}/shard{i}.npy", "{split}_{i}.npy"]
)
def test_training_and_validation_files_are_not_read_as_one(pattern, tmp_path):
    write(tmp_path, {pattern.format(split=split, i=i): latents([i]) for split in ("train", "val") for i in range(9)})
    refused(tmp_path, "different splits")
    assert numbers(tmp_path / pattern.format(split="val", i="*")) == list(range(9))


def test_words_in_the_names_of_rows_are_no_splits(tmp_path):
    write(tmp_path, {f"{name}.npy": latents([1]) for name in ("a_train", "test_tube", "zebra")})
    assert numbers(tmp_path) == [1, 1, 1]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {}, "but nothing"),
        ({"a.pkl": b"x"}, {}, "pickles are not read"),
        ({"a.mdb": b"x"}, {}, "not read.*LatentWriter"),
        ({"a.csv": "x\n1\n"}, {}, "Give the table's file"),
        ({"a.npy": zeros(2)}, {"format": "npyy"}, "Did you mean 'npy'"),
        ({"a.npy": zeros(2)}, {"format": "parquet"}, "no parquet file, but 'a.npy'"),
        ({"a.parquet": {"x": [1]}}, {"layout": "samples"}, "Remove layout"),
        ({"a.parquet": {"x": [1]}}, {"block_size": 2}, "Remove block_size"),
        ({"latents.npy": zeros(2)}, {"fields": ["latnets"]}, "Did you mean 'latents'"),
    ],
)
def test_what_cannot_be_opened_names_the_way_out(files, options, message, tmp_path):
    refused(write(tmp_path, files), message, **options)
