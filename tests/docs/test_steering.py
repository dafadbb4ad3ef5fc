"""The pages on steering and on a loss spike run, and their models log what they claim."""

import math
import os
from types import ModuleType
from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_latents import LatentDataModule, Source
from tests.docs import runner
from tests.support.data import numbered
from tests.trainer.judge import QUIET, Judge, StepLog, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_page_of_steering_runs_and_logs_each_sources_loss_and_passes():
    page = ModuleType("steering_page")
    with mock.patch.dict(os.environ), torch.random.fork_rng(devices=[]):  # LightningCLI seeds everything
        runner.run("docs/steering.md", module=page)
    model = page.Autoencoder(4)
    for parameter in model.parameters():  # a row's first loss is then the mean of its squares
        torch.nn.init.zeros_(parameter)

    mixture = [Source("photos", weight={0: 1, 1: 0}), Source("art", weight=3)]
    settings = {"batch_size": 8, "metadata": True}
    log = StepLog()
    trainer = Trainer(**QUIET | {"logger": log}, devices=1, log_every_n_steps=1, max_steps=2)
    trainer.fit(model, LatentDataModule(mixture, **settings))
    first, second = (dict(metrics) for _, metrics in log.lines)

    batch = next(iter(LatentDataModule(mixture, **settings).train_dataloader()))
    for number, name in enumerate(["photos", "art"]):
        latents = batch["latent"][batch["_source"] == number]
        assert first[f"loss/{name}"] == pytest.approx(float(latents.square().mean()))
    assert [second["passes/photos"], second["passes/art"]] == pytest.approx([0.02, 0.06])
    assert math.isnan(second["loss/photos"])


def test_the_story_of_a_loss_spike_shows_what_trace_prints(tmp_path):
    numbered(tmp_path / "photos", 2000)
    numbered(tmp_path / "web", 800)
    data = LatentDataModule([Source("photos", weight=1), Source("web", weight={0: 0, 100: 1})], global_batch_size=8)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=100, save_top_k=-1)
    fit(data, saver, model=Judge(2000), max_steps=500)
    runner.run("docs/resume.md")
