"""Documents of tokens, as rows and within blocks: Megatron's, datatrove's, OLMo's, and columns of lists."""

import gzip
import json
import pickle
import struct
import time
from contextlib import suppress

import numpy as np
import pytest
import torch

from lightning_latents import (
    Field,
    LatentDataModule,
    LatentDataset,
    LatentLoader,
    LatentsError,
    LatentsWarning,
    LatentWriter,
    Source,
)
from lightning_latents.cli import main
from lightning_latents.formats.tokens import borders
from tests.dataset.training import data_module
from tests.formats.arrays_support import refused, write
from tests.formats.documents_support import (
    END,
    blocks_in,
    blocks_of,
    datatrove_files,
    documents_of,
    dolma_files,
    megatron_files,
    stream_of,
)
from tests.formats.indexed_support import FIXTURES, fingerprint, write_mds
from tests.formats.test_array_corruption import TRIALS, corrupt
from tests.formats.test_tokens import TOKENS, megatron

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

# The second shard has no whole block.
SHARDS = [documents_of([0, 3, 1, 0, 0, 20, 8, 2, 0], 0), documents_of([2], 1), documents_of([8, 8, 1, 1, 9], 2)]
DOCUMENTS = [document for shard in SHARDS for document in shard]
WRITERS = {
    "megatron": (megatron_files, {"format": "megatron"}),
    "sentences": (lambda documents, stem: megatron_files(documents, stem, "int32", sentence=3), {}),
    "datatrove": (datatrove_files, {}),
    "dolma": (dolma_files, {"format": "tokens"}),
    "parquet": (lambda documents, stem: {f"{stem}.parquet": {"tokens": documents}}, {}),
    "arrow": (lambda documents, stem: {f"{stem}.arrow": {"tokens": documents}}, {}),
}
STREAMS = list(WRITERS)[:4]


def written(folder, kind, shards=SHARDS, **options):
    writer, needed = WRITERS[kind]
    for number, documents in enumerate(shards):
        write(folder, writer(documents, f"part-{number}"))
    return Source(folder, **needed, **options)


def rows_of(source):
    return [row["tokens"].tolist() for row in LatentDataset(source).__getitems__(range(len(LatentDataset(source))))]


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("piece", [2, 2**20])
def test_without_a_block_size_a_row_is_a_document(kind, piece, tmp_path, monkeypatch):
    monkeypatch.setattr(borders, "PIECE_NUMBERS", piece)
    assert rows_of(written(tmp_path, kind)) == DOCUMENTS
    assert rows_of(written(tmp_path, kind, documents=END)) == list(filter(None, DOCUMENTS))


@pytest.mark.parametrize("writer", ["megatron", "multimodal", "fairseq"])
def test_each_kind_of_idx_gives_its_documents(writer, tmp_path):
    path = write(tmp_path, megatron(TOKENS, "int32", writer=writer))
    assert rows_of(path) == [TOKENS[:7].tolist(), TOKENS[7:].tolist()]


def test_an_id_cuts_a_flat_array_and_keeps_its_unfinished_end(tmp_path):
    path = write(tmp_path, {"a.npy": np.array([5, 1, 1, 6, 7])})
    assert rows_of(Source(path, documents=1)) == [[5, 1], [1], [6, 7]]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("documents", [True, END])
def test_blocks_start_at_each_stride_and_know_their_documents(kind, documents, tmp_path):
    for stride in [None, 3, 11]:
        dataset = LatentDataset(written(tmp_path, kind, block_size=8, stride=stride, documents=documents))
        assert blocks_in(pickle.loads(pickle.dumps(dataset))[:]) == blocks_of(SHARDS, 8, stride)


