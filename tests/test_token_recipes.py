"""The recipes for Megatron and OLMo train and resume from their YAML, and `inspect` finds those layouts."""

from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from lightning_latents.cli import main
from tests.dataset.training import Recorder, data_module
from tests.formats.arrays_support import write
from tests.formats.documents_support import (
    blocks_in,
    blocks_of,
    datatrove_files,
    documents_of,
    dolma_files,
    megatron_files,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::lightning_latents.LatentsWarning")

SHARDS = [documents_of([700, 5000, 1, 2492] * 2, seed, largest=100_000) for seed in range(2)]
MEGATRON = megatron_files(SHARDS[0], "corpus_text_document", "int32")
OLMO = dolma_files(SHARDS[0], "dolma/part-0-00000", "uint32") | dolma_files(SHARDS[1], "dolma/part-1-00000", "uint32")
TOKEN_RECIPES = {
    "megatron": (MEGATRON, "tokens", SHARDS[:1], (2049, 2048)),
    "olmo": (OLMO, "input_ids", SHARDS, (4096, 4096)),
}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", TOKEN_RECIPES)
def test_a_recipe_trains_and_resumes(name, tmp_path, monkeypatch):
    files, field, shards, cut = TOKEN_RECIPES[name]
    write(tmp_path / "data", files)
    monkeypatch.setattr(Recorder, "batches", {})
    for steps, checkpoint in [(1, None), (4, "stopped.ckpt")]:
        data = data_module(Path(__file__).parents[1] / f"configs/recipes/{name}.yaml", "--data.global_batch_size=2")
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = Trainer(max_steps=steps, accelerator="cpu", **quiet)
        trainer.fit(Recorder(), data, ckpt_path=checkpoint)
        trainer.save_checkpoint("stopped.ckpt")
    batches = Recorder.batches["train"]
    assert sorted(block for batch in batches for block in blocks_in(batch, field)) == sorted(blocks_of(shards, *cut))
    assert all(batch["max_seqlen"] == batch["position_ids"].max() + 1 for batch in batches)


@pytest.mark.parametrize(
    ("files", "has_documents"),
    [
        (MEGATRON, True),
        (OLMO, True),
        ({name: content for name, content in OLMO.items() if name.endswith(".npy")}, False),
        (datatrove_files(SHARDS[0]), True),
    ],
    ids=["megatron", "olmo", "olmo without its index", "datatrove"],
)
def test_inspect_prints_a_config_that_gives_the_blocks(files, has_documents, tmp_path, capsys):
    write(tmp_path / "data", files)
    assert main(["inspect", "data"]) == 0
    text = capsys.readouterr().out
    Path("pasted.yaml").write_text(text[text.index("\n# A config") :])
    batch = next(iter(data_module("pasted.yaml").train_dataloader()))
    expected = blocks_of(SHARDS, 1025)
    assert all(tokens in [tokens for tokens, _ in expected] for tokens in batch["tokens"].tolist())
    assert ("cu_seqlens" in batch) == has_documents
