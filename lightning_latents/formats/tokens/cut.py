"""How streams of tokens are cut into blocks, in whatever format they lie."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.errors import LatentsError, warn


@dataclass(frozen=True)
class Cut:
    """Blocks of `size` tokens, which start every `stride` tokens."""

    size: int
    stride: int

    @classmethod
    def of(cls, source: Source) -> "Cut":
        assert source.block_size is not None
        return cls(source.block_size, source.stride or source.block_size)

    def count(self, tokens: int) -> int:
        """The whole blocks in a stream of this length."""
        return max((tokens - self.size) // self.stride + 1, 0)

    def shard_rows(self, tokens: Sequence[int], label: str) -> Ints:
        """The blocks in streams of these lengths, of which there must be one."""
        if max(tokens) < self.size:
            raise LatentsError(
                f"No file of {label} has block_size={self.size:,} tokens: the most is {max(tokens):,}, and blocks do "
                "not cross files. Lower it."
            )
        return np.array(list(map(self.count, tokens)), np.int64)

    def sample(self, size: int) -> list[bytes]:
        """For fingerprints, since two cuts can give one row count. `size` is a block's, in the format's own unit."""
        numbers = [size] if self.stride == self.size else [size, self.stride]
        return [number.to_bytes(8, "little") for number in numbers]


def warn_of_scan(label: str, reason: str) -> None:
    warn(f"{reason}, so each node has to download all of {label} before the first batch. It keeps what it has found.")


def check_end_token(token: int, dtype: str, label: str) -> None:
    largest = np.iinfo(dtype).max
    if token > largest:
        raise LatentsError(
            f"documents={token} is the id that ends a document, but the {dtype} tokens of {label} go up to "
            f"{largest:,}. Correct the id, or declare the dtype that they were written in."
        )
