"""Train from a YAML file in this process, and keep what the model received."""

import os
import sys
from typing import ClassVar
from unittest import mock

import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule, Trainer

from lightning_latents import LatentDataModule
from lightning_latents.cli import main

_QUIET = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]


class Recorder(LightningModule):
    batches: ClassVar[dict] = {}

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.batches.setdefault("train", []).append(batch)
        return self.weight**2

    def validation_step(self, batch):
        self.batches.setdefault("sanity" if self.trainer.sanity_checking else "val", []).append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def _parser():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    parser.add_class_arguments(LatentDataModule, "data")
    return parser


def data_module(config, *flags):
    """It parses `data` as the command does, and saves building the command's parsers."""
    parser = _parser()
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    return instantiate(parser.parse_args([f"--config={config}", *flags])).data


def fit(config, *flags, epochs=1):
    """The batches of each stage."""
    return fit_module(data_module(config, *flags), epochs)


def fit_module(data, epochs=1):
    with mock.patch.object(Recorder, "batches", {}):
        Trainer(max_epochs=epochs, accelerator="cpu", **dict.fromkeys(_QUIET, False)).fit(Recorder(), data)
        return Recorder.batches


def fit_with_a_stop(config, *flags, steps):
    """The training batches of a run that stops after one step, and is resumed from its checkpoint."""
    with mock.patch.object(Recorder, "batches", {}):
        for last_step, checkpoint in [(1, None), (steps, "stopped.ckpt")]:
            trainer = Trainer(max_steps=last_step, accelerator="cpu", **dict.fromkeys(_QUIET, False))
            trainer.fit(Recorder(), data_module(config, *flags), ckpt_path=checkpoint)
            trainer.save_checkpoint("stopped.ckpt")
        return Recorder.batches["train"]


def fit_by_command(config, *flags, epochs=1):
    arguments = [f"--config={config}", f"--model={__name__}.Recorder", f"--trainer.max_epochs={epochs}"]
    arguments += ["--trainer.accelerator=cpu", *(f"--trainer.{name}=false" for name in _QUIET), *flags]
    with (
        mock.patch.dict(os.environ),  # LightningCLI leaves its seed there
        mock.patch.multiple(sys, argv=["lightning-latents"], path=list(sys.path)),
        mock.patch.object(Recorder, "batches", {}),
    ):
        main(["fit", *arguments])
        return Recorder.batches


def joined(batches, name):
    return torch.cat([batch[name] for batch in batches])
