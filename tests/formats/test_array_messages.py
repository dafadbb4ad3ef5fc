"""A sound file that cannot be read is not called damaged, and the advice that it gets leads to its rows."""

import bz2
import gzip
import lzma
import pickle
import sys
import types
import warnings
import zipfile

import numpy as np
import pytest
import torch

from lightning_latents import LatentsError
from tests.formats.arrays_support import column, encode, latent, latents, numbers, write_one, zip_of
from tests.formats.indexed_support import read_all

CONTENTS = {
    "npy": latents(range(3)),
    "npz": {"x": latents(range(3))},
    "safetensors": {"x": latents(range(3))},
    "pt": {"x": latents(range(3))},
    "tar": {f"{i}.npy": latent(i) for i in range(3)},
}


def refusal(path, **options):
    """The message, which must not blame the file."""
    with pytest.raises(LatentsError) as caught:
        read_all(path, **options)
    message = str(caught.value).replace(str(path.parent), "")
    assert not any(word in message for word in ("damaged", "not a valid", "truncated", "Restore")), message
    return message


@pytest.mark.parametrize(("real", "named"), [(a, b) for a in CONTENTS for b in CONTENTS if a != b])
def test_a_file_under_another_extension_gets_the_one_that_reads_it(real, named, tmp_path):
    path = write_one(tmp_path, f"a.{named}", encode(f"a.{real}", CONTENTS[real]))
    message = refusal(path)
    assert f"Give it the extension .{real}," in message and "pickle" not in message
    assert numbers(path.rename(tmp_path / f"a.{real}")) == [0, 1, 2]


@pytest.mark.parametrize("format", ["npy", "npz", "safetensors", "pt"])
def test_a_compressed_file_and_a_plain_pickle_are_called_so(format, tmp_path):
    compressed = gzip.compress(encode(f"a.{format}", CONTENTS[format]))
    assert "compressed with gzip" in refusal(write_one(tmp_path, f"a.{format}", compressed))
    assert "plain pickle" in refusal(write_one(tmp_path, f"b.{format}", pickle.dumps([1, 2])))


@pytest.mark.parametrize("protocol", [0, 1])
@pytest.mark.parametrize("content", [7, {"x": np.zeros(100_000)}], ids=["number", "array"])
def test_a_pickle_without_a_magic_is_called_a_pickle(content, protocol, tmp_path):
    assert "plain pickle" in refusal(write_one(tmp_path, "a.pt", pickle.dumps(content, protocol)))


def test_text_that_ends_like_a_pickle_is_not_called_one(tmp_path):
    with pytest.raises(LatentsError, match="is not a valid torch"):
        read_all(write_one(tmp_path, "a.pt", b"Not found on this server."))


def test_a_zip_of_another_method_reads_once_it_is_unpacked(tmp_path):
    path = write_one(tmp_path, "a.zip", zip_of(CONTENTS["tar"], zipfile.ZIP_BZIP2))
    message = refusal(path)
    assert "Unpack the archive" in message and 'layout="samples"' in message
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "unpacked")
    assert numbers(tmp_path / "unpacked", layout="samples") == [0, 1, 2]


def test_arrays_that_were_appended_are_called_so(tmp_path):
    assert "appended" in refusal(write_one(tmp_path, "a.npy", encode("a.npy", latents([0])) * 2))


@pytest.mark.parametrize("protocol", [1, 5])
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_pt_file_of_another_pickle_protocol_reads_with_allow_pickle(is_zip, protocol, tmp_path):
    torch.save(torch.arange(3), tmp_path / "x.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert "allow_pickle=True" in refusal(tmp_path / "x.pt")
    assert column(tmp_path / "x.pt", "x", allow_pickle=True) == [0, 1, 2]


def test_a_damaged_pt_file_is_not_offered_allow_pickle(tmp_path):
    content = encode("a.pt", latents(range(3))).replace(b"_rebuild_tensor", b"_rebuilt_tensor")
    with pytest.raises(LatentsError, match="is damaged") as caught:
        read_all(write_one(tmp_path, "a.pt", content))
    assert "allow_pickle=" not in str(caught.value)


@pytest.mark.parametrize("name", ["a.pt", "a.npy"])
def test_an_object_whose_class_is_not_installed_is_called_so(name, tmp_path, monkeypatch):
    module = types.ModuleType("their_code")
    module.Thing = type("Thing", (), {"__module__": "their_code"})
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "their_code", module)
        path = write_one(tmp_path, name, np.array([module.Thing()]) if name == "a.npy" else [module.Thing()])
    assert "Install the code that wrote it" in refusal(path, allow_pickle=True)


@pytest.mark.parametrize("format", ["npy", "pt"])
def test_reading_does_not_swap_the_warning_filters(format, tmp_path, monkeypatch):
    """That would swallow the warnings of other threads. The shape is one that no cache of headers has seen."""
    path = write_one(tmp_path, f"a.{format}", latents(range(3), (1, 37, 1)))
    monkeypatch.delattr(warnings, "catch_warnings")
    try:
        found = numbers(path, layout="stacked")
    finally:
        monkeypatch.undo()
    assert found == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.ckpt", "a.pkl", "a"])
@pytest.mark.parametrize("format", ["npz", "safetensors", "pt", "tar"])
def test_a_file_with_an_unknown_extension_gets_the_format_that_reads_it(format, name, tmp_path):
    path = write_one(tmp_path, name, encode(f"a.{format}", CONTENTS[format]))
    for given in (path, tmp_path):
        message = refusal(given)
        assert f'as the path, and set format="{format}"' in message and "pickle" not in message
    assert numbers(path, format=format) == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.packed"])
@pytest.mark.parametrize(("method", "compress"), [("xz", lzma.compress), ("bzip2", bz2.compress)])
def test_a_tar_in_another_compression_is_called_so(method, compress, name, tmp_path):
    path = write_one(tmp_path, name, compress(encode("a.tar", CONTENTS["tar"])))
    assert f"compressed with {method}" in refusal(path)


def test_zips_that_were_joined_are_called_so(tmp_path):
    assert "If archives were joined" in refusal(write_one(tmp_path, "a.zip", zip_of(CONTENTS["tar"]) * 2))


def test_a_zip_of_tables_reads_once_it_is_unpacked(tmp_path):
    path = write_one(tmp_path, "a.zip", {"a.parquet": {"x": [0, 1]}})
    assert "unpack it" in refusal(path)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "unpacked")
    assert column(tmp_path / "unpacked", "x") == [0, 1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("allow_pickle", [False, True])
def test_a_torchscript_model_is_called_so(allow_pickle, tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(str(tmp_path / "a.pt"))
    assert "TorchScript model" in refusal(tmp_path / "a.pt", allow_pickle=allow_pickle)


def test_a_dict_from_np_save_is_called_so(tmp_path):
    assert "np.savez" in refusal(write_one(tmp_path, "a.npy", np.array({"x": latents(range(3))})))


def test_labels_of_different_lengths_are_called_so(tmp_path):
    labels = '{"labels": [["0.npy", [1]], ["1.npy", [1, 2]], ["2.npy", [3]]]}'
    assert "different lengths" in refusal(write_one(tmp_path, "a.zip", CONTENTS["tar"] | {"dataset.json": labels}))
