"""Streams of tokens: nanoGPT's, llm.c's, LITPKDS, Megatron's, and flat arrays."""

import gzip
import pickle
import re
import struct

import numpy as np
import pytest

from lightning_latents import Field, LatentsError, LatentsWarning
from tests.formats.arrays_support import column, encode, refused, write, write_one
from tests.formats.indexed_support import LFS_POINTER, assert_same, fingerprint, read_all, read_shuffled

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

CODES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}
TOKENS = np.random.default_rng(0).integers(50_257, size=100)


def blocks(tokens, dtype, size=16):
    return [{"tokens": tokens[at : at + size].astype(dtype)} for at in range(0, len(tokens) - size + 1, size)]


def llmc(tokens, dtype="uint16", magic=20240520, version=1):
    return np.array([magic, version, len(tokens), *[0] * 253], "<i4").tobytes() + tokens.astype(dtype).tobytes()


def litpkds(tokens, dtype="uint16", version=1):
    return b"LITPKDS" + struct.pack("<QBQ", version, CODES[dtype], len(tokens)) + tokens.astype(dtype).tobytes()


def megatron(tokens, dtype, name="a", writer="megatron"):
    """A `.bin` and its `.idx`, with two sequences."""
    size = np.dtype(dtype).itemsize
    tables = struct.pack("<iiqq", 7, len(tokens) - 7, 0, 7 * size)
    start = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, CODES[dtype], 2)
    index = {
        "megatron": start + struct.pack("<Q", 3) + tables + struct.pack("<qqq", 0, 1, 2),
        "multimodal": start + struct.pack("<Q", 3) + tables + struct.pack("<qqqbb", 0, 1, 2, 0, 1),
        "fairseq": start + tables,
        "lazy": b"TNTIDX\0\0" + struct.pack("<QQQQQ", 1, CODES[dtype], size, 2, 2),
    }[writer]
    return {f"{name}.bin": tokens.astype(dtype).tobytes(), f"{name}.idx": index}


def with_header(kind, tokens, dtype):
    return {
        "llm.c": lambda: {"a.bin": llmc(tokens, dtype, 20240520 if dtype == "uint16" else 20240801)},
        "LITPKDS": lambda: {"a.bin": litpkds(tokens, dtype)},
        "Megatron": lambda: megatron(tokens, dtype),
        "npy": lambda: {"a.npy": tokens.astype(dtype)},
        "npy as bin": lambda: {"a.bin": encode("a.npy", tokens.astype(dtype))},
    }[kind]()


def declare(dtype):
    return {"block_size": 16, "fields": {"tokens": Field(dtype=dtype)}}


def advised_dtype(path, **options):
    with pytest.raises(LatentsError) as caught:
        read_all(path, **options)
    assert not re.search("damage|restore|truncat", str(caught.value), re.IGNORECASE)
    return re.search(r'fields={"tokens": Field\(dtype="(\w+)"\)}', str(caught.value))[1]


def test_nanogpts_folder_needs_a_split_and_a_block_size(tmp_path):
    write(tmp_path, {"train.bin": TOKENS.astype("uint16"), "val.bin": TOKENS.astype("uint16"), "meta.pkl": b"x"})
    refused(tmp_path, "different splits", block_size=16)
    refused(tmp_path / "train.bin", "Set block_size")
    refused(tmp_path / "train.bin", "block_size=101 tokens", block_size=101)
    rows = read_shuffled(tmp_path / "train.bin", block_size=16, fields={"tokens": Field(cast="int64")})
    assert_same(rows, blocks(TOKENS, "int64"))


@pytest.mark.parametrize(("dtype", "magic", "version"), [("uint16", 20240520, 1), ("uint32", 20240801, 7)])
def test_llmc_blocks_do_not_cross_files(dtype, magic, version, tmp_path):
    parts = {1: TOKENS[:40], 2: TOKENS[40:45], 10: TOKENS[45:]}
    write(tmp_path, {f"fineweb_train_{n}.bin": llmc(part, dtype, magic, version) for n, part in parts.items()})
    assert_same(read_shuffled(tmp_path, block_size=16), blocks(TOKENS[:40], dtype) + blocks(TOKENS[45:], dtype))


