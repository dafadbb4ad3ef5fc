"""Apply a `Field` to what a table stores: decode, reinterpret and reshape. Stored arrays are not copied here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol, cast

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.config import Field, Pack, Pad
from lightning_latents.dataset.batch.tensors import as_tensor, convert_cells, raw_bytes, to_cells, torch_dtype
from lightning_latents.dataset.batch.texts import Texts
from lightning_latents.dataset.fields.missing import advise_on_missing, describe_missing, where_setting
from lightning_latents.dataset.fields.shapes import RowShapes
from lightning_latents.dataset.select.expression import quote_name
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dtypes import ITEM_SIZES, dtype_name
from lightning_latents.errors import BadRow, LatentsError, suggest, warn
from lightning_latents.formats.base import Cells, StoredField
from lightning_latents.formats.latents.array_lists import ArrayLists
from lightning_latents.storage.memory.spans import Spans

# Arrays stay where they lie until a batch is gathered. Everything else is decoded into an array of objects.
Values = Cells | np.ndarray[Any, np.dtype[np.object_]]


@dataclass(frozen=True)
class ValueType:
    """The type of an output field, as `StoredField` is that of a stored one.

    A reader knows the first three entries. The others are the field's form in a batch, which `settle_outputs` adds
    once it has seen all sources.
    """

    kind: Literal["array", "text", "bytes", "object"]
    dtype: str | None = None  # of the bytes in `Cells`
    cast: str | None = None  # of the batch

    shape: tuple[int | None, ...] | None = None  # before padding; None for values that are not arrays of one rank
    pad: Pad | None = None
    pack: Pack | None = None  # if it is one of the packed fields
    stacked: bool = False  # all rows of a batch have one shape
    declared_uneven: bool = False
    marks_documents: bool = False  # it is the `position_ids` that `documents` adds
    row_bytes: int = 0  # the most that a sampled row has

    def __str__(self) -> str:
        return self.cast or self.kind


class Unpacker(Protocol):
    """Makes arrays of a field's cells, before its other settings apply. A bad cell raises `BadRow`, with its place."""

    stored: StoredField  # what it makes

    def unpack(self, rows: Ints, cells: Cells) -> Cells: ...


