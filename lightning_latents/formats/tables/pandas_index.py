"""Recognise the index that pandas saves beside a table's columns."""

import re
from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

UNNAMED_IN_ARROW = "__index_level_0__"

_UNNAMED_IN_TEXT = re.compile(r"Unnamed: [0-9.]+")


def is_unnamed_index(name: str) -> bool:
    """Whether pandas made up this name of a column."""
    return name.startswith("__index_level_") or _UNNAMED_IN_TEXT.fullmatch(name) is not None


def leading_index_columns(names: Iterable[str]) -> list[str]:
    """The index of a table that has no metadata. One that was read back and saved again has two."""
    return list(takewhile(is_unnamed_index, names))


def stored_index_columns(schema: "pa.Schema") -> list[str]:
    """The columns of a Parquet or Arrow file that hold an index."""
    described = _described_indexes(schema)
    return [name for name in schema.names if name in described or is_unnamed_index(name)]


def range_index(schema: "pa.Schema", rows: int) -> tuple[str, range] | None:
    """The name and values of a `RangeIndex`, which is saved in the metadata and has no column."""
    for index in _described_indexes(schema):
        match index:
            case {"kind": "range", "name": name, "start": int(start), "stop": int(stop), "step": int(step)}:
                fits_int64 = step != 0 and max(abs(start), abs(stop)) < 2**62
                # A program that filters the table keeps the metadata, which then no longer holds.
                if not fits_int64 or len(range(start, stop, step)) != rows:
                    return None
                if not isinstance(name, str) or name in schema.names:
                    name = UNNAMED_IN_ARROW
                return None if name in schema.names else (name, range(start, stop, step))
    return None


def _described_indexes(schema: "pa.Schema") -> list[Any]:
    try:
        return list(schema.pandas_metadata["index_columns"])
    except (ValueError, TypeError, KeyError):
        return []
