"""What the parts of a chunk share: how its rows are cut into batches, and what a field's column can do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.tensors import Allocate
from lightning_latents.formats.base import Cells
from lightning_latents.lazy import cached_property

Batch = dict[str, Any]
Describe = Callable[[int], str]  # names the row at a place


@dataclass(frozen=True)
class BatchForm:
    """Batch `i` has the rows `bounds[i]:bounds[i + 1]`, and none is empty."""

    bounds: list[int]
    pad_longest: bool = True  # or else a field whose padded length depends on the batch stays a list
    packs: Ints | None = None  # each row's pack in its batch, if the rows are packed as they are copied

    @classmethod
    def single(cls, rows: int, *, pad_longest: bool = True) -> "BatchForm":
        return cls([0, rows], pad_longest)

    @cached_property
    def starts(self) -> Ints:
        return np.array(self.bounds[:-1])

    @cached_property
    def batch_numbers(self) -> Ints:
        """Of each row."""
        return np.repeat(np.arange(len(self.starts)), np.diff(self.bounds))


@dataclass(frozen=True)
class LocatedField:
    """A field of arrays. Its cells hold `dtype`, and its batches `cast`."""

    name: str
    cells: Cells
    dtype: torch.dtype
    cast: torch.dtype
    describe: Describe

    @property
    def shapes(self) -> Ints:
        assert self.cells.shapes is not None
        return self.cells.shapes

    def converted(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.cast is self.dtype else values.to(self.cast)


class Column(Protocol):
    """Gives its entries of each batch of a chunk. Any thread may ask for any batch, once."""

    def take(self, index: int, allocate: Allocate | None) -> Batch: ...
