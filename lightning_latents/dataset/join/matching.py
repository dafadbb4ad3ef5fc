"""Decide which row of a joined table belongs to each row of a source. One process a node does, and caches it."""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_latents.arrays import Ints, Mask
from lightning_latents.config import Join, Source
from lightning_latents.dataset.join.inputs import SharedRows, shared_rows, warn_of_lagging_side
from lightning_latents.dataset.join.keys import (
    can_be_keys,
    cut_keys,
    digest_of_names,
    find_keys,
    only_counts,
    read_keys,
    show,
)
from lightning_latents.dataset.join.names import KEY, ROW
from lightning_latents.dataset.join.partitions import count_distinct
from lightning_latents.dataset.join.position import OrderCheck, has_evidence
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.views import identity, main_table
from lightning_latents.errors import LatentsError, examples, suggest, warn
from lightning_latents.formats.base import Table
from lightning_latents.formats.derived import ColumnFile, ColumnWriter, derive
from lightning_latents.order.selection import AllRows
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.fileset import FileSet

_VERSION = 3  # of the rules by which rows match


class Match:
    """Gives the other table's row for each row of the source. This class goes by position."""

    key_column: str | None = None  # the other table's
    unmatched = 0  # the number of rows that have no match
    skipped_rows: Ints = np.empty(0, np.int64)  # those whose input the other table's writer skipped
    identity = "by position"

    def __init__(self, repeated: Sequence[str] = ()) -> None:
        self.repeated = repeated  # the other table's columns that tell nothing new, if the source has them too

    def their_rows(self, rows: Ints) -> Ints:
        return rows

    def are_matched(self, rows: Ints) -> Mask:
        return np.ones(len(rows), bool)

    def name_rows(self, their_rows: Ints) -> str | None:
        """The keys of some rows of the other table, for a message."""
        return None

    def file_sets(self) -> list[FileSet]:
        return []


class KeyMatch(Match):
    """A match by keys, read from the derived file that `_Matcher` has filled."""

    def __init__(self, table: Table, other: Table, found: ColumnFile, allow_pickle: bool) -> None:
        self.key_column = found.metadata["theirs"]
        super().__init__([self.key_column] if self.key_column else [])
        self.unmatched = found.metadata["unmatched"]
        self.identity = found.file.label
        self._table = table
        self._other = other
        self._found = found
        self._allow_pickle = allow_pickle

    def their_rows(self, rows: Ints) -> Ints:
        their_rows: Ints = self._found.take("their_row", rows)
        if (their_rows < 0).any():
            lost = np.unique(rows[their_rows < 0])[:9]
            keys = read_keys(self._table, self._found.metadata["ours"], lost, allow_pickle=self._allow_pickle)
            raise LatentsError(
                f"{self._other.label} is missing the keys of {self.unmatched:,} of the {self._table.rows:,} rows of "
                f"{self._table.label}, such as {examples(keys.to_pylist())}. Its own keys are "
                f"{self._found.metadata['known']}. Add them, correct Join(key=), or leave those rows out with rows= "
                "or exclude=."
            )
        return their_rows

    def are_matched(self, rows: Ints) -> Mask:
        return np.asarray(self._found.take("their_row", rows) >= 0)

    def name_rows(self, their_rows: Ints) -> str:
        keys = read_keys(self._other, self.key_column, np.unique(their_rows)[:9], allow_pickle=self._allow_pickle)
        return examples(keys.to_pylist())

    def file_sets(self) -> list[FileSet]:
        return [self._found.files]


class InputMatch(Match):
    """A match by the place in the input, where a writer has skipped some."""

    def __init__(self, ours: SharedRows, theirs: SharedRows, repeated: Sequence[str]) -> None:
        super().__init__(repeated)
        self.skipped_rows = ours.left_out
        self.identity = f"{ours.identity([])} {theirs.identity([])}"
        self._theirs = theirs

    def their_rows(self, rows: Ints) -> Ints:
        before = np.searchsorted(self.skipped_rows, rows)
        lost = rows[before != np.searchsorted(self.skipped_rows, rows, side="right")]
        if len(lost):
            raise LatentsError(
                f"{self._theirs.label} has skipped row {lost[0]} of its source, so it has no value there."
            )
        return self._theirs.selection.rows(rows - before)


