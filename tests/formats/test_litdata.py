"""LitData beyond the fixtures: Arrow chunks, media, pickles, names and older indexes."""

import io
import json
import struct
from collections import OrderedDict
from importlib.util import find_spec

import litdata
import numpy as np
import pytest
import torch
from litdata.streaming.item_loader import TokensLoader
from litdata.streaming.serializers import Serializer
from PIL import Image

from lightning_latents import Field, LatentDataset, LatentsError, Source
from tests.formats.indexed_support import (
    FIXTURES,
    assert_same,
    copy_fixture,
    edit_index,
    fingerprint,
    patch,
    read_all,
    read_shuffled,
    read_with_litdata,
    write_litdata,
)

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable", "ignore:The image decoding")


def is_arrow(folder):
    return [path.read_bytes().endswith(b"LDARW01\0") for path in sorted(folder.glob("*.bin"))]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_the_fixtures_hold_both_header_byte_orders():
    for name, order in [("litdata_dict", ">"), ("litdata_dict_v0_2_17", "<")]:
        assert struct.pack(f"{order}5I", 9, 3, 4, 4, 4) in (FIXTURES / name / "chunk-0-0.bin").read_bytes()


def test_parts_from_an_old_and_a_new_release_read_as_one(tmp_path):
    for name in ("litdata_dict", "litdata_dict_v0_2_17", "litdata_zstd", "litdata_zstd_chunk"):
        copy_fixture(name, tmp_path)
    assert_same(read_shuffled(tmp_path, batch_size=50), read_all(FIXTURES / "litdata_dict") * 4)


def test_parts_with_other_fields_are_refused(tmp_path):
    for name in ("litdata_dict", "litdata_varlen"):
        copy_fixture(name, tmp_path)
    with pytest.raises(LatentsError, match=r"litdata_varlen/index.json has the fields 'text: tensor'.*separate"):
        LatentDataset(tmp_path)


def test_a_chunk_that_litdata_inflated_is_read_where_it_lies(tmp_path):
    read_with_litdata(copy_fixture("litdata_zstd_chunk", tmp_path))
    folder = tmp_path / "litdata_zstd_chunk-copy"
    assert len(list(folder.glob("chunk-0-?.bin"))) == 3
    assert_same(read_all(folder, cache_dir=tmp_path / "cache"), read_all(FIXTURES / "litdata_dict"))
    assert not (tmp_path / "cache" / "shards").exists()
    assert fingerprint(folder) == fingerprint(FIXTURES / "litdata_zstd_chunk")


@pytest.mark.parametrize("store", [np.ndarray.tobytes, np.ndarray.tolist])
def test_latents_in_arrow_chunks_are_not_copied_to_the_cache(store, tmp_path):
    latents = np.random.default_rng(0).normal(size=(601, 256))
    samples = [{"id": f"row {i}", "nested": {"latent": store(latent)}} for i, latent in enumerate(latents)]
    folder = write_litdata(tmp_path / "data", samples, 300)  # two record batches a chunk
    assert is_arrow(folder) == [True] * 3

    fields = {"id": "id", "latent": Field("nested.latent", dtype="float64")}
    rows = read_shuffled(folder, 64, fields=fields, cache_dir=tmp_path / "cache")
    assert_same(rows, [{"id": f"row {i}", "latent": latent} for i, latent in enumerate(latents)])
    assert size_of(tmp_path / "cache") < size_of(folder) / 30


def test_compressed_arrow_chunks_are_inflated(tmp_path):
    samples = [{"text": "long " * 50, "blob": bytes([i]), "ids": [i] * i} for i in range(9)]
    folder = write_litdata(tmp_path / "data", samples, compression="zstd")
    assert json.loads((folder / "index.json").read_text())["config"]["ipc_compression"] == "zstd"
    expected = [sample | {"ids": np.array(sample["ids"], np.int64)} for sample in samples]
    assert_same(read_shuffled(folder), expected)
    edit_index(folder, lambda index: index["config"].update(ipc_compression=None))
    assert_same(read_shuffled(folder), expected)


def test_arrow_and_plain_chunks_mix_in_one_batch(tmp_path):
    # A list of two kinds of value turns the writer from Arrow to plain chunks.
    samples = [{"blob": bytes([i]) * i, "ids": [i, i], "tags": ["a", 1] if i > 5 else ["a"]} for i in range(12)]
    folder = write_litdata(tmp_path / "data", samples)
    assert is_arrow(folder) == [True, False, False]
    assert_same(read_shuffled(folder), [sample | {"ids": np.array(sample["ids"])} for sample in samples])


