"""The rows of one archive: a zip or tar of files, or the arrays of a lone `.npz`, safetensors or `.pt` file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import BinaryIO

from lightning_latents.formats.arrays import zips
from lightning_latents.formats.arrays.blobs import Blob, Buffered, Value
from lightning_latents.formats.records import CONVERTED, IN_SHARD, UNREADABLE, RecordList
from lightning_latents.formats.samples import tars
from lightning_latents.formats.samples.index import FROM_NAMES, IndexWriter, common_root
from lightning_latents.formats.samples.naming import LABELS_FILE, as_key, group_rows, in_natural_order
from lightning_latents.formats.samples.values import (
    field_name,
    is_array_extension,
    npz_members,
    parser_for,
    read_npz_member,
    same_name,
    seen_from_outside,
)
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.location import natural_key

# A request to an object store costs as much as this many bytes.
_REMOTE_READ = 4 * 2**20


@dataclass(frozen=True)
class _Members:
    keys: list[str]
    values: Iterator[tuple[int, str, Value]]  # the row, the field ("" for a bare array) and its value in the archive
    arrays: set[str]  # the fields that come from files of arrays, filled in as `values` is read
    find: Callable[[str], Blob | None] = lambda name: None


def write_index(format: str, allow_pickle: bool, file: File, stream: BinaryIO) -> None:
    members = _read_members(format, allow_pickle, file)
    fields: dict[str, tuple[str, RecordList]] = {}
    converted, is_mapped = 0, False
    for row, name, value in members.values:
        dtype, records = fields.get(name) or fields.setdefault(name, (value.dtype, RecordList()))
        home = UNREADABLE if value.dtype != dtype else CONVERTED if value.load else IN_SHARD
        records.add(row, home, converted if value.load else value.offset, value.size, value.shape)
        converted, is_mapped = converted + (value.size if value.load else 0), is_mapped or not value.load
    writer, root = IndexWriter(stream, members.keys), common_root(members.keys)
    for name, (dtype, records) in fields.items():
        if name in FROM_NAMES:
            raise same_name(name, file.label)
        writer.point(name, dtype, records)
    writer.hold_folders(root)
    for parent in ("", root, root.partition("/")[0] + "/"):
        if members.keys and (labels := members.find(parent + LABELS_FILE)):
            writer.hold_labels(labels, parent)
            break
    writer.finish(converted=converted, is_mapped=is_mapped, arrays=sorted(members.arrays))


def write_converted(format: str, allow_pickle: bool, file: File, stream: BinaryIO) -> None:
    """All values that cannot be mapped where they lie, end to end, in the order that `write_index` assumes."""
    for _, _, value in _read_members(format, allow_pickle, file).values:
        if value.load:
            stream.write(value.load())


def _read_members(format: str, allow_pickle: bool, file: File) -> _Members:
    blob = Buffered(file, _REMOTE_READ) if file.is_remote else Buffered(file)
    if format == "tar":
        parts = tars.read_members(blob)
        return _files_as_rows(file, list(parts), parts.get, allow_pickle, webdataset=True)
    if format == "zip":
        entries = zips.read_members(blob)

        def find(name: str) -> Blob | None:
            return zips.open_member(blob, entries[name]) if name in entries else None

        return _files_as_rows(file, in_natural_order(entries), find, allow_pickle, webdataset=False)
    readers: Mapping[str, Callable[[], Value]]
    if format == "npz":
        readers = {name: partial(read_npz_member, blob, member) for name, member in npz_members(blob).items()}
    else:
        values = parser_for(format, allow_pickle)(file)
        readers = {name: partial(values.__getitem__, name) for name in values}
    names = sorted(readers, key=lambda name: natural_key(as_key(name)))
    return _Members(list(map(as_key, names)), ((row, "", readers[name]()) for row, name in enumerate(names)), {""})


def _files_as_rows(
    file: File, names: list[str], find: Callable[[str], Blob | None], allow_pickle: bool, webdataset: bool
) -> _Members:
    rows, arrays = group_rows(file.label, names, webdataset=webdataset), set[str]()
    parser = cache(partial(parser_for, allow_pickle=allow_pickle))

    def values() -> Iterator[tuple[int, str, Value]]:
        for row in range(len(rows.keys)):
            seen = set()
            for role, files in rows.roles.items():
                if (member := find(name) if (name := files[row]) else None) is None:
                    continue
                extension = role.rpartition(".")[2]
                for inner, value in parser(extension)(member).items():
                    field = field_name(role, inner, extension if webdataset else "")
                    if field in seen:
                        raise same_name(field, member.label)
                    seen.add(field)
                    if is_array_extension(extension):
                        arrays.add(field)
                    yield row, field, seen_from_outside(value, member)

    return _Members(rows.keys, values(), arrays, find)
