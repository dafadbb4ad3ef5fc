"""Tables that are built on the main table of a source."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from lightning_latents.arrays import Ints
from lightning_latents.formats.base import Cells, Checksum, Table
from lightning_latents.storage.files.fileset import FileSet

if TYPE_CHECKING:
    import pyarrow as pa


class View(Table):
    """A table on top of `inner`, with the same shards and files. Joins and `flatten` extend it.

    `more_files` are read along with it, and released with it.
    """

    def __init__(self, inner: Table, more_files: Sequence[FileSet] = ()) -> None:
        self.inner = inner
        self.format = inner.format
        self.layout = inner.layout
        self.label = inner.label
        self.provenance = inner.provenance
        self.fields = inner.fields
        self.shard_rows = inner.shard_rows
        self.files = inner.files
        self._more_files = list(more_files)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        return self.inner.locate(rows, names)

    @property
    def locate_is_slow(self) -> bool:
        return self.inner.locate_is_slow

    def shard_files(self, shard: int) -> Sequence[int]:
        return self.inner.shard_files(shard)

    def file_of(self, row: int) -> str:
        return self.inner.file_of(row)

    def keys(self) -> "pa.Array | None":
        return self.inner.keys()

    def sample(self) -> Iterable[bytes]:
        return self.inner.sample()

    def checksums(self, rows: Ints) -> Iterable[Checksum]:
        return self.inner.checksums(rows)

    def file_sets(self) -> Sequence[FileSet]:
        return [*self.inner.file_sets(), *self._more_files]

    def is_joined(self, name: str) -> bool:
        return is_joined(self.inner, name)

    def origin(self, name: str) -> tuple[Table, str]:
        return origin(self.inner, name)

    def identity(self, names: Sequence[str]) -> str:
        return identity(self.inner, names)


def main_table(table: Table) -> Table:
    """The source's own table, below all views."""
    return main_table(table.inner) if isinstance(table, View) else table


def is_joined(table: Table, name: str) -> bool:
    """Whether a field is read without touching the main shards."""
    return isinstance(table, View) and table.is_joined(name)


def is_fetched(table: Table) -> bool:
    """Whether reading a row may first download or copy one of several shards."""
    return len(table.shard_rows) > 1 and any(files.is_remote or files.is_cached for files in table.file_sets())


def origin(table: Table, name: str) -> tuple[Table, str]:
    """The table that stores a field, which is the main one or a joined one, and the field's name there."""
    return table.origin(name) if isinstance(table, View) else (table, name)


def identity(table: Table, names: Sequence[str]) -> str:
    """A cache key for what is derived from these fields. It changes whenever their values can have changed."""
    if isinstance(table, View):
        return table.identity(names)
    stored = [(name, table.fields[name].kind, table.fields[name].dtype, table.fields[name].shape) for name in names]
    digest = hashlib.sha256(ascii((table.format, stored)).encode() + table.shard_rows.tobytes())
    for files in table.file_sets():
        for file in files.files:
            digest.update(file.identity.encode(errors="surrogateescape") + b"\0")
    return digest.hexdigest()
