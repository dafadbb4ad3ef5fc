"""Archives whose members are rows. Each is scanned once per node; after that its values are mapped where they lie."""

import keyword
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.config.fields import declared_names
from lightning_latents.errors import BadRow, LatentsError, examples
from lightning_latents.formats.arrays.blobs import MOST_FIELDS
from lightning_latents.formats.arrays.stored import field_of
from lightning_latents.formats.base import Cells, Checksum, FileSeries, StoredField, Table, sample_files
from lightning_latents.formats.derived import ShardedColumn
from lightning_latents.formats.globs import is_glob, matching, several_matches
from lightning_latents.formats.names import last_part, split_name, stem_of
from lightning_latents.formats.samples import tars
from lightning_latents.formats.samples.folders.loose import warn_of_loose_files
from lightning_latents.formats.samples.index import (
    ABSENT,
    CONVERTED,
    FOLDER,
    FOLDER_INDEX,
    FROM_NAMES,
    IN_ARCHIVE,
    KEY,
    OTHER_DTYPE,
    SHAPE_START,
    VERSION,
    IndexColumn,
    SampleIndex,
)
from lightning_latents.formats.samples.members import Contents, read_contents, write_converted, write_index
from lightning_latents.formats.samples.naming import DOTS_IN_TARS
from lightning_latents.formats.samples.values import same_name
from lightning_latents.order.groups import groups
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.files.location import Location
from lightning_latents.storage.memory.spans import Spans
from lightning_latents.storage.progress import CacheWrite

if TYPE_CHECKING:
    import pyarrow as pa

_REMOTE_SCANS = 8


class _IndexedField(NamedTuple):
    """One field in the indexes of all archives. Archives whose columns have one form are read together."""

    column: ShardedColumn
    forms: list[IndexColumn | None]  # None for an archive that lacks the field
    form_of_shard: Ints
    is_mostly_one_dtype: bool


