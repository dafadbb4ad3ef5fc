"""CSV, TSV and JSON Lines. A table is parsed once per node into a file of columns in the cache, which is mapped."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, FileSeries, StoredField, Table, sample_files
from lightning_latents.formats.tables.saved_text import to_utf8
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.files.location import Location

if TYPE_CHECKING:
    import pyarrow as pa

_FORMATS = {"csv": "csv", "tsv": "csv", "txt": "csv", "jsonl": "jsonl", "ndjson": "jsonl"}
_VERSION = 2  # of the cached columns, and of the rules that parse them


def text_format(name: str) -> str | None:
    return _FORMATS.get(name.rpartition(".")[2].lower())


def is_text_table(location: Location) -> bool:
    return location.names is not None and all(map(text_format, location.names))


def open_text_table(location: Location, key: str | None = None) -> "TextTable":
    """The column `key` stays text even where it looks like numbers, so that `1.10` does not become `1.1`."""
    assert location.names is not None
    origins = [location.folder.file(name) for name in location.names]
    return TextTable(location.label, origins, location.cache, key)


class TextTable(Table):
    """Several files make one shard, since a column's type depends on all of its values.

    A missing value has no bytes, except in a column of floats, where it is NaN.
    """

    is_parsed_whole = True

    def __init__(self, label: str, origins: Sequence[File], cache: Cache, key: str | None) -> None:
        self.label, self.format, self.origins = label, str(text_format(origins[0].label)), origins
        recipe = json.dumps([_VERSION, key, [origin.identity for origin in origins]])
        file = cache.entry("tables", recipe, lambda stream: _write_columns(origins, key, stream))
        footer_size = int.from_bytes(file.read(file.size - 8, 8), "little")
        footer = json.loads(file.read(file.size - 8 - footer_size, footer_size))
        self.files, self.shard_rows = FileSet([file]), np.array([footer["rows"]], np.int64)
        self._columns: dict[str, dict[str, Any]] = footer["columns"]
        self.fields = {name: _stored_field(column) for name, column in self._columns.items()}
        self.with_gaps = {name for name, column in self._columns.items() if column.get("gaps")}
        self.with_nans = {name for name, column in self._columns.items() if column.get("nans")}
        self.stray_text = {name: column["stray"] for name, column in self._columns.items() if column.get("stray")}

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        files, cells = np.zeros_like(rows), {}
        for name in names:
            column = self._columns[name]
            if "ambiguous" in column:
                raise LatentsError(
                    f"Column {name!r} of {self.label} holds {column['ambiguous']!r}, whose mark may set off either "
                    "thousands or decimals. Save it with commas between columns, a decimal point and no thousands "
                    "separator, or leave it out with fields=."
                )
            if "offsets" in column:
                starts, stops = self.files.numbers(files, column["offsets"] + rows * 8, "<i8", 2).T
                cells[name] = Cells(self.files.spans(files, column["data"] + starts, stops - starts))
            else:
                size = ITEM_SIZES[column["dtype"]]
                cells[name] = Cells(self.files.spans(files, column["data"] + rows * size, size))
        return cells

    def file_of(self, row: int) -> str:
        return self.label

    def sample(self) -> Iterable[bytes]:
        return sample_files(self.origins)

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        return [FileSeries(names, self.origins, (), ())]


def _stored_field(column: dict[str, Any]) -> StoredField:
    return StoredField(
        column["kind"],
        column.get("dtype"),
        () if column.get("scalar") else None,
        decode=json.loads if column["kind"] == "object" else None,
        by_default=not column["unnamed"],
    )


def _write_columns(origins: Sequence[File], key: str | None, stream: BinaryIO) -> None:
    from lightning_latents.formats.tables.cell_types import Ambiguous, stray_text
    from lightning_latents.formats.tables.text_columns import parse_columns

    texts = [(origin.label, to_utf8(origin.read(0, origin.size), origin.label)) for origin in origins]
    parsed = parse_columns(texts, text_format(origins[0].label) == "jsonl", key)
    columns: dict[str, dict[str, Any]] = {
        name: {"unnamed": name in parsed.unnamed}
        | ({"kind": "text", "ambiguous": column.example} if isinstance(column, Ambiguous) else _write(column, stream))
        for name, column in parsed.columns.items()
    }
    if text_format(origins[0].label) == "csv":
        for name, column in parsed.columns.items():
            if columns[name]["kind"] == "text" and name != key and not isinstance(column, Ambiguous):
                columns[name]["stray"] = stray_text(column)
    footer = json.dumps({"rows": parsed.rows, "columns": columns}).encode()
    stream.write(footer + len(footer).to_bytes(8, "little"))


def _write(column: "pa.ChunkedArray", stream: BinaryIO) -> dict[str, Any]:
    """Write a column's values end to end, and their offsets unless all have one size. Returns its description."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def is_number(kind: pa.DataType) -> bool:
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))

    if pa.types.is_floating(column.type):
        column = column.fill_null(float("nan"))
    entry: dict[str, Any]
    if is_number(column.type):
        values = column.drop_null().to_numpy()
        sizes = column.is_valid().to_numpy() * values.itemsize if column.null_count else None
        entry = {"kind": "array", "dtype": values.dtype.name, "scalar": True, "gaps": column.null_count}
        entry["nans"] = bool(np.isnan(values).any())
    elif pa.types.is_list(column.type) and is_number(column.type.value_type) and not pc.list_flatten(column).null_count:
        values = pc.list_flatten(column).to_numpy()
        sizes = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64) * values.itemsize
        entry = {"kind": "array", "dtype": values.dtype.name}
    else:
        is_text = column.type in (pa.string(), pa.large_string(), pa.null())
        if not is_text:
            column = pa.chunked_array([[json.dumps(value, default=str) for value in column.to_pylist()]])
        text = column.cast(pa.large_string()).fill_null("").combine_chunks()
        sizes = pc.binary_length(text).to_numpy()
        start = int(np.frombuffer(text.buffers()[1], np.int64)[text.offset])
        values = np.frombuffer(text.buffers()[2] or b"", np.uint8)[start : start + int(sizes.sum())]
        entry = {"kind": "text" if is_text else "object"}

    entry["data"] = stream.tell()
    stream.write(np.ascontiguousarray(values).data)
    if sizes is not None:
        entry["offsets"] = stream.tell()
        stream.write(bytes(8) + np.cumsum(sizes, dtype="<i8").tobytes())
    return entry
