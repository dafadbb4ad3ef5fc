"""`Field(shape="column")`: each row's shape is stored in another field."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Field
from lightning_latents.dataset.batch.tensors import convert_cells, torch_dtype
from lightning_latents.dataset.fields.declared import names_of
from lightning_latents.dataset.fields.field import FieldReader, Values
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups

_MOST_AXES = 32
_MOST_ELEMENTS = 2.0**53


class ShapeColumnReader:
    """Reads a field as flat values with `flat`, and gives each row the shape that the column has for it."""

    def __init__(self, source: OpenSource, field: Field, flat: FieldReader, sample: Ints) -> None:
        self.stored_names = names_of(field)
        self.type = flat.type
        self._source = source
        self._flat = flat
        self._column = str(field.shape)
        stored = source.table.fields[self._column]
        if "int" not in str(stored.dtype) and stored.kind != "object":
            raise LatentsError(
                f"shape={self._column!r} names a field of source {source.name!r} that holds "
                f"{stored.dtype or stored.kind} values. Name one that holds a list of whole numbers in each row."
            )
        self._sizes = FieldReader(source, self._column, Field(cast="int64"), sample)

    def read(self, rows: Ints) -> Values:
        return self.convert(rows, self._source.table.locate(rows, self.stored_names))

    def convert(self, rows: Ints, located: Mapping[str, Cells]) -> Values:
        cells = cast(Cells, self._flat.convert(rows, located))
        lists = cast(Cells, self._sizes.convert(rows, located))
        lists = convert_cells(lists, torch_dtype(str(self._sizes.type.dtype)), torch_dtype("int64"))
        ranks = lists.spans.sizes // ITEM_SIZES["int64"]
        shapes = np.full((len(rows), min(int(ranks.max()), _MOST_AXES)), -1)
        fits = np.zeros(len(rows), bool)
        counts = cells.spans.sizes // ITEM_SIZES[str(self.type.dtype)]
        for rank, members in groups(ranks):
            if rank <= _MOST_AXES:
                sizes = lists.spans[members].gather(8 * rank).view(np.int64)
                shapes[members, :rank] = sizes
                fits[members] = _hold(sizes, counts[members])
        if not fits.all():
            place = int(fits.argmin())
            raise self._misfit(int(rows[place]), cells[place : place + 1], lists[place : place + 1])
        return replace(cells, shapes=shapes)

    def check_selected_rows(self) -> None:
        self._flat.check_selected_rows()

    def _misfit(self, row: int, cell: Cells, sizes: Cells) -> LatentsError:
        shape = np.frombuffer(sizes.spans.to_bytes()[0], np.int64)[:_MOST_AXES].tolist()
        return LatentsError(
            f"Field {self.stored_names[0]!r} of {self._source.describe(row)} has {cell.spans.sizes[0]:,} bytes, which "
            f"are not {self.type.dtype} of the shape {shape} that {self._column!r} gives. Correct dtype=, give empty "
            "rows a default=, or leave the row out with exclude=."
        )


def _hold(shapes: Ints, counts: Ints) -> np.ndarray:
    """Whether each shape has that many elements. The products are floats, which cannot wrap around."""
    with np.errstate(over="ignore", invalid="ignore"):
        is_sane = (shapes >= 0).all(axis=1) & (np.maximum(shapes, 1).prod(axis=1, dtype=float) < _MOST_ELEMENTS)
        fits: np.ndarray = is_sane & (shapes.prod(axis=1, dtype=float) == counts)
    return fits
