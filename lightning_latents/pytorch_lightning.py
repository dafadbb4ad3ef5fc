"""Our classes for programs that import `pytorch_lightning`. Its Trainer refuses those of `lightning.pytorch`."""

from pytorch_lightning import Callback, LightningDataModule

from lightning_latents.trainer.base import LatentData
from lightning_latents.trainer.precompute.hooks import PrecomputeHooks
from lightning_latents.trainer.resume.hooks import ResumeHooks

__all__ = ["LatentDataModule", "PrecomputeLatents"]


class _ExactResume(ResumeHooks, Callback):
    """The callback that a `LatentDataModule` adds to the Trainer."""


class LatentDataModule(LatentData, LightningDataModule):
    """Read precomputed latents, embeddings or tokens in place, and resume exactly on any cluster shape."""

    _lightning_base = LightningDataModule
    _callback_class = _ExactResume


class PrecomputeLatents(PrecomputeHooks, Callback):
    """Store the output of `predict_step`, a row for each row of the dataset, in the dataset's order."""
