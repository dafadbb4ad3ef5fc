"""Every file in configs/ runs through the command line, on data of the kind that it describes."""

import os
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from lightning_latents import LatentDataset, LatentWriter, Source
from lightning_latents.cli import main

CONFIGS = Path(__file__).parents[1] / "configs"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Recorder(LightningModule):
    batches: ClassVar[dict] = {}

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.batches.setdefault("train", []).append(batch)
        return self.weight**2

    def validation_step(self, batch):
        self.batches.setdefault("val", []).append(batch)

    def predict_dataloader(self):
        return DataLoader(torch.arange(10.0), batch_size=4)

    def predict_step(self, batch):
        return batch * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """Runs the config that the test is named after."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lightning-latents"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", dict(os.environ))  # LightningCLI leaves its seed there
    monkeypatch.setattr(Recorder, "batches", {})
    (tmp_path / "data").mkdir()

    def run_config(command="fit"):
        config = CONFIGS / f"{request.node.name.removeprefix('test_')}.yaml"
        short = ["accelerator=cpu", "max_steps=4", "logger=false", "enable_checkpointing=false"]
        main([command, f"--config={config}", f"--model={__name__}.Recorder", *(f"--trainer.{flag}" for flag in short)])
        return Recorder.batches

    return run_config


def write(path, **fields):
    with LatentWriter(path) as writer:
        writer.write(fields)


def joined(batches, name):
    return torch.cat([batch[name] for batch in batches])


def test_every_config_has_a_test():
    assert {f"test_{path.stem}" for path in CONFIGS.glob("*.yaml")} <= set(globals())


def test_image_latents(run):
    moments = torch.cat([torch.full((600, 4, 2, 2), 100.0), torch.zeros(600, 4, 2, 2)], 1)
    write("data/images", moments=moments, moments_flip=-moments, label=torch.arange(600))
    batches = run()
    latents, labels = joined(batches["train"], "latent") / 0.18215, joined(batches["train"], "label")
    assert latents.shape == (1024, 4, 2, 2)
    assert (latents.abs() - 100).std() == pytest.approx(1, abs=0.05)
    assert (latents < 0).float().mean() == pytest.approx(0.5, abs=0.07)
    assert (labels == 1000).float().mean() == pytest.approx(0.1, abs=0.04)
    assert joined(batches["val"], "latent").unique().tolist() == pytest.approx([18.215])


def test_text_to_image(run):
    latents = [torch.full((4, 2, 4) if row % 2 else (4, 4, 2), float(row)) for row in range(384)]
    texts = [torch.ones(2 + row % 9, 8) for row in range(384)]
    write("data/captioned", latent=latents, text=texts, aesthetic=4.0 + (torch.arange(384) >= 128))
    save_file({"text": -torch.ones(1, 77, 8), "text_mask": torch.arange(77) < 1}, "data/empty_prompt.safetensors")
    batches = run()["train"]
    assert {batch["latent"].shape for batch in batches} == {(64, 4, 2, 4), (64, 4, 4, 2)}
    assert min(batch["latent"].min() for batch in batches) == 128
    dropped = joined(batches, "text")[:, 0, 0] == -1
    assert 10 < dropped.sum() < 45
    assert torch.equal(joined(batches, "text_mask").sum(1) == 1, dropped)


def test_images_and_video(run):
    write("data/images", latent=torch.zeros(768, 16, 1, 2, 2, dtype=torch.bfloat16))
    write("data/clips", latent=torch.ones(32, 16, 16, 32, 32, dtype=torch.bfloat16), audio=torch.ones(32, 8, 64))
    batches = run()["train"]
    assert (16, 16, 16, 32, 32) in {batch["latent"].shape for batch in batches}
    for batch in batches:
        assert batch["audio_present"].tolist() == ([True] * 16 if batch["latent"].any() else [False] * 256)
        assert batch["_loss_weight"] == 1


def test_audio_crops(run):
    write("data/audio", latent=[torch.arange(1.0, 200 + 3 * row).expand(2, -1) for row in range(64)])
    batches = run()["train"]
    latents = joined(batches, "latent")
    assert latents.shape == (64, 2, 256)
    assert torch.equal(joined(batches, "latent_mask"), latents[:, 0] > 0)
    assert len(latents[:, 0, 0].unique()) > 10


def test_packed_fine_tuning(run):
    input_ids = [torch.full((200 + 10 * row,), row + 1) for row in range(400)]
    labels = [row.masked_fill(torch.arange(len(row)) < 50, -100) for row in input_ids]
    write("data/chat", input_ids=input_ids, labels=labels)
    batches = run()["train"]
    assert joined(batches, "input_ids").shape == (128, 4096)
    is_filling = joined(batches, "segment_ids") == 0
    assert is_filling.float().mean() < 0.05
    assert torch.equal(joined(batches, "labels") == -100, is_filling | (joined(batches, "position_ids") < 50))
    assert [float(batch["_loss_weight"]) for batch in batches] == [1] * 4


def test_token_mixture(run):
    for token, name in enumerate(["web", "code"]):
        np.full(1025 * 100, token, np.uint16).tofile(f"data/{name}.bin")
    tokens = joined(run()["train"], "tokens").long()
    assert tokens.shape == (128, 1025)
    assert tokens[:, 0].bincount().tolist() == [96, 32]


def test_precompute(run):
    run("predict")
    stored = LatentDataset(Source("data/latents", expect={"encoder": "your-encoder"}))
    assert [float(stored[row]["latent"]) for row in range(len(stored))] == list(range(0, 20, 2))
