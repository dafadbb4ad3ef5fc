"""Give a field's default to the rows that lack it, and say which rows have it."""

import math
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.config import Field, Pad
from lightning_latents.dataset.batch.padding import pad_value
from lightning_latents.dataset.batch.tensors import raw_bytes, torch_dtype
from lightning_latents.dataset.fields.declared import names_of
from lightning_latents.dataset.fields.field import FieldReader, Values, ValueType, merge_values
from lightning_latents.dataset.fields.settings.shape_column import ShapeColumnReader
from lightning_latents.dataset.select.scan import scan
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError, warn
from lightning_latents.formats.base import Cells
from lightning_latents.storage.memory.spans import Spans

_JSON_NULL = np.frombuffer(b"null", np.uint8)
_LOOKED_AT_ROWS = 32


class PresenceReader:
    """Reads `<field>_present`: whether each row has a value of its own."""

    type = ValueType("array", "bool", "bool")

    def __init__(self, source: OpenSource, field: Field) -> None:
        self.stored_names = names_of(field)
        self._table = source.table

    def read(self, rows: Ints) -> Values:
        return self.convert(rows, self.locate(rows))

    def locate(self, rows: Ints) -> dict[str, Cells]:
        return self._table.locate(rows, self.stored_names) if self.stored_names else {}

    def convert(self, rows: Ints, located: Mapping[str, Cells]) -> Values:
        return Cells(Spans.of_rows(self.mask(rows, located)), np.empty((len(rows), 0), np.int64))

    def mask(self, rows: Ints, located: Mapping[str, Cells]) -> Mask:
        """Empty text and empty bytes count as no value, as they do in `where`. An empty array is a value."""
        if not self.stored_names:
            return np.zeros(len(rows), bool)
        cells = located[self.stored_names[0]]
        kind = self._table.fields[self.stored_names[0]].kind
        is_present = np.ones(len(rows), bool) if cells.missing is None else ~cells.missing
        if kind != "array":
            is_present &= cells.spans.sizes > 0
        if kind == "object":
            short = np.flatnonzero(cells.spans.sizes == len(_JSON_NULL))
            is_present[short] &= (cells.spans[short].gather(len(_JSON_NULL)) != _JSON_NULL).any(axis=1)
        return is_present

    def check_selected_rows(self) -> None:
        """No row can lack it."""


class DefaultReader:
    """Reads a field that has a default. `make_reader` makes the reader of the rows that have it, from some of those."""

    def __init__(
        self,
        source: OpenSource,
        output: str,
        field: Field,
        sample: Ints,
        make_reader: Callable[[Ints], FieldReader | ShapeColumnReader],
    ) -> None:
        self._presence = PresenceReader(source, field)
        self.stored_names = self._presence.stored_names
        self._source = source
        self._output = output
        self._field = field
        self._stored = source.table.fields[self.stored_names[0]] if self.stored_names else None

        having = self._some_that_have_it(sample)
        is_typed = self._stored is not None and self._stored.kind in ("array", "text") and not field.load
        self._reader = make_reader(having) if len(having) or is_typed else None
        self.type = self._merged_type()
        self._default = self._default_element() if self.type.dtype else self._default_object()
        self._shape = self._default_shape(having) if self.type.dtype else ()

    @property
    def is_constant(self) -> bool:
        """Whether the source stores nothing that could tell the field's type."""
        return self._reader is None

    def read(self, rows: Ints) -> Values:
        return self.convert(rows, self._presence.locate(rows))

    def convert(self, rows: Ints, located: Mapping[str, Cells]) -> Values:
        is_present = self._presence.mask(rows, located)
        having = np.flatnonzero(is_present)
        lacking = np.flatnonzero(~is_present)
        parts: list[tuple[Ints | slice, Values, ValueType]] = []
        if len(lacking):
            parts.append((lacking, self._one_default()[np.zeros_like(lacking)], self.type))
        if len(having):
            assert self._reader is not None
            their_cells = {name: located[name][having] for name in self.stored_names}
            parts.append((having, self._reader.convert(rows[having], their_cells), self._reader.type))
        return merge_values(len(rows), parts, self.type)

    def check_selected_rows(self) -> None:
        if self._stored and self._stored.doubt:
            warn(self._stored.doubt)

    def _some_that_have_it(self, sample: Ints) -> Ints:
        """From the sample or, failing that, from the first selected rows that do."""
        if self._stored is None or self._stored.is_unseen:
            return sample[:0]
        pieces = (sample[start : start + _LOOKED_AT_ROWS] for start in range(0, len(sample), _LOOKED_AT_ROWS))
        having = np.concatenate([rows[self._presence.mask(rows, self._presence.locate(rows))] for rows in pieces])
        if len(having):
            return having
        for rows, located in scan(self._source.table, self.stored_names, self._source.served):
            having = rows[self._presence.mask(rows, located)]
            if len(having):
                break
        return having[:_LOOKED_AT_ROWS]

    def _merged_type(self) -> ValueType:
        """Arrays are converted at once, since the stored dtype may not hold the default."""
        field = self._field
        if self._reader is not None:
            own = self._reader.type
            return ValueType(own.kind, own.cast, own.cast)
        if isinstance(field.default, str):
            return ValueType("text")
        dtype = field.cast or field.dtype or {bool: "bool", int: "int64"}.get(type(field.default), "float32")
        return ValueType("array", dtype, dtype)

    def _one_default(self) -> Values:
        if self.type.dtype is None:
            return np.array([self._default], object)
        row = cast(bytes, self._default) * math.prod(self._shape)
        return Cells(Spans.of_values([row]), np.array([self._shape], np.int64))

    def _default_object(self) -> object:
        default = self._field.default
        if self.type.kind != "object" and not isinstance(default, str):
            raise self._unfit("Give a string, or add cast= if the field holds numbers")
        return str(default).encode() if self.type.kind == "bytes" else default

    def _default_element(self) -> bytes:
        if isinstance(self._field.default, str):
            raise self._unfit("Give a number")
        try:
            as_pad = Pad(1, value=cast(float, self._field.default))
            value = pad_value(self._output, as_pad, torch_dtype(str(self.type.dtype)))
        except LatentsError:
            raise self._unfit("Change the default, or add cast=") from None
        return raw_bytes(value).tobytes()

    def _default_shape(self, having: Ints) -> tuple[int, ...]:
        """That of the other rows, with no length along an axis in which they differ."""
        if isinstance(self._field.shape, tuple):
            return tuple(max(size, 0) for size in self._field.shape)
        if self._reader is None:
            return ()
        if not len(having):
            assert self._stored is not None
            if self._stored.shape is None:
                raise self._unfit("No selected row shows the field's shape: declare it with shape=")
            return self._stored.shape
        shapes = cast(Ints, cast(Cells, self._reader.read(having[:_LOOKED_AT_ROWS])).shapes)
        if (shapes < 0).any(axis=0).tolist() != (shapes < 0).all(axis=0).tolist():
            raise self._unfit("The rows differ in their number of axes: declare one shape with shape=")
        common = np.where((shapes == shapes[0]).all(axis=0), shapes[0], 0)
        return tuple(common[common >= 0].tolist())

    def _unfit(self, way_out: str) -> LatentsError:
        return LatentsError(
            f"Field {self._output!r} of source {self._source.name!r} holds {self.type}, and cannot be filled with "
            f"default={self._field.default!r}. {way_out}."
        )
