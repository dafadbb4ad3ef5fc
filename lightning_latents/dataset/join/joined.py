"""More fields for a source's rows, from tables and other datasets."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice, Field, Join, Source
from lightning_latents.dataset.fields.declared import Fields, rename_stored, stored_names
from lightning_latents.dataset.fields.missing import MissingValues, by_number
from lightning_latents.dataset.join.matching import Match, match_rows
from lightning_latents.dataset.views import View, identity, is_joined, main_table
from lightning_latents.errors import LatentsError, examples, suggest
from lightning_latents.formats.base import Cells, Table
from lightning_latents.formats.detect import open_joined_table
from lightning_latents.formats.tables.text_table import TextTable, is_text_table, open_text_table
from lightning_latents.storage.files.location import find_location

_PACKED_KEY = "_key"


class JoinedTable(View):
    """`inner` with the columns of one other table. `declared` holds what `Join.fields` made of them, in all joins."""

    def __init__(self, inner: Table, other: Table, match: Match | None, join: Join) -> None:
        super().__init__(inner, [*other.file_sets(), *([match.places.files] if match else [])])
        self._other, self._match = other, match
        self.declared: Fields = dict(inner.declared) if isinstance(inner, JoinedTable) else {}
        self.key_columns: set[str] = set(inner.key_columns) if isinstance(inner, JoinedTable) else set()
        key = match.theirs.name if match else None

        def is_taken(name: str) -> bool:
            # A column that an earlier join only offers to filters gives way to one that is asked for.
            is_offered = is_joined(inner, name) and not inner.fields[name].by_default
            return name in self.declared or (name in inner.fields and not is_offered)

        self._columns: dict[str, str] = {}  # a field's name here -> the other table's name for it
        wanted = cast(Fields | None, join.fields) or {
            name: Field()
            for name, field in other.fields.items()
            if field.by_default and not (name == key and is_taken(name))
        }
        if clashes := [name for name in wanted if is_taken(name)]:
            raise LatentsError(
                f"{inner.label} and {other.label} both have {examples(clashes)}. Choose or rename columns with "
                "Join(fields={new_name: column}), or join by a shared one with Join(key=)."
            )
        for output, field in wanted.items():
            self._declare(output, field)
        fields = {
            name: replace(other.fields[column], by_default=name in wanted) for name, column in self._columns.items()
        }
        if join.fields:
            fields = {name: replace(stored, unknown_serializer=None) for name, stored in fields.items()}
        for name, stored in other.fields.items():
            if name not in inner.fields and name not in fields and name not in self.declared:
                self._columns[name], fields[name] = name, replace(stored, by_default=False)
        self.fields = {**inner.fields, **fields}
        if key is not None and key not in inner.fields:
            self.key_columns.add(key)

    def _declare(self, output: str, field: Field | Choice) -> None:
        is_single = isinstance(field, Field) and not isinstance(field.name, tuple)

        def expose(column: str) -> str:
            if column not in self._other.fields:
                raise LatentsError(
                    f"{self._other.label} has no column {column!r}. {suggest(column, self._other.fields)}"
                )
            name = output if is_single else f"{output}[{column}]"
            self._columns[name] = column
            return name

        renamed = rename_stored(output, field, expose)
        if renamed != Field(output):
            self.declared[output] = renamed

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        theirs, ours = self._split(names)
        cells = self.inner.locate(rows, ours) if ours else {}
        if theirs:
            located = self._other.locate(self._places(rows), list(dict.fromkeys(theirs.values())))
            cells |= {name: located[column] for name, column in theirs.items()}
        return cells

    def is_joined(self, name: str) -> bool:
        return name in self._columns or super().is_joined(name)

    def origin(self, name: str) -> tuple[Table, str]:
        if name in self._columns:
            return self._other, self._columns[name]
        return super().origin(name)

    def identity(self, names: Sequence[str]) -> str:
        theirs, ours = self._split(names)
        parts = [identity(self.inner, ours)] if ours else []
        if theirs:
            places = self._match.places.identity if self._match else "by position"
            parts += [ascii(theirs), identity(self._other, list(theirs.values())), places]
        return " ".join(parts)

    def check_rows(self, pieces: Iterable[Ints], fields: Fields) -> None:
        """Refuse selected rows that have no match or lack a value, now and not when a batch first meets them."""
        missing = None
        if isinstance(self._other, TextTable):
            read = ((name, self._columns[name]) for name in stored_names(fields) if name in self._columns)
            # A stacked column is also there under its own name, which is the plainer one.
            columns = {
                column if name.endswith("]") and self._columns.get(column) == column else name: column
                for name, column in read
            }
            missing = MissingValues(self._other, columns, self._name_rows)
        if (missing and missing.watched) or (self._match and self._match.places.summary):
            for rows in pieces:
                places = self._places(rows)
                if missing:
                    missing.check(places)

    def _split(self, names: Sequence[str]) -> tuple[dict[str, str], list[str]]:
        theirs = {name: self._columns[name] for name in names if name in self._columns}
        return theirs, [name for name in names if name not in theirs]

    def _places(self, rows: Ints) -> Ints:
        if self._match is None:
            return rows
        places = self._match.places.take(rows)
        if (places < 0).any():
            missing = self._match.ours.read().take(np.unique(rows[places < 0])[:9]).to_pylist()
            known = self._match.theirs.read()[:4].to_pylist()
            raise LatentsError(
                f"{self._other.label} is missing the keys of {self._match.places.summary:,} of the {self.rows:,} rows "
                f"of {self.label}, such as {examples(missing)}. Its own keys are {examples(known, 3)}. "
                "Add them, correct Join(key=), or leave those rows out with rows= or exclude=."
            )
        return places

    def _name_rows(self, places: Ints) -> str:
        if self._match is None:
            return by_number(places)
        return f"for the keys {examples(self._match.theirs.read().take(np.unique(places)[:9]).to_pylist())}"


def join_tables(table: Table, source: Source) -> list[JoinedTable]:
    """The table after each of the source's joins."""
    joined: list[JoinedTable] = []
    for join in cast(Sequence[Join], source.join or ()):
        other = _open_other(join, source, table)
        match = match_rows(table, other, join.key, _key_field(table, join.key), source)
        table = JoinedTable(table, other, match, join)
        joined.append(table)
    return joined


def _key_field(table: Table, key: str | None) -> str | None:
    """The field that holds our side's keys. Without one they are the names of the rows, if those have any."""
    has_names = table.keys() is not None
    # Rows that were packed from a file per row keep their names in a field.
    packed = _PACKED_KEY if not has_names and _PACKED_KEY in main_table(table).fields else None
    # An earlier table's key column only repeats the names of our rows, and may lack some.
    is_repeat = isinstance(table, JoinedTable) and key in table.key_columns and bool(has_names or packed)
    return key if key in table.fields and not is_repeat else packed


def _open_other(join: Join, source: Source, table: Table) -> Table:
    shared = ("cache_dir", "cache_limit", "copy_to_cache", "storage_options", "allow_pickle")
    other = Source(join.path, **{name: getattr(source, name) for name in shared})
    if is_text_table(location := find_location(other)):
        return open_text_table(location, join.key)
    return open_joined_table(other, main_table(table), by_position=join.key is None)
