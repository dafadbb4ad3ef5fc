"""`PrecomputeLatents` for the `lightning.pytorch` import name."""

from lightning.pytorch import Callback

from lightning_latents.trainer.precompute.hooks import PrecomputeHooks


class PrecomputeLatents(PrecomputeHooks, Callback):
    """Store the output of `predict_step`, a row for each row of the dataset, in the dataset's order."""


# Saved configs name a class by its module, and only this name is public.
PrecomputeLatents.__module__ = "lightning_latents"
