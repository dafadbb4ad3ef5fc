"""`make test-huggingface`. The module on the page about packing, around a small Llama with random weights."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_latents import LatentDataset, LatentLoader, Pack, Source
from tests.docs import runner

SIZES = {"vocab_size": 1000, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
PACK = Pack(["input_ids", "labels"], 256, value={"labels": -100})


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packs_have_the_loss_of_their_rows_one_by_one(tmp_path, monkeypatch, attention):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES, num_attention_heads=4, initializer_range=0.3, attn_implementation=attention)
    model = LlamaForCausalLM(config)
    module = runner.run("docs/packing.md").names["FineTuning"](model)

    dataset = LatentDataset(Source("chat", rows=range(100)))
    options = {"pack": PACK, "loss_weight": "labels", "batch_size": 2, "world_size": 2, "metadata": True}
    batches = [next(iter(LatentLoader(dataset, rank=rank, **options))) for rank in range(2)]
    rows = [dataset[row] for batch in batches for row in batch["_row"].tolist()]
    assert len(rows) > 8

    counts = torch.tensor([(row["labels"] != -100).sum() for row in rows])
    losses = torch.stack([model(row["input_ids"][None], labels=row["labels"][None]).loss for row in rows])
    expected = (losses * counts).sum() / counts.sum()
    packed = sum(map(module.training_step, batches)) / 2
    torch.testing.assert_close(packed, expected, rtol=1e-5, atol=0)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (packed, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)

    def with_cache(batch):
        inputs = {name: batch[name] for name in ("input_ids", "labels", "position_ids")}
        return model(**inputs, use_cache=True).loss * batch["_loss_weight"]

    assert abs(sum(map(with_cache, batches)) / 2 - expected) > 1e-3  # as the page warns