def match_rows(
    table: Table, other: Table, join: Join, our_field: str | None, columns: Collection[str], source: Source
) -> Match:
    """`our_field` holds the source's keys, unless those are its rows' names. `Join.fields` names `columns`."""
    matcher = _Matcher(table, other, join, our_field, columns, source)
    if matcher.is_by_position:
        if join.key_pattern or (source.key_pattern and source.join == (join,)):
            raise LatentsError(
                f"{other.label} is joined by position, so key_pattern has no keys to cut. Set Join(key=)."
            )
        shared = None if isinstance(other, SharedRows) else shared_rows(table, other)
        if shared:
            if join.key != ROW and not has_evidence(*shared):
                warn_of_lagging_side(table, other)
            return InputMatch(*shared, match_rows(*shared, join, our_field, columns, source).repeated)
        matcher.check_lengths()
        if join.key == ROW or not has_evidence(table, other):
            return Match()
    found = derive(Cache.of(source), "joins", matcher.cache_key(), matcher.fill)
    if found.metadata.get("doubt"):
        warn(found.metadata["doubt"])
    if matcher.is_by_position:
        return Match(found.metadata["repeated"])
    return KeyMatch(table, other, found, source.allow_pickle)


class _Matcher:
    """Chooses the keys of each side, as `read_keys` names them, and matches them."""

    def __init__(
        self,
        table: Table,
        other: Table,
        join: Join,
        our_field: str | None,
        columns: Collection[str],
        source: Source,
    ) -> None:
        self._table = table
        self._other = other
        self._key = join.key
        self._on = join.on
        self._their_pattern = join.key_pattern
        self._our_pattern = source.key_pattern if _goes_by_row_keys(table, our_field) else None
        self._our_field = our_field
        self._columns = sorted(columns)
        self._source = source
        self._our_names = digest_of_names(table) if our_field is None else None
        self._their_names = digest_of_names(other)
        self._we_have_keys = our_field is not None or self._our_names is not None
        self._doubt: str | None = None

    @property
    def is_by_position(self) -> bool:
        if self._on is not None:
            return False
        if self._key is None:
            return not self._we_have_keys and not self._their_names
        return self._key == ROW and ROW not in self._table.fields and ROW not in self._other.fields

    def check_lengths(self) -> None:
        table, other = self._table, self._other
        if table.rows == other.rows:
            return
        way_out = "Name a column that both store with Join(key=)."
        index = _telling_index(other)
        if index is not None:
            way_out += (
                f" If its pandas index numbers the rows of the source, set Join(key={index!r}), and select the rows "
                "that it has with rows=."
            )
        elif other.rows == table.rows - 1 and other.is_parsed_whole:
            way_out += " A table needs a header line."
        raise LatentsError(
            f"{table.label} has {table.rows:,} rows, but {other.label} has {other.rows:,}, so they cannot be joined "
            f"by position. {way_out}"
        )

    def cache_key(self) -> str:
        """Asking a folder of files for its identity looks at every file, so names stand in for it where they can."""
        our_fields = list(self._table.fields) if self._our_field in (None, ROW) else [self._our_field]
        ours = self._our_names or identity(self._table, our_fields)
        by_their_names = self._their_names and self._key not in self._other.fields
        theirs = self._their_names if by_their_names else identity(self._other, list(self._other.fields))
        columns = self._columns if self.is_by_position else []
        parts = [_VERSION, self._key, self._our_field, columns, ours, theirs, self._their_names]
        settings = [self._on, self._our_pattern, self._their_pattern]
        return json.dumps([*parts, settings] if any(settings) else parts)

    def fill(self, writer: ColumnWriter) -> None:
        if self.is_by_position:
            check = OrderCheck(self._table, self._other)
            writer.metadata.update(doubt=check.doubt(self._columns), repeated=check.repeated_columns)
            return
        ours = self._choose_ours()
        if ours in self._table.fields:
            names = [cast(str, ours)]
            announce_scan(f"Join(key={ours!r})", self._source, self._table, names, AllRows(self._table.rows))
        wanted = cut_keys(self._read(self._table, ours), self._our_pattern, self._table)
        theirs = self._choose_theirs(wanted)
        known = cut_keys(self._read(self._other, theirs), self._their_pattern, self._other)
        their_rows = find_keys(wanted, known)
        is_found = np.zeros(len(known) + 1, bool)  # The last is for -1.
        is_found[their_rows] = True
        if not is_found[:-1].all():  # Of two rows with one key, only the first is ever found.
            self._refuse_duplicates(theirs, known)
        writer.append({"their_row": their_rows})
        unmatched = int(np.count_nonzero(their_rows < 0))
        writer.metadata.update(ours=ours, theirs=theirs, known=show(known), unmatched=unmatched, doubt=self._doubt)

    def _choose_ours(self) -> str | None:
        table, other, key = self._table, self._other, self._key
        if self._on is not None:
            if key not in (None, ROW) and key not in other.fields:
                raise self._no_such_column()
            return self._our_field
        if key == ROW:
            return ROW
        if self._we_have_keys:
            if key is not None and key not in other.fields and key != self._our_field:
                raise self._no_such_column()
            return self._our_field
        if key in other.index_columns:
            return _telling_index(main_table(table)) or ROW
        if key is None:
            raise LatentsError(
                f"The rows of {other.label} have keys, but those of {table.label} have no names, so their orders may "
                "differ. Store each row's key, and name that field with Join(key=)."
            )
        raise LatentsError(
            f"The rows of {table.label} have no names and no field {key!r} to join {other.label} by. "
            f"{suggest(key, table.fields)}"
        )

    def _choose_theirs(self, wanted: pa.Array) -> str | None:
        other, key = self._other, self._key
        if key in other.fields or (key == ROW and self._on is not None):
            return key
        if self._their_names:
            return None
        if key is None:
            return self._find_key_column(wanted)
        if KEY in other.fields:
            return KEY
        index = _telling_index(other)
        if key in main_table(self._table).index_columns:
            return index or ROW
        if index is not None and set(self._columns_that_hold(wanted, index)) <= {index}:
            return index
        raise self._no_such_column()

    def _find_key_column(self, wanted: pa.Array) -> str:
        """The one column that holds every key. A pandas index that only counts rows is never taken unasked."""
        index = _telling_index(self._other)
        found = self._columns_that_hold(wanted, index)
        if KEY in found or (KEY in self._other.fields and not found):
            return KEY
        named = [name for name in found if self._other.fields[name].by_default]
        if len(found) == 1:
            return next(iter(found))
        if len(named) == 1:
            if not np.array_equal(found[named[0]], found[str(index)]):
                self._doubt = (
                    f"The column {named[0]!r} and the pandas index of {self._other.label} both hold all keys of "
                    f"{self._table.label}, in different rows. The column is taken. Choose with Join(key={named[0]!r}) "
                    f"or Join(key={index!r})."
                )
            return named[0]
        raise LatentsError(
            f"The rows of {self._table.label} have keys ({show(wanted)}), so they are not joined by position, and "
            f"{len(found) or 'none'} of the columns of {self._other.label} hold them all. "
            f"{'' if found else self._describe_nearest(wanted, index)}"
            f"Choose one with Join(key=): {examples(found or self._other.fields, 30)}."
        )

    def _columns_that_hold(self, wanted: pa.Array, index: str | None) -> dict[str, Ints]:
        """The other table's columns that hold all these keys, each with the rows in which it does."""
        return {name: their_rows for name, their_rows in self._search(wanted, index) if (their_rows >= 0).all()}

    def _describe_nearest(self, wanted: pa.Array, index: str | None) -> str:
        """A sentence on the column that holds the most keys, if one holds any."""
        lacking = {name: wanted.filter(their_rows < 0) for name, their_rows in self._search(wanted, index)}
        nearest = min(lacking, key=lambda name: len(lacking[name]), default=None)
        if nearest is None or len(lacking[nearest]) == len(wanted):
            return ""
        return f"{nearest!r} comes nearest, and lacks {len(lacking[nearest]):,}: {show(lacking[nearest])}. "

    def _search(self, wanted: pa.Array, index: str | None) -> Iterator[tuple[str, Ints]]:
        """Each column of the other table that may hold keys, and the row of each wanted key in it, or -1."""
        for name, field in self._other.fields.items():
            if can_be_keys(field) and (field.by_default or name == index):
                yield name, find_keys(wanted, self._read(self._other, name))

    def _read(self, table: Table, name: str | None) -> pa.Array:
        return read_keys(table, name, allow_pickle=self._source.allow_pickle)

    def _refuse_duplicates(self, name: str | None, keys: pa.Array) -> None:
        if count_distinct(keys) == len(keys) - keys.null_count:
            return
        counts = pc.value_counts(keys.drop_null())
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        owner = self._other.label if name is None else f"Column {name!r} of {self._other.label}"
        raise LatentsError(
            f"{owner} has duplicate keys ({len(repeated):,}): {examples(repeated[:9].to_pylist())}. "
            "Keep one row for each key, or join by another column."
        )

    def _no_such_column(self) -> LatentsError:
        key, other = str(self._key), self._other
        return LatentsError(f"{other.label} has no column {key!r} to join by. {suggest(key, other.fields)}")


def _goes_by_row_keys(table: Table, our_field: str | None) -> bool:
    """Whether a join matches the keys of the source's rows. Where they have none, the joined field stands for them."""
    has_keys = table.keys() is not None or KEY in main_table(table).fields
    return our_field in (None, KEY) or not has_keys


def _telling_index(table: Table) -> str | None:
    """The first pandas index that does more than count the rows."""
    for name in table.index_columns:
        if can_be_keys(table.fields[name]) and not only_counts(read_keys(table, name)):
            return name
    return None