@pytest.mark.parametrize("dtype", ["uint32", "int32", "int64"])
def test_wider_tokens_are_not_read_as_uint16(dtype, tmp_path):
    path = write_one(tmp_path, "a.bin", TOKENS.astype(dtype))
    advised = advised_dtype(path, block_size=16)
    assert_same(read_all(path, **declare(advised)), blocks(TOKENS, advised))
    assert_same(read_all(path, block_size=16, fields={"tokens": Field(dtype=dtype)}), blocks(TOKENS, dtype))
    renamed = read_all(path, block_size=16, fields={"ids": Field("tokens", dtype=dtype)})
    assert_same(renamed[1], {"ids": TOKENS[16:32].astype(dtype)})


def test_a_small_vocabulary_is_not_taken_for_wider_tokens(tmp_path):
    assert column(write_one(tmp_path, "a.bin", (TOKENS % 4).astype("uint16")), "tokens", block_size=100) == [
        (TOKENS % 4).tolist()
    ]


@pytest.mark.parametrize("name", ["a.npy", "a.pt", "a.npz", "a.safetensors"])
def test_a_flat_array_is_a_stream_too(name, tmp_path):
    path = write_one(tmp_path, name, TOKENS if name in ("a.npy", "a.pt") else {"ids": TOKENS})
    assert_same(read_all(path, block_size=16), blocks(TOKENS, "int64"))


def test_another_block_size_is_other_data(tmp_path):
    path = write_one(tmp_path, "a.bin", TOKENS.astype("uint16"))
    assert len(read_all(path, block_size=40)) == len(read_all(path, block_size=41))
    assert fingerprint(path, block_size=40) != fingerprint(path, block_size=41)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.bin": bytes(33)}, "33 bytes, which do not divide"),
        ({"a.bin": llmc(TOKENS)[:-2]}, "100 uint16 tokens need 1,224.*truncated"),
        ({"a.bin": llmc(TOKENS) * 2}, "need 1,224.*joined"),
        ({"a.bin": litpkds(TOKENS)[:-2]}, "need 224.*truncated"),
        ({"a.bin": litpkds(TOKENS)[:20]}, "within its LITPKDS header"),
        ({"a.bin": litpkds(TOKENS) * 2}, "need 224.*joined"),
        ({"a.bin": litpkds(TOKENS, version=2)}, "version 2"),
        ({"a.bin": litpkds(TOKENS, "float32")}, "not tokens"),
        (megatron(TOKENS, "float32"), "not tokens"),
        (megatron(TOKENS, "int32") | {"a.bin": TOKENS[:50].astype("int32")}, r"by .*a\.idx its 100 int32.*truncated"),
        (megatron(TOKENS, "uint16") | {"a.bin": TOKENS.astype("int32")}, r"by .*a\.idx its 100 uint16 tokens need 200"),
        (megatron(TOKENS, "uint16") | megatron(TOKENS, "int32", "b"), "int32 in .*b.bin, but uint16"),
        ({"a.bin": gzip.compress(TOKENS.tobytes())}, "compressed with gzip"),
        ({"a.bin": pickle.dumps(TOKENS)}, "is a pickle"),
        ({"a.bin": pickle.dumps(TOKENS.tolist(), 2)}, "is a pickle"),
        ({"a.bin": encode("a.pt", TOKENS)}, 'format="pt"'),
        ({"a.bin": llmc(TOKENS, magic=20240326)}, "not tokens"),
        ({"a.bin": encode("a.npy", TOKENS.reshape(2, -1))}, 'format="npy"'),
        ({"a.npy": np.zeros(99)}, "whole numbers"),
        ({"1.bin": llmc(TOKENS), "2.bin": llmc(TOKENS, "uint32", 20240801, 7)}, "uint32 in .*2.bin, but uint16"),
    ],
)
def test_what_is_no_stream_of_tokens_is_refused(files, message, tmp_path):
    refused(write(tmp_path, files), message, block_size=16)