class ArchiveTable(Table):
    """Each archive is a shard. It has up to three files: its index, itself, and the values that had to be converted."""

    def __init__(self, format: str, location: Location, names: Sequence[str], source: Source) -> None:
        self.format = format
        self.label = location.label
        self._names = names
        self._allow_pickle = source.allow_pickle
        self._archives = [location.folder.file(name) for name in names]
        self._shards = [_uncompressed(file, format, location.cache) for file in self._archives]
        self._indexes = _read_indexes(format, self._shards, location.cache, source.allow_pickle)
        self.shard_rows = np.array([index.rows for index in self._indexes], np.int64)
        if format == "zip" and not self.rows:
            raise LatentsError(
                f"{self.label} has no member that is a file of arrays, such as a .npy, and in a zip only those make "
                "rows. If it holds tables or shards, unpack it, and give those as the path."
            )
        self.files, self._homes = self._list_files(location.cache)
        self._scanned: tuple[int, Contents] | None = None  # the shard whose checksums were last asked for

        lone_name = stem_of(names[0]) if len(names) == 1 else last_part(location.folder.label)
        self._loose = sorted({name for index in self._indexes for name in index.facts["loose"]})
        self._indexed: dict[str, _IndexedField] = {}
        self.fields = self._settle_fields(lone_name, must_agree=source.fields is None)
        globs = [name for name, _ in declared_names(source.fields) if is_glob(name) and name not in self.fields]
        self._matches = {glob: matching(glob, self.fields) for glob in globs}
        self.fields |= {glob: self._glob_field(glob) for glob in globs if self._matches[glob]}
        if source.fields is None:
            complete = [name for name in self._loose if self._merge_columns(name, name).count == self.rows]
            warn_of_loose_files(self.label, self.fields, complete)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards, places = self.split(rows)
        cells = {}
        for name in names:
            if name in self._matches:
                cells[name] = self._locate_glob(name, rows)
                continue
            field = self._indexed[name]
            stored = field.column.spans(shards, places)
            parts = [
                (members, self._cells(name, field.forms[form], stored[members], rows[members], shards[members]))
                for form, members in groups(field.form_of_shard[shards])
            ]
            cells[name] = Cells.merge(len(rows), parts)
        return cells

    def keys(self) -> "pa.Array":
        """Where archives repeat each other's keys, all keys start with their archive's name."""
        import pyarrow as pa
        import pyarrow.compute as pc

        keys = [index.keys() for index in self._indexes]
        if len(keys) > 1 and pc.count_distinct(pa.chunked_array(keys)).as_py() < self.rows:
            text = partial(pa.scalar, type=pa.large_string())
            for shard, name in enumerate(self._names):
                stem = split_name(name)[0].encode(errors="backslashreplace").decode()
                keys[shard] = pc.binary_join_element_wise(text(stem), keys[shard], text("/"))
        return pa.concat_arrays(keys)

    def shard_files(self, shard: int) -> Sequence[int]:
        return sorted(set(self._homes[shard].tolist()))

    def file_of(self, row: int) -> str:
        shards, places = self.split(np.array([row]))
        key = self._indexed[KEY].column.spans(shards, places).to_bytes()[0].decode(errors="replace")
        return f"{key!r} in {self._archives[int(shards[0])].label}"

    def sample(self) -> Iterable[bytes]:
        return sample_files(self._archives)

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        pairs = zip(self._archives, self._indexes, strict=True)
        marks = (f"{file.size} {index.facts['keys']}".encode() for file, index in pairs)
        return [FileSeries(names, self._archives, self.sample(), marks)]

    def checksums(self, rows: Ints) -> Iterator[Checksum]:
        shards, places = self.split(rows)
        for shard, members in groups(shards):
            if not self._indexes[shard].facts["has_checksums"]:
                continue
            # The index does not keep the names of members, which only `verify` needs. It asks shard after shard.
            if self._scanned is None or self._scanned[0] != shard:
                self._scanned = shard, read_contents(self.format, self._allow_pickle, self._shards[shard])
            contents = self._scanned[1]
            shard_rows = self.shard_range(shard)
            for name, compare in contents.shared_checksums():
                yield Checksum(f"{shard}/{name}", shard_rows, compare)
            for place in places[members].tolist():
                for name, compare in contents.row_checksums(place):
                    yield Checksum(f"{shard}/{name}", shard_rows[place : place + 1], compare)

    def _list_files(self, cache: Cache) -> tuple[FileSet, Ints]:
        """The files of all shards, and for each shard and home the number of its file. The index stands in for none."""
        files: list[File] = []
        all_homes = np.zeros((len(self._shards), CONVERTED + 1), np.int64)
        convert = partial(write_converted, self.format, self._allow_pickle)
        for homes, shard, index in zip(all_homes, self._shards, self._indexes, strict=True):
            homes[:] = len(files)
            files.append(index.file)
            if index.facts["is_mapped"]:
                homes[IN_ARCHIVE] = len(files)
                files.append(shard)
            if index.facts["converted"]:
                homes[CONVERTED] = len(files)
                recipe = f"members-{VERSION}-{self.format}"
                files.append(DerivedFile(shard, cache, recipe, convert, index.facts["converted"]))
        return FileSet(files), all_homes

    def _settle_fields(self, lone_name: str, must_agree: bool) -> dict[str, StoredField]:
        """`lone_name` is the field of bare arrays. `must_agree` says that all rows must have every array."""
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
            output = name or lone_name
            if output in fields:
                raise same_name(output, self.label)
            whole = self._merge_columns(name, output)
            if must_agree and name in arrays and whole.count < self.rows:
                raise self._absent_in_some(output, whole.count)
            is_optional = whole.count < self.rows or whole.dtype == "bytes" or name in (*FROM_NAMES, *self._loose)
            by_default = name in arrays or not is_optional
            field = field_of(whole.dtype, whole.shape)
            shape = field.shape if field.kind == "array" else None
            fields[output] = replace(field, shape=shape, by_default=by_default, is_loose=name in self._loose)
            self._indexed[output] = self._index_field(name, whole)
        return fields

    def _glob_field(self, glob: str) -> StoredField:
        matches = self._matches[glob]
        first, *others = (self.fields[name] for name in matches)
        if any((other.kind, other.dtype) != (first.kind, first.dtype) for other in others):
            raise LatentsError(
                f"The glob {glob!r} matches {examples(matches)} in {self.label}, which differ in their dtypes. "
                "Narrow it."
            )
        has_one_shape = all(other.shape == first.shape for other in others)
        return replace(first, shape=first.shape if has_one_shape else None, by_default=False)

    def _locate_glob(self, glob: str, rows: Ints) -> Cells:
        """Each row's one value among those that the glob matches."""
        located = self.locate(rows, self._matches[glob])
        nowhere = np.zeros(len(rows), bool)
        has_it = {name: ~(nowhere if cells.missing is None else cells.missing) for name, cells in located.items()}
        counts = np.sum(list(has_it.values()), axis=0)
        if counts.max() > 1:
            place = int(counts.argmax())
            matches = [name for name, mask in has_it.items() if mask[place]]
            raise several_matches(glob, matches, f"row {rows[place]} ({self.file_of(int(rows[place]))})")
        places = {name: np.flatnonzero(mask) for name, mask in has_it.items()}
        merged = Cells.merge(len(rows), [(own, located[name][own]) for name, own in places.items()])
        shapes = merged.shapes
        assert shapes is not None
        shapes = shapes[:, (shapes >= 0).any(axis=0)]  # The matches that these rows lack may have more axes.
        return Cells(merged.spans, shapes, None if counts.all() else counts == 0)

    def _merge_columns(self, name: str, output: str) -> IndexColumn:
        """What a column has in all archives together."""
        found = {
            file.label: index.columns[name]
            for file, index in zip(self._archives, self._indexes, strict=True)
            if name in index.columns
        }
        first_label, first = next(iter(found.items()))
        for label, column in found.items():
            if column.dtype != first.dtype:
                raise LatentsError(
                    f"{output!r} is {column.dtype} in {label}, but {first.dtype} in {first_label}. "
                    "Open them as separate sources with Field(cast=), or write them again."
                )
        has_one_shape = all(column.shape == first.shape for column in found.values())
        return IndexColumn(
            dtype=first.dtype,
            shape=first.shape if has_one_shape else None,
            count=sum(column.count for column in found.values()),
            other_dtypes=sum(column.other_dtypes for column in found.values()),
        )

    def _index_field(self, name: str, whole: IndexColumn) -> _IndexedField:
        column = ShardedColumn(name, self.files, self._homes[:, ABSENT], self.shard_rows)
        column.learn({shard: index.stored for shard, index in enumerate(self._indexes)})
        forms: dict[IndexColumn | None, int] = {}
        numbers = [forms.setdefault(_form_of(index.columns.get(name)), len(forms)) for index in self._indexes]
        return _IndexedField(column, list(forms), np.array(numbers), 2 * whole.other_dtypes <= whole.count)

    def _cells(self, name: str, form: IndexColumn | None, stored: Spans, rows: Ints, shards: Ints) -> Cells:
        """`stored` is what the indexes have for these rows: nothing, their values, or pointers to them."""
        if form is None:
            return Cells(stored, np.empty((len(rows), 0), np.int64), np.ones(len(rows), bool))
        if form.pointer_size is None:
            return form.held_cells(stored)
        pointers = stored.gather(8 * form.pointer_size).view(np.int64)
        homes, offsets, sizes = pointers[:, :SHAPE_START].T.copy()
        if (homes == OTHER_DTYPE).any():
            raise self._other_dtype(name, int(rows[homes == OTHER_DTYPE][0]))
        spans = self.files.spans(self._homes[shards, homes], offsets, sizes)
        is_absent = homes == ABSENT
        return Cells(spans, pointers[:, SHAPE_START:], is_absent if is_absent.any() else None)

    def _absent_in_some(self, name: str, count: int) -> LatentsError:
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        spelt = name if is_plain else f"`{name.replace('`', '``')}`"
        return LatentsError(
            f"Only {count:,} of the {self.rows:,} rows of {self.label} have {name!r}: it is absent from the others. "
            f'Name what to read in fields=. If that includes {name!r}, also set where="size({spelt}) > 0".'
            + (f" {DOTS_IN_TARS}" if self.format == "tar" else "")
        )

    def _other_dtype(self, name: str, row: int) -> BadRow:
        field = self.fields[name]
        if self._indexed[name].is_mostly_one_dtype:
            way_out = "Save all rows in one dtype, or leave that one out with exclude="
        else:
            way_out = "Most rows are not, so save the first again in their dtype, or take it out of the archive"
        problem = f"({self.file_of(row)}) is not {field.dtype or field.kind}, as in the archive's first row"
        return BadRow(row, f"{problem}. {way_out}", name)


