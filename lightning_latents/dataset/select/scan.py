"""Read scalar fields of all selected rows, for filters and keys. It happens once per node; the result is cached."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.select.skipped import read_past_damage
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, StoredField, Table
from lightning_latents.order.selection import Selection

SCAN_BYTES = 2**26  # formats that cannot map a row hold a copy of it

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Scalars:
    """Numbers, or strings as objects. Where a value is missing, it is 0, NaN or empty."""

    values: Array
    missing: Array

    @property
    def is_blank(self) -> Array:
        """Missing, or an empty text, since a table cannot tell the two apart."""
        return self.missing | (self.values == "") if self.values.dtype == object else self.missing


@dataclass(frozen=True)
class Reference:
    """A stored field, and the members to follow within it: those of a decoded object, or one element of an array."""

    name: str
    members: tuple[str, ...] = ()


def find_reference(name: str, fields: Mapping[str, StoredField]) -> Reference | None:
    """The longest start of a dotted name that is a stored field, and the members that follow it."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        start = ".".join(parts[:length])
        members = tuple(parts[length:])
        if start not in fields:
            continue
        kind = fields[start].kind
        are_indices = kind == "array" and all(map(str.isdecimal, members))
        if are_indices and len(members) > 1:
            raise LatentsError(f"{name!r} gives {start!r} several indices. Give one, which counts through all axes.")
        if not members or kind == "object" or are_indices:
            return Reference(start, members)
    return None


@dataclass
class Columns:
    """Some fields of some rows, located. Each is read when it is first asked for."""

    table: Table
    rows: Ints
    located: Mapping[str, Cells]
    allow_pickle: bool
    _read: dict[Reference, Scalars] = field(default_factory=dict)

    def read(self, reference: Reference) -> Scalars:
        if reference not in self._read:
            cells = self.located[reference.name]
            scalars = read_scalars(self.table, reference.name, self.rows, cells, self.allow_pickle, reference.members)
            self._read[reference] = scalars
        return self._read[reference]

    def size(self, name: str) -> Ints:
        return self.located[name].spans.sizes


def scan_columns(
    table: Table, names: Sequence[str], selection: Selection, allow_pickle: bool, skipped: Ints | None = None
) -> Iterator[Columns]:
    return (Columns(table, rows, located, allow_pickle) for rows, located in scan(table, names, selection, skipped))


def scan(
    table: Table, names: Sequence[str], selection: Selection, skipped: Ints | None = None
) -> Iterator[tuple[Ints, dict[str, Cells]]]:
    """The rows in pieces, with these fields located and no others. Those in `skipped` may be damaged."""

    def locate(rows: Ints) -> dict[str, Cells]:
        return table.locate(rows, names) if names else {}

    pieces = Pieces(selection, SCAN_BYTES, first_rows=32)
    for rows in pieces:
        located = locate(rows) if skipped is None else read_past_damage(locate, rows, skipped, selection)
        size = sum(int(cells.spans.sizes.sum()) for cells in located.values())
        pieces.saw(max(size, 1))
        yield rows, located


def read_scalars(
    table: Table, name: str, rows: Ints, cells: Cells, allow_pickle: bool, members: Sequence[str] = ()
) -> Scalars:
    """`members` lead into a decoded object, such as JSON, or number an element of an array."""
    stored, sizes = table.fields[name], cells.spans.sizes

    def refuse(place: int, problem: str) -> LatentsError:
        return LatentsError(
            f"Field {'.'.join([name, *members])!r} of row {rows[place]} ({table.file_of(int(rows[place]))}) {problem}. "
            "Filters and keys take single numbers and text; size(field) gives the bytes of any field."
        )

    if stored.kind == "array":
        size = ITEM_SIZES[str(stored.dtype)]
        if members:
            start = min(int(members[0]), 2**40) * size
            has_it = sizes > start
            cells = Cells(cells.spans.narrow(start * has_it, size * has_it))
            sizes = cells.spans.sizes
        if (wrong := (sizes != 0) & (sizes != size)).any():
            raise refuse(int(wrong.argmax()), f"holds {sizes[wrong][0] // size:,} values")
        raw = np.zeros((len(rows), size), np.uint8)
        raw[sizes > 0] = cells.spans[np.flatnonzero(sizes)].gather(size)
        values = _as_numbers(raw, str(stored.dtype))
        return Scalars(values, (sizes == 0) | np.isnan(values))
    decode = bytes.decode if stored.kind == "text" else stored.decode
    if decode is None:
        raise refuse(0, "holds raw bytes")
    if stored.pickled and not allow_pickle:
        raise LatentsError(
            f"Field {name!r} of {table.label} is pickled, and unpickling can run any code. "
            "Set allow_pickle=True if you trust these files."
        )
    decoded: list[Any] = []
    try:
        decoded.extend(map(decode, cells.spans.to_bytes()))
    except Exception as error:
        raise refuse(len(decoded), f"cannot be decoded ({error})") from error
    if stored.kind == "text":
        return Scalars(np.array(decoded, object), np.zeros(len(rows), bool))

    decoded = [_member(value, members) for value in decoded]
    is_text = any(isinstance(value, str) for value in decoded)
    for place, value in enumerate(decoded):
        if value is not None and not isinstance(value, str if is_text else int | float):
            raise refuse(place, f"holds {value!r:.60}" + (", where others hold text" if is_text else ""))
    missing = np.array([value is None or value != value for value in decoded])
    filled = [("" if is_text else 0) if value is None else value for value in decoded]
    return Scalars(np.array(filled, object if is_text else None), missing)


def _as_numbers(raw: Array, dtype: str) -> Array:
    if not dtype.startswith(("bfloat", "float8")):
        return raw.view(dtype)[:, 0]
    from lightning_latents.dataset.batch.tensors import as_tensor, torch_dtype

    return as_tensor(raw, torch_dtype(dtype), (len(raw),)).float().numpy()


def _member(value: Any, members: Sequence[str]) -> Any:
    for member in members:
        if isinstance(value, list | tuple) and member.isdecimal():
            value = value[int(member)] if int(member) < len(value) else None
        else:
            value = value.get(member) if isinstance(value, dict) else None
    # NumPy's and torch's scalars.
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value
