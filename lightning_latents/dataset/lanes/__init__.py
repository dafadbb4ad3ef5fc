"""A dataset cut into lanes, with the tables that the order needs of each."""

from lightning_latents.dataset.lanes.lanes import IfKnown, Lanes

__all__ = ["IfKnown", "Lanes"]