def _form_of(column: IndexColumn | None) -> IndexColumn | None:
    """A column without what does not bear on how it is read."""
    if column is None:
        return None
    shape = column.shape if column.pointer_size is None else None
    return IndexColumn(column.dtype, shape, 0, column.pointer_size)


def _uncompressed(file: File, format: str, cache: Cache) -> File:
    if format == "tar" and split_name(file.label)[1] in ("tgz", "tar.gz"):
        return DerivedFile(file, cache, "gunzip", tars.gunzip)
    return file


def _read_indexes(format: str, shards: Sequence[File], cache: Cache, allow_pickle: bool) -> list[SampleIndex]:
    def read_index(number: int) -> SampleIndex:
        shard = shards[number]
        key = f"{VERSION} {format} {allow_pickle} {shard.identity}"
        task = CacheWrite(shard.label, None, (number, len(shards)))
        index = SampleIndex.read(cache.entry("indexes", key, partial(write_index, format, allow_pickle, shard), task))
        shard.add_notes(index.facts["notes"])
        return index

    # Ranks that start together begin at different archives, and so share the scanning.
    first = int.from_bytes(os.urandom(4), "little") % len(shards)
    order = [*range(first, len(shards)), *range(first)]
    if shards[0].is_remote:
        with ThreadPoolExecutor(_REMOTE_SCANS) as pool:
            indexes = dict(zip(order, pool.map(read_index, order), strict=True))
    else:
        indexes = {number: read_index(number) for number in order}
    return [indexes[number] for number in range(len(shards))]
