"""The line that says that training waits for data. The clock is one that only the test moves."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_latents import LatentDataModule
from lightning_latents.loading import waiting
from tests.dataset.helpers import stacked


class Clock:
    now = 0.0

    def pass_time(self, seconds):
        self.now += seconds


class Model(LightningModule):
    def __init__(self, work):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.work = work

    def training_step(self, batch):
        self.work()
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture
def lines(tmp_path, monkeypatch, caplog):
    clock = Clock()
    monkeypatch.setattr(waiting, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    folder = stacked(tmp_path, latent=np.ones((20, 2), np.float32))

    def logged(reading, working, **length):
        waits = iter(reading)
        slow = [lambda batch: clock.pass_time(next(waits, reading[-1])) or batch]
        data = LatentDataModule(folder, batch_size=2, batch_transforms=slow)
        if length:
            Trainer(accelerator="cpu", barebones=True, **length).fit(Model(lambda: clock.pass_time(working)), data)
        else:
            list(data.train_dataloader())
        return [message.partition(". ")[0] for message in caplog.messages if "waited" in message]

    return logged


def test_a_real_share_is_told_once(lines):
    assert lines([1], 3, max_epochs=3) == ["Training has waited for data for 9 of the last 36 seconds"]


def test_a_long_epoch_is_judged_before_its_end(lines):
    assert lines([100], 100, max_steps=6) == ["Training has waited for data for 300 of the last 600 seconds"]


def test_a_slow_start_and_a_small_share_are_not_told(lines):
    assert lines([500, 0.2], 3, max_epochs=3) == []


def test_a_loop_of_ones_own_is_not_told(lines):
    assert lines([100], 0) == []
