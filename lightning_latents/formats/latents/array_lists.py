"""A list of arrays of different shapes as the bytes of one row: their number, their shapes, and their elements."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import BadRow
from lightning_latents.formats.base import Cells
from lightning_latents.storage.memory.spans import Spans

_NUMBER = 8  # the bytes of an int64


def encode_list(shapes: Sequence[tuple[int, ...]], arrays: Sequence[Bytes]) -> bytes:
    header = np.array([len(shapes), *(size for shape in shapes for size in shape)], "<i8")
    return b"".join([header.data, *(array.data for array in arrays)])


@dataclass(frozen=True)
class ArrayLists:
    """Decodes the rows of a field whose arrays have this dtype and number of axes."""

    dtype: str
    axes: int

    def __call__(self, row: bytes) -> list[torch.Tensor]:
        _, arrays = self.split(Spans.within(row, np.zeros(1, np.int64), len(row)))
        assert arrays.shapes is not None
        dtype = getattr(torch, self.dtype)
        tensors = [torch.empty(shape, dtype=dtype) for shape in arrays.shapes.tolist()]
        for place, tensor in enumerate(tensors):
            if tensor.numel():
                raw = tensor.view(1, -1).view(torch.uint8).numpy()
                arrays.spans[place : place + 1].gather(raw.size, raw)
        return tensors

    def split(self, rows: Spans) -> tuple[Ints, Cells]:
        """How many arrays each row has, and where all of these lie. Only the headers are read."""
        _refuse(rows.sizes < _NUMBER)
        counts = rows.gather(_NUMBER).view("<i8").reshape(-1)
        shape_size = _NUMBER * self.axes
        _refuse((counts < 0) | (counts > (rows.sizes - _NUMBER) // shape_size))

        owners = np.repeat(np.arange(len(rows)), counts)
        firsts = np.cumsum(counts) - counts
        places = np.arange(len(owners)) - firsts[owners]
        shapes = rows[owners].narrow(_NUMBER + places * shape_size, shape_size).gather(shape_size).view("<i8")
        # As floats, because a product of damaged sizes can overflow to the right count.
        sizes = np.abs(shapes).prod(axis=1, dtype=float) * ITEM_SIZES[self.dtype]
        is_absurd = ((shapes < 0) | (shapes > 2**40)).any(axis=1)
        data_starts = _NUMBER + counts * shape_size
        _refuse(np.bincount(owners, np.where(is_absurd, np.inf, sizes), len(rows)) != rows.sizes - data_starts)

        sizes = sizes.astype(np.int64)
        starts = np.cumsum(sizes) - sizes
        starts += data_starts[owners] - starts[firsts[owners]]
        return counts, Cells(rows[owners].narrow(starts, sizes), shapes)


def _refuse(is_damaged: np.ndarray) -> None:
    if is_damaged.any():
        raise BadRow(int(is_damaged.argmax()), "is damaged: its arrays do not fill its bytes")
