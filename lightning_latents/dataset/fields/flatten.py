"""Read `[N, T, ...]` fields as `N * T` rows. Row `r` is part `r % T` of stored row `r // T`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Field
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.dataset.fields.declared import Fields, all_options, map_options, names_of, stored_names
from lightning_latents.dataset.views import View
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, Checksum, StoredField, Table

_SAMPLED_ROWS = 16

Shape = tuple[int, ...]


class FlatTable(View):
    """A table whose stored rows are each cut into `parts` rows.

    `split` names the fields that are cut; all others repeat. It tells for each whether its stored shape has the axis
    that is cut. Where it has not, as with raw bytes, the user declared the shape.
    """

    def __init__(self, inner: Table, parts: int, split: dict[str, bool]) -> None:
        super().__init__(inner)
        self.parts = parts
        self.shard_rows = inner.shard_rows * parts
        self._split = split
        self.fields = {name: self._flat_field(name, field) for name, field in inner.fields.items()}

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        # Each stored row once, since some formats copy it to locate it.
        stored_rows, which = np.unique(rows // self.parts, return_inverse=True)
        located = {}
        for name, cells in self.inner.locate(stored_rows, names).items():
            located[name] = cells[which]
            if name in self._split:
                self._check(name, stored_rows, cells)
                located[name] = self._cut(name, located[name], rows % self.parts)
        return located

    def is_cut(self, name: str) -> bool:
        return name in self._split

    def file_of(self, row: int) -> str:
        return self.inner.file_of(row // self.parts)

    def checksums(self, rows: Ints) -> Iterator[Checksum]:
        for checksum in self.inner.checksums(np.unique(rows // self.parts)):
            yield replace(checksum, rows=range(checksum.rows.start * self.parts, checksum.rows.stop * self.parts))

    def keys(self) -> None:
        """The parts of a row share its key, which `inner` has."""

    def identity(self, names: Sequence[str]) -> str:
        are_split = [name in self._split for name in names]
        return f"{super().identity(names)} {self.parts} {are_split}"

    def _flat_field(self, name: str, field: StoredField) -> StoredField:
        if name not in self._split:
            return field
        if field.shape and self._split[name]:
            return replace(field, shape=field.shape[1:])
        return replace(field, shape=None)

    def _cut(self, name: str, whole: Cells, part_numbers: Ints) -> Cells:
        sizes = whole.spans.sizes // self.parts
        spans = whole.spans.narrow(part_numbers * sizes, sizes)
        shapes = whole.shapes[:, 1:] if self._split[name] and whole.shapes is not None else None
        return Cells(spans, shapes, whole.missing)

    def _check(self, name: str, stored_rows: Ints, cells: Cells) -> None:
        sizes = cells.spans.sizes
        shapes = cells.shapes if self._split[name] else None
        is_wrong = sizes % self.parts != 0
        if shapes is not None:
            is_wrong |= (sizes > 0) & (shapes[:, :1] != self.parts).all(axis=1)
        if not is_wrong.any():
            return
        first = int(is_wrong.argmax())
        row = int(stored_rows[first])
        found = f"{sizes[first]:,} bytes" if shapes is None else f"shape {shape_of(shapes[first])}"
        raise LatentsError(
            f"Field {name!r} of stored row {row} ({self.inner.file_of(row)}) has {found}, but flatten cuts every row "
            f"into {self.parts} parts along its first axis. Give all rows one length."
        )


def flatten(table: Table, fields: Fields, filtered: Sequence[str]) -> tuple[FlatTable, Fields]:
    """`Field.shape` describes a stored row, and loses its first axis here. `filtered` are the fields of `where`."""
    for field in all_options(fields):
        if field.load or isinstance(field.shape, str):
            raise LatentsError(
                f"flatten must know the shape of {field.name!r} in {table.label} at opening, so it goes with neither "
                "load= nor a shape from a column. Store the arrays first, with `lightning-latents pack`."
            )
    used = stored_names(fields)
    stored = _stored_shapes(table, [*used, *filtered])
    declared = {str(field.name): _declared_shape(table, field) for field in all_options(fields) if _is_reshaped(field)}
    shapes = {name: shape for name, shape in (stored | declared).items() if shape}
    parts = _count_parts(table, {name: shapes[name] for name in used if name in shapes})

    split = {}
    for name, shape in shapes.items():
        if shape[0] == parts:
            split[name] = stored.get(name, ())[:1] == (parts,)

    def without_first_axis(field: Field) -> Field:
        if field.shape and _is_reshaped(field) and field.name in split:
            return replace(field, shape=field.shape[1:])
        return field

    flat_fields = {name: map_options(field, without_first_axis) for name, field in fields.items()}
    return FlatTable(table, parts, split), flat_fields


def _is_reshaped(field: Field) -> bool:
    """Whether the field declares the shape of one stored field. That of stacked columns is no stored row's."""
    return bool(field.shape) and names_of(field) == (field.name,)


def _count_parts(table: Table, shapes: dict[str, Shape]) -> int:
    """The first axis of the field with the most axes. All others must share it, or hold a single value."""
    leader = max(shapes, key=lambda name: (len(shapes[name]), shapes[name][0]), default=None)
    if leader is None or shapes[leader][0] < 1:
        raise LatentsError(
            f"flatten found no field of {table.label} with rows of shape [T, ...]. "
            "Choose one with fields=, and declare the dtype and shape of raw bytes."
        )
    parts = shapes[leader][0]
    for name, shape in shapes.items():
        if shape[0] != parts and math.prod(shape) != 1:
            raise LatentsError(
                f"flatten cuts {leader!r} of {table.label}, of shape {shapes[leader]}, into {parts} rows, but "
                f"{name!r} has shape {shape}. Only single values and text repeat: leave one out with fields=."
            )
    return parts


def _stored_shapes(table: Table, sampled: Sequence[str]) -> dict[str, Shape]:
    """Those that the format fixes, and those of the `sampled` fields as their first rows have them."""
    shapes = {}
    for name, field in table.fields.items():
        if field.kind == "array" and field.shape is not None:
            shapes[name] = field.shape
        elif field.kind == "array" and name in sampled:
            shapes[name] = _sampled_shape(table, name)
    return shapes


def _sampled_shape(table: Table, name: str) -> Shape:
    cells = _sample(table, name)
    if cells.shapes is None:
        lengths = cells.spans.sizes // ITEM_SIZES[str(table.fields[name].dtype)]
        found: set[Shape] = {(length,) for length in lengths.tolist()}
    else:
        found = set(map(shape_of, cells.shapes))
    if len({shape[:1] for shape in found}) > 1:
        raise LatentsError(
            f"Field {name!r} of {table.label} has rows of shapes {min(found)} and {max(found)}, but flatten needs one "
            "length along the first axis. Leave the field out, or give all rows one length."
        )
    return min(found, default=())


def _declared_shape(table: Table, field: Field) -> Shape:
    name = str(field.name)
    first, *rest = cast(Shape, field.shape)
    dtype = field.dtype or table.fields[name].dtype
    if dtype is None:
        return ()  # The field's reader refuses a shape with no dtype.
    if first == -1:
        size = int(_sample(table, name).spans.sizes.max(initial=0))
        first = size // (math.prod(rest) * ITEM_SIZES[dtype])
    return first, *rest


def _sample(table: Table, name: str) -> Cells:
    """The first few rows, without the empty ones."""
    cells = table.locate(np.arange(min(table.rows, _SAMPLED_ROWS)), [name])[name]
    return cells[np.flatnonzero(cells.spans.sizes)]