def test_a_batch_has_the_four_fields_of_a_pack(tmp_path):
    dataset = LatentDataset(written(tmp_path, "megatron", [documents_of([3, 0, 4, 1])], block_size=4, documents=True))
    for batch in [dataset[:], next(iter(LatentLoader(dataset, batch_size=2, shuffle=False)))]:
        assert batch.keys() == dataset.schema.keys()
        assert batch["segment_ids"].tolist() == [[1, 1, 1, 2], [3, 3, 3, 4]]
        assert batch["position_ids"].tolist() == [[0, 1, 2, 0], [0, 1, 2, 0]]
        assert (batch["cu_seqlens"].tolist(), batch["cu_seqlens"].dtype) == ([0, 3, 4, 7, 8], torch.int32)
        assert (batch["max_seqlen"], type(batch["max_seqlen"])) == (3, int)
    assert dataset[1].keys() == {"tokens", "position_ids"}


def inputs_and_targets(row):
    return {"inputs": row["tokens"][:-1], "targets": row["tokens"][1:], "position_ids": row["position_ids"][:-1]}


@pytest.mark.parametrize("workers", [0, 1])
def test_the_borders_follow_a_transform_that_cuts_the_positions(workers, tmp_path):
    source = written(tmp_path, "megatron", [documents_of([3, 4, 2])], block_size=5, stride=4, documents=True)
    options = {"transform": inputs_and_targets, "num_workers": workers, "shuffle": False}
    (batch,) = LatentLoader(LatentDataset(source), batch_size=2, **options)
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2], [3, 3, 3, 4]]
    assert (batch["cu_seqlens"].tolist(), batch["max_seqlen"]) == ([0, 3, 4, 7, 8], 3)


