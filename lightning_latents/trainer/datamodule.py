"""`LatentDataModule` for the `lightning.pytorch` import name."""

from lightning.pytorch import Callback, LightningDataModule

from lightning_latents.trainer.base import LatentData
from lightning_latents.trainer.resume.hooks import ResumeHooks


class ExactResume(ResumeHooks, Callback):
    """The callback that a `LatentDataModule` adds to the Trainer."""


class LatentDataModule(LatentData, LightningDataModule):
    """Read precomputed latents, embeddings or tokens in place, and resume exactly on any cluster shape."""

    _lightning_base = LightningDataModule
    _callback_class = ExactResume


# Saved configs name a class by its module, and only this name is public.
LatentDataModule.__module__ = "lightning_latents"
