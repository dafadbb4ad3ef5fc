"""Megatron, datatrove and `datasets` write the files, and we read what their own readers do."""

from itertools import pairwise

import datasets
import numpy as np
import pytest
import torch
from datatrove.pipeline.tokens.tokenizer import TokenizedFile
from datatrove.utils.dataset import DatatroveFileDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from lightning_latents import LatentDataset, Source
from tests.formats.documents_support import (
    END,
    blocks_in,
    blocks_of,
    datatrove_files,
    documents_of,
    megatron_files,
    stream_of,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_latents.LatentsWarning")

DOCUMENTS = documents_of(np.random.default_rng(0).integers(1, 40, 60))


def rows_of(source):
    return [row["tokens"].tolist() for row in LatentDataset(source)]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
@pytest.mark.parametrize("multimodal", [False, True])
def test_megatrons_documents_are_their_sentences_end_to_end(dtype, multimodal, tmp_path):
    documents = [[], *DOCUMENTS]
    builder = IndexedDatasetBuilder(str(tmp_path / "a.bin"), dtype, multimodal)
    for document in documents:
        lengths = [len(document[at : at + 7]) for at in range(0, len(document), 7)]
        builder.add_document(document, lengths, [0] * len(lengths))
    builder.finalize(str(tmp_path / "a.idx"))

    theirs = IndexedDataset(str(tmp_path / "a"), multimodal)
    sentences = [(item[0] if multimodal else item).tolist() for item in map(theirs.__getitem__, range(len(theirs)))]
    bounds = theirs.document_indices.tolist()
    expected = [stream_of(sentences[start:stop]) for start, stop in pairwise(bounds)]
    assert rows_of(Source(tmp_path / "a.bin", format="megatron")) == expected == documents
    blocks = LatentDataset(Source(tmp_path, format="megatron", block_size=17, stride=16, documents=True))
    assert blocks_in(blocks[:]) == blocks_of([expected], 17, 16)
    if not multimodal:
        ours = megatron_files(documents, dtype=dtype.__name__, sentence=7)
        assert {name: (tmp_path / name).read_bytes() for name in ours} == ours


@pytest.mark.parametrize("token_size", [2, 4])
@pytest.mark.parametrize("end", [None, END])
def test_datatroves_blocks_and_positions(token_size, end, tmp_path):
    writer = TokenizedFile(str(tmp_path), "a.ds", save_loss_metadata=True, token_size=token_size)
    for document in DOCUMENTS:
        writer.write(document, np.ones(len(document)))
    writer.close()

    theirs = DatatroveFileDataset(str(tmp_path / "a.ds"), 16, token_size, True, positions_from_eos_token_id=end)
    expected = [
        (row["input_ids"].tolist(), row["positions"].tolist()) for row in map(theirs.__getitem__, range(len(theirs)))
    ]
    ours = LatentDataset(Source(tmp_path, block_size=17, documents=True if end is None else end))
    assert blocks_in(ours[:]) == expected
    assert rows_of(tmp_path) == DOCUMENTS
    assert (tmp_path / "a.ds.index").read_bytes() == datatrove_files(DOCUMENTS)["a.ds.index"]


@pytest.mark.parametrize("saved_as", ["arrow", "parquet"])
def test_a_tokenized_dataset_is_cut_shard_by_shard(saved_as, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    columns = {"input_ids": DOCUMENTS, "attention_mask": [[1] * len(document) for document in DOCUMENTS]}
    dataset = datasets.Dataset.from_dict(columns | {"text": ["some text"] * len(DOCUMENTS)})
    if saved_as == "arrow":
        dataset.save_to_disk(tmp_path / "data", num_shards=3)
        theirs = datasets.load_from_disk(tmp_path / "data")
    else:
        (tmp_path / "data").mkdir()
        for number in range(3):
            dataset.shard(3, number, contiguous=True).to_parquet(tmp_path / "data" / f"{number}.parquet")
        theirs = datasets.Dataset.from_parquet(str(tmp_path / "data" / "*.parquet"), cache_dir=str(tmp_path / "theirs"))

    shards = [theirs.shard(3, number, contiguous=True)[:]["input_ids"] for number in range(3)]
    batch = LatentDataset(Source(tmp_path / "data", block_size=32, documents=True))[:]
    assert blocks_in(batch, "input_ids") == blocks_of(shards, 32)
    assert torch.equal(batch["attention_mask"], torch.ones_like(batch["attention_mask"]))
