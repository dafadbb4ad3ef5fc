"""Apply a `Field` to what a table stores: decode, reinterpret and reshape. Stored arrays are not copied here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.config import Field
from lightning_latents.dataset.batch.tensors import (
    as_tensor,
    convert_cells,
    element_counts,
    raw_bytes,
    to_cells,
    torch_dtype,
)
from lightning_latents.dataset.batch.texts import Texts
from lightning_latents.dataset.select.expression import quote_name
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dtypes import ITEM_SIZES, dtype_name
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.base import Cells, StoredField
from lightning_latents.storage.memory.spans import Spans

# Arrays stay where they lie until a batch is gathered. Everything else is decoded into an array of objects.
Values = Cells | np.ndarray[Any, np.dtype[np.object_]]


@dataclass(frozen=True)
class ValueType:
    kind: Literal["array", "text", "bytes", "object"]
    dtype: str | None = None  # of the bytes in `Cells`
    cast: str | None = None  # of the batch

    def __str__(self) -> str:
        return self.cast or self.kind


def stored_field(source: OpenSource, name: str) -> StoredField:
    fields = source.table.fields
    if name not in fields:
        raise LatentsError(f"Source {source.name!r} has no field {name!r}. {suggest(name, fields)}")
    if fields[name].pickled and not source.config.allow_pickle:
        raise LatentsError(
            f"Field {name!r} of {source.table.label} is pickled, and unpickling can run any code. "
            "Set allow_pickle=True if you trust these files, or leave the field out."
        )
    return fields[name]


class FieldReader:
    """`sample` is the rows from which the type of decoded objects is settled."""

    def __init__(self, source: OpenSource, name: str, field: Field, sample: Ints) -> None:
        self._source, self._name, self._field = source, name, field
        self._stored = stored = stored_field(source, name)
        if stored.unknown_serializer is not None and source.config.fields is None:
            self._refuse(
                f"was written by the serializer {stored.unknown_serializer!r:.60}, which is not one of LitData's. "
                "If it is your own, name the field in fields=, with its dtype if it has one. If not, restore index.json"
            )
        self._dtype = stored.dtype if stored.kind == "array" else field.dtype
        if stored.kind in ("text", "object"):
            if field.dtype:
                self._refuse(f"holds {stored.kind} values, whose bytes dtype= cannot reinterpret. Use cast= instead")
            self._dtype = field.cast
            if stored.kind == "object" and not field.cast:
                self._dtype = _common_dtype(self._decode(sample, source.table.locate(sample, [name])[name]))
        dtype = field.dtype or self._dtype
        self.type = ValueType("array", dtype, field.cast or dtype) if dtype else ValueType(stored.kind)
        if not dtype and (field.shape is not None or field.cast or field.pad):
            way_out = "Declare its dtype=" if stored.kind == "bytes" else "Add cast= if it holds numbers"
            self._refuse(f"holds {stored.kind} values, so it cannot be reshaped, cast or padded. {way_out}")

    def read(self, rows: Ints) -> Values:
        return self.convert(rows, self._source.table.locate(rows, [self._name]))

    @property
    def stored_names(self) -> tuple[str, ...]:
        return (self._name,)

    def convert(self, rows: Ints, located: Mapping[str, Cells]) -> Values:
        cells = located[self._name]
        if self.type.dtype is None:
            return np.fromiter(self._decode(rows, cells), object, len(rows))
        if self._stored.kind in ("text", "object"):
            cells = self._numbers(rows, self._decode(rows, cells))
        return Cells(cells.spans, self._shapes(rows, cells, ITEM_SIZES[self.type.dtype]))

    def _shapes(self, rows: Ints, cells: Cells, item_size: int) -> Ints:
        """Each row's shape after `dtype` and `shape`. It always accounts for exactly the row's bytes."""
        sizes, shapes, declared = cells.spans.sizes, cells.shapes, self._field.shape
        stored_size = ITEM_SIZES[self._dtype] if self._dtype else item_size
        fixed = self._stored.shape if declared is None and stored_size == item_size else declared
        if fixed is not None and -1 not in fixed and (declared is not None or shapes is None):
            expected = math.prod(fixed) * item_size
            self._check(rows, sizes, sizes != expected, f"shape {tuple(fixed)} of {self.type.dtype} needs {expected:,}")
            return np.broadcast_to(np.array(fixed, np.int64), (len(rows), len(fixed)))

        if declared is None and shapes is not None and stored_size == item_size:
            counts = element_counts(shapes[:1] if shapes.strides[0] == 0 else shapes)  # one line may stand for all
            self._check(rows, sizes, sizes != counts * item_size, "its recorded shape needs others")
            return shapes

        # One dimension follows from the size: the declared -1, or the last when the element size changes.
        if declared is not None:
            shapes = np.tile(np.array(declared, np.int64), (len(rows), 1))
            free = np.full(len(rows), list(declared).index(-1))
        else:
            if shapes is None:
                shapes = np.tile(np.array(self._stored.shape or (1,), np.int64), (len(rows), 1))
            shapes = shapes.copy() if shapes.shape[1] else np.ones((len(rows), 1), np.int64)
            free = np.maximum((shapes >= 0).sum(axis=1) - 1, 0)
        every = np.arange(len(rows))
        shapes[every, free] = 1
        lengths, left_over = np.divmod(sizes, np.maximum(element_counts(shapes) * item_size, 1))
        wanted = self.type.dtype if declared is None else f"shape {tuple(declared)} of {self.type.dtype}"
        self._check(rows, sizes, left_over != 0, f"that does not divide into {wanted}")
        shapes[every, free] = lengths
        return shapes

    def _check(self, rows: Ints, sizes: Ints, wrong: np.ndarray[Any, Any], expectation: str) -> None:
        if wrong.any():
            first = int(wrong.argmax())
            way_out = "Correct dtype= and shape=, or leave the row out with exclude=."
            if not sizes[first]:
                where = f"size({quote_name(self._name)}) > 0"
                way_out = f"Leave empty rows out with where={where!r}."
            raise LatentsError(
                f"Field {self._name!r} of {self._source.describe(int(rows[first]))} has {int(sizes[first]):,} bytes, "
                f"but {expectation}. {way_out}"
            )

    def _decode(self, rows: Ints, cells: Cells) -> list[Any]:
        if self._stored.kind == "text" and (texts := Texts(cells.spans).take(0, len(rows))) is not None:
            return texts
        encoded = cells.spans.to_bytes()
        decode = bytes.decode if self._stored.kind == "text" else self._stored.decode
        if decode is None:
            return encoded
        decoded: list[Any] = []
        try:
            decoded.extend(map(decode, encoded))
        except Exception as error:
            raise self._bad_row(int(rows[len(decoded)]), f"cannot be decoded ({error})") from error
        return decoded

    def _numbers(self, rows: Ints, values: list[Any]) -> Cells:
        assert self._dtype is not None
        dtype = torch_dtype(self._dtype)
        parse = float if dtype.is_floating_point else int
        if (column := self._single_numbers(values, parse)) is not None:
            raw = raw_bytes(torch.from_numpy(column).to(dtype)).reshape(len(rows), -1)
            return Cells(Spans.of_rows(raw), np.empty((len(rows), 0), np.int64))
        tensors: list[torch.Tensor] = []
        for row, value in zip(rows.tolist(), values, strict=True):
            if not self._field.cast and _dtype_of(value) != self._dtype:
                found = _dtype_of(value) or type(value).__name__
                raise self._bad_row(row, f"holds {found} where others hold {self._dtype}; cast= would convert it")
            try:
                value = parse(value) if isinstance(value, str) else value
                tensors.append((value if torch.is_tensor(value) else torch.from_numpy(np.array(value))).to(dtype))
            except (TypeError, ValueError, OverflowError) as error:
                raise self._bad_row(row, f"holds {repr(value)[:60]}, which is not {self._dtype}") from error
        return to_cells(tensors)

    def _single_numbers(self, values: list[Any], parse: type) -> np.ndarray[Any, Any] | None:
        """All values at once, where each is a good number or numeral. The slower way names a row that is not."""
        kinds = set(map(type, values))
        if len(kinds) > 1 or not kinds <= {str, bool, int, float}:
            return None
        try:
            column = np.array(list(map(parse, values)) if kinds == {str} else values)
        except ValueError:
            return None
        is_right = column.dtype.kind in "bif" if self._field.cast else column.dtype.name == self._dtype
        return column if is_right else None

    def _bad_row(self, row: int, problem: str) -> LatentsError:
        where = self._source.describe(row)
        return LatentsError(f"Field {self._name!r} of {where} {problem}. Mend the row, or leave it out with exclude=.")

    def _refuse(self, problem: str) -> NoReturn:
        raise LatentsError(f"Field {self._name!r} of source {self._source.name!r} {problem}.")


class ColumnStack:
    """Several scalar columns as one vector."""

    def __init__(self, source: OpenSource, names: tuple[str, ...], field: Field, sample: Ints) -> None:
        self._source, self._shape, self.stored_names = source, field.shape or (len(names),), names
        self._readers = [
            FieldReader(source, name, Field(dtype=field.dtype, shape=(), cast=field.cast), sample) for name in names
        ]
        dtypes = {str(reader.type.cast) for reader in self._readers}
        # NumPy's rule keeps the values. By torch's, int64 beside float16 would become float16.
        known = ("float32" if name.startswith(("bfloat", "float8")) else name for name in dtypes)
        dtype = np.result_type(*known).name if len(dtypes) > 1 else dtypes.pop()
        self.type = ValueType("array", dtype, dtype)
        try:
            self._shape = np.empty(len(names)).reshape(self._shape).shape
        except ValueError as error:
            raise LatentsError(f"The {len(names)} columns {names} do not fill the shape {self._shape}.") from error

    def read(self, rows: Ints) -> Values:
        return self.convert(rows, self._source.table.locate(rows, list(dict.fromkeys(self.stored_names))))

    def convert(self, rows: Ints, located: Mapping[str, Cells]) -> Values:
        stacked = torch.empty((len(rows), len(self._readers)), dtype=torch_dtype(str(self.type.dtype)))
        for place, reader in enumerate(self._readers):
            cells, dtype = reader.convert(rows, located), str(reader.type.dtype)
            assert isinstance(cells, Cells)
            stacked[:, place] = as_tensor(cells.spans.gather(ITEM_SIZES[dtype]), torch_dtype(dtype), (len(rows),))
        shapes = np.broadcast_to(np.array(self._shape, np.int64), (len(rows), len(self._shape)))
        return Cells(Spans.of_rows(raw_bytes(stacked).reshape(len(rows), -1)), shapes)


def field_reader(source: OpenSource, output: str, field: Field, sample: Ints) -> FieldReader | ColumnStack:
    if isinstance(field.name, tuple):
        return ColumnStack(source, field.name, field, sample)
    return FieldReader(source, output if field.name is None else str(field.name), field, sample)


def merge_values(count: int, parts: list[tuple[Ints | slice, Values, ValueType]], merged: ValueType) -> Values:
    """Put the values of several sources or options in one order. Those stored in another dtype are converted first."""
    if len(parts) == 1 and isinstance(parts[0][0], slice) and parts[0][2].dtype == merged.dtype:
        return parts[0][1]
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
    return first if all(other == first for _, other in others) else ValueType(first.kind, first.cast, first.cast)


def _dtype_of(value: object) -> str | None:
    if isinstance(value, torch.Tensor):
        return dtype_name(value.dtype)
    if isinstance(value, bool | int | float | np.generic | np.ndarray):
        name = np.asarray(value).dtype.name
        return name if name in ITEM_SIZES else None
    return None


def _common_dtype(values: list[Any]) -> str | None:
    dtypes = set(map(_dtype_of, values))
    return dtypes.pop() if len(dtypes) == 1 else None
