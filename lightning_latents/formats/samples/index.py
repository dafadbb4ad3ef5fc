"""The cached index of a folder or an archive: for each column its records, then a JSON footer that describes them."""

import hashlib
import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import Blob, check_fits_memory, not_valid
from lightning_latents.formats.names import split_name
from lightning_latents.formats.records import HEAD, HERE, RecordList
from lightning_latents.formats.samples.naming import as_key
from lightning_latents.storage.files.base import File

if TYPE_CHECKING:
    import pyarrow as pa

VERSION = 1  # of this file's layout, and of the rules that fill it
KEY, FOLDER, FOLDER_INDEX, LABEL = "_key", "_folder", "_folder_index", "label"
FROM_NAMES = (KEY, FOLDER, FOLDER_INDEX)


@dataclass(frozen=True, slots=True)
class Column:
    dtype: str
    shape: tuple[int, ...] | None  # where all rows that have the value agree on it
    start: int
    rank: int
    count: int  # of the rows that have the value


@dataclass(frozen=True)
class Index:
    file: File
    rows: int
    columns: dict[str, Column]
    facts: dict[str, Any]

    @classmethod
    def read(cls, file: File) -> "Index":
        size = int.from_bytes(file.read(max(file.size - 8, 0), 8), "little")
        try:
            footer = json.loads(file.read(max(file.size - 8 - size, 0), size))
            columns = {
                name: Column(dtype, None if shape is None else tuple(shape), *rest)
                for name, (dtype, shape, *rest) in footer["columns"].items()
            }
            return cls(file, footer["rows"], columns, footer["facts"])
        except (ValueError, LookupError, TypeError) as error:
            raise LatentsError(f"The cached index {file.label} is damaged. Delete it, and run again.") from error

    def keys(self) -> "pa.Array":
        import pyarrow as pa

        start = self.columns[KEY].start
        sizes = np.frombuffer(self.file.read(start, self.rows * HEAD * 8), "<i8")[2::HEAD]
        offsets = np.append(0, np.cumsum(sizes))
        text = self.file.read(start - int(offsets[-1]), int(offsets[-1]))
        return pa.LargeStringArray.from_buffers(self.rows, pa.py_buffer(offsets), pa.py_buffer(text))


class IndexWriter:
    def __init__(self, stream: BinaryIO, keys: Sequence[str]) -> None:
        self._stream, self._keys = stream, keys
        self._columns: dict[str, list[Any]] = {}
        encoded = [key.encode() for key in keys]
        self._key_digest = hashlib.sha256(b"\0".join(encoded)).hexdigest()
        self.hold(KEY, "text", None, encoded)

    def hold(self, name: str, dtype: str, shape: tuple[int, ...] | None, values: Sequence[bytes]) -> None:
        """A column whose values lie in the index, just before its records."""
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        records = np.empty((len(values), HEAD + len(shape or ())), "<i8")
        records[:, 0], records[:, 1], records[:, 2] = HERE, self._stream.tell() + np.cumsum(sizes) - sizes, sizes
        records[:, HEAD:] = shape or ()
        self._stream.write(b"".join(values))
        self._columns[name] = [dtype, shape, self._stream.tell(), len(shape or ()), int(np.count_nonzero(sizes))]
        self._stream.write(records.tobytes())

    def point(self, name: str, dtype: str, records: RecordList) -> None:
        """A column whose values lie elsewhere."""
        start, shapes = self._stream.tell(), records.shapes
        rank = records.write(self._stream, len(self._keys))
        self._columns[name] = [dtype, shapes[0] if len(shapes) == 1 else None, start, rank, records.count]

    def hold_folders(self, root: str) -> None:
        """The first folder below `root` in each key, and its number as in torchvision's `ImageFolder`."""
        if any("/" in key[len(root) :] for key in self._keys):
            folders = [key[len(root) : max(key.find("/", len(root)), 0)] for key in self._keys]
            numbers = {name: number.to_bytes(8, "little") for number, name in enumerate(sorted(set(folders) - {""}))}
            self.hold(FOLDER, "text", None, [name.encode() for name in folders])
            self.hold(FOLDER_INDEX, "int64", (), [numbers.get(name, b"") for name in folders])

    def hold_labels(self, blob: Blob, root: str) -> None:
        """From a `dataset.json` as StyleGAN and EDM write it: `{"labels": [[file name, label], ...]}`."""
        check_fits_memory(blob.label, blob.size)
        try:
            content = json.loads(blob.read(0, blob.size))
            if not isinstance(content, dict) or not _is_pairs(content.get("labels")):
                return
            stems = {root + as_key(split_name(name.replace("\\", "/"))[0]): label for name, label in content["labels"]}
            if len(stems) != len(content["labels"]):
                raise ValueError("it names a file twice")
            if missing := [key for key in self._keys if key not in stems]:
                raise LatentsError(
                    f"{blob.label} has no label for {len(missing):,} of the {len(self._keys):,} rows, such as "
                    f"{examples(missing)}. Add them, or remove those files."
                )
            labels = np.array([stems[key] for key in self._keys])
            if labels.dtype.kind not in "if":
                raise ValueError("its labels are not all numbers")
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise not_valid(blob, "dataset.json", error) from error
        if LABEL in self._columns:
            raise LatentsError(f"{blob.label} gives labels, but the rows store a {LABEL!r} too. Remove one of them.")
        labels = labels.astype("<i8" if labels.dtype.kind == "i" else "<f4")
        self.hold(LABEL, labels.dtype.name, labels.shape[1:], [label.tobytes() for label in labels])

    def finish(self, **facts: Any) -> None:
        content = {"rows": len(self._keys), "columns": self._columns, "facts": {"keys": self._key_digest, **facts}}
        footer = json.dumps(content).encode()
        self._stream.write(footer + len(footer).to_bytes(8, "little"))


def common_root(keys: Sequence[str]) -> str:
    """The folder, with its slash, that an archive wraps all of its rows in."""
    root, last = posixpath.dirname(min(keys, default="")), max(keys, default="")
    while root and not last.startswith(f"{root}/"):
        root = posixpath.dirname(root.rstrip("/")).rstrip("/")
    return f"{root}/" if root else ""


def _is_pairs(labels: object) -> bool:
    return isinstance(labels, list) and bool(labels) and isinstance(labels[0], list)
