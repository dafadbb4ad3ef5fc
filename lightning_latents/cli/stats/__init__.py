"""`lightning-latents stats`."""

from lightning_latents.cli.stats.command import add_arguments, run

__all__ = ["add_arguments", "run"]
