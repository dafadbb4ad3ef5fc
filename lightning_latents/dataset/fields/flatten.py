"""Read `[N, T, ...]` fields as `N * T` rows. Row `r` is part `r % T` of stored row `r // T`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Field
from lightning_latents.dataset.fields.declared import Fields, map_options, names_of, options_of, stored_names
from lightning_latents.dataset.views import View
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, Checksum, Table

_SAMPLED_ROWS = 16

Shape = tuple[int, ...]


class FlatTable(View):
    """`split` maps the fields that are cut into `parts` to whether their stored shape has that first axis.

    Where it has not, as with raw bytes, the user declared the shape. All other fields repeat.
    """

    def __init__(self, inner: Table, parts: int, split: dict[str, bool]) -> None:
        super().__init__(inner)
        self.parts, self._split, self.shard_rows = parts, split, inner.shard_rows * parts
        self.fields = {
            name: replace(field, shape=field.shape[1:] if field.shape and split[name] else None)
            if name in split
            else field
            for name, field in inner.fields.items()
        }

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        # Each stored row once, since some formats copy it to locate it.
        stored, which = np.unique(rows // self.parts, return_inverse=True)
        located = {}
        for name, cells in self.inner.locate(stored, names).items():
            if name not in self._split:
                located[name] = cells[which]
                continue
            shapes = cells.shapes if self._split[name] else None
            self._check(name, stored, cells.spans.sizes, shapes)
            sizes = cells.spans.sizes[which] // self.parts
            spans = cells.spans[which].narrow(rows % self.parts * sizes, sizes)
            located[name] = Cells(spans, None if shapes is None else shapes[which, 1:], cells[which].missing)
        return located

    def file_of(self, row: int) -> str:
        return self.inner.file_of(row // self.parts)

    def checksums(self, rows: Ints) -> Iterator[Checksum]:
        for checksum in self.inner.checksums(np.unique(rows // self.parts)):
            yield replace(checksum, rows=range(checksum.rows.start * self.parts, checksum.rows.stop * self.parts))

    def keys(self) -> None:
        """The parts of a row share its key, which `inner` has."""

    def identity(self, names: Sequence[str]) -> str:
        return f"{super().identity(names)} {self.parts} {[name in self._split for name in names]}"

    def _check(self, name: str, rows: Ints, sizes: Ints, shapes: Ints | None) -> None:
        wrong = sizes % self.parts != 0
        if shapes is not None:
            wrong |= (sizes > 0) & (shapes[:, :1] != self.parts).all(axis=1)
        if wrong.any():
            first = int(wrong.argmax())
            found = f"{sizes[first]:,} bytes" if shapes is None else f"shape {_shape(shapes[first])}"
            raise LatentsError(
                f"Field {name!r} of stored row {rows[first]} ({self.inner.file_of(int(rows[first]))}) has {found}, but "
                f"flatten cuts every row into {self.parts} parts along its first axis. Give all rows one length."
            )


def flatten(table: Table, fields: Fields, filtered: Sequence[str]) -> tuple[FlatTable, Fields]:
    """`Field.shape` describes a stored row, and loses its first axis here. `filtered` are the fields of `where`."""
    singles = [o for field in fields.values() for o in options_of(field) if not isinstance(o.name, tuple)]
    used = stored_names(fields)
    stored = _stored_shapes(table, [*used, *filtered])
    declared = {str(o.name): _declared_shape(table, o) for o in singles if o.shape}
    shapes = {name: shape for name, shape in (stored | declared).items() if shape}

    candidates = {name: shapes[name] for name in used if name in shapes}
    parts = max(candidates.values(), key=lambda shape: (len(shape), shape[0]), default=(0,))[0]
    if parts < 1:
        raise LatentsError(
            f"flatten found no field of {table.label} with rows of shape [T, ...]. "
            "Choose one with fields=, and declare the dtype and shape of raw bytes."
        )
    for name, shape in candidates.items():
        if shape[0] != parts and math.prod(shape) != 1:
            leader = next(other for other in candidates if candidates[other][0] == parts)
            raise LatentsError(
                f"flatten cuts {leader!r} of {table.label}, of shape {candidates[leader]}, into {parts} rows, but "
                f"{name!r} has shape {shape}. Only single values and text repeat: leave one out with fields=."
            )
    split = {name: stored.get(name, ())[:1] == (parts,) for name, shape in shapes.items() if shape[0] == parts}

    def without_first_axis(field: Field) -> Field:
        is_split = field.shape and not isinstance(field.name, tuple) and field.name in split
        return replace(field, shape=field.shape[1:]) if is_split and field.shape else field

    return FlatTable(table, parts, split), {name: map_options(f, without_first_axis) for name, f in fields.items()}


def _stored_shapes(table: Table, sampled: Sequence[str]) -> dict[str, Shape]:
    shapes = {}
    for name, field in table.fields.items():
        if field.kind == "array" and field.shape is not None:
            shapes[name] = field.shape
        elif field.kind == "array" and name in sampled:
            cells = _sample(table, name)
            found = {
                (size // ITEM_SIZES[str(field.dtype)],) if cells.shapes is None else _shape(cells.shapes[place])
                for place, size in enumerate(cells.spans.sizes.tolist())
            }
            if len({shape[:1] for shape in found}) > 1:
                raise LatentsError(
                    f"Field {name!r} of {table.label} has rows of shapes {min(found)} and {max(found)}, but flatten "
                    "needs one length along the first axis. Leave the field out, or give all rows one length."
                )
            shapes[name] = min(found, default=())
    return shapes


def _declared_shape(table: Table, field: Field) -> Shape:
    (name,), shape = names_of(field), tuple(field.shape or ())
    dtype = field.dtype or table.fields[name].dtype
    if dtype is None:
        return ()  # The field's reader refuses a shape with no dtype.
    if shape[0] != -1:
        return shape
    size = int(_sample(table, name).spans.sizes.max(initial=0))
    return size // (math.prod(shape[1:]) * ITEM_SIZES[dtype]), *shape[1:]


def _sample(table: Table, name: str) -> Cells:
    """The first few rows, without the empty ones."""
    cells = table.locate(np.arange(min(table.rows, _SAMPLED_ROWS)), [name])[name]
    return cells[np.flatnonzero(cells.spans.sizes)]


def _shape(line: Ints) -> Shape:
    return tuple(size for size in line.tolist() if size >= 0)
