"""`lightning-latents bench`."""

from lightning_latents.cli.bench.command import add_arguments, run

__all__ = ["add_arguments", "run"]
