"""Decide which row of a joined table belongs to each row of a source."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from lightning_latents.config import Source
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.select.row_lists import MappedInts
from lightning_latents.dataset.views import identity
from lightning_latents.errors import LatentsError, examples, suggest
from lightning_latents.formats.base import Table
from lightning_latents.order.selection import AllRows
from lightning_latents.storage.cache.cache import Cache

if TYPE_CHECKING:
    import pyarrow as pa

_VERSION = 1  # of the rules by which keys match


@dataclass(frozen=True)
class KeyColumn:
    """Where one side's keys come from: a field, or with no `name` the names of its rows."""

    table: Table
    name: str | None
    allow_pickle: bool

    def read(self) -> "pa.Array":
        from lightning_latents.dataset.join.keys import as_keys, read_keys

        return as_keys(self.table.keys()) if self.name is None else read_keys(self.table, self.name, self.allow_pickle)

    def identity(self) -> str:
        if self.name is not None:
            return identity(self.table, [self.name])
        digest = hashlib.sha256()
        for buffer in self.read().buffers():
            digest.update(buffer or b"")
        return digest.hexdigest()


@dataclass(frozen=True)
class Match:
    """`places` holds the other table's row, or -1, for each row. Its summary is the number of -1s."""

    ours: KeyColumn
    theirs: KeyColumn
    places: MappedInts


def match_rows(table: Table, other: Table, key: str | None, our_field: str | None, source: Source) -> Match | None:
    """None means by position. Our keys come from `our_field` if it is given, and not from the names of rows."""
    we_have_keys, they_have_keys = our_field is not None or table.keys() is not None, other.keys() is not None
    if key is None and not we_have_keys and not they_have_keys:
        if table.rows != other.rows:
            raise LatentsError(
                f"{table.label} has {table.rows:,} rows, but {other.label} has {other.rows:,}, so they cannot be "
                "joined by position. Name a column that both store with Join(key=). A table needs a header line."
            )
        return None
    if not we_have_keys:
        way_out = "Store each row's key, and name that field with Join(key=)."
        if key is not None:
            way_out = f"{suggest(key, table.fields)} Or leave out key= to join by position."
        raise LatentsError(
            f"The rows of {other.label} have keys, but those of {table.label} have no names"
            + ("" if key is None else f" and no field {key!r}")
            + f", so their orders may differ. {way_out}"
        )
    if key is not None and key not in other.fields and not (our_field == key and they_have_keys):
        raise LatentsError(f"{other.label} has no column {key!r} to join by. {suggest(key, other.fields)}")

    ours = KeyColumn(table, our_field, source.allow_pickle)
    if key is None and not they_have_keys:
        key = _find_key_column(ours, other, Cache.of(source))
    theirs = KeyColumn(other, key if key in other.fields else None, source.allow_pickle)

    def write(stream: BinaryIO) -> None:
        from lightning_latents.dataset.join.keys import find_keys, refuse_duplicates

        if ours.name is not None:
            announce_scan(f"Join(key={ours.name!r})", source, table, [ours.name], AllRows(table.rows))
        known = theirs.read()
        owner = other.label if theirs.name is None else f"Column {theirs.name!r} of {other.label}"
        refuse_duplicates(known, owner, "Keep one row for each key, or join by another column.")
        places = find_keys(ours.read(), known)
        stream.write(np.append(places, np.count_nonzero(places < 0)).astype("<i8").data)

    file = Cache.of(source).entry("joins", f"{_VERSION} {ours.identity()} {theirs.identity()}", write)
    return Match(ours, theirs, MappedInts(file))


def _find_key_column(ours: KeyColumn, other: Table, cache: Cache) -> str:
    """The one column that names every row. An unnamed index only counts positions, so it is never taken."""
    names = [
        name
        for name, field in other.fields.items()
        if field.by_default and (field.kind == "text" or (field.shape == () and "int" in str(field.dtype)))
    ]

    def write(stream: BinaryIO) -> None:
        from lightning_latents.dataset.join.keys import find_keys

        wanted = ours.read()
        found = [name for name in names if (find_keys(wanted, KeyColumn(other, name, False).read()) >= 0).all()]
        if len(found) != 1:
            raise LatentsError(
                f"The rows of {ours.table.label} have keys ({examples(wanted[:4].to_pylist(), 3)}), so they are not "
                f"joined by position, and {len(found) or 'none'} of the columns of {other.label} hold them all. "
                f"Choose one with Join(key=): {examples(found or other.fields, 30)}."
            )
        stream.write(found[0].encode())

    file = cache.entry("joins", f"{_VERSION} column {ours.identity()} {identity(other, names)}", write)
    return file.read(0, file.size).decode()
