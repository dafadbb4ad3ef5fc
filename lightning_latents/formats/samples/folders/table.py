"""A folder with a file per row, as a table. `listing.py` finds the files, and `row_files.py` reads them."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Field, Source
from lightning_latents.config.fields import declared_names
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.formats.arrays.blobs import MOST_FIELDS
from lightning_latents.formats.arrays.parsers import zips
from lightning_latents.formats.arrays.stored import StoredArray, field_of
from lightning_latents.formats.base import Cells, Checksum, FileSeries, StoredField, Table, spread
from lightning_latents.formats.chosen import ChosenFiles, holds_streams
from lightning_latents.formats.globs import is_glob, matching
from lightning_latents.formats.names import format_of_extension, last_part
from lightning_latents.formats.registry import ARRAY_FORMATS
from lightning_latents.formats.samples.folders.listing import PATH_COLUMN, remember_listing, remembered_listing
from lightning_latents.formats.samples.folders.loose import warn_of_loose_files
from lightning_latents.formats.samples.folders.row_files import Home, open_file, read_rows
from lightning_latents.formats.samples.index import FROM_NAMES, SampleIndex
from lightning_latents.formats.samples.values import (
    extension_of,
    field_name,
    is_array_extension,
    is_zipped,
    parser_for,
    same_name,
)
from lightning_latents.lazy import cached_property
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.files.location import Location
from lightning_latents.storage.memory.maps import Map

if TYPE_CHECKING:
    import pyarrow as pa

_PROBED_ROWS = 16
_SAMPLE_BYTES = 4096
_LARGEST_WHOLE_READ = 2**20  # beyond it, only the headers and the wanted values are read
_ROWS_AT_ONCE = 65536

_Probes = dict[str, dict[str, StoredArray]]  # the values in a few files, by path and by name


class FolderTable(Table):
    """The rows of a folder's listing. A row has a file for each *role*: what follows its key, as "npy" or "txt"."""

    layout = "samples"

    def __init__(self, root: str, listing: SampleIndex, source: Source) -> None:
        self.format = listing.facts["format"]
        self.label = root
        self.listing = listing
        self.shard_rows = np.array([listing.rows], np.int64)
        self.files = FileSet([_ListingFile(listing.file, self)])
        self._root = os.path.join(root, "")
        self._allow_pickle = source.allow_pickle
        self._roles = [name.removeprefix(PATH_COLUMN) for name in listing.columns if name.startswith(PATH_COLUMN)]
        self._main_roles = [role for role in self._roles if format_of_extension(extension_of(role)) == self.format]
        self._loose_roles: list[str] = listing.facts["loose"]
        self._homes: dict[str, Home] = {}  # of the fields that lie in the rows' files, and not in the listing
        self._read_sizes = dict.fromkeys(self._roles, 0)  # how many bytes hold a whole file of each role

        fields: dict[str, StoredField] = {}
        for role in self._roles:
            fields |= self._learn_fields(role, must_agree=source.fields is None)
        for name, column in listing.columns.items():
            if name in fields:
                raise same_name(name, self.label)
            if not name.startswith(PATH_COLUMN):
                fields[name] = replace(field_of(column.dtype, column.shape), by_default=name not in FROM_NAMES)
        probed = dict(fields)
        for name, field in declared_names(source.fields):
            if name not in probed and (is_glob(name) or field.default is not None):
                fields |= self._expect_field(name, field, probed)
        self.fields = fields
        if source.fields is None:
            loose = [name for name, home in self._homes.items() if home.role in self._loose_roles]
            warn_of_loose_files(self.label, fields, list(filter(self._is_in_all_rows, loose)))

    def remember(self, files: ChosenFiles) -> None:
        doubts = (self.layout_doubt, self.files_doubt)
        remember_listing(files.location, files.source, files.found, self.listing, doubts)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        cells = {name: self.listing.held_cells(name, rows) for name in names if name not in self._homes}
        for role in self._roles:
            homes = {name: home for name, home in self._homes.items() if home.role == role and name in names}
            if homes:
                cells |= read_rows(role, self._paths(rows, role), homes, self._read_sizes[role], self._allow_pickle)
        return cells

    @property
    def locate_is_slow(self) -> bool:
        return True

    def keys(self) -> "pa.Array":
        return self.listing.keys()

    def file_of(self, row: int) -> str:
        return self._main_files(np.array([row]))[0]

    def sample(self) -> Iterable[bytes]:
        return self._sample_of(self._main_files(np.array(spread(self.rows, _PROBED_ROWS))))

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

    def user_files(self) -> None:
        return None

    def row_paths(self, rows: Ints) -> list[str]:
        return self._paths(rows, self._main_roles[0])

    def checksums(self, rows: Ints) -> Iterator[Checksum]:
        for role in filter(is_zipped, self._roles):
            for row, path in zip(rows.tolist(), self._paths(rows, role), strict=True):
                # A file that cannot be opened raises when its row is read.
                if os.path.isfile(path) and zips.has_crcs(open_file(path)):
                    yield Checksum(path, range(row, row + 1), partial(zips.compare_crcs, open_file(path)))

    def all_paths(self) -> Iterator[str]:
        for role in self._roles:
            for first in range(0, self.rows, _ROWS_AT_ONCE):
                rows = np.arange(first, min(first + _ROWS_AT_ONCE, self.rows))
                yield from filter(None, self._paths(rows, role))

    def _main_files(self, rows: Ints) -> list[str]:
        by_role = [self._paths(rows, role) for role in self._main_roles]
        return [next(filter(None, paths), self.label) for paths in zip(*by_role, strict=True)]

    def _sample_of(self, paths: Iterable[str]) -> Iterator[bytes]:
        yield bytes.fromhex(self.listing.facts["keys"])
        for file in map(open_file, filter(os.path.exists, paths)):  # A broken link raises only if its row is read.
            yield file.size.to_bytes(8, "little")
            yield file.read(0, _SAMPLE_BYTES)
            yield file.read(file.size // 2, _SAMPLE_BYTES)

    def _learn_fields(self, role: str, must_agree: bool) -> dict[str, StoredField]:
        """The fields in a role's files, judged by a few of them. It notes their homes too."""
        probes = self._probe(role, is_default=must_agree)
        _check_probes(probes, must_agree)
        is_array = is_array_extension(extension_of(role))
        is_loose = role in self._loose_roles
        fields = {}
        for path, values in probes.items():
            for name in values:
                output = field_name(role, name, last_part(self.label))
                if output in fields or (is_loose and output in self._homes):
                    continue
                if output in self._homes:
                    raise same_name(output, path)
                found = [other[name] for other in probes.values() if name in other]
                dtype, _ = Counter(value.dtype for value in found).most_common(1)[0]
                shape = () if all(value.value_shape == () for value in found) else None
                by_default = is_array or (self._is_in_all_rows(role) and dtype != "bytes" and not is_loose)
                fields[output] = replace(field_of(dtype, shape), by_default=by_default, is_loose=is_loose)
                self._homes[output] = Home(role, name, dtype)
        return fields

    def _expect_field(self, name: str, field: Field, probed: Mapping[str, StoredField]) -> dict[str, StoredField]:
        """A field that is looked for in each file: a glob, or one with a default that no probed file has."""
        matches = matching(name, probed)
        if matches:
            homes = [self._homes.get(match) for match in matches]
            if not all(home and home.name for home in homes):
                return {}  # These are named after their files, and so alike in all rows.
            roles = {home.role: home.dtype for home in homes if home}
            stored = replace(probed[matches[0]], by_default=False)
        elif field.default is not None and not ARRAY_FORMATS[self.format].has_one_array:
            roles = dict.fromkeys(self._main_roles, field.dtype)
            stored = replace(field_of(field.dtype or "bytes", None), is_loose=True, is_unseen=True)
        else:
            return {}
        for role, dtype in roles.items():
            prefix = role.removesuffix(extension_of(role))
            if name.startswith(prefix):
                self._homes[name] = Home(role, name.removeprefix(prefix), dtype, is_glob(name))
                return {name: stored}
        return {}

    def _probe(self, role: str, is_default: bool) -> _Probes:
        """The values in a few files of a role. A damaged one is left to raise if its row is read.

        `is_default` says that the user has not chosen the fields, and so would not notice that a role gives none.
        """
        if self._is_in_all_rows(role):
            rows = np.array(spread(self.rows, _PROBED_ROWS))
        else:
            rows = np.flatnonzero(self.listing.held_cells(PATH_COLUMN + role, np.arange(self.rows)).spans.sizes)
            rows = rows[spread(len(rows), _PROBED_ROWS)]
        parse = parser_for(extension_of(role), self._allow_pickle)
        probes = {}
        errors = []
        for path in self._paths(rows, role):
            try:
                file = open_file(path)
                probes[path] = dict(parse(file))
            except LatentsError as error:
                errors.append(error)
                continue
            if file.size < _LARGEST_WHOLE_READ:
                with_margin = file.size * 5 // 4 + 1024
                self._read_sizes[role] = max(self._read_sizes[role], with_margin)
        if not probes and role in self._main_roles:
            raise errors[0]
        if not probes and is_default and self._is_in_all_rows(role):
            warn(f"The .{role} files in {self.label} are left out. {errors[0]} Or choose the others with fields=.")
        return probes

    def _is_in_all_rows(self, role: str) -> bool:
        return self.listing.columns[PATH_COLUMN + role].count == self.rows

    def _paths(self, rows: Ints, role: str) -> list[str]:
        """Empty for a row that has no such file."""
        encoded = self.listing.held_cells(PATH_COLUMN + role, rows).spans.to_bytes()
        names = os.fsdecode(b"\0".join(encoded)).split("\0")
        return [self._root + name if name else "" for name in names]


def _check_probes(probes: _Probes, must_agree: bool) -> None:
    for path, values in probes.items():
        if len(values) > MOST_FIELDS:
            raise LatentsError(f"{path} has {len(values):,} values, above the limit of {MOST_FIELDS:,}. Split it.")
        first = next(iter(probes))
        if must_agree and values.keys() != probes[first].keys():
            raise LatentsError(
                f"{path} holds {examples(values)}, but {first} holds {examples(probes[first])}. Choose the files "
                "with a glob, or the values that all have with fields=."
            )


def reopen(location: Location, source: Source) -> FolderTable | None:
    """A folder with a file per row, if it has not changed since it was last opened."""
    remembered = None if holds_streams(source) else remembered_listing(location, source)
    if remembered is None:
        return None
    listing, doubts = remembered
    table = FolderTable(location.folder.label, listing, source)
    table.layout_doubt, table.files_doubt = doubts
    return table


class _ListingFile(File):
    """The listing, standing for the files in it: what is cached about their values is cached under its identity."""

    def __init__(self, file: File, table: FolderTable) -> None:
        self.label = file.label
        self._file = file
        self._table = table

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
