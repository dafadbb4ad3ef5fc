"""`lightning-latents trace`."""

from lightning_latents.cli.trace.command import add_arguments, run

__all__ = ["add_arguments", "run"]
