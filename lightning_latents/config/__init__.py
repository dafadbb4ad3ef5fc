"""Frozen descriptions of what to read. They do no I/O, and accept the plain mappings and lists that YAML gives.

In the type hints, dataclasses and lists come before `str`: jsonargparse tries a union from the left, and would turn a
mapping into a string.
"""

from lightning_latents.config.datasets import MapDataset, is_dataset
from lightning_latents.config.fields import Choice, Crop, Field, Pad
from lightning_latents.config.schedule import Schedule
from lightning_latents.config.shuffle import BlockShuffle, as_shuffle
from lightning_latents.config.source import Join, Source, Sources, as_sources
from lightning_latents.config.uneven import Buckets, Pack

__all__ = [
    "BlockShuffle",
    "Buckets",
    "Choice",
    "Crop",
    "Field",
    "Join",
    "MapDataset",
    "Pack",
    "Pad",
    "Schedule",
    "Source",
    "Sources",
    "as_shuffle",
    "as_sources",
    "is_dataset",
]