def test_a_mixture_through_a_small_cache_resumes_with_its_borders(tmp_path):
    options = {"block_size": 8, "documents": True, "fields": {"tokens": Field(cast="int64")}}
    cached = {"copy_to_cache": True, "cache_limit": 10**6}
    sources = [written(tmp_path / kind, kind, **options, **cached) for kind in ("dolma", "parquet")]
    loader = LatentLoader(LatentDataset(sources), batch_size=2)
    batches = iter(loader)
    first = blocks_in(next(batches))
    resumed = LatentLoader(LatentDataset(sources), batch_size=2, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    rest = [block for batch in batches for block in blocks_in(batch)]
    assert [block for batch in resumed for block in blocks_in(batch)] == rest
    assert sorted(first + rest) == sorted(2 * blocks_of(SHARDS, 8))


@pytest.mark.parametrize("kind", ["megatron", "parquet"])
def test_another_stride_is_other_data_and_borders_are_not(kind, tmp_path):
    path = written(tmp_path, kind, SHARDS[:1]).path
    same = [{}, {"stride": 16}, {"documents": True}]
    assert len({fingerprint(path, block_size=16, **options) for options in same}) == 1
    assert {len(LatentDataset(Source(path, block_size=16, stride=stride))) for stride in [16, 17]} == {2}
    assert fingerprint(path, block_size=16, stride=17) != fingerprint(path, block_size=16)


def test_litdatas_tokens_take_a_stride_and_an_id():
    path = FIXTURES / "litdata_tokens"
    plain = LatentDataset(Source(path, block_size=16))[:2]["tokens"].flatten().tolist()
    row = LatentDataset(Source(path, block_size=4, stride=3, documents=plain[4]))[1]
    assert (row["tokens"].tolist(), row["position_ids"].tolist()) == (plain[3:7], [0, 1, 0, 1])
    refused(path, "Set documents to the id", block_size=4, documents=True)


def test_all_lists_of_a_table_are_cut_alike(tmp_path):
    documents = SHARDS[0]
    labels = [[-token for token in document] for document in documents]
    path = write(tmp_path, {"a.parquet": {"labels": labels, "url": ["x"] * len(labels), "input_ids": documents}})
    batch = LatentDataset(Source(path, block_size=8, documents=END))[:]
    assert blocks_in(batch, "input_ids") == blocks_of([documents], 8)
    assert torch.equal(batch["labels"], -batch["input_ids"])
    assert LatentDataset(Source(path, block_size=8, fields={"x": "labels"}))[0].keys() == {"x"}
    refused(path, "no single 'url'", block_size=8, fields=["input_ids", "url"])


def test_the_lists_of_other_formats_are_cut_too(tmp_path):
    documents = SHARDS[2]
    with LatentWriter(tmp_path / "ours") as writer:
        writer.write({"tokens": list(map(torch.tensor, documents))})
    write(tmp_path, {"a.jsonl": "\n".join(json.dumps({"tokens": document}) for document in documents)})
    rows = [
        [b"\4" + bytes([len(each)]) + np.array(each).tobytes()] for each in documents
    ]  # one axis, of a uint8 length
    write_mds(tmp_path / "mds", {"tokens": ("ndarray:int64", None)}, [rows])
    for name in ["ours", "a.jsonl", "mds"]:
        dataset = LatentDataset(Source(tmp_path / name, block_size=8, documents=True))
        assert blocks_in(dataset[:]) == blocks_of([documents], 8)


def changed(files, name, at, value, layout="<q"):
    content = bytearray(files[name])
    struct.pack_into(layout, content, at, value)
    return files | {name: bytes(content)}


THREE = documents_of([4, 5, 6])
MEGATRON, DATATROVE, DOLMA = megatron_files(THREE), datatrove_files(THREE), dolma_files(THREE)
BLOCKS = {"block_size": 4, "documents": True}
OLMO = {"format": "tokens"}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (changed(MEGATRON, "a.idx", 34, 3, "<i"), {}, r"a\.idx is damaged: sequence 1 .* byte 8 on.* byte 6"),
        (changed(MEGATRON, "a.idx", 78, 9), BLOCKS, r"a\.idx is damaged: document 0 runs from sequence 0 to 9, of 3"),
        (changed(MEGATRON, "a.idx", 94, 2), {}, r"a\.idx does not fit .*a\.bin.* 15 uint16 .* end at token 9"),
        (MEGATRON | {"a.bin": MEGATRON["a.bin"][:-2]}, {}, r"a\.bin has 28 bytes, but by .*a\.idx"),
        (MEGATRON | {"a.idx": MEGATRON["a.idx"][:-1]}, {"format": "megatron", "block_size": 4}, "101 bytes"),
        (megatron(TOKENS, "int32", writer="lazy"), {}, "TNTIDX"),
        ({"a.bin": MEGATRON["a.bin"]}, {"format": "megatron", "block_size": 4}, r"Put a\.idx beside it"),
        ({"a.bin": MEGATRON["a.bin"]}, BLOCKS, "Otherwise set documents to the id"),
        ({"a.bin": MEGATRON["a.bin"]}, {"block_size": 4, "documents": 100_257}, "go up to 65,535"),
        (megatron_files([]), {}, "holds no documents"),
        (changed(DATATROVE, "a.ds.index", 8, 2), {}, r"index does not fit .* document 1 runs from token 4 to 2"),
        (DOLMA | {"a.csv.gz": gzip.compress(b"0,4\n5,15\n")}, OLMO, r"Document 1 of .*a\.csv\.gz starts at token 5"),
        (DOLMA | {"a.csv.gz": DOLMA["a.csv.gz"][:-9]}, OLMO, r"a\.csv\.gz is no list"),
        (DOLMA, OLMO | {"fields": {"tokens": Field(dtype="uint8")}}, "30 uint8 tokens.* declare the dtype"),
        ({"a.parquet": {"a": [[1], [2]], "b": [[1], [2, 3]]}}, BLOCKS, r"'b' of stored row 1 .*a\.parquet.* \(2,\)"),
        ({"a.parquet": {"a": [[[1, 2]], [[3, 4]]]}}, BLOCKS, r"has shape \(1, 2\)"),
        ({"a.parquet": {"a": [[1.5]]}}, BLOCKS, "no list of whole numbers"),
        ({"a.parquet": {"a": [[1]]}}, BLOCKS, "the most is 1"),
        ({"a.parquet": {"a": [[1]]}}, {"documents": True}, "Set block_size, or remove documents"),
        ({"a.parquet": {"tokens": THREE, "position_ids": THREE}}, BLOCKS, "adds .'position_ids'.*Rename"),
        (MEGATRON, BLOCKS | {"fields": {"tokens": Field(crop=2)}}, "has a crop"),
        (MEGATRON, {"stride": 2}, "Set block_size too"),
        (MEGATRON, {"documents": -1}, "documents, unless"),
        (MEGATRON, BLOCKS | {"flatten": True}, "flatten"),
    ],
)
def test_what_does_not_fit_is_refused(files, options, message, tmp_path):
    refused(write(tmp_path, files), message, **options)


