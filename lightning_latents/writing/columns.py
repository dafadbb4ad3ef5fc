"""Turn a user's batch into checked bytes. Nothing is stored here, so a batch that is refused leaves no trace."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.config.values import is_list, plain
from lightning_latents.dataset.batch.tensors import raw_bytes
from lightning_latents.dataset.fields.schema import METADATA_FIELDS
from lightning_latents.errors import BadRow, LatentsError, examples
from lightning_latents.formats.latents.array_lists import encode_list
from lightning_latents.formats.latents.manifest import SAFETENSORS_DTYPES, Fields, FieldSpec, is_reserved
from lightning_latents.writing.finite import nonfinite_rows

_SEVERAL_TOO_LATE = (
    "holds arrays of different shapes, but in the first batch each row's arrays had one shape, so they were stacked. "
    "Give each row as torch.nested.as_nested_tensor(arrays, layout=torch.jagged) from the first batch on"
)


@dataclass(frozen=True)
class FieldRows:
    """One field of a batch: its rows end to end. `data` may be the caller's own memory."""

    spec: FieldSpec
    data: Bytes
    bounds: Ints  # row `i` is `data[bounds[i] : bounds[i + 1]]`
    shapes: Ints | None = None  # for an uneven array
    seen_nonfinite: Sequence[int] = ()  # for the kinds whose `data` is not an array of numbers

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1

    def nonfinite(self) -> Sequence[int]:
        """The rows that hold NaN or infinity."""
        return self.seen_nonfinite or nonfinite_rows(self.data, self.spec.tensor_dtype, self.bounds[1:]).tolist()


Columns = Mapping[str, FieldRows]


class JsonRows(list[Any]):
    """Rows to store as JSON, whatever the first batch happens to hold."""


class ListRows(list[Any]):
    """Rows to store as lists of arrays, whatever the first batch happens to hold."""


