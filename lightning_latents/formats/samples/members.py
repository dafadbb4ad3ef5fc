"""The rows of one archive: a zip or tar of files, or the arrays of a lone `.npz`, safetensors or `.pt` file."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import BinaryIO

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import Blob, Buffered, outermost
from lightning_latents.formats.arrays.parsers import zips
from lightning_latents.formats.arrays.readers import Reader, reader_for
from lightning_latents.formats.arrays.stored import Comparison, StoredArray
from lightning_latents.formats.registry import ARRAY_FORMATS, load
from lightning_latents.formats.samples import tars
from lightning_latents.formats.samples.folders.loose import find_loose_files
from lightning_latents.formats.samples.index import (
    CONVERTED,
    FROM_NAMES,
    IN_ARCHIVE,
    OTHER_DTYPE,
    IndexWriter,
    Pointers,
)
from lightning_latents.formats.samples.naming import LABELS_FILE, as_key, group_rows, in_natural_order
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
from lightning_latents.storage.files.location import natural_key

# A request to an object store costs as much as this many bytes.
_REMOTE_READ = 4 * 2**20


class Contents(ABC):
    """An archive, read as rows."""

    keys: list[str]
    array_fields: set[str]  # the fields that come from files of arrays, known once `values` has been read
    has_checksums: bool
    loose_fields: Sequence[str] = ()  # see `loose.py`

    @abstractmethod
    def values(self) -> Iterator[tuple[int, str, StoredArray]]:
        """Each value with its row and its field, which is "" for a bare array."""

    @abstractmethod
    def row_checksums(self, row: int) -> Iterator[Comparison]:
        """The checksums that cover this row and no other."""

    @abstractmethod
    def shared_checksums(self) -> Iterator[Comparison]:
        """The checksums that cover all rows."""

    def hold_labels(self, writer: IndexWriter) -> None:  # noqa: B027
        """Add the labels that the archive has beside its rows, if it has any."""


def read_contents(format: str, allow_pickle: bool, file: File) -> Contents:
    blob = Buffered(file, _REMOTE_READ) if file.is_remote else Buffered(file)
    if format not in ARRAY_FORMATS:
        return _FilesAsRows(format, allow_pickle, blob)
    # A reader that needs no buffer gets the file itself, since a library may be able to map only that.
    return _ArraysAsRows(format, allow_pickle, blob if ARRAY_FORMATS[format].has_scattered_headers else file)


def write_index(format: str, allow_pickle: bool, file: File, stream: BinaryIO) -> None:
    contents = read_contents(format, allow_pickle, file)
    fields: dict[str, Pointers] = {}
    converted_size = 0
    is_mapped = False
    for row, name, value in contents.values():
        if name not in fields:
            fields[name] = Pointers(value.dtype)
        whole, start = outermost(value.file)
        if whole is file:
            home = IN_ARCHIVE
            offset = start + value.offset
            is_mapped = True
        else:
            home = CONVERTED
            offset = converted_size
            converted_size += value.size
        if value.dtype != fields[name].dtype:
            home = OTHER_DTYPE
        fields[name].add(row, home, offset, value.size, value.value_shape)

    writer = IndexWriter(stream, contents.keys)
    for name, pointers in fields.items():
        if name in FROM_NAMES:
            raise same_name(name, file.label)
        writer.point(name, pointers)
    writer.hold_folders(_common_root(contents.keys))
    contents.hold_labels(writer)
    writer.finish(
        converted=converted_size,
        is_mapped=is_mapped,
        arrays=sorted(contents.array_fields),
        has_checksums=contents.has_checksums,
        notes=file.take_notes(),
        loose=[name for name in contents.loose_fields if name not in contents.array_fields],
    )


def write_converted(format: str, allow_pickle: bool, file: File, stream: BinaryIO) -> None:
    """All values that cannot be mapped where they lie, end to end, in the order that `write_index` assumes."""
    for _, _, value in read_contents(format, allow_pickle, file).values():
        if outermost(value.file)[0] is not file:
            stream.write(value.read())


class _ArraysAsRows(Contents):
    """A lone file of arrays. Each is a row, and its name is the key."""

    def __init__(self, format: str, allow_pickle: bool, blob: Blob) -> None:
        self._format = ARRAY_FORMATS[format]
        self._blob = blob
        self._arrays = reader_for(format, allow_pickle)(blob)
        self._names = sorted(self._arrays, key=lambda name: natural_key(as_key(name)))
        self.keys = list(map(as_key, self._names))
        self.array_fields = {""}
        self.has_checksums = bool(self._format.array_checksums) or (self._format.is_zip and zips.has_crcs(blob))

    def values(self) -> Iterator[tuple[int, str, StoredArray]]:
        for row, name in enumerate(self._names):
            yield row, "", self._arrays[name]

    def row_checksums(self, row: int) -> Iterator[Comparison]:
        if self._checksum_of is not None:
            yield self._checksum_of(self._names[row])

    def shared_checksums(self) -> Iterator[Comparison]:
        """A zip whose arrays can share a member is checked as a whole."""
        if self._format.is_zip and not self._format.array_checksums:
            yield "", partial(zips.compare_crcs, self._blob)

    @cached_property
    def _checksum_of(self) -> Callable[[str], Comparison] | None:
        function = self._format.array_checksums
        return None if function is None else load(function)(self._blob)


class _FilesAsRows(Contents):
    """A zip or a tar. The members that share a key are a row."""

    def __init__(self, format: str, allow_pickle: bool, blob: Blob) -> None:
        self._allow_pickle = allow_pickle
        self._zip: zips.Archive | None = None
        self._open: Callable[[str], Blob]
        if format == "tar":
            parts = tars.read_members(blob)
            self._open = parts.__getitem__
            names = list(parts)
        else:
            self._zip = zips.Archive(blob)
            self._open = self._zip.open
            names = in_natural_order(self._zip.members)
        rows = group_rows(blob.label, names, webdataset=format == "tar")
        loose = find_loose_files(names, rows) if format == "zip" else {}
        self._roles = rows.roles | loose
        if self._zip is not None:
            self._zip.check_unread(set(names).difference(*self._roles.values()))
        self.loose_fields = list(loose)
        self.keys = rows.keys
        self.array_fields = set()
        self.has_checksums = format == "zip" or any(map(is_zipped, self._roles))
        root = _common_root(self.keys)
        candidates = [folder + LABELS_FILE for folder in ("", root, root.partition("/")[0] + "/")]
        self._labels_name = next((name for name in candidates if self.keys and name in names), None)

    def values(self) -> Iterator[tuple[int, str, StoredArray]]:
        extensions = {role: extension_of(role) for role in self._roles}
        parsers = {role: parser_for(extension, self._allow_pickle) for role, extension in extensions.items()}
        for row in range(len(self.keys)):
            seen = set()
            for role, name in self._files_of(row):
                if role in seen and role in self.loose_fields:
                    continue  # One of the row's arrays has that name.
                member = self._open(name)
                lone_name = extensions[role] if self._zip is None else ""
                for inner_name, value in self._parse(parsers[role], role, member).items():
                    field = field_name(role, inner_name, lone_name)
                    if field in seen:
                        raise same_name(field, member.label)
                    seen.add(field)
                    if is_array_extension(extensions[role]):
                        self.array_fields.add(field)
                    yield row, field, value

    def row_checksums(self, row: int) -> Iterator[Comparison]:
        for role, name in self._files_of(row):
            if self._zip is not None:
                yield name, partial(self._zip.compare_crc, name)
            elif is_zipped(role) and zips.has_crcs(self._open(name)):
                yield name, partial(zips.compare_crcs, self._open(name))

    def shared_checksums(self) -> Iterator[Comparison]:
        if self._zip is not None and self._labels_name is not None:
            yield self._labels_name, partial(self._zip.compare_crc, self._labels_name)

    def hold_labels(self, writer: IndexWriter) -> None:
        if self._labels_name is not None:
            writer.hold_labels(self._open(self._labels_name), self._labels_name.removesuffix(LABELS_FILE))

    def _parse(self, parser: Reader, role: str, member: Blob) -> Mapping[str, StoredArray]:
        """A loose member may be no part of the data, so a class that is no number is taken as text."""
        try:
            return parser(member)
        except LatentsError:
            if role not in self.loose_fields:
                raise
            return {"": StoredArray(member, 0, "text")}

    def _files_of(self, row: int) -> Iterator[tuple[str, str]]:
        """The role and the name of each of a row's members."""
        for role, names in self._roles.items():
            name = names[row]
            if name:
                yield role, name


def _common_root(keys: Sequence[str]) -> str:
    """The folder, with its slash, that an archive wraps all of its rows in."""
    root = posixpath.dirname(min(keys, default=""))
    last = max(keys, default="")
    while root and not last.startswith(f"{root}/"):
        root = posixpath.dirname(root.rstrip("/")).rstrip("/")
    return f"{root}/" if root else ""
