"""A source's table and the tables that are joined to it, read as one."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice, Field, Join, Source
from lightning_latents.config.fields import declared_names
from lightning_latents.dataset.fields.declared import Fields, all_options, rename_stored, resolve, stored_names
from lightning_latents.dataset.join.names import KEY, ROW
from lightning_latents.dataset.views import View, identity, is_joined, main_table
from lightning_latents.errors import LatentsError, examples, suggest
from lightning_latents.formats.base import Cells, StoredField, Table
from lightning_latents.formats.detect import open_joined_table, open_table
from lightning_latents.formats.globs import is_glob
from lightning_latents.storage.memory.spans import Spans

if TYPE_CHECKING:
    from lightning_latents.dataset.join.matching import Match

_SHARED_SETTINGS = ("cache_dir", "cache_limit", "copy_to_cache", "storage_options", "allow_pickle")


class JoinedTable(View):
    """`inner` with the columns of one other table."""

    def __init__(self, inner: Table, other: Table, match: "Match", join: Join) -> None:
        super().__init__(inner, [*other.file_sets(), *match.file_sets()])
        self.other = other
        self.match = match
        self.columns: dict[str, str] = {}  # a field's name here -> the other table's name for it
        self.declared: Fields = {}  # what `Join.fields` makes of those fields, in this join and the earlier ones
        self.key_columns: set[str] = set()  # the joined fields that rows were matched by, likewise
        if isinstance(inner, JoinedTable):
            self.declared |= inner.declared
            self.key_columns |= inner.key_columns
        if match.key_column is not None and match.key_column not in inner.fields:
            self.key_columns.add(match.key_column)

        wanted = cast(Fields | None, join.fields) or self._default_fields()
        self.is_optional = all(option.default is not None for option in all_options(wanted)) and bool(wanted)
        clashes = list(filter(self._is_taken, wanted))
        if clashes:
            raise LatentsError(
                f"{inner.label} and {other.label} both have {examples(clashes)}. Choose or rename columns with "
                "Join(fields={new_name: column}), or join by a shared one with Join(key=)."
            )
        for output, field in wanted.items():
            self._declare(output, field)
        fields = dict(inner.fields)
        for name, column in self.columns.items():
            fields[name] = replace(other.fields[column], by_default=name in wanted)
            if join.fields:
                fields[name] = replace(fields[name], unknown_serializer=None)
        self.fields = fields | self._offer_the_rest(fields)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        theirs, ours = self._by_side(names)
        cells = self.inner.locate(rows, ours) if ours else {}
        if theirs:
            located = self._locate_theirs(rows, list(dict.fromkeys(theirs.values())))
            cells |= {name: located[column] for name, column in theirs.items()}
        return cells

    @property
    def locate_is_slow(self) -> bool:
        return self.inner.locate_is_slow or self.other.locate_is_slow

    def is_joined(self, name: str) -> bool:
        return name in self.columns or super().is_joined(name)

    def origin(self, name: str) -> tuple[Table, str]:
        if name in self.columns:
            return self.other, self.columns[name]
        return super().origin(name)

    def identity(self, names: Sequence[str]) -> str:
        theirs, ours = self._by_side(names)
        parts = [identity(self.inner, ours)] if ours else []
        if theirs:
            parts += [ascii(theirs), identity(self.other, list(theirs.values())), self.match.identity]
        return " ".join(parts)

    def check_rows(self, pieces: Iterable[Ints]) -> None:
        """Refuse selected rows that have no match: now, and not when a batch first meets them."""
        if self.match.unmatched and not self.is_optional:
            for rows in pieces:
                self.match.their_rows(rows)

    def _locate_theirs(self, rows: Ints, columns: Sequence[str]) -> dict[str, Cells]:
        """Where all fields have a default, a row with no match lacks them."""
        if not (self.is_optional and self.match.unmatched):
            return self.other.locate(self.match.their_rows(rows), columns)
        is_matched = self.match.are_matched(rows)
        nothing = Cells(Spans.merge(len(rows), []), None, np.ones(len(rows), bool))
        if not is_matched.any():
            return dict.fromkeys(columns, nothing)
        matched = np.flatnonzero(is_matched)
        lacking = np.flatnonzero(~is_matched)
        located = self.other.locate(self.match.their_rows(rows[matched]), columns)
        return {
            column: Cells.merge(len(rows), [(matched, cells), (lacking, nothing[lacking])])
            for column, cells in located.items()
        }

    def _default_fields(self) -> Fields:
        """All that the other table reads by default, but for columns that would only repeat one of the source's."""
        repeated = list(filter(self._is_taken, self.match.repeated))
        return {name: Field() for name, field in self.other.fields.items() if field.by_default and name not in repeated}

    def _is_taken(self, name: str) -> bool:
        # A column that an earlier join only offers to filters gives way to one that is asked for.
        is_only_offered = is_joined(self.inner, name) and not self.inner.fields[name].by_default
        is_stored = name in self.inner.fields and not self.inner.fields[name].is_loose
        return name in self.declared or (is_stored and not is_only_offered)

    def _declare(self, output: str, field: Field | Choice) -> None:
        has_one_column = isinstance(field, Field) and not isinstance(field.name, tuple)
        shape_column = field.shape if isinstance(field, Field) else None

        def expose(column: str) -> str:
            if column not in self.other.fields:
                raise LatentsError(f"{self.other.label} has no column {column!r}. {suggest(column, self.other.fields)}")
            name = output if has_one_column and column != shape_column else f"{output}[{column}]"
            self.columns[name] = column
            return name

        renamed = rename_stored(output, resolve(output, field, self.other.fields, self.other.label), expose)
        if renamed != Field(output):
            self.declared[output] = renamed

    def _offer_the_rest(self, taken: dict[str, StoredField]) -> dict[str, StoredField]:
        """The other columns are there for `where` and `bucket_by`, if their names are free."""
        offered = {}
        for name, stored in self.other.fields.items():
            is_free = name not in taken or taken[name].is_unseen
            if is_free and name not in self.declared:
                self.columns[name] = name
                offered[name] = replace(stored, by_default=False)
        return offered

    def _by_side(self, names: Sequence[str]) -> tuple[dict[str, str], list[str]]:
        theirs = {name: self.columns[name] for name in names if name in self.columns}
        return theirs, [name for name in names if name not in theirs]