def test_sources_with_and_without_documents_do_not_mix(tmp_path):
    path = write(tmp_path, MEGATRON)
    for other, message in [({"block_size": 4}, "documents for all"), (BLOCKS | {"block_size": 5}, "one block_size")]:
        with pytest.raises(LatentsError, match=message):
            LatentDataset([Source(path, **BLOCKS), Source(path, **other)])


def test_holding_out_blocks_that_overlap_gets_a_warning(tmp_path):
    LatentDataModule(written(tmp_path, "megatron", block_size=4, stride=3), val_fraction=0.2, batch_size=1).setup("fit")
    overlapping = LatentDataModule(
        written(tmp_path, "megatron", block_size=4, stride=2), val_fraction=0.2, batch_size=1
    )
    with pytest.warns(LatentsWarning, match="overlap"):
        overlapping.setup("fit")


@pytest.mark.parametrize(("text", "value"), [("0", 0), ("1", 1), ("true", True), ("false", None)])
def test_the_ids_0_and_1_are_not_false_and_true(text, value, tmp_path, capsys):
    path = write(tmp_path / "data", megatron_files([[7, 1, 7], [0, 7, 7]]))
    (tmp_path / "a.yaml").write_text(
        f"data: {{batch_size: 1, train: {{path: {path}, block_size: 6, documents: {text}}}}}"
    )
    module = data_module(tmp_path / "a.yaml")
    module.setup("fit")
    bounds = next(iter(module.train_dataloader())).get("cu_seqlens", torch.tensor([])).tolist()
    assert bounds == {"0": [0, 4, 6], "1": [0, 2, 6], "true": [0, 3, 6], "false": []}[text]
    main(["inspect", str(path), "--block-size=6", f"--documents={text}", "--json"])
    assert json.loads(capsys.readouterr().out)["config"]["data"]["train"].get("documents") is value


@pytest.mark.filterwarnings("ignore::lightning_latents.LatentsWarning")
@pytest.mark.parametrize("kind", STREAMS)
def test_a_damaged_index_is_refused_or_loses_no_token(kind, tmp_path):
    """A border that moves but stays in order cannot be noticed, unless gzip's checksum covers it."""
    writer, options = WRITERS[kind]
    files = writer(SHARDS[0], "a")
    index = list(files)[1]
    refusals = TRIALS
    for seed in range(TRIALS):
        path = write(tmp_path / str(seed), files | {index: corrupt(files[index], np.random.default_rng(seed))})
        with suppress(LatentsError):
            rows = rows_of(Source(path, documents=True, **options))
            assert rows == SHARDS[0] if kind == "dolma" else stream_of(rows) == stream_of(SHARDS[0])
            assert blocks_in(LatentDataset(Source(path, **BLOCKS, **options))[:]) == blocks_of([rows], 4)
            refusals -= 1
    assert refusals > TRIALS // 2


def test_a_listing_of_whole_rows_is_not_taken_for_documents(tmp_path):
    for number in range(20):
        np.savez(tmp_path / f"{number:02}.npz", tokens=np.arange(1, 7 + number % 5, dtype=np.uint16), label=1)
    time.sleep(0.1)  # the listing of a folder that has just changed is not kept
    with pytest.warns(UserWarning, match="a guess"):
        assert len(LatentDataset(Source(tmp_path))) == 20
    assert len(LatentDataset(Source(tmp_path, documents=3))) == 40
