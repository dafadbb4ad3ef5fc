"""Write random schemas with LitData's own writer, and compare with its own reader."""

import json

import numpy as np
import pytest
import torch
from litdata.streaming.item_loader import TokensLoader

from tests.formats.indexed_support import (
    assert_same,
    pick,
    random_array,
    random_text,
    read_all,
    read_shuffled,
    read_with_litdata,
    snapshot,
    write_litdata,
)

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")

TORCH_DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
NUMPY_DTYPES = [*TORCH_DTYPES, "uint32", "uint64"]
PACKINGS = [
    {},
    {"compression": "zstd"},
    {"compression": "zstd:5", "compression_batch_size": 2},
    {"compression": "zstd", "compression_level": "sample"},
    {"compression": "zstd", "compression_level": "chunk"},
    {"compression": "zstd:3", "compression_level": "chunk"},
]
SCALARS = [
    lambda rng: int(rng.integers(-(2**63), 2**63)),
    lambda rng: float(rng.normal()),
    lambda rng: bool(rng.integers(2)),
    lambda rng: rng.bytes(rng.integers(40)),
    lambda rng: f"text {random_text(rng)}",
]
LISTS = [
    lambda rng: rng.integers(-(2**63), 2**63, rng.integers(4)).tolist(),
    lambda rng: rng.normal(size=rng.integers(4)).tolist(),
    lambda rng: (rng.random(rng.integers(4)) < 0.5).tolist(),
    lambda rng: [random_text(rng) for _ in range(rng.integers(4))],
    lambda rng: rng.integers(9, size=(rng.integers(3), 2)).tolist(),
    lambda rng: [{"n": n, "x": n / 3, "s": "é", "b": n > 0, "none": None} for n in range(rng.integers(3))],
]


def array_leaf(rng):
    is_torch = rng.random() < 0.6
    dtype, rank = pick(rng, TORCH_DTYPES if is_torch else NUMPY_DTYPES), int(rng.integers(not is_torch, 5))
    shape = rng.integers(1, 4, rank).tolist() if rng.random() < 0.5 else None

    def draw(rng):
        array = random_array(rng, dtype, rng.integers(4, size=rank).tolist() if shape is None else shape)
        return torch.from_numpy(array) if is_torch else array

    return draw


def random_tree(rng, with_arrays, depth=0, in_dicts=True):
    """Dicts and tuples whose leaves are functions that draw a value. Only under dicts is a list one leaf."""
    if depth and (depth == 3 or rng.random() < 0.75):
        is_array = with_arrays and rng.random() < 0.6
        return array_leaf(rng) if is_array else pick(rng, SCALARS + LISTS if in_dicts else SCALARS)
    if with_arrays and rng.random() < 0.3:
        return tuple(random_tree(rng, True, depth + 1, False) for _ in range(rng.integers(1, 4)))
    keys = rng.permutation(["z", "a", "é x", "B", "7"])[: rng.integers(1, 5)].tolist()
    return {key: random_tree(rng, with_arrays, depth + 1, in_dicts) for key in keys}


def draw_sample(tree, rng):
    if isinstance(tree, dict):
        return {key: draw_sample(child, rng) for key, child in tree.items()}
    return tuple(draw_sample(child, rng) for child in tree) if isinstance(tree, tuple) else tree(rng)


def dotted(sample, prefix=""):
    if not isinstance(sample, dict | tuple):
        return {prefix[:-1]: sample}
    children = sample.items() if isinstance(sample, dict) else enumerate(sample)
    return {name: leaf for key, child in children for name, leaf in dotted(child, f"{prefix}{key}.").items()}


def with_lists(rows, like):
    """Turn tensors back into lists where lists were written, since an empty list has no dtype to compare."""
    return [
        {
            name: value.tolist() if torch.is_tensor(value) and isinstance(other[name], list) else value
            for name, value in row.items()
        }
        for row, other in zip(rows, like, strict=True)
    ]


@pytest.mark.parametrize("seed", range(72))
def test_a_random_schema_reads_as_litdata_reads_it(seed, tmp_path):
    rng = np.random.default_rng(seed)
    # Without arrays, the writer chooses Arrow chunks.
    tree, packing = random_tree(rng, with_arrays=seed // 6 % 3 > 0), PACKINGS[seed % 6]
    samples = [draw_sample(tree, rng) for _ in range(rng.integers(1, 20))]
    folder = write_litdata(tmp_path / "data", samples, int(rng.integers(1, 12)), **packing)
    before, written = snapshot(folder), [dotted(sample) for sample in samples]

    rows = with_lists(read_shuffled(folder), written)
    assert_same(rows, written)
    assert snapshot(folder) == before
    # Where its writer gives up on Arrow it can leave plain chunks under a framed index, which its reader refuses.
    is_framed = json.loads((folder / "index.json").read_text())["config"]["compression_level"] == "batch"
    if not is_framed or all(path.read_bytes().startswith(b"LDFZ") for path in folder.glob("*.bin")):
        assert_same(rows, [dotted(sample) for sample in read_with_litdata(folder)])


@pytest.mark.parametrize("seed", range(16))
def test_token_blocks_equal_those_of_tokens_loader(seed, tmp_path):
    rng = np.random.default_rng(seed)
    dtype, block_size = pick(rng, ["uint8", "int16", "uint16", "int32", "int64"]), int(rng.integers(1, 18))
    lengths = [20, *rng.integers(1, 30, rng.integers(20))]
    documents = [random_array(rng, dtype, (length,)) for length in lengths]
    packing = {"compression": "zstd", "compression_level": "chunk"} if seed % 4 > 1 else {}
    documents = list(map(torch.from_numpy, documents)) if seed % 2 else documents
    folder = write_litdata(
        tmp_path / "data", documents, int(rng.integers(30, 90)), item_loader=TokensLoader(), **packing
    )

    expected = read_with_litdata(folder, item_loader=TokensLoader(block_size))
    assert expected
    assert_same(read_shuffled(folder, block_size=block_size), [{"tokens": block} for block in expected])


def test_a_chunk_whose_first_document_is_empty_keeps_its_tokens(tmp_path):
    documents = [np.arange(0, dtype=np.int32), np.arange(8, dtype=np.int32)]
    folder = write_litdata(tmp_path / "data", documents, 100, item_loader=TokensLoader())
    assert json.loads((folder / "index.json").read_text())["chunks"][0]["dim"] is None
    assert [row["tokens"].tolist() for row in read_all(folder, block_size=4)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