def join_tables(table: Table, source: Source) -> list[JoinedTable]:
    """The table after each of the source's joins."""
    joined = []
    for join in cast(Sequence[Join], source.join or ()):
        other, match = _open_and_match(join, source, table)
        table = JoinedTable(table, other, match, join)
        joined.append(table)
    return joined


def skipped_by_joins(joins: Sequence[JoinedTable], parts: int) -> Ints:
    """The rows whose input a joined table has skipped. `flatten` has cut each row into `parts`."""
    rows = np.empty(0, np.int64)
    for joined in joins:
        skipped = joined.match.skipped_rows
        if len(skipped):
            note = f"{joined.other.label} has skipped {len(skipped):,} rows of {joined.label}, so they are left out."
            logging.getLogger("lightning_latents").warning(note)
        rows = np.union1d(rows, skipped)
    return (rows[:, None] * parts + np.arange(parts)).reshape(-1)


def beside(source: Source, path: Any) -> Source:
    """A table that belongs to a source, and is reached and cached in the same way."""
    return Source(path, **{name: getattr(source, name) for name in _SHARED_SETTINGS})


def _open_and_match(join: Join, source: Source, table: Table) -> tuple[Table, "Match"]:
    from lightning_latents.dataset.join.matching import match_rows  # It imports pyarrow, which takes a while.

    our_field = _key_field(table, join.key) if join.on is None else _checked_on(table, join.on)
    columns = _named_columns(join)
    other = _open_other(join, source, table)
    try:
        return other, match_rows(table, other, join, our_field, columns, source)
    except LatentsError:
        # A few files may be fields or rows. If the source stores their names as its keys, they are rows.
        if (our_field or join.key_pattern) and other.layout == "stacked":
            with suppress(LatentsError):
                other = open_table(replace(_other_source(join, source), layout="samples"))
                match = match_rows(table, other, join, our_field, columns, source)
                if match.unmatched < table.rows:
                    return other, match
        raise


def _key_field(table: Table, key: str | None) -> str | None:
    """The field that holds the source's keys. Without one they are the names of its rows, if those have any."""
    has_names = table.keys() is not None
    # Rows that were packed from a file per row keep their names in a field.
    is_packed = not has_names and KEY in main_table(table).fields
    # An earlier table's key column only repeats the names of our rows, and may lack some.
    is_repeat = isinstance(table, JoinedTable) and key in table.key_columns and (has_names or is_packed)
    if key in table.fields and not is_repeat:
        return key
    return KEY if is_packed else None


def _checked_on(table: Table, on: str) -> str:
    if on not in table.fields and on != ROW:
        raise LatentsError(f"{table.label} has no field {on!r} for Join(on=). {suggest(on, table.fields)}")
    return on


def _other_source(join: Join, source: Source) -> Source:
    """It is told of the fields only if it must look for some in each row."""
    is_told = any(is_glob(name) or field.default is not None for name, field in declared_names(join.fields))
    return replace(beside(source, join.path), fields=join.fields if is_told else None)


def _named_columns(join: Join) -> list[str]:
    """The columns that `Join.fields` names."""
    fields = cast(Fields, join.fields or {})
    return stored_names({output: rename_stored(output, field, str) for output, field in fields.items()})


def _open_other(join: Join, source: Source, table: Table) -> Table:
    """Columns that `Join.fields` leaves out stay available to filters, unless they keep the table from opening."""
    other = _other_source(join, source)
    try:
        return open_joined_table(other, main_table(table), join.key)
    except LatentsError:
        if join.fields:
            key = [] if join.key in (None, ROW) else [join.key]
            with suppress(LatentsError):
                narrowed = replace(other, fields=[*_named_columns(join), *key])
                return open_joined_table(narrowed, main_table(table), join.key)
        raise
