"""`lightning-latents verify`."""

from lightning_latents.cli.verify.command import add_arguments, run

__all__ = ["add_arguments", "run"]
