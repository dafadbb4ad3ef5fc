"""Turn CSV, TSV or JSON Lines files into the derived file that `TextTable` reads.

The table's column number `n` is stored as `values n`, with a mask `missing n` if some rows have no value. The metadata
describes each column, under its own name.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_latents.formats.derived import ColumnWriter, byte_strings, split_bytes
from lightning_latents.formats.tables.text.cell_types import stray_text, typed_columns
from lightning_latents.formats.tables.text.delimited import read_delimited
from lightning_latents.formats.tables.text.json_lines import read_json_lines
from lightning_latents.formats.tables.text.saved_text import to_utf8
from lightning_latents.storage.files.base import File

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.null())


def write_table(files: Sequence[File], is_json: bool, key: str | None, writer: ColumnWriter) -> None:
    texts = [(file.label, to_utf8(file.read(0, file.size), file.label)) for file in files]
    ambiguous: dict[str, str] = {}
    if is_json:
        columns = read_json_lines(texts)
    else:
        columns, ambiguous = typed_columns(*read_delimited(texts), key)

    stored = {}
    for number, (name, column) in enumerate(columns.items()):
        stored[f"values {number}"], description = _encode(column)
        missing = pc.is_null(column, nan_is_null=True).to_numpy()
        # Among objects, a null is a value like any other.
        if missing.any() and description["kind"] != "object":
            stored[f"missing {number}"] = missing
        if name in ambiguous:
            description["ambiguous"] = ambiguous[name]
        elif description["kind"] == "text" and name != key and not is_json:
            description["stray"] = stray_text(column)
        writer.metadata[name] = description
    writer.append(stored)


def _encode(column: pa.ChunkedArray) -> tuple[Any, dict[str, Any]]:
    """A column as `ColumnWriter` takes it, and its description. A null has no bytes, but among floats it is NaN."""
    if pa.types.is_floating(column.type):
        column = column.fill_null(float("nan"))
    if _is_number(column.type):
        numbers = column.drop_null().to_numpy()
        description = {"kind": "array", "dtype": numbers.dtype.name, "is_scalar": True}
        if not column.null_count:
            return numbers, description
        return split_bytes(numbers, column.is_valid().to_numpy() * numbers.itemsize), description
    if _is_list_of_numbers(column):
        numbers = pc.list_flatten(column).to_numpy()
        lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
        return split_bytes(numbers, lengths * numbers.itemsize), {"kind": "array", "dtype": numbers.dtype.name}
    if column.type in _TEXT_TYPES:
        return column.cast(pa.large_string()), {"kind": "text"}
    encoded = [json.dumps(value, default=str).encode() for value in column.to_pylist()]
    return byte_strings(encoded), {"kind": "object"}


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _is_list_of_numbers(column: pa.ChunkedArray) -> bool:
    if not pa.types.is_list(column.type) or not _is_number(column.type.value_type):
        return False
    return not pc.list_flatten(column).null_count
