"""`Field(load=)`: cells that hold a whole file of arrays, or name one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config.secrets import is_url
from lightning_latents.dataset.fields.declared import SettledField
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.views import origin
from lightning_latents.errors import BadRow, LatentsError, examples
from lightning_latents.formats.arrays.blobs import Blob, Buffered, check_end, check_fits_memory, outermost
from lightning_latents.formats.arrays.readers import reader_for
from lightning_latents.formats.arrays.stored import ENCODED, StoredArray, field_of
from lightning_latents.formats.base import Cells, Table
from lightning_latents.formats.globs import only_match
from lightning_latents.formats.names import format_of
from lightning_latents.formats.registry import ARRAY_FORMATS
from lightning_latents.formats.samples.folders.row_files import map_for_parts, open_file
from lightning_latents.storage.memory.page_hints import reading_parts
from lightning_latents.storage.memory.spans import Spans


@dataclass(frozen=True)
class _Cell:
    """One cell as a blob, so that a parser copies no more than the headers."""

    spans: Spans
    size: int
    label: str = "The cell"

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        if offset < 0 or size <= 0:
            return b""
        return self.spans.narrow(offset, size).gather(size).tobytes()


class Loader:
    """Finds one array in each cell's file. The first row of `sample` tells its dtype."""

    def __init__(self, source: OpenSource, name: str, field: SettledField, sample: Ints) -> None:
        self._format = str(field.load)
        self._name = name
        self._member = field.member
        self._allow_pickle = source.config.allow_pickle
        column = source.table.fields[name]
        holds_bytes = column.kind == "bytes" or column.dtype == "uint8"
        if not (column.kind == "text" if field.load == "path" else holds_bytes):
            raise LatentsError(
                f"Field {name!r} of source {source.name!r} holds {column.dtype or column.kind} values, which "
                f'load={field.load!r} cannot read. "path" takes text, and the others take the bytes of a file.'
            )
        self._root = _root_of(source, name, field) if field.load == "path" else ""
        with reading_parts():
            first, _ = self._load(0, source.table.locate(sample[:1], [name])[name])
        self._dtype = first.dtype
        self.stored = replace(field_of(first.dtype, None), has_missing=column.has_missing, doubt=column.doubt)

    def unpack(self, rows: Ints, cells: Cells) -> Cells:
        parts: list[tuple[Ints | slice, Cells]] = []
        for place in range(len(rows)):
            array, spans = self._load(place, cells)
            if array.dtype != self._dtype:
                raise BadRow(place, f"holds {array.dtype} in {array.file.label}, where others hold {self._dtype}")
            parts.append((np.array([place]), Cells(spans, np.array([array.shape], np.int64))))
        return Cells.merge(len(rows), parts)

    def _load(self, place: int, cells: Cells) -> tuple[StoredArray, Spans]:
        """The array of one row, and where its bytes lie."""
        cell = _Cell(cells.spans[place : place + 1], int(cells.spans.sizes[place]))
        if not cell.size:
            raise BadRow(place, "is empty, and has no default=")
        try:
            blob, format = self._open(cell) if self._format == "path" else (cell, self._format)
            array = self._choose(reader_for(format, self._allow_pickle)(Buffered(blob)), blob.label)
            check_end(array.file.label, array.file.size, array.offset + array.size)
            whole, start = outermost(array.file)
            if whole is cell:
                return array, cell.spans.narrow(start + array.offset, array.size)
            return array, map_for_parts(array) or _copied(array)
        except LatentsError as error:
            raise BadRow(place, f"cannot be loaded. {str(error).removesuffix('.')}") from None

    def _open(self, cell: _Cell) -> tuple[Blob, str]:
        """The file that a cell names, and its format. A table may come from anyone, so it names only its own files."""
        name = os.fsdecode(cell.read(0, cell.size))
        path = os.path.normpath(os.path.join(self._root, name))
        if is_url(name) or "\0" in name:
            raise LatentsError(f"{name!r:.200} is no local path.")
        if not path.startswith(os.path.join(self._root, "")):
            raise LatentsError(
                f"{name!r} lies outside {self._root}. If that is meant, name the folder that holds the files with "
                "Field(root=). Relative paths start there."
            )
        format = format_of(path)
        if format not in ARRAY_FORMATS:
            raise LatentsError(f"{name!r} lacks the extension of a file of arrays: {examples(ARRAY_FORMATS)}.")
        if not os.path.isfile(path):
            raise LatentsError(f"{path} is no file. Relative paths start at Field(root=), which is {self._root}.")
        return open_file(path), format

    def _choose(self, arrays: Mapping[str, StoredArray], label: str) -> StoredArray:
        member = self._member
        if member is None or member not in arrays:
            member = only_match(member, arrays, label) if member else _only_name(arrays)
        if member is None:
            wanted = "one array" if self._member is None else repr(self._member)
            example = f"{self._name}.{next(iter(arrays), 'name')}"
            raise LatentsError(
                f"{label} holds {examples(arrays) or 'nothing'}, and not {wanted}. "
                f"Name the array after a dot, as in Field({example!r})."
            )
        array = arrays[member]
        if array.dtype in ENCODED:
            raise LatentsError(f"{label} holds {array.dtype}, and load= reads only arrays of numbers.")
        return array


def _only_name(arrays: Mapping[str, StoredArray]) -> str | None:
    return next(iter(arrays)) if len(arrays) == 1 else None


def _copied(array: StoredArray) -> Spans:
    check_fits_memory(array.file.label, array.size)
    return Spans.of_values([array.read()])


def folder_of(table: Table, name: str) -> str:
    """The folder of the table that stores a field, which may be a joined one."""
    label = origin(table, name)[0].label
    return label if os.path.isdir(label) else os.path.dirname(label)


def _root_of(source: OpenSource, name: str, field: SettledField) -> str:
    """The folder that holds the named files. By default it is that of the table which names them."""
    root = str(field.root or folder_of(source.table, name))
    if is_url(root):
        raise LatentsError(
            f'Field {name!r} of source {source.name!r} names files in {root}, but load="path" reads local files only: '
            "each row would cost a request. Copy them to a disk, and name that folder with Field(root=)."
        )
    return os.path.abspath(os.path.expanduser(root))