@pytest.mark.parametrize("format", ["pt", "npz", "safetensors"])
def test_another_format_named_bin_gets_the_format_that_reads_it(format, tmp_path):
    path = write_one(tmp_path, "a.bin", encode(f"a.{format}", {"tokens": TOKENS}))
    refused(path, f'format="{format}"', block_size=16)
    assert_same(read_all(path, format=format, block_size=16), blocks(TOKENS, "int64"))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "int64"])
@pytest.mark.parametrize("kind", ["LITPKDS", "Megatron", "npy as bin"])
def test_a_header_or_an_index_gives_the_dtype_and_the_start(kind, dtype, tmp_path):
    write(tmp_path, with_header(kind, TOKENS, dtype))
    for path in (tmp_path, tmp_path / "a.bin", tmp_path / "*.bin"):
        assert_same(read_all(path, block_size=16), blocks(TOKENS, dtype))
    assert_same(read_all(tmp_path, **declare(dtype)), blocks(TOKENS, dtype))


@pytest.mark.parametrize("writer", ["multimodal", "fairseq", "lazy"])
def test_the_other_kinds_of_index_give_the_dtype(writer, tmp_path):
    write(tmp_path, megatron(TOKENS, "uint8", writer=writer))
    assert_same(read_all(tmp_path, block_size=16), blocks(TOKENS, "uint8"))


@pytest.mark.parametrize("declared", ["uint8", "int16", "float16", "uint32", "int64"])
@pytest.mark.parametrize("kind", ["llm.c", "LITPKDS", "Megatron", "npy"])
def test_a_declared_dtype_must_agree_with_the_header(kind, declared, tmp_path):
    write(tmp_path, with_header(kind, TOKENS, "uint16"))
    refused(tmp_path, f"holds uint16 tokens.*{declared} is declared.*cast=", **declare(declared))
    assert_same(read_all(tmp_path, block_size=16, fields={"tokens": Field(cast="int64")}), blocks(TOKENS, "int64"))


def test_a_declared_sign_that_changes_no_token_is_kept(tmp_path):
    wide = write(tmp_path / "wide", megatron(TOKENS, "int32"))
    assert_same(read_all(wide, **declare("uint32")), blocks(TOKENS, "uint32"))
    small = write(tmp_path / "small", megatron(TOKENS % 32_000, "uint16"))
    with pytest.warns(LatentsWarning, match="above 32,767 is negative"):
        assert_same(read_all(small, **declare("int16")), blocks(TOKENS % 32_000, "int16"))


def test_an_index_does_not_change_the_fingerprint(tmp_path):
    write(tmp_path, megatron(TOKENS, "uint16") | {"alone.bin": TOKENS.astype("uint16")})
    assert fingerprint(tmp_path / "a.bin", block_size=16) == fingerprint(tmp_path / "alone.bin", block_size=16)


@pytest.mark.parametrize("kind", ["llm.c", "LITPKDS", "Megatron"])
def test_zeros_after_the_counted_tokens_are_not_tokens(kind, tmp_path):
    files = with_header(kind, TOKENS, "uint16")
    files["a.bin"] += bytes(101)
    assert_same(read_all(write(tmp_path, files), block_size=16), blocks(TOKENS, "uint16"))


def test_the_filler_of_litpkds_files_is_named_with_the_rows_to_exclude(tmp_path):
    filled = np.append(TOKENS[:20], [2] * 44)
    parts = {"a_0": TOKENS[:64], "a_1": filled, "b_0": filled}
    files = [write_one(tmp_path, f"{name}.bin", litpkds(part)) for name, part in parts.items()]
    with pytest.warns(LatentsWarning, match=re.escape("exclude=[*range(6, 8), *range(10, 12)]")) as caught:
        assert len(read_all(files, block_size=16)) == 12
    assert len(caught) == 1
    expected = blocks(TOKENS[:64], "uint16") + blocks(filled[:32], "uint16") * 2
    assert_same(read_all(files, block_size=16, exclude=[*range(6, 8), *range(10, 12)]), expected)
    assert len(read_all(files, block_size=16, exclude=[])) == 12


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_an_llmc_header_with_another_magic_number_is_not_read_as_tokens(dtype, tmp_path):
    header = np.array([123_456_789, 1, 64, *[0] * 253], "<i4")
    path = write_one(tmp_path, "a.bin", header.tobytes() + TOKENS[:64].astype(dtype).tobytes())
    assert_same(read_all(path, block_size=16), blocks(TOKENS[:64], dtype))


