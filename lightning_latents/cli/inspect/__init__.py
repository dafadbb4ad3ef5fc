"""`lightning-latents inspect`."""

from lightning_latents.cli.inspect.command import add_arguments, run

__all__ = ["add_arguments", "run"]