def test_none_in_an_arrow_chunk_is_an_empty_field_and_never_a_zero(tmp_path):
    samples = [{"blob": b"a", "text": "a", "n": 1, "ids": [1]}, *[{"blob": None, "n": None}] * 7]
    folder = write_litdata(tmp_path / "data", samples)
    assert is_arrow(folder) == [True, True]
    assert read_all(folder, fields=["blob", "text", "ids"])[1:] == [{"blob": b"", "text": "", "ids": None}] * 7
    with pytest.raises(LatentsError, match=r"'n' of row 1 .* has 0 bytes.*size\(n\) > 0"):
        read_all(folder)
    assert len(read_all(folder, where="size(n) > 0")) == 1


def test_a_plain_chunk_may_end_in_the_arrow_magic(tmp_path):
    rows = read_all(write_litdata(tmp_path / "data", [(b"LDARW01\0",)] * 2))
    assert rows == [{"0": b"LDARW01\0"}] * 2


def test_json_values_of_every_tag(tmp_path):
    values = [["a"], [1], [1.5], [True], [], [{"a": None, "b": "é"}], [1, "a"], [{"a": [1]}], [10**30]]
    values += [{"a": None, "b": {"c": 1, "d": 0.5, "e": True, "f": "é"}}, {1: 2}, "text"]
    folder = write_litdata(tmp_path / "data", [{"x": torch.zeros(1), "value": value} for value in values])
    assert_same(read_all(folder), read_with_litdata(folder))
    assert read_all(folder)[-3]["value"] == values[-3]


def test_leaves_are_named_by_their_paths(tmp_path):
    sample = {"a.b": torch.tensor(0), "a": OrderedDict(b=torch.tensor(1)), "5": (torch.tensor(2), [torch.tensor(3)])}
    assert read_all(write_litdata(tmp_path / "data", [sample])) == [{"a.b": 0, "a.b_": 1, "5.0": 2, "5.1.0": 3}]


def test_a_lone_value_takes_the_folders_name(tmp_path):
    folder = write_litdata(tmp_path / "embeddings", [torch.arange(3)])
    for path in (folder, f"{folder}/", folder / "index.json"):
        assert_same(read_all(path), [{"embeddings": torch.arange(3)}])


def test_pickled_leaves_need_allow_pickle(tmp_path):
    assert list(LatentDataset(FIXTURES / "litdata_pickle").schema) == ["latent"]
    with pytest.raises(LatentsError, match=r"'label' .* is pickled.*allow_pickle=True"):
        LatentDataset(Source(FIXTURES / "litdata_pickle", fields=["label"]))

    folder = write_litdata(tmp_path / "data", [{"graph": litdata.Graph(x=torch.ones(2, 2))}])
    with pytest.raises(LatentsError, match="allow_pickle=True"):
        LatentDataset(folder)
    assert read_all(folder, allow_pickle=True)[0]["graph"].x.tolist() == [[1, 1], [1, 1]]


def pixels(i):
    return np.random.default_rng(i).integers(256, size=(8, 6 + i % 2, 3), dtype=np.uint8)


def image_file(i, format):
    Image.fromarray(pixels(i)).save(stream := io.BytesIO(), format)
    return stream.getvalue()


MEDIA = {
    "pil": lambda i: Image.fromarray(pixels(i)),
    "jpeg": lambda i: litdata.Jpeg(bytes=image_file(i, "JPEG")),
    "jpeg_array": lambda i: litdata.JpegArray([image_file(i, "JPEG"), image_file(i + 1, "JPEG")]),
    "image:png": lambda i: litdata.Image(array=pixels(i)),
    "text": lambda i: litdata.Text(text=f"é {i}"),
    "file": lambda i: litdata.File(bytes=bytes([i])),
}


@pytest.mark.parametrize("serializer", MEDIA)
def test_media_leaves_equal_litdatas(serializer, tmp_path):
    folder = write_litdata(tmp_path / "data", [{"media": MEDIA[serializer](i), "i": i} for i in range(5)])
    assert json.loads((folder / "index.json").read_text())["config"]["data_format"] == [serializer, "int"]
    assert_same(read_shuffled(folder), read_with_litdata(folder))


def test_tiff_leaves_under_both_of_their_names(tmp_path):
    folder = write_litdata(tmp_path / "data", [{"media": litdata.Tiff(array=pixels(i))} for i in range(2)])
    assert_same(read_all(folder), [{"media": pixels(i)} for i in range(2)])
    edit_index(folder, lambda index: index["config"].update(data_format=["tifffile"]))
    assert_same(read_all(folder), [{"media": pixels(i)} for i in range(2)])


