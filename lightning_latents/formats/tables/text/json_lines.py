"""Parse JSON Lines into typed columns. The members of nested objects become columns with dotted names.

`pyarrow.json` does the work. Python's `json`, which is five times slower, reads the files that Arrow refuses or rounds:
those with NaN, Infinity or integers beyond int64. It also names a bad line, which Arrow cannot.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from lightning_latents.errors import LatentsError, examples

_BLOCK_BYTES = 2**24
_DEEPEST = 100
_INT64 = range(-(2**63), 2**63)

_Texts = Sequence[tuple[str, bytes]]  # each file's label and content


def read_json_lines(texts: _Texts) -> dict[str, pa.ChunkedArray]:
    """The columns of files that make one table."""
    label = texts[0][0]
    _refuse_deep_nesting(texts)
    table = _parse_with_arrow(b"\n".join(data for _, data in texts))
    if table is None:
        records = [_parse_line(*line) for line in _lines(texts)]
        columns = list(_columns_of(records, "", label))
        table = pa.Table.from_arrays([column for _, column in columns], [name for name, _ in columns])
    if not table.num_columns:
        raise LatentsError(f"{label} has no rows. Restore it, or correct the path.")
    if len(set(table.column_names)) < table.num_columns:
        raise LatentsError(f"{label} has two columns of one name: {examples(table.column_names, 30)}. Rename one.")
    return dict(zip(table.column_names, table.columns, strict=True))


def _parse_with_arrow(data: bytes) -> pa.Table | None:
    """None if Arrow cannot give the values as they are written."""

    def parse(schema: pa.Schema | None) -> pa.Table:
        read_options = pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES, use_threads=False)
        parse_options = pyarrow.json.ParseOptions(explicit_schema=schema)
        return pyarrow.json.read_json(pa.BufferReader(data), read_options, parse_options)

    try:
        table = parse(None)
        if any(map(_may_be_rounded, _flattened(table).columns)):
            return None
        schema = pa.schema([field.with_type(_without_times(field.type)) for field in table.schema])
        return _flattened(table if schema == table.schema else parse(schema))
    except pa.ArrowException:
        return None


def _flattened(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _may_be_rounded(column: pa.ChunkedArray) -> bool:
    """Arrow turns integers beyond int64, such as hashes, into floats."""
    if not pa.types.is_floating(column.type):
        return False
    largest = pc.max(pc.abs(column)).as_py() or 0
    return bool(_INT64.stop <= largest < math.inf)


def _without_times(kind: pa.DataType) -> pa.DataType:
    """Arrow takes a string such as `2024-01-02` for a time, and would write it back in another way."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _columns_of(records: list[dict[str, Any]], prefix: str, label: str) -> Iterator[tuple[str, pa.Array]]:
    for member in dict.fromkeys(member for record in records for member in record):
        values = [record.get(member) for record in records]
        kinds = set(map(type, values)) - {type(None)}
        if kinds == {dict}:
            yield from _columns_of([value or {} for value in values], f"{prefix}{member}.", label)
        elif kinds == {int} and any(value not in _INT64 for value in filter(None, values)):
            yield prefix + member, pa.array([None if value is None else str(value) for value in values])
        else:
            yield prefix + member, _of_one_type(values, prefix + member, label)


def _of_one_type(values: list[Any], name: str, label: str) -> pa.Array:
    try:
        try:
            return pa.array(values)
        except (pa.ArrowInvalid, OverflowError):
            # Among floats, and in lists, `pyarrow.json` reads a large integer as a float.
            return pa.array(json.loads(json.dumps(values), parse_int=float))
    except (pa.ArrowException, UnicodeError) as error:
        one_of_each_type = {type(value): value for value in reversed(values) if value is not None}
        raise LatentsError(
            f"The member {name!r} in {label} has values that do not fit one type, such as "
            f"{examples(one_of_each_type.values()):.200}. Give it one type, and write null for a missing value."
        ) from error


def _lines(texts: _Texts) -> Iterator[tuple[str, int, bytes]]:
    """Each line that is not blank, after its file's label and its number."""
    for label, data in texts:
        for number, line in enumerate(data.split(b"\n"), 1):
            if line.strip():
                yield label, number, line


def _parse_line(label: str, number: int, line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except RecursionError:
        raise _not_a_row(label, number, line, f"it is nested over {_DEEPEST} deep") from None
    except ValueError as error:
        raise _not_a_row(label, number, line, getattr(error, "msg", str(error))) from error
    if not isinstance(record, dict):
        raise _not_a_row(label, number, line, "it is not an object")
    return record


def _refuse_deep_nesting(texts: _Texts) -> None:
    """It would overflow Arrow's stack."""
    for label, number, line in _lines(texts):
        brackets = line.count(b"[") + line.count(b"{")
        if brackets > _DEEPEST and _is_deeper(_parse_line(label, number, line), _DEEPEST):
            raise _not_a_row(label, number, line, f"it is nested over {_DEEPEST} deep")


def _is_deeper(value: object, depth: int) -> bool:
    if depth < 0:
        return True
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and any(_is_deeper(item, depth - 1) for item in value)


def _not_a_row(label: str, number: int, line: bytes, problem: str) -> LatentsError:
    return LatentsError(
        f"Line {number:,} of {label} is not a row ({problem}): {line.decode()!r:.80}. "
        "JSON Lines has one whole object on each line."
    )
