"""A file per row.

A million files cannot stay mapped, so rows are copied with plain reads. Each file's header is read with its data: a
file that is written again in place cannot be misread through something cached.
"""

import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import MOST_FIELDS, Blob, Memory, Value, check_fits_memory
from lightning_latents.formats.arrays.stacked import field_of
from lightning_latents.formats.base import Cells, FileSeries, StoredField, Table, spread
from lightning_latents.formats.names import format_of_extension, last_part
from lightning_latents.formats.records import locate_records
from lightning_latents.formats.samples.index import FROM_NAMES, Index
from lightning_latents.formats.samples.listing import PATH_COLUMN
from lightning_latents.formats.samples.values import field_name, is_array_extension, parser_for, same_name
from lightning_latents.storage.files.base import File, LocalFile
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory.maps import Map
from lightning_latents.storage.memory.spans import Spans

if TYPE_CHECKING:
    import pyarrow as pa

_PROBED_ROWS = 16
_SAMPLE_BYTES = 4096
_LARGEST_WHOLE_READ = 2**20  # beyond it, only the headers and the wanted values are read
_ROWS_AT_ONCE = 65536
_READ_ONLY = os.O_RDONLY | os.O_NONBLOCK  # opening a pipe must not wait


@dataclass(frozen=True)
class _Home:
    """Which of a row's files holds a field, and under what name."""

    role: str
    name: str
    dtype: str


