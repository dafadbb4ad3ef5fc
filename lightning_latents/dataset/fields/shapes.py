"""Work out each row's shape from its size, from what its format records, and from the declared `dtype` and `shape`."""

import math
from collections.abc import Sequence

import numpy as np

from lightning_latents.arrays import Ints, Mask, repeated, unrepeated
from lightning_latents.dataset.batch.tensors import element_counts
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import BadRow
from lightning_latents.formats.base import Cells


class RowShapes:
    """The shapes of one field's rows, as lines of a matrix. A shape always accounts for exactly its row's bytes.

    `stored_shape` and `stored_dtype` are what the format knows, if anything. A row that does not fit raises `BadRow`,
    with its place among the cells.
    """

    def __init__(
        self, dtype: str, declared: Sequence[int] | None, stored_dtype: str | None, stored_shape: Sequence[int] | None
    ) -> None:
        self._dtype = dtype
        self._item_size = ITEM_SIZES[dtype]
        self._declared = None if declared is None else tuple(declared)
        self._stored_shape = stored_shape
        self._keeps_item_size = ITEM_SIZES[stored_dtype or dtype] == self._item_size

    def of(self, cells: Cells) -> Ints:
        sizes = cells.spans.sizes
        if self._declared is not None:
            if -1 in self._declared:
                return self._complete_declared(self._declared, sizes)
            return self._fixed(self._declared, sizes)
        if self._keeps_item_size and cells.shapes is not None:
            return self._recorded(cells.shapes, sizes)
        if self._keeps_item_size and self._stored_shape is not None and -1 not in self._stored_shape:
            return self._fixed(tuple(self._stored_shape), sizes)
        return self._with_new_last_axis(cells.shapes, sizes)

    def _fixed(self, shape: tuple[int, ...], sizes: Ints) -> Ints:
        expected = math.prod(shape) * self._item_size
        _check(sizes, unrepeated(sizes) != expected, f"shape {shape} of {self._dtype} needs {expected:,}")
        return repeated(np.array(shape, np.int64), len(sizes))

    def _recorded(self, shapes: Ints, sizes: Ints) -> Ints:
        counts = element_counts(unrepeated(shapes))
        _check(sizes, sizes != counts * self._item_size, "its recorded shape needs others")
        return shapes

    def _complete_declared(self, declared: tuple[int, ...], sizes: Ints) -> Ints:
        shapes = np.tile(np.array(declared, np.int64), (len(sizes), 1))
        free_axes = np.full(len(sizes), declared.index(-1))
        return self._fill_in(shapes, free_axes, sizes, f"shape {declared} of {self._dtype}")

    def _with_new_last_axis(self, recorded: Ints | None, sizes: Ints) -> Ints:
        """For flat rows, and for rows whose elements change their size."""
        if recorded is None:
            shapes = np.tile(np.array(self._stored_shape or (1,), np.int64), (len(sizes), 1))
        elif recorded.shape[1]:
            shapes = recorded.copy()
        else:
            shapes = np.ones((len(sizes), 1), np.int64)
        ranks = (shapes >= 0).sum(axis=1)
        return self._fill_in(shapes, np.maximum(ranks - 1, 0), sizes, self._dtype)

    def _fill_in(self, shapes: Ints, free_axes: Ints, sizes: Ints, wanted: str) -> Ints:
        """Give one axis of each row the length that follows from its size."""
        every_row = np.arange(len(sizes))
        shapes[every_row, free_axes] = 1
        step_sizes = np.maximum(element_counts(shapes) * self._item_size, 1)
        lengths, left_over = np.divmod(sizes, step_sizes)
        _check(sizes, left_over != 0, f"that does not divide into {wanted}")
        shapes[every_row, free_axes] = lengths
        return shapes


def _check(sizes: Ints, is_wrong: Mask, expectation: str) -> None:
    if is_wrong.any():
        place = int(is_wrong.argmax())
        raise BadRow(place, f"has {int(sizes[place]):,} bytes, but {expectation}")
