"""The loading arguments that decide how a dataset is cut into lanes and put in order."""

from collections.abc import Mapping
from dataclasses import dataclass

from lightning_latents.config import BlockShuffle, Buckets, Pack


@dataclass(frozen=True)
class FirstChoices:
    """What a run settles about its buckets as it begins. A resume takes it from the state, and not from the data."""

    edges: tuple[float, ...] | None = None
    source_names: tuple[str, ...] | None = None  # as the names of "_source" buckets have them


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
    first_choices: FirstChoices = FirstChoices()