@pytest.mark.parametrize("wrap", [lambda data: litdata.Jpeg(bytes=data), lambda data: litdata.JpegArray([data])])
def test_an_image_that_claims_gigabytes_is_refused(wrap, tmp_path):
    folder = write_litdata(tmp_path / "data", [{"media": wrap(image_file(0, "JPEG"))}])
    chunk = folder / "chunk-0-0.bin"
    patch(chunk, chunk.read_bytes().index(b"\xff\xc0") + 5, struct.pack(">HH", 20_000, 20_000))
    with pytest.raises(LatentsError, match=r"'media' of row 0 .*400000000 pixels"):
        read_all(folder)


@pytest.mark.skipif(find_spec("pdfplumber") is not None, reason="shows what happens without pdfplumber")
def test_media_without_its_package_names_it_and_can_be_left_out(tmp_path):
    folder = write_litdata(tmp_path / "data", [{"paper": litdata.Pdf(bytes=b"%PDF-1.4"), "i": 7}])
    with pytest.raises(LatentsError, match=r"'paper'.*pip install pdfplumber.*fields="):
        read_all(folder)
    assert read_all(folder, fields=["i"]) == [{"i": 7}]


class Halves(Serializer):
    def serialize(self, item):
        return np.float16([item.real, item.imag]).tobytes(), None

    def deserialize(self, data):
        raise NotImplementedError

    def can_serialize(self, item):
        return isinstance(item, complex)


def test_what_a_users_serializer_wrote_is_bytes(tmp_path):
    folder = write_litdata(tmp_path / "data", [{"x": 1 + 2j}], serializers={"halves": Halves()})
    assert read_all(folder, fields={"x": Field(dtype="float16")})[0]["x"].tolist() == [1, 2]
    assert read_all(folder, fields=["x"])[0]["x"] == np.float16([1, 2]).tobytes()


@pytest.mark.parametrize("serializer", ["INT", " int", "no_header_tensor:99"])
def test_an_unknown_serializer_is_refused_unless_the_field_is_named(tmp_path, serializer):
    folder = write_litdata(tmp_path / "data", [{"x": torch.ones(2), "label": 3}])
    edit_index(folder, lambda index: index["config"]["data_format"].__setitem__(1, serializer))
    with pytest.raises(LatentsError, match=f"'label' .* by the serializer '{serializer}'"):
        read_all(folder)
    assert read_all(folder, fields=["x"])[0]["x"].tolist() == [1, 1]


@pytest.mark.parametrize("others", ["shard_{}.npy", "cat/{}.npy"])
def test_a_copy_in_a_sub_folder_does_not_hide_other_data(tmp_path, others):
    root = tmp_path / "data"
    (root / "cat").mkdir(parents=True)
    write_litdata(root / "packed", [{"x": torch.ones(2)}])
    np.save(root / "mean.npy", np.ones(2))
    assert len(read_all(root)) == 1
    for number in range(2):
        np.save(root / others.format(number), np.ones((4, 2)))
    with pytest.raises(LatentsError, match="a dataset in 'packed', and other data"):
        read_all(root)
    assert len(read_all(root / "*/index.json")) == 1


def test_a_row_of_another_dtype_is_an_error(tmp_path):
    folder = write_litdata(tmp_path / "data", [{"x": torch.ones(2, 2)}, {"x": torch.ones(2, 2, dtype=torch.int32)}])
    with pytest.raises(LatentsError, match=r"'x' of row 1 .* holds int32, but the field is float32"):
        read_all(folder)


def test_token_documents_of_another_width_are_an_error(tmp_path):
    documents = [np.arange(4, dtype=np.int32), np.arange(4, dtype=np.int64)]
    with pytest.raises(LatentsError, match="8 tokens of int32"):
        read_all(write_litdata(tmp_path / "data", documents, 100, item_loader=TokensLoader()), block_size=4)


@pytest.mark.parametrize(
    ("name", "block_size", "message"),
    [
        ("litdata_tokens", None, "Set block_size"),
        ("litdata_tokens_v0_2_17", None, "Set block_size"),
        ("litdata_tokens", 248, "block_size is 248, but the largest chunk .* has 247 tokens"),
        ("litdata_dict", 16, "needs a flat list"),
    ],
)
def test_block_size_must_fit_the_data(name, block_size, message):
    with pytest.raises(LatentsError, match=message):
        LatentDataset(Source(FIXTURES / name, block_size=block_size))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"encryption": {"algorithm": "fernet"}}, "encrypted"),
        ({"item_loader": "ParquetLoader"}, r"'\*.parquet'"),
        ({"item_loader": "TemporalArrayLoader"}, "'TemporalArrayLoader'"),
        ({"compression": "lz4"}, "'lz4', but only zstd"),
    ],
)
def test_other_layouts_are_refused_by_name(config, message, tmp_path):
    folder = copy_fixture("litdata_dict", tmp_path)
    edit_index(folder, lambda index: index["config"].update(config))
    with pytest.raises(LatentsError, match=message):
        LatentDataset(folder)