@dataclass(frozen=True)
class _Array:
    """A tensor, an array or Python's numbers, as little-endian bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: Bytes


def to_columns(batch: object, fields: Fields | None, rows: Sequence[int] | int, allow_nonfinite: bool) -> Columns:
    """`fields` is what earlier batches settled. A batch of no rows gives no columns.

    `rows` has the number of each row that the batch must hold, or is that of its first.
    """
    first_row = rows if isinstance(rows, int) else rows[0]
    values = _named_values(batch)
    if fields is not None and values.keys() != fields.keys():
        raise LatentsError(
            f"The batch at row {first_row} has the fields {examples(values, 30)}, but earlier rows have "
            f"{examples(fields, 30)}. Give every batch the same fields."
        )
    lengths = {name: len(value) for name, value in values.items()}
    if len(set(lengths.values())) > 1:
        raise LatentsError(
            f"The fields of the batch at row {first_row} have different row counts: {lengths}. "
            "Each needs the rows along its first axis."
        )
    count = max(lengths.values())
    if isinstance(rows, int):
        rows = range(rows, rows + count)
    if count != len(rows):
        raise LatentsError(
            f"The batch at row {first_row} has {len(rows)} rows as input, but {count} as output. Return one row for "
            "each input row, with variants such as flips along a further axis. To leave a row out, raise SkipRow."
        )
    if not count:
        return {}
    columns = {}
    for name in fields or values:
        known = fields[name] if fields else None
        try:
            columns[name] = _column(values[name], known)
            if not allow_nonfinite:
                _check_finite(columns[name])
        except BadRow as bad:  # its row is a place in the batch
            raise BadRow(rows[bad.row], bad.problem, name) from None
    return columns


def fields_of(columns: Columns) -> Fields | None:
    return {name: column.spec for name, column in columns.items()} or None


def _named_values(batch: object) -> dict[str, Any]:
    leaves = list(_leaves(batch, "")) if isinstance(batch, Mapping) else []
    if not leaves:
        raise LatentsError(f"A batch must be a mapping from field names to rows, not {_describe(batch)}.")
    values = {}
    for name, value in leaves:
        if is_reserved(name) or name in METADATA_FIELDS or name in values:
            raise LatentsError(f"The field name {name!r} is reserved or repeated. Choose another.")
        if isinstance(value, torch.Tensor) and value.is_nested:
            value = value.unbind()
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
            value = value.tolist()
        has_rows = value.ndim > 0 if isinstance(value, torch.Tensor | np.ndarray) else is_list(value)
        if not has_rows:
            raise LatentsError(
                f"Field {name!r} is {_describe(value)}, which has no rows. "
                "Give a tensor with the rows along its first axis, or a list with an item for each row."
            )
        values[name] = value
    return values


def _leaves(batch: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in batch.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise LatentsError(f"A field's name must be a printable string, not {name!r}.")
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _column(value: Any, known: FieldSpec | None) -> FieldRows:
    if known.kind == "arrays" if known else _holds_uneven_lists(value):
        return _as_lists(value, known)
    if isinstance(value, torch.Tensor | np.ndarray):
        return _stacked(_array(value), known)
    is_json = known.kind == "json" if known else _holds_records(value)
    if is_json:
        return _as_json(value)
    if isinstance(value[0], str | bytes | bytearray | memoryview):
        return _encoded(value, known)
    if all(isinstance(item, int | float) for item in value):
        return _stacked(_array(value, known), known)
    return _listed(value, known)


def _stacked(array: _Array, known: FieldSpec | None) -> FieldRows:
    rows = array.shape[0]
    shape = array.shape[1:]
    spec = known or FieldSpec("array", array.dtype, shape)
    _check_fits(array.dtype, shape, spec, 0)
    shapes = np.tile(np.array(shape, np.int64), (rows, 1)) if spec.fixed_shape is None else None
    bounds = np.arange(rows + 1) * (len(array.data) // rows)
    return FieldRows(spec, array.data, bounds, shapes)


def _listed(items: Sequence[Any], spec: FieldSpec | None) -> FieldRows:
    arrays: dict[int, _Array] = {}
    # An empty Python list has no dtype, so those come last, and take that of the other rows.
    for place in sorted(range(len(items)), key=lambda place: is_list(items[place]) and not items[place]):
        try:
            array = _array(items[place], spec)
        except BadRow as bad:
            raise BadRow(place, _SEVERAL_TOO_LATE if _is_uneven_list(items[place]) else bad.problem) from None
        spec = spec or FieldSpec("array", array.dtype, (None,) * len(array.shape))
        _check_fits(array.dtype, array.shape, spec, place)
        arrays[place] = array
    assert spec is not None
    rows = [arrays[place] for place in range(len(items))]
    shapes = np.array([row.shape for row in rows], np.int64) if spec.fixed_shape is None else None
    bounds = np.cumsum([0, *(len(row.data) for row in rows)])
    return FieldRows(spec, np.concatenate([row.data for row in rows]), bounds, shapes)


def _holds_uneven_lists(value: Any) -> bool:
    return isinstance(value, ListRows) or (is_list(value) and not _is_array(value) and any(map(_is_uneven_list, value)))


def _is_uneven_list(item: Any) -> bool:
    """Whether a row holds several arrays that cannot be stacked into one."""
    if isinstance(item, torch.Tensor):
        return item.is_nested
    if not isinstance(item, list | tuple) or not item or not all(map(_is_array, item)):
        return False
    return len({tuple(array.shape) for array in item}) > 1


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _as_lists(items: Sequence[Any], spec: FieldSpec | None) -> FieldRows:
    encoded = []
    nonfinite = []
    for place, item in enumerate(items):
        if not (item.ndim if _is_array(item) else is_list(item)):
            raise BadRow(place, f"is {_describe(item)}, but other rows hold lists of arrays. Give all rows one type")
        try:
            arrays = list(map(_array, item.unbind() if isinstance(item, torch.Tensor) else item))
        except BadRow as bad:
            raise BadRow(place, bad.problem) from None
        for array in arrays:
            spec = spec or FieldSpec("arrays", array.dtype, axes=max(len(array.shape), 1))
            if (array.dtype, len(array.shape)) != (spec.dtype, spec.axes):
                way_out = "Give all arrays one dtype and number of axes"
                raise BadRow(place, f"has {array.dtype} of shape {array.shape}, but the field holds {spec}. {way_out}")
        if any(len(nonfinite_rows(array.data, array.dtype, np.array([len(array.data)]))) for array in arrays):
            nonfinite.append(place)
        encoded.append(encode_list([array.shape for array in arrays], [array.data for array in arrays]))
    if spec is None:
        raise BadRow(0, "is an empty list, as are the others of the first batch, so its dtype is unknown")
    return replace(_joined(spec, encoded), seen_nonfinite=nonfinite)


def _encoded(items: Sequence[Any], known: FieldSpec | None) -> FieldRows:
    spec = known or FieldSpec("text" if isinstance(items[0], str) else "bytes")
    encoded = []
    for place, item in enumerate(items):
        if spec.kind == "bytes" and isinstance(item, bytes | bytearray | memoryview):
            encoded.append(bytes(item))
        elif spec.kind == "text" and isinstance(item, str):
            try:
                encoded.append(item.encode())
            except UnicodeEncodeError as error:
                raise BadRow(place, f"is not valid Unicode ({error.reason}). Store it as bytes") from None
        else:
            raise BadRow(place, f"is {_describe(item)}, but earlier rows hold {spec}. Give all rows one type")
    return _joined(spec, encoded)


def _holds_records(items: Sequence[Any]) -> bool:
    return isinstance(items, JsonRows) or any(map(_is_record, items))


def _is_record(item: object) -> bool:
    """Whether a row is a mapping, or a list of captions or of mappings."""
    if isinstance(item, list | tuple):
        return bool(item) and isinstance(item[0], str | Mapping)
    return isinstance(item, Mapping)


def _as_json(items: Sequence[Any]) -> FieldRows:
    encoded = []
    nonfinite: list[int] = []
    for place, item in enumerate(items):
        try:
            text = json.dumps(plain(item), separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            way_out = "Give tensors and arrays as fields of their own, and images as bytes"
            raise BadRow(place, f"cannot be stored as JSON ({error}). {way_out}") from None
        if "NaN" in text or "Infinity" in text:  # as a number, or only in a string
            constants: list[str] = []
            json.loads(text, parse_constant=constants.append)
            nonfinite += [place] if constants else []
        encoded.append(text.encode())
    return replace(_joined(FieldSpec("json"), encoded), seen_nonfinite=nonfinite)


def _joined(spec: FieldSpec, encoded: Sequence[bytes]) -> FieldRows:
    data = np.frombuffer(b"".join(encoded), np.uint8)
    bounds = np.cumsum([0, *map(len, encoded)])
    return FieldRows(spec, data, bounds)


def _array(value: Any, known: FieldSpec | None = None) -> _Array:
    if isinstance(value, list | tuple) and _are_stackable(value):
        value = torch.stack(list(value))
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype in SAFETENSORS_DTYPES and value.layout == torch.strided and not (value.is_meta or value.is_nested):
            resolved = value.detach().cpu().resolve_conj().resolve_neg()
            return _Array(dtype, tuple(value.shape), raw_bytes(resolved))
    else:
        array = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _python_numbers(value, known)
        if array is not None and array.dtype.name in SAFETENSORS_DTYPES:
            data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
            return _Array(array.dtype.name, array.shape, data)
    way_out = "Give dense tensors or arrays, numbers, strings or bytes, of one type for all rows"
    raise BadRow(0, f"is {_describe(value)}, which cannot be stored. {way_out}")


def _are_stackable(values: Sequence[Any]) -> bool:
    """Whether these are tensors with axes, all of one kind. NumPy could not take those on a GPU, or in bfloat16."""
    if not all(isinstance(value, torch.Tensor) and value.ndim and not value.is_nested for value in values):
        return False
    return len({(value.shape, value.dtype, value.device) for value in values}) == 1


def _python_numbers(value: Any, known: FieldSpec | None) -> np.ndarray[Any, Any] | None:
    """Python's numbers have no width, so they take the field's dtype wherever that changes no value."""
    if not (isinstance(value, int | float) or is_list(value)):
        return None
    try:
        array = np.array(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype.kind not in "biuf":
        return None
    if array.dtype.kind == "f":
        # NumPy rounds whole numbers to floats when no integer dtype holds them all.
        large = np.array(value, object)[np.abs(array) >= 2**53]
        if any(isinstance(number, int) and float(number) != number for number in large.flat):
            return None
    if known is None or known.dtype is None or known.dtype.startswith(("bfloat", "float8")):
        return array if array.size else array.astype(np.int64)
    with np.errstate(all="ignore"):
        converted = array.astype(known.dtype)
    return converted if converted.tolist() == array.tolist() else array


def _check_fits(dtype: str, shape: tuple[int, ...], spec: FieldSpec, place: int) -> None:
    if dtype != spec.dtype or spec.shape is None or len(shape) != len(spec.shape):
        way_out = "Give all rows one dtype and number of axes"
    elif spec.fixed_shape not in (None, shape):
        way_out = "For uneven shapes, give the field as a list of tensors from the first batch on"
    else:
        return
    raise BadRow(place, f"is {dtype} of shape {shape}, but earlier rows hold {spec}. {way_out}")


def _check_finite(column: FieldRows) -> None:
    bad = column.nonfinite()
    if bad:
        others = f", as do {len(bad) - 1:,} more rows of its batch" if len(bad) > 1 else ""
        way_out = "Mend the input, use a dtype of wider range, or set allow_nonfinite=True"
        raise BadRow(bad[0], f"holds NaN or infinity{others}. {way_out}")


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor) and value.is_nested:
        return "a nested tensor"
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{type(value).__name__}({value.dtype}, shape {tuple(value.shape)})"
    return f"{type(value).__name__} {value!r:.60}"
