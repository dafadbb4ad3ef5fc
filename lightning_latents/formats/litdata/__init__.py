"""LitData's chunks, as written by releases 0.2.17 to 0.2.78."""

from lightning_latents.formats.litdata.table import open_litdata

__all__ = ["open_litdata"]