class FieldReader:
    """Reads one stored field as a `Field` declares it. The rows of `sample` tell if decoded objects are numbers."""

    def __init__(
        self, source: OpenSource, name: str, field: Field, sample: Ints, unpacker: Unpacker | None = None
    ) -> None:
        self.stored_names: tuple[str, ...] = (name,)
        self._source = source
        self._name = name
        self._field = field
        self._unpacker = unpacker
        self._stored = unpacker.stored if unpacker else _readable_field(source, name)
        self._is_decoded = self._stored.kind in ("text", "object")
        self._has_warned = False
        if isinstance(self._stored.decode, ArrayLists):
            self._refuse_array_settings()

        own_dtype = self._decoded_dtype(sample) if self._is_decoded else self._stored.dtype
        dtype = field.dtype or own_dtype
        if dtype is None:
            self._refuse_array_settings()
            self.type = ValueType(self._stored.kind)
        else:
            self.type = ValueType("array", dtype, field.cast or dtype)
            self._shapes = RowShapes(dtype, cast(Sequence[int] | None, field.shape), own_dtype, self._stored.shape)

    def read(self, rows: Ints) -> Values:
        return self.convert(rows, self._source.table.locate(rows, self.stored_names))

    def convert(self, rows: Ints, located: Mapping[str, Cells]) -> Values:
        """The values of rows whose stored fields have been located."""
        cells = located[self._name]
        self.check_missing(rows, cells)
        return self._convert(rows, cells)

    def check_missing(self, rows: Ints, cells: Cells) -> None:
        """Refuse rows that have no value, or warn once where NaN or an empty value can stand in for one."""
        if cells.missing is None or self._has_warned or not cells.missing.any():
            return
        places = np.flatnonzero(cells.missing)
        stand_in = self._stand_in(rows[places[:1]], cells[places[:1]])
        problem = describe_missing(self._source, self._name, rows[places])
        way_out = advise_on_missing(self._source, self._name)
        if stand_in is None:
            raise LatentsError(f"{problem} {way_out}")
        warn(f"{problem} They are read as {stand_in}. {way_out}")
        self._has_warned = True

    def check_selected_rows(self) -> None:
        """Say now what the table knows to be amiss with the field, and not when a batch first meets it."""
        if self._stored.doubt:
            warn(self._stored.doubt)
        if not self._stored.has_missing:
            return
        for rows in in_pieces(self._source.served):
            self.check_missing(rows, self._source.table.locate(rows, self.stored_names)[self._name])
            if self._has_warned:
                return

    def _stand_in(self, row: Ints, cell: Cells) -> str | None:
        """What a row with no value is read as, in words. None if it cannot be read."""
        try:
            self._convert(row, cell)
        except LatentsError:
            return None
        if cell.spans.sizes[0]:
            return "NaN" if "float" in str(self.type.cast) or "complex" in str(self.type.cast) else None
        return "empty arrays" if self.type.dtype else f"empty {self.type.kind}"

    def _convert(self, rows: Ints, cells: Cells) -> Values:
        if self._unpacker:
            try:
                cells = self._unpacker.unpack(rows, cells)
            except BadRow as error:
                raise self._bad_row(int(rows[error.row]), error.problem) from None
        if self.type.dtype is None:
            return np.fromiter(self._decode(rows, cells), object, len(rows))
        if self._is_decoded:
            cells = self._as_numbers(rows, self._decode(rows, cells), self.type.dtype)
        try:
            return Cells(cells.spans, self._shapes.of(cells))
        except BadRow as error:
            way_out = "Correct dtype= and shape=, or leave the row out with exclude=."
            if not cells.spans.sizes[error.row] and not self._is_decoded:
                setting = where_setting(self._source, f"size({quote_name(self._name)}) > 0")
                way_out = f"Leave empty rows out with {setting}."
            raise self._bad_row(int(rows[error.row]), error.problem, way_out) from None

    def _decoded_dtype(self, sample: Ints) -> str | None:
        """The dtype of text or objects once they are decoded. None if they are no numbers."""
        if self._field.dtype:
            self._refuse(f"holds {self._stored.kind} values, whose bytes dtype= cannot reinterpret. Use cast= instead")
        if self._field.cast or self._stored.kind == "text":
            return self._field.cast
        cells = self._source.table.locate(sample, self.stored_names)[self._name]
        if cells.missing is not None and cells.missing.any():
            problem = describe_missing(self._source, self._name, sample[cells.missing])
            raise LatentsError(f"{problem} {advise_on_missing(self._source, self._name)}")
        dtypes = set(map(_dtype_of, self._decode(sample, cells)))
        return dtypes.pop() if len(dtypes) == 1 else None

    def _decode(self, rows: Ints, cells: Cells) -> list[Any]:
        decode = self._stored.decode
        if self._stored.kind == "text":
            texts = Texts(cells.spans).take(0, len(rows))
            if texts is not None:
                return texts
            decode = bytes.decode  # to find the row that is not UTF-8
        encoded = cells.spans.to_bytes()
        if decode is None:
            return encoded
        decoded: list[Any] = []
        try:
            decoded.extend(map(decode, encoded))
        except Exception as error:
            raise self._bad_row(int(rows[len(decoded)]), f"cannot be decoded ({error})") from error
        return decoded

    def _as_numbers(self, rows: Ints, values: list[Any], dtype: str) -> Cells:
        column = self._as_column(values, dtype)
        if column is None:
            return to_cells([self._as_tensor(*pair, dtype) for pair in zip(rows.tolist(), values, strict=True)])
        raw = raw_bytes(torch.from_numpy(column).to(torch_dtype(dtype)))
        return Cells(Spans.of_rows(raw.reshape(len(rows), -1)), np.empty((len(rows), 0), np.int64))

    def _as_column(self, values: list[Any], dtype: str) -> np.ndarray[Any, Any] | None:
        """All values at once, if each is a good number or numeral. `_as_tensor` is slower, and names a bad row."""
        kinds = set(map(type, values))
        if len(kinds) > 1 or not kinds <= {str, bool, int, float}:
            return None
        try:
            column = np.array(list(map(_numeral_parser(dtype), values)) if kinds == {str} else values)
        except ValueError:
            return None
        is_right = column.dtype.kind in "bif" if self._field.cast else column.dtype.name == dtype
        return column if is_right else None

    def _as_tensor(self, row: int, value: Any, dtype: str) -> torch.Tensor:
        if value is None:
            problem = describe_missing(self._source, self._name, np.array([row]), "null")
            raise LatentsError(f"{problem} {advise_on_missing(self._source, self._name, is_decoded=True)}")
        if not self._field.cast and _dtype_of(value) != dtype:
            found = _dtype_of(value) or type(value).__name__
            raise self._bad_row(row, f"holds {found} where others hold {dtype}; cast= would convert it")
        try:
            if isinstance(value, str):
                value = _numeral_parser(dtype)(value)
            tensor: torch.Tensor = value if torch.is_tensor(value) else torch.from_numpy(np.array(value))
            return tensor.to(torch_dtype(dtype))
        except (TypeError, ValueError, OverflowError) as error:
            raise self._bad_row(row, f"holds {value!r:.60}, which is not {dtype}") from error

    def _refuse_array_settings(self) -> None:
        if self._field.shape is not None or self._field.cast or self._field.pad or self._field.crop:
            way_out = "Declare its dtype=" if self._stored.kind == "bytes" else "Add cast= if it holds numbers"
            if isinstance(self._stored.decode, ArrayLists):
                way_out = "Each row has several arrays: draw one with Choice(Field(...), axis=0)"
            self._refuse(
                f"holds {self._stored.kind} values, so it cannot be reshaped, cast, cropped or padded. {way_out}"
            )

    def _bad_row(self, row: int, problem: str, way_out: str = "") -> LatentsError:
        return bad_row(self._source, self._name, row, problem, way_out)

    def _refuse(self, problem: str) -> NoReturn:
        raise LatentsError(f"Field {self._name!r} of source {self._source.name!r} {problem}.")


