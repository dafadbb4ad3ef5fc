"""`lightning-latents plan`."""

from lightning_latents.cli.plan.command import add_arguments, run

__all__ = ["add_arguments", "run"]
