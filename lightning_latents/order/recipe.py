"""What an order is computed from."""

from dataclasses import dataclass, field
from fractions import Fraction

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.order.saving.records import Content, HeldOut


@dataclass(frozen=True)
class SourceFacts:
    """What a state records of a source, to know it again. A state of version 1 has no `content` and no `held_out`."""

    name: str
    rows: int
    fingerprint: str
    weight: Fraction | None = None
    content: Content | None = None
    held_out: HeldOut | None = None


@dataclass(frozen=True)
class Lane:
    """The rows of one source in one bucket."""

    source: int  # the place in `Recipe.sources`
    bucket: str
    rows: int
    shard_ends: Ints = field(compare=False, repr=False)  # how many of the lane's rows lie up to each shard's end


@dataclass(frozen=True)
class Settings:
    """The arguments that decide the order, apart from the data and the global batch size."""

    seed: int = 0
    shuffle: BlockShuffle | bool = True
    epoch_size: int | None = None
    bucket_by: str | None = None


@dataclass(frozen=True)
class Recipe:
    """All that decides the order of a run, apart from the layout."""

    sources: tuple[SourceFacts, ...]
    lanes: tuple[Lane, ...]
    settings: Settings

    @property
    def is_single_pass(self) -> bool:
        """Whether an epoch is one pass through every lane."""
        return self.settings.epoch_size is None and self.sources[0].weight is None

    @property
    def epoch_size(self) -> int:
        return self.settings.epoch_size or sum(source.rows for source in self.sources)


@dataclass(frozen=True)
class Layout:
    """Who reads which slice. Of all this, only `global_batch_size` and `drop_last` decide the rows of a step."""

    batch_size: int
    rank: int = 0
    world_size: int = 1
    accumulate: int = 1
    drop_last: bool = True
    # Give an epoch's last step `accumulate` batches however few rows it has, for a loop that cannot step after fewer.
    even_steps: bool = False

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size * self.accumulate
