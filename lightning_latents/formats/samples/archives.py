"""Archives whose members are rows. Each is scanned once per node; after that its values are mapped where they lie."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import MOST_FIELDS
from lightning_latents.formats.arrays.stacked import field_of
from lightning_latents.formats.base import Cells, FileSeries, StoredField, Table, sample_files
from lightning_latents.formats.names import last_part, split_name, stem_of
from lightning_latents.formats.records import CONVERTED, HERE, IN_SHARD, locate_records
from lightning_latents.formats.samples import tars
from lightning_latents.formats.samples.index import FOLDER, FOLDER_INDEX, FROM_NAMES, KEY, VERSION, Column, Index
from lightning_latents.formats.samples.members import write_converted, write_index
from lightning_latents.formats.samples.naming import DOTS_IN_TARS
from lightning_latents.formats.samples.values import same_name
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.files.location import Location
from lightning_latents.storage.progress import Task

if TYPE_CHECKING:
    import pyarrow as pa

_REMOTE_SCANS = 8


class ArchiveTable(Table):
    def __init__(self, format: str, location: Location, names: Sequence[str], source: Source) -> None:
        self.format, self.label, self._names = format, location.label, names
        self._archives = [location.folder.file(name) for name in names]
        shards = [_unwrapped(file, format, location.cache) for file in self._archives]
        self._indexes = _indexes(format, shards, location.cache, source.allow_pickle)
        self.shard_rows = np.array([index.rows for index in self._indexes], np.int64)

        files: list[File] = []
        self._homes = np.zeros((len(shards), 3), np.int64)
        for homes, shard, index in zip(self._homes, shards, self._indexes, strict=True):
            homes[:] = len(files)
            files.append(index.file)
            if index.facts["is_mapped"]:
                homes[IN_SHARD] = len(files)
                files.append(shard)
            if size := index.facts["converted"]:
                homes[CONVERTED] = len(files)
                convert = partial(write_converted, format, source.allow_pickle)
                files.append(DerivedFile(shard, location.cache, f"members-{VERSION}-{format}", convert, size))
        self.files = FileSet(files)

        self._lone = stem_of(names[0]) if len(names) == 1 else last_part(location.folder.label)
        self._places: dict[str, Ints] = {}  # per field and shard: where its records start, or -1, and their rank
        self.fields = self._settle_fields(must_agree=source.fields is None)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards, places = self.split(rows)
        homes, cells = self._homes[shards], {}
        for name in names:
            starts, ranks = self._places[name][:, shards]
            refuse = partial(self._other_dtype, name, rows)
            if (present := starts >= 0).all():
                cells[name] = locate_records(self.files, homes, starts, ranks, places, refuse)
                continue
            parts = [(np.arange(len(rows)), Cells(self.files.spans(homes[:, HERE], 0, 0), homes[:, :0]))]
            if present.any():
                parts.append((np.flatnonzero(present), self.locate(rows[present], [name])[name]))
            cells[name] = Cells.merge(len(rows), parts)
        return cells

    def keys(self) -> "pa.Array":
        """Where archives repeat each other's keys, all keys start with their archive's name."""
        import pyarrow as pa
        import pyarrow.compute as pc

        keys = [index.keys() for index in self._indexes]
        if len(keys) > 1 and pc.count_distinct(pa.chunked_array(keys)).as_py() < self.rows:
            text = partial(pa.scalar, type=pa.large_string())
            stems = [text(split_name(name)[0].encode(errors="backslashreplace").decode()) for name in self._names]
            keys = [pc.binary_join_element_wise(*pair, text("/")) for pair in zip(stems, keys, strict=True)]
        return pa.concat_arrays(keys)

    def shard_files(self, shard: int) -> Sequence[int]:
        return sorted(set(self._homes[shard].tolist()))

    def file_of(self, row: int) -> str:
        key = self.locate(np.array([row]), [KEY])[KEY].spans.to_bytes()[0].decode(errors="replace")
        return f"{key!r} in {self._archives[int(self.split(np.array([row]))[0][0])].label}"

    def sample(self) -> Iterable[bytes]:
        return sample_files(self._archives)

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        pairs = zip(self._archives, self._indexes, strict=True)
        marks = (f"{file.size} {index.facts['keys']}".encode() for file, index in pairs)
        return [FileSeries(names, self._archives, self.sample(), marks)]

    def _settle_fields(self, must_agree: bool) -> dict[str, StoredField]:
        stored = list(dict.fromkeys(name for index in self._indexes for name in index.columns))
        if len(stored) > MOST_FIELDS:
            raise LatentsError(
                f"The rows of {self.label} have {len(stored):,} different fields ({examples(stored)}), and the limit "
                f"is {MOST_FIELDS:,}. Give each value the same name in all rows."
            )
        arrays = {name for index in self._indexes for name in index.facts["arrays"]}
        fields = {}
        for name in sorted(stored, key=FROM_NAMES.__contains__):
            if name in (FOLDER, FOLDER_INDEX) and len(self._indexes) > 1:
                continue  # Each archive numbers its own folders.
            if (output := name or self._lone) in fields:
                raise same_name(output, self.label)
            columns = [index.columns.get(name) for index in self._indexes]
            self._places[output] = np.array([(c.start, c.rank) if c else (-1, 0) for c in columns]).T.copy()
            first = self._one_dtype(output, columns)
            count, shapes = sum(c.count for c in columns if c), {c.shape for c in columns if c}
            if must_agree and name in arrays and count < self.rows:
                raise LatentsError(
                    f"Only {count:,} of the {self.rows:,} rows of {self.label} have {output!r}. Choose what to read "
                    f'with fields=, and leave out rows that lack a value with where="size({output}) > 0".'
                    + (f" {DOTS_IN_TARS}" if self.format == "tar" else "")
                )
            field = field_of(first.dtype, first.shape if len(shapes) == 1 else None)
            is_default = name in arrays or (count == self.rows and first.dtype != "bytes" and name not in FROM_NAMES)
            fields[output] = replace(field, shape=field.shape if field.kind == "array" else None, by_default=is_default)
        return fields

    def _one_dtype(self, name: str, columns: Sequence[Column | None]) -> Column:
        (file, first), *others = [
            (file, column) for file, column in zip(self._archives, columns, strict=True) if column
        ]
        for other, column in others:
            if column.dtype != first.dtype:
                raise LatentsError(
                    f"{name!r} is {column.dtype} in {other.label}, but {first.dtype} in {file.label}. "
                    "Open them as separate sources with Field(cast=), or write them again."
                )
        return first

    def _other_dtype(self, name: str, rows: Ints, place: int) -> LatentsError:
        field = self.fields[name]
        return LatentsError(
            f"{name!r} of {self.file_of(int(rows[place]))} is not {field.dtype or field.kind}, as in the first row. "
            "Save all rows in one dtype, or leave that one out with exclude=."
        )


def _unwrapped(file: File, format: str, cache: Cache) -> File:
    if format == "tar" and split_name(file.label)[1] in ("tgz", "tar.gz"):
        return DerivedFile(file, cache, "gunzip", tars.gunzip)
    return file


def _indexes(format: str, shards: Sequence[File], cache: Cache, allow_pickle: bool) -> list[Index]:
    def index(number: int) -> Index:
        shard = shards[number]
        key = f"{VERSION} {format} {allow_pickle} {shard.identity}"
        task = Task(shard.label, None, (number, len(shards)))
        return Index.read(cache.entry("indexes", key, partial(write_index, format, allow_pickle, shard), task))

    # Ranks that start together begin at different archives, and so share the scanning.
    first = int.from_bytes(os.urandom(4), "little") % len(shards)
    order = [*range(first, len(shards)), *range(first)]
    if shards[0].is_remote:
        with ThreadPoolExecutor(_REMOTE_SCANS) as pool:
            found = list(pool.map(index, order))
    else:
        found = list(map(index, order))
    return found[-first:] + found[:-first] if first else found
