"""How rows are shuffled."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from lightning_latents.config.values import build, one_of, settle, short_repr, whole


@dataclass(frozen=True)
class BlockShuffle:
    """A shuffle that reads from only a few places at a time, for network disks and object stores.

    It shuffles blocks of neighbouring rows, and then the rows within a window of those blocks. Give it as `shuffle=`;
    `shuffle="block"` stands for its defaults.

    Args:
        block_rows: The rows in a block. By default a block is a shard.
        window_blocks: How many blocks of each stripe are mixed together. More mix better, and need more cache.
        stripes: The parts of the data that are read side by side. With one for each node, a node reads only its part.
    """

    block_rows: int | None = None
    _: KW_ONLY
    window_blocks: int = 16
    stripes: int = 1

    def __post_init__(self) -> None:
        settle(
            self,
            block_rows=None if self.block_rows is None else whole("block_rows", self.block_rows),
            window_blocks=whole("window_blocks", self.window_blocks),
            stripes=whole("stripes", self.stripes),
        )

    def __repr__(self) -> str:
        return short_repr(self)


def as_shuffle(value: object) -> BlockShuffle | bool:
    """Normalise `shuffle=`."""
    if isinstance(value, BlockShuffle):
        return value
    if isinstance(value, Mapping):
        return build(BlockShuffle, value)
    if one_of("shuffle", value, [True, False, "block"]) == "block":
        return BlockShuffle()
    return bool(value)
