"""The index of a folder or an archive: a derived file with a line for each row.

A column either holds its values, such as the rows' keys, or points to them. It then has a *pointer* for each row: the
value's home, its offset and size there, and its shape filled up with -1.
"""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import Blob
from lightning_latents.formats.base import Cells
from lightning_latents.formats.derived import ColumnFile, ColumnWriter, byte_strings, split_bytes, write_columns
from lightning_latents.formats.samples.labels import read_labels
from lightning_latents.storage.files.base import File
from lightning_latents.storage.memory.spans import Spans

if TYPE_CHECKING:
    import pyarrow as pa

VERSION = 4  # of this file's layout, and of the rules that fill it

KEY = "_key"
FOLDER = "_folder"
FOLDER_INDEX = "_folder_index"
LABEL = "label"
FROM_NAMES = (KEY, FOLDER, FOLDER_INDEX)

# The homes of a value: nowhere, the user's archive, the archive's converted values, and nowhere that it can be read.
ABSENT, IN_ARCHIVE, CONVERTED, OTHER_DTYPE = range(4)
SHAPE_START = 3  # in a pointer


@dataclass(frozen=True, slots=True)
class IndexColumn:
    """What one column of an index has."""

    dtype: str
    shape: tuple[int, ...] | None  # where all rows that have the value agree on it
    count: int  # of the rows that have the value
    pointer_size: int | None = None  # in numbers; None if the index holds the values
    other_dtypes: int = 0  # the number of rows whose value is not of `dtype`

    def held_cells(self, spans: Spans) -> Cells:
        """Of values that the index holds."""
        shape = self.shape or ()
        shapes = np.broadcast_to(np.array(shape, np.int64), (len(spans), len(shape)))
        if self.shape is None or spans.sizes.all():
            return Cells(spans, shapes)
        return Cells(spans, shapes, spans.sizes == 0)


@dataclass(frozen=True)
class SampleIndex:
    """An index, open for reading. `facts` has what its writer noted about all rows."""

    stored: ColumnFile
    columns: dict[str, IndexColumn]
    facts: dict[str, Any]

    @classmethod
    def read(cls, file: File) -> "SampleIndex":
        stored = ColumnFile(file)
        columns = {}
        for name, (dtype, shape, *counts) in stored.metadata["columns"].items():
            columns[name] = IndexColumn(dtype, None if shape is None else tuple(shape), *counts)
        return cls(stored, columns, stored.metadata["facts"])

    @property
    def file(self) -> File:
        return self.stored.file

    @property
    def rows(self) -> int:
        return self.stored.rows

    def keys(self) -> "pa.Array":
        import pyarrow as pa

        return self.stored.column(KEY).chunk(0).view(pa.large_string())

    def held_cells(self, name: str, rows: Ints) -> Cells:
        return self.columns[name].held_cells(self.stored.spans(name, rows))


class Pointers:
    """One field's pointers, as they are gathered. The first value gives the dtype. A row not added is absent."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._numbers = array("q")  # for each value: its row, home, offset and size, and the number of its shape
        self._shapes: dict[tuple[int, ...], int] = {}

    def add(self, row: int, home: int, offset: int, size: int, shape: tuple[int, ...] | None) -> None:
        shape_number = self._shapes.setdefault(shape or (), len(self._shapes))
        self._numbers.extend((row, home, offset, size, shape_number))

    def finish(self, rows: int) -> tuple[IndexColumn, Ints]:
        """The column's description, and its pointers as a matrix."""
        rank = max(map(len, self._shapes))
        shapes = np.array([shape + (-1,) * (rank - len(shape)) for shape in self._shapes], np.int64)
        given = np.array(self._numbers, np.int64).reshape(-1, SHAPE_START + 2)
        pointers = np.full((rows, SHAPE_START + rank), -1, np.int64)
        pointers[:, :SHAPE_START] = ABSENT, 0, 0
        pointers[given[:, 0], :SHAPE_START] = given[:, 1:-1]
        pointers[given[:, 0], SHAPE_START:] = shapes[given[:, -1]]
        shape = next(iter(self._shapes)) if len(self._shapes) == 1 else None
        other_dtypes = int(np.count_nonzero(pointers[:, 0] == OTHER_DTYPE))
        return IndexColumn(self.dtype, shape, len(given), SHAPE_START + rank, other_dtypes), pointers


class IndexWriter:
    """Gathers the columns of an index. `finish` writes it."""

    def __init__(self, stream: BinaryIO, keys: Sequence[str]) -> None:
        self._stream = stream
        self._keys = keys
        self._columns: dict[str, IndexColumn] = {}
        self._contents: dict[str, Any] = {}
        encoded = [key.encode() for key in keys]
        self._key_digest = hashlib.sha256(b"\0".join(encoded)).hexdigest()
        self.hold(KEY, "text", None, encoded)

    def hold(self, name: str, dtype: str, shape: tuple[int, ...] | None, values: Sequence[bytes]) -> None:
        """Add a column whose values lie in the index. A row that lacks the value has no bytes."""
        self._columns[name] = IndexColumn(dtype, shape, sum(map(bool, values)))
        self._contents[name] = byte_strings(values)

    def point(self, name: str, pointers: Pointers) -> None:
        """Add a column whose values lie elsewhere."""
        self._columns[name], self._contents[name] = pointers.finish(len(self._keys))

    def hold_folders(self, root: str) -> None:
        """Add the first folder below `root` in each key, and its number as in torchvision's `ImageFolder`."""
        splits = (key[len(root) :].partition("/") for key in self._keys)
        folders = [folder if slash else None for folder, slash, _ in splits]
        if all(folder is None for folder in folders):
            return
        names = sorted(set(filter(None, folders)))
        numbers = {name: number.to_bytes(8, "little") for number, name in enumerate(names)}
        self.hold(FOLDER, "text", None, [(folder or "").encode() for folder in folders])
        self.hold(FOLDER_INDEX, "int64", (), [numbers.get(folder or "", b"") for folder in folders])

    def hold_labels(self, blob: Blob, root: str) -> None:
        """Add the labels of a `dataset.json` that lies in the folder `root`, if it gives any."""
        labels = read_labels(blob, root, self._keys)
        if labels is None:
            return
        if LABEL in self._columns:
            raise LatentsError(f"{blob.label} gives labels, but the rows store a {LABEL!r} too. Remove one of them.")
        sizes = np.full(len(labels), labels[:1].nbytes)
        self._columns[LABEL] = IndexColumn(labels.dtype.name, labels.shape[1:], int(np.count_nonzero(sizes)))
        self._contents[LABEL] = split_bytes(labels.tobytes(), sizes)

    def finish(self, **facts: Any) -> None:
        def fill(writer: ColumnWriter) -> None:
            writer.append(self._contents)
            writer.metadata["columns"] = {name: astuple(column) for name, column in self._columns.items()}
            writer.metadata["facts"] = {"keys": self._key_digest, **facts}

        write_columns(fill, self._stream)