class ColumnStack:
    """Reads several scalar columns as one vector."""

    def __init__(self, source: OpenSource, names: tuple[str, ...], field: Field, sample: Ints) -> None:
        self.stored_names = names
        self._source = source
        scalar = Field(dtype=field.dtype, shape=(), cast=field.cast)
        self._readers = [FieldReader(source, name, scalar, sample) for name in names]
        dtype = _widest_dtype([str(reader.type.cast) for reader in self._readers])
        self.type = ValueType("array", dtype, dtype)
        shape = cast(Sequence[int] | None, field.shape) or (len(names),)
        try:
            self._shape = np.empty(len(names)).reshape(shape).shape
        except ValueError as error:
            raise LatentsError(f"The {len(names)} columns {names} do not fill the shape {shape}.") from error

    def read(self, rows: Ints) -> Values:
        return self.convert(rows, self._source.table.locate(rows, list(dict.fromkeys(self.stored_names))))

    def convert(self, rows: Ints, located: Mapping[str, Cells]) -> Values:
        stacked = torch.empty((len(rows), len(self._readers)), dtype=torch_dtype(str(self.type.dtype)))
        for place, reader in enumerate(self._readers):
            cells = reader.convert(rows, located)
            assert isinstance(cells, Cells)
            dtype = str(reader.type.dtype)
            stacked[:, place] = as_tensor(cells.spans.gather(ITEM_SIZES[dtype]), torch_dtype(dtype), (len(rows),))
        shapes = np.broadcast_to(np.array(self._shape, np.int64), (len(rows), len(self._shape)))
        return Cells(Spans.of_rows(raw_bytes(stacked).reshape(len(rows), -1)), shapes)

    def check_selected_rows(self) -> None:
        for reader in self._readers:
            reader.check_selected_rows()


def bad_row(source: OpenSource, name: str, row: int, problem: str, way_out: str = "") -> LatentsError:
    way_out = way_out or "Mend the row, or leave it out with exclude=."
    return LatentsError(f"Field {name!r} of {source.describe(row)} {problem}. {way_out}")


def merge_values(count: int, parts: list[tuple[Ints | slice, Values, ValueType]], merged: ValueType) -> Values:
    """Put the values of several sources or options in one order. Those stored in another dtype are converted first."""
    if len(parts) == 1 and isinstance(parts[0][0], slice) and parts[0][2].dtype == merged.dtype:
        return parts[0][1]
    if merged.dtype is None and isinstance(parts[0][1], Cells):  # texts that are not decoded yet
        return Cells.merge(count, [(places, cast(Cells, cells)) for places, cells, _ in parts])
    if merged.dtype is None:
        objects = np.empty(count, object)
        for places, values, _ in parts:
            objects[places] = values
        return objects
    converted = []
    for places, cells, own in parts:
        assert isinstance(cells, Cells)
        converted.append((places, convert_cells(cells, torch_dtype(str(own.dtype)), torch_dtype(merged.dtype))))
    return Cells.merge(count, converted)


def merge_types(name: str, types: Mapping[str, ValueType]) -> ValueType:
    """The one type of a field that several labelled sources or options fill."""
    (first_label, first), *others = types.items()
    for label, other in others:
        if (other.kind, other.cast) != (first.kind, first.cast):
            raise LatentsError(
                f"Field {name!r} is {first} in {first_label}, but {other} in {label}. Convert with Field(cast=)."
            )
    if all(other == first for _, other in others):
        return first
    return ValueType(first.kind, first.cast, first.cast)


def _readable_field(source: OpenSource, name: str) -> StoredField:
    fields = source.table.fields
    if name not in fields:
        raise LatentsError(f"Source {source.name!r} has no field {name!r}. {suggest(name, fields)}")
    stored = fields[name]
    if stored.pickled and not source.config.allow_pickle:
        raise LatentsError(
            f"Field {name!r} of {source.table.label} is pickled, and unpickling can run any code. "
            "Set allow_pickle=True if you trust these files, or leave the field out."
        )
    if stored.unknown_serializer is not None and source.config.fields is None:
        raise LatentsError(
            f"Field {name!r} of source {source.name!r} was written by the serializer "
            f"{stored.unknown_serializer!r:.60}, which is not one of LitData's. If it is your own, name the field in "
            "fields=, with its dtype if it has one. If not, restore index.json."
        )
    return stored


def _numeral_parser(dtype: str) -> type[float] | type[int]:
    return float if "float" in dtype else int


def _widest_dtype(dtypes: Sequence[str]) -> str:
    """NumPy's rule keeps the values. By torch's, int64 beside float16 would become float16."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    known_to_numpy = ["float32" if name.startswith(("bfloat", "float8")) else name for name in dtypes]
    return np.result_type(*known_to_numpy).name


def _dtype_of(value: object) -> str | None:
    if isinstance(value, torch.Tensor):
        return dtype_name(value.dtype)
    if isinstance(value, bool | int | float | np.generic | np.ndarray):
        name = np.asarray(value).dtype.name
        return name if name in ITEM_SIZES else None
    return None
