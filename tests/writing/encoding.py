"""An encoder and its input, for ranks to import."""

import os
import signal
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset

from lightning_latents import PrecomputeLatents
from tests.writing.faults import fill_disk, kill_later
from tests.writing.rows import batch_of


class Numbers(Dataset):
    def __init__(self, count):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Encoder(LightningModule):
    def __init__(self, step=None):
        super().__init__()
        self.step, self.batches = step or batch_of, []
        self.weight = torch.nn.Parameter(torch.ones(1))

    def predict_step(self, batch, batch_idx):
        self.batches.append((batch["id"] if isinstance(batch, dict) else batch).tolist())
        return self.step(self.batches[-1])


def trainer_for(callback, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    return Trainer(accelerator="cpu", callbacks=[callback], **{"devices": 1} | quiet | options)


def predict(path, loader, step=None, trainer=None, **options):
    encoder = Encoder(step)
    assert trainer_for(PrecomputeLatents(path, **options), **trainer or {}).predict(encoder, loader) is None
    return encoder.batches


def encode(path, count, fault=None, options=None):
    """One rank's run. Returns the rows that it loaded, and the batches that it encoded."""
    rank, world_size, per_node = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    kind, *details = fault or [None]
    if kind == "kill" and rank == details[0]:
        kill_later(path, *details[1:])

    def step(ids):
        if kind == "full disk" and details[0] in ids:
            fill_disk(Path(path), ids[0])
        if kind == "sigterm" and details[0] in ids:
            signal.raise_signal(signal.SIGTERM)
        return batch_of(ids) | ({"id": torch.tensor(ids).int()} if kind == "other dtype" and rank else {})

    encoder, dataset = Encoder(step), Numbers(count + rank * (kind == "other length"))
    callback = PrecomputeLatents(path, **{"shard_size": 500, "provenance": {"encoder": "ramp"}} | (options or {}))
    strategy = "ddp" if world_size > 1 else "auto"
    trainer = trainer_for(callback, devices=per_node, num_nodes=world_size // per_node, strategy=strategy)
    trainer.predict(encoder, DataLoader(dataset, batch_size=4))
    return dataset.loaded, encoder.batches
