"""The loading arguments that decide how a dataset is cut into lanes and put in order."""

from collections.abc import Mapping
from dataclasses import dataclass

from lightning_latents.config import BlockShuffle, Buckets, Pack


@dataclass(frozen=True)
class Arrangement:
    """`LatentDataModule` documents them."""

    training: bool
    seed: int
    shuffle: BlockShuffle | bool
    epoch_size: int | None
    bucket_by: Buckets | str | None
    pack: Pack | None
    loss_weight: str | None
    skip_steps: Mapping[int, int]
