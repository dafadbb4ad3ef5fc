"""Train on precomputed latents, embeddings and tokens, and resume exactly on any cluster shape.

The names below and those of `lightning_latents.transforms` and `lightning_latents.pytorch_lightning` are the public
API. They load on first use, so tools and worker processes do not pay for importing Lightning.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError(
        "lightning-latents does not run on Windows, since it needs POSIX memory maps and file locks. "
        "Run it under WSL 2, with the data on the Linux file system."
    )

if TYPE_CHECKING:
    from lightning_latents.config import BlockShuffle, Buckets, Choice, Crop, Field, Join, Pack, Pad, Schedule, Source
    from lightning_latents.dataset.dataset import LatentDataset
    from lightning_latents.errors import LatentsError, LatentsWarning, SkipRow
    from lightning_latents.loading.loader import LatentLoader
    from lightning_latents.trainer.datamodule import LatentDataModule
    from lightning_latents.trainer.precompute.callback import PrecomputeLatents
    from lightning_latents.writing.writer import LatentWriter

__all__ = [
    "BlockShuffle",
    "Buckets",
    "Choice",
    "Crop",
    "Field",
    "Join",
    "LatentDataModule",
    "LatentDataset",
    "LatentLoader",
    "LatentWriter",
    "LatentsError",
    "LatentsWarning",
    "Pack",
    "Pad",
    "PrecomputeLatents",
    "Schedule",
    "SkipRow",
    "Source",
]

_MODULES = {
    **dict.fromkeys(["Choice", "Crop", "Field", "Join", "Pad", "Source"], "config"),
    **dict.fromkeys(["BlockShuffle", "Buckets", "Pack", "Schedule"], "config"),
    **dict.fromkeys(["LatentsError", "LatentsWarning", "SkipRow"], "errors"),
    "LatentDataModule": "trainer.datamodule",
    "LatentDataset": "dataset.dataset",
    "LatentLoader": "loading.loader",
    "LatentWriter": "writing.writer",
    "PrecomputeLatents": "trainer.precompute.callback",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