class FolderTable(Table):
    layout = "samples"

    def __init__(self, root: str, listing: Index, source: Source) -> None:
        self.format, self.label, self.listing = listing.facts["format"], root, listing
        self._root, self._allow_pickle = os.path.join(root, ""), source.allow_pickle
        self._roles = [name.removeprefix(PATH_COLUMN) for name in listing.columns if name.startswith(PATH_COLUMN)]
        self._main = [role for role in self._roles if format_of_extension(role.rpartition(".")[2]) == self.format]
        self.shard_rows = np.array([listing.rows], np.int64)
        self.files = FileSet([_ListingFile(listing.file, self)])
        self._homes: dict[str, _Home] = {}
        self._read_sizes = dict.fromkeys(self._roles, 0)
        fields: dict[str, StoredField] = {}
        for role in self._roles:
            self._probe(role, fields, must_agree=source.fields is None)
        for name, column in listing.columns.items():
            if name in fields:
                raise same_name(name, self.label)
            if not name.startswith(PATH_COLUMN):
                fields[name] = replace(field_of(column.dtype, column.shape), by_default=name not in FROM_NAMES)
        self.fields = fields

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        cells = {name: self._from_listing(rows, name) for name in names if name not in self._homes}
        for role in self._roles:
            if wanted := [name for name in names if name in self._homes and self._homes[name].role == role]:
                cells |= zip(wanted, self._read(role, self._paths(rows, role), wanted), strict=True)
        return cells

    @property
    def locate_is_slow(self) -> bool:
        return True

    def keys(self) -> "pa.Array":
        return self.listing.keys()

    def file_of(self, row: int) -> str:
        return next(filter(None, (self._paths(np.array([row]), role)[0] for role in self._main)), self.label)

    def sample(self) -> Iterable[bytes]:
        return self._sample_of(map(self.file_of, spread(self.rows, _PROBED_ROWS)))

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        by_role: dict[str | None, list[str]] = {}
        for name in names:
            role = self._homes[name].role if name in self._homes else None
            by_role.setdefault(role, []).append(name)
        rows = np.array(spread(self.rows, _PROBED_ROWS))
        return [
            FileSeries(fields, (), self._sample_of([] if role is None else self._paths(rows, role)), ())
            for role, fields in by_role.items()
        ]

    def row_paths(self, rows: Ints) -> list[str]:
        return self._paths(rows, self._main[0])

    def _sample_of(self, paths: Iterable[str]) -> Iterator[bytes]:
        yield bytes.fromhex(self.listing.facts["keys"])
        for file in map(_open, filter(os.path.exists, paths)):  # A broken link raises only if its row is read.
            yield file.size.to_bytes(8, "little")
            yield from (file.read(at, _SAMPLE_BYTES) for at in (0, file.size // 2))

    def all_paths(self) -> Iterator[str]:
        for role in self._roles:
            for first in range(0, self.rows, _ROWS_AT_ONCE):
                yield from filter(None, self._paths(np.arange(first, min(first + _ROWS_AT_ONCE, self.rows)), role))

    def _probe(self, role: str, fields: dict[str, StoredField], must_agree: bool) -> None:
        """Learn a role's fields from a few files. A damaged one is left to raise if its row is read."""
        extension = role.rpartition(".")[2]
        parse, probes, errors = parser_for(extension, self._allow_pickle), {}, []
        is_complete = self.listing.columns[PATH_COLUMN + role].count == self.rows
        present = np.array(spread(self.rows, _PROBED_ROWS))
        if not is_complete:
            present = np.flatnonzero(self._from_listing(np.arange(self.rows), PATH_COLUMN + role).spans.sizes)
            present = present[spread(len(present), _PROBED_ROWS)]
        for path in self._paths(present, role):
            try:
                file = _open(path)
                probes[path] = parse(file)
                if file.size < _LARGEST_WHOLE_READ:
                    self._read_sizes[role] = max(self._read_sizes[role], file.size * 5 // 4 + 1024)
            except LatentsError as error:
                errors.append(error)
        if not probes and role in self._main:
            raise errors[0]
        for path, values in probes.items():
            if len(values) > MOST_FIELDS:
                raise LatentsError(f"{path} has {len(values):,} values, above the limit of {MOST_FIELDS:,}. Split it.")
            first = next(iter(probes))
            if must_agree and values.keys() != probes[first].keys():
                raise LatentsError(
                    f"{path} holds {examples(values)}, but {first} holds {examples(probes[first])}. Choose the files "
                    "with a glob, or the values that all have with fields=."
                )
            for name in values:
                output = field_name(role, name, last_part(self.label))
                if output not in self._homes:
                    dtypes = Counter(other[name].dtype for other in probes.values() if name in other)
                    self._homes[output] = _Home(role, name, dtypes.most_common(1)[0][0])
                if (home := self._homes[output]).role != role:
                    raise same_name(output, path)
                is_scalar = all(name not in other or other[name].shape == () for other in probes.values())
                is_default = is_array_extension(extension) or (is_complete and home.dtype != "bytes")
                fields[output] = replace(field_of(home.dtype, () if is_scalar else None), by_default=is_default)

    def _from_listing(self, rows: Ints, name: str) -> Cells:
        column, zeros = self.listing.columns[name], np.zeros_like(rows)
        damaged = LatentsError(f"The cached listing {self.listing.file.label} is damaged. Delete it, and run again.")
        return locate_records(self.files, zeros[:, None], column.start, zeros + column.rank, rows, lambda _: damaged)

    def _paths(self, rows: Ints, role: str) -> list[str]:
        """Empty for a row that has no such file."""
        names = os.fsdecode(b"\0".join(self._from_listing(rows, PATH_COLUMN + role).spans.to_bytes())).split("\0")
        return [name and self._root + name for name in names]

    def _read(self, role: str, paths: list[str], names: list[str]) -> list[Cells]:
        """The loop below is all of the work that is done for each row."""
        parse, most = parser_for(role.rpartition(".")[2], self._allow_pickle), self._read_sizes[role]
        outputs = [_Output(name, self._homes[name]) for name in names]
        # Files with the same header and size have the same values. These formats have no other structure.
        has_one_header = format_of_extension(role.rpartition(".")[2]) in ("npy", "safetensors")
        header, size, found = b"", -1, list[tuple[_Output, slice, int]]()
        for path in paths:
            if not path:
                for output in outputs:
                    output.add(None, Memory(path, b""))
                continue
            data = _read_start(path, most)
            if len(data) == size and data.startswith(header):
                view = memoryview(data)
                for output, where, kind in found:
                    output.data += view[where]
                    output.kinds.append(kind)
                continue
            blob: Blob = Memory(path, data) if len(data) < most else _open(path)
            values = parse(blob)
            wanted = [values.get(output.home.name) for output in outputs]
            kinds = [output.add(value, blob) for output, value in zip(outputs, wanted, strict=True)]
            if has_one_header and len(data) < most and _all_in_place(values) and None not in wanted:
                header, size = data[: min(value.offset for value in values.values())], len(data)
                places = [slice(value.offset, value.offset + value.size) for value in wanted if value]
                found = list(zip(outputs, places, kinds, strict=True))
        return [output.cells() for output in outputs]


class _Output:
    """One field of the rows read so far. A row's kind stands for its size and shape."""

    __slots__ = ("_known", "_name", "data", "home", "kinds")

    def __init__(self, name: str, home: _Home) -> None:
        self._name, self.home, self.data, self.kinds = name, home, bytearray(), array("q")
        self._known: dict[tuple[int, ...], int] = {}

    def add(self, value: Value | None, blob: Blob) -> int:
        """A value that the row lacks has no bytes."""
        size_and_shape: tuple[int, ...] = (0,)
        if value is not None:
            if value.dtype != self.home.dtype:
                raise LatentsError(
                    f"{self._name!r} is {value.dtype} in {blob.label}, but {self.home.dtype} in other files. "
                    "Save all rows in one dtype, or leave that one out with exclude=. "
                    "If it is another field of a row, name the files like 7.latent.npy and 7.label.npy, or use join=."
                )
            check_fits_memory(blob.label, value.size)
            self.data += (data := value.read(blob))
            size_and_shape = (len(data), *(value.shape or ()))
        self.kinds.append(kind := self._known.setdefault(size_and_shape, len(self._known)))
        return kind

    def cells(self) -> Cells:
        width = max(map(len, self._known))
        table = np.array([line + (-1,) * (width - len(line)) for line in self._known], np.int64)[np.array(self.kinds)]
        sizes = table[:, 0].copy()
        return Cells(Spans.within(self.data, np.cumsum(sizes) - sizes, sizes), table[:, 1:])


class _ListingFile(File):
    """The listing, standing for the files in it: what is cached about their values is cached under its identity."""

    def __init__(self, file: File, table: FolderTable) -> None:
        self.label, self._file, self._table = file.label, file, table

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        """This looks at every file, and only filters, buckets and joins on stored values ask for it."""
        digest = hashlib.sha256(os.fsencode(f"{self._table.label} {self.label}"))
        for path in self._table.all_paths():
            with suppress(OSError):
                status = os.stat(path)
                digest.update(b"%d:%d " % (status.st_size, status.st_mtime_ns))
        return digest.hexdigest()

    @property
    def size(self) -> int:
        return self._file.size

    def read(self, offset: int, size: int) -> bytes:
        return self._file.read(offset, size)

    def map(self) -> Map:
        return self._file.map()


def _all_in_place(values: Mapping[str, Value]) -> bool:
    return bool(values) and all(value.load is None and value.shape is not None for value in values.values())


def _read_start(path: str, size: int) -> bytes:
    try:
        descriptor = os.open(path, _READ_ONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _unreadable(path, error) from error


def _open(path: str) -> LocalFile:
    try:
        return LocalFile(path, os.stat(path))
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: str, error: OSError) -> LatentsError:
    return LatentsError(f"Cannot read {path}: {error.strerror}. Restore it, or open the folder again without it.")