def test_another_programs_index_is_passed_over(tmp_path):
    write(tmp_path, {"a.bin": TOKENS.astype("uint16"), "a.idx": np.arange(9).tobytes()})
    assert_same(read_all(tmp_path, block_size=16), blocks(TOKENS, "uint16"))


@pytest.mark.parametrize("index", [b"", b"MMIDIDX\0\0\1", b"MMIDIDX\0\0\2" + bytes(40), LFS_POINTER])
def test_an_index_that_cannot_be_read_gets_a_warning_until_the_dtype_is_declared(index, tmp_path):
    write(tmp_path, {"a.bin": TOKENS.astype("uint16"), "a.idx": index})
    with pytest.warns(LatentsWarning, match=r"read as uint16.*a\.idx"):
        assert_same(read_all(tmp_path, block_size=16), blocks(TOKENS, "uint16"))
    assert_same(read_all(tmp_path, **declare("uint16")), blocks(TOKENS, "uint16"))


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_a_shard_that_lost_its_index_is_not_read_as_uint16(dtype, tmp_path):
    write(tmp_path, megatron(TOKENS, dtype, "part_0") | {"part_1.bin": TOKENS.astype(dtype)})
    advised = advised_dtype(tmp_path, block_size=16)
    assert_same(read_all(tmp_path, **declare(advised)), blocks(TOKENS.astype(dtype), advised) * 2)


def test_bytes_of_text_get_a_warning(tmp_path):
    text = np.frombuffer(b"To be, or not to be\n" * 20, np.uint8)
    path = write_one(tmp_path, "a.bin", text)
    with pytest.warns(LatentsWarning, match="would be uint8"):
        assert len(read_all(path, block_size=16)) == 12
    assert_same(read_all(path, **declare("uint8")), blocks(text, "uint8"))


@pytest.mark.parametrize("block_size", [16, None])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_tokens_named_npy_with_no_header_get_the_settings_that_read_them(dtype, block_size, tmp_path):
    write(tmp_path, {f"part-{n}.npy": TOKENS.astype(dtype).tobytes() for n in range(2)} | {"part-0.csv.gz": b"x"})
    for path in (tmp_path, tmp_path / "part-0.npy"):
        refused(path, r'"\*\.npy".*format="tokens", block_size', block_size=block_size)
        assert advised_dtype(path, block_size=block_size) == dtype
    assert_same(read_all(tmp_path / "*.npy", format="tokens", **declare(dtype)), blocks(TOKENS, dtype) * 2)


@pytest.mark.parametrize("copy_to_cache", [False, True])
def test_an_index_beside_the_target_of_a_link_gives_the_dtype(copy_to_cache, tmp_path):
    write(tmp_path / "real", megatron(TOKENS, "uint8"))
    (tmp_path / "latest.bin").symlink_to("real/a.bin")
    (tmp_path / "train.bin").symlink_to("latest.bin")
    assert_same(read_all(tmp_path / "train.bin", block_size=16, copy_to_cache=copy_to_cache), blocks(TOKENS, "uint8"))


@pytest.mark.parametrize(
    ("stored", "declared"), [("uint32", "uint16"), ("int64", "int32"), ("uint16", "uint32"), ("uint32", "int64")]
)
def test_a_declared_dtype_that_the_tokens_speak_against_is_read_with_a_warning(stored, declared, tmp_path):
    path = write_one(tmp_path, "a.bin", TOKENS.astype(stored))
    with pytest.warns(LatentsWarning, match=f'as declared, but.*dtype="{stored}"'):
        assert_same(read_all(path, **declare(declared)), blocks(TOKENS.astype(stored).view(declared), declared))
    assert_same(read_all(path, **declare(stored)), blocks(TOKENS, stored))


def test_tokens_that_start_and_end_like_a_pickle_are_tokens(tmp_path):
    tokens = np.array([0x0480, *TOKENS[:14], 0x2E00])
    assert_same(
        read_all(write_one(tmp_path, "a.bin", tokens.astype("uint16")), block_size=16), blocks(tokens, "uint16")
    )
