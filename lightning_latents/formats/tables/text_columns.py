"""The typed columns of one or several CSV or JSON Lines files."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.tables.cell_types import Ambiguous, typed_columns
from lightning_latents.formats.tables.delimited import read_delimited

_BLOCK_BYTES = 2**24  # and so the longest line
_DEEPEST = 100


@dataclass(frozen=True)
class Columns:
    rows: int
    columns: dict[str, pa.ChunkedArray | Ambiguous]
    unnamed: set[str]


def parse_columns(texts: Sequence[tuple[str, bytes]], is_json: bool, key: str | None) -> Columns:
    """`texts` holds each file's label and content."""
    if is_json:
        table = _read_json_lines(texts)
        return Columns(table.num_rows, dict(zip(table.column_names, table.columns, strict=True)), set())
    first, *others = files = [read_delimited(data, label) for label, data in texts]
    for (label, _), other in zip(texts[1:], others, strict=True):
        if other.columns.keys() != first.columns.keys():
            raise LatentsError(
                f"{label} has the columns {examples(other.columns, 30)}, but {texts[0][0]} has "
                f"{examples(first.columns, 30)}. The files of one table must agree."
            )
    columns = {
        name: pa.chunked_array([chunk for file in files for chunk in file.columns[name].chunks], pa.large_string())
        for name in first.columns
    }
    return Columns(len(next(iter(columns.values()))), typed_columns(columns, first.delimiter, key), first.unnamed)


def _read_json_lines(texts: Sequence[tuple[str, bytes]]) -> pa.Table:
    """Members of nested objects become columns with dotted names."""
    data = b"\n".join(data for _, data in texts)
    _check_lines(texts, only_deep=True)

    def read(schema: pa.Schema | None) -> pa.Table:
        options = pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES, use_threads=False)
        return pyarrow.json.read_json(pa.BufferReader(data), options, pyarrow.json.ParseOptions(explicit_schema=schema))

    try:
        table = read(None)
        schema = pa.schema([field.with_type(_without_times(field.type)) for field in table.schema])
        table = table if schema == table.schema else read(schema)
    except pa.ArrowException as error:
        _check_lines(texts, only_deep=False)
        table = _read_in_python(data, texts[0][0], error)
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    if not table.num_columns:
        raise LatentsError(f"{texts[0][0]} has no rows. Restore it, or correct the path.")
    if len(set(table.column_names)) < table.num_columns:
        raise LatentsError(
            f"{texts[0][0]} has two columns of one name: {examples(table.column_names, 30)}. Rename one."
        )
    return _with_whole_identifiers(table, data)


def _with_whole_identifiers(table: pa.Table, data: bytes) -> pa.Table:
    """Arrow rounds integers beyond int64, such as hashes, to floats. They stay text, as in a CSV."""
    for place, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if pa.types.is_floating(column.type) and 2**63 <= (pc.max(pc.abs(column)).as_py() or 0) < math.inf:
            values = [_member(json.loads(line), name) for line in data.split(b"\n") if line.strip()]
            if len(values) == len(column) and {int} == set(map(type, values)) - {type(None)}:
                table = table.set_column(place, name, pa.array([None if v is None else str(v) for v in values]))
    return table


def _member(record: object, name: str) -> object:
    if not isinstance(record, dict):
        return None
    first, _, rest = name.partition(".")
    return record[name] if name in record else _member(record.get(first), rest)


def _read_in_python(data: bytes, label: str, refusal: Exception) -> pa.Table:
    """Python's `json` writes NaN and Infinity, which some versions of Arrow refuse."""
    records = [json.loads(line) for line in data.split(b"\n") if line.strip()]
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record.get(name) for record in records]
        try:
            columns[name] = pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):
            kinds = {type(value): value for value in reversed(values) if value is not None}
            raise LatentsError(
                f"The member {name!r} in {label} has values that do not fit one type, such as "
                f"{examples(kinds.values()):.200}. Give it one type, and write null for a missing value."
            ) from refusal
    return pa.table(columns)


def _without_times(kind: pa.DataType) -> pa.DataType:
    """Arrow takes a string such as `2024-01-02` for a time, and would write it back in another way."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _check_lines(texts: Sequence[tuple[str, bytes]], *, only_deep: bool) -> None:
    """Arrow counts rows within a block, so it cannot name a bad line. Deep nesting would overflow its stack."""
    for label, data in texts:
        for number, line in enumerate(data.split(b"\n"), 1):
            if not line.strip() or (only_deep and line.count(b"[") + line.count(b"{") <= _DEEPEST):
                continue
            try:
                value = json.loads(line)
                problem = None if isinstance(value, dict) else "it is not an object"
                if _is_deeper(value, _DEEPEST):
                    problem = f"it is nested over {_DEEPEST} deep"
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", f"it is nested over {_DEEPEST} deep")
            if problem:
                raise LatentsError(
                    f"Line {number:,} of {label} is not a row ({problem}): {line.decode()!r:.80}. "
                    "JSON Lines has one whole object on each line."
                )


def _is_deeper(value: object, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_is_deeper(item, depth - 1) for item in items)
