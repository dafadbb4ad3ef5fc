"""Look for evidence on whether two tables of one length have their rows in one order.

The evidence is a column that both sides have, or a pandas index. A column that agrees and names each row proves the
order. One that contradicts it has the join refused. An index of one side alone can only cast doubt on it: a shuffled
table keeps its old index, and the other side may have been computed before the shuffle or after it.
So can a column that only its name marks as ids, and shards that are out of line.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_latents.arrays import Ints
from lightning_latents.dataset.join.keys import are_distinct, can_be_keys, find_keys, only_counts, read_keys, show
from lightning_latents.dataset.join.names import KEY, ROW
from lightning_latents.dataset.join.shards import shards_out_of_line
from lightning_latents.dataset.views import is_fetched, main_table, origin
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import StoredField, Table, spread

# How many runs of rows are compared, and their length. Of fetched files, they are those that opening reads anyway.
_LOCAL_RUNS = (128, 8192)
_FETCHED_RUNS = (4, 32)
# `reset_index()` calls the old index `index`, or else `level_0`.
_NAME_OF_IDS = re.compile(r"(?i:(^|[_ .-])(id|idx|index|key|row|name|file|filename|path)|^level_0)$|[a-z]I[dD]$")


@dataclass(frozen=True)
class _Pair:
    """A column of each side, in the rows where both have a value."""

    rows: Ints
    ours: pa.Array
    theirs: pa.Array

    def agrees(self) -> bool:
        if self.ours.equals(self.theirs):
            return True
        return np.array_equal(find_keys(self.ours, self.theirs), np.arange(len(self.rows)))

    def is_reordered(self) -> bool:
        """Whether the same values stand in other rows: all of them, or most of a column of distinct ones."""
        if not are_distinct(self.theirs):
            return not self.agrees() and bool(self.ours.sort().equals(self.theirs.sort()))
        places = find_keys(self.ours, self.theirs)
        moved = np.count_nonzero((places >= 0) & (places != np.arange(len(places))))
        return bool(2 * moved > len(places) or (moved and (places >= 0).all()))

    def are_identifiers(self, stored: StoredField) -> bool:
        """Distinct texts that have nothing in common are rather two sets of captions."""
        if not can_be_keys(stored) or not are_distinct(self.ours) or not are_distinct(self.theirs):
            return False
        return stored.kind != "text" or bool((find_keys(self.ours, self.theirs) >= 0).any())


def has_evidence(table: Table, other: Table) -> bool:
    has_row_names = bool(_their_row_names(other) or main_table(table).index_columns)
    has_columns = bool(_shared_columns(table, other) or _likely_ids(other, table))
    return has_row_names or has_columns or bool(shards_out_of_line(main_table(table), other))


class OrderCheck:
    """Compares the two sides of a join by position: in all rows, unless they are very many or must be fetched."""

    def __init__(self, table: Table, other: Table) -> None:
        self._table = table
        self._other = other
        shared = {name: self._read(name, name) for name in _shared_columns(table, other)}
        pairs = {name: pair for name, pair in shared.items() if pair is not None}
        self._agreeing = {name: pair for name, pair in pairs.items() if pair.agrees()}
        self._differing = {name: pair for name, pair in pairs.items() if name not in self._agreeing}

    @property
    def repeated_columns(self) -> list[str]:
        """The other table's columns that were seen to repeat the source's in every row."""
        return [name for name, pair in self._agreeing.items() if len(pair.rows) == self._table.rows]

    def doubt(self, joined_columns: Collection[str]) -> str | None:
        """The warning that the order deserves, if any. Raises if the order is contradicted.

        `joined_columns` are those that `Join.fields` asks for. They may well be meant to differ from the source's.
        """
        naming = [pair.theirs for pair in self._agreeing.values() if are_distinct(pair.theirs)]
        if not all(map(only_counts, naming)):
            return None
        # A column that counts from 0 agrees in any order if each side numbered its own rows, so it yields to a shuffle.
        if naming and not any(pair.is_reordered() for pair in self._differing.values()):
            return None
        doubts = [self._weigh_column(name, name in joined_columns) for name in self._differing]
        doubts += [self._weigh_indexes(), self._weigh_likely_ids(), self._weigh_shards()]
        return next(filter(None, doubts), None)

    def _weigh_column(self, name: str, is_joined: bool) -> str | None:
        pair = self._differing[name]
        stored = self._other.fields[name]
        are_identifiers = pair.are_identifiers(stored)
        # One side may number its rows from 0, and the other from 1.
        both_count = are_identifiers and only_counts(pair.ours, pair.rows) and only_counts(pair.theirs, pair.rows)
        if not both_count and (pair.is_reordered() or self._stand_elsewhere(name, pair)):
            raise LatentsError(self._disagreement(name, pair))
        if are_identifiers or (can_be_keys(stored) and not is_joined):
            return f"{self._disagreement(name, pair)} Until then they are joined by position."
        return None

    def _stand_elsewhere(self, name: str, pair: _Pair) -> bool:
        """Whether most of our values are in other rows of theirs. In a small sample, shuffled names hardly meet."""
        is_sample = len(pair.rows) < self._table.rows
        if not is_sample or is_fetched(self._other) or not are_distinct(pair.theirs):
            return False
        try:
            places = find_keys(pair.ours, read_keys(self._other, name))
        except LatentsError:  # as in `_read`
            return False
        moved = np.count_nonzero((places >= 0) & (places != pair.rows))
        return bool(2 * moved > len(places))

    def _weigh_shards(self) -> str | None:
        problem = shards_out_of_line(main_table(self._table), self._other)
        if problem is None:
            return None
        return (
            f"{self._other.label} is joined to {self._table.label} by position, though their shards are out of line: "
            f"{problem} If shards of one name belong together, rows are paired wrongly: restore what is missing, or "
            f"store a key on both sides and set Join(key=). {self._if_in_one_order()}"
        )

    def _weigh_indexes(self) -> str | None:
        our_index = self._our_index()
        for name in _their_row_names(self._other):
            pair = self._read(our_index, name)
            if pair is None or only_counts(pair.theirs, pair.rows):
                continue
            if our_index != ROW and pair.is_reordered():
                raise LatentsError(self._disagreement(name, pair))
            return None if pair.agrees() else self._weigh_their_index(name, pair)

        pair = None if our_index == ROW else self._read(our_index, ROW)
        if pair is None or not pair.is_reordered():
            return None
        return (
            f"The pandas index of {self._table.label} is shuffled ({show(pair.ours)}), and {self._other.label} is "
            f"joined to it by position. If that is in the order from before the shuffle, set Join(key={our_index!r}). "
            f"{self._if_in_one_order()}"
        )

    def _weigh_their_index(self, name: str, pair: _Pair) -> str | None:
        """It may hold the source's row numbers, or any of its fields."""
        ways_out = []
        for our_name, stored in self._table.fields.items():
            with_field = self._read(our_name, name) if can_be_keys(stored) else None
            if with_field is None or not are_distinct(with_field.ours):
                continue
            if with_field.agrees():
                return None
            if with_field.is_reordered():
                ways_out.append(f"If it holds the source's {our_name!r}, set Join(key={our_name!r}).")
        if pair.is_reordered():
            ways_out.append(f"If it numbers the rows of the source, set Join(key={name!r}).")
        way_out = " ".join(ways_out) or "If the orders may differ, store it on both sides, and set Join(key=)."
        return (
            f"{self._other.label} is joined to {self._table.label} by position, though it names its rows in {name!r} "
            f"({show(pair.theirs)}). {way_out} {self._if_in_one_order()}"
        )

    def _weigh_likely_ids(self) -> str | None:
        """Their ids may be ours under another name, or our row numbers, in another order."""
        doubts = []
        for name in _likely_ids(self._other, self._table):
            for our_name in [*_likely_ids(self._table, self._other), ROW]:
                pair = self._read(our_name, name)
                if pair is None or not are_distinct(pair.theirs):
                    continue
                if only_counts(pair.theirs, pair.rows):
                    if our_name.casefold() != name.casefold() or only_counts(pair.ours, pair.rows):
                        continue
                elif pair.agrees():
                    return None
                if pair.is_reordered():
                    doubts.append(self._other_order(our_name, name, pair))
        return next(iter(doubts), None)

    def _other_order(self, our_name: str, name: str, pair: _Pair) -> str:
        ours = "row numbers" if our_name == ROW else repr(our_name)
        return (
            f"{self._other.label} is joined to {self._table.label} by position, though its {name!r} "
            f"({show(pair.theirs)}) looks like the source's {ours} in another order. {self._if_in_one_order()} "
            f"If not, first rename that column to {our_name!r}, and then set Join(key={our_name!r})."
        )

    def _our_index(self) -> str:
        """The source's pandas index, or its row numbers if it has none that tells more."""
        for name in main_table(self._table).index_columns:
            pair = self._read(name, ROW)
            if pair is not None and not only_counts(pair.ours, pair.rows):
                return name
        return ROW

    def _read(self, our_name: str, their_name: str) -> _Pair | None:
        """None if no row can be compared."""
        holders = [origin(self._table, our_name)[0]] if our_name in self._table.fields else []
        holders += [self._other] if their_name in self._other.fields else []
        pieces = []
        for run in _runs(self._table.rows, any(map(is_fetched, holders))):
            with suppress(LatentsError):  # A damaged shard raises when it is read, unless `exclude` leaves it out.
                pieces.append((run, read_keys(self._table, our_name, run), read_keys(self._other, their_name, run)))
        if not pieces:
            return None
        runs, our_pieces, their_pieces = zip(*pieces, strict=True)
        ours = pa.concat_arrays(our_pieces)
        theirs = pa.concat_arrays(their_pieces)
        both = pc.and_(ours.is_valid(), theirs.is_valid())
        rows = np.concatenate(runs)[both.to_numpy(zero_copy_only=False)]
        return _Pair(rows, ours.filter(both), theirs.filter(both)) if len(rows) else None

    def _disagreement(self, name: str, pair: _Pair) -> str:
        place = pc.index(pc.equal(pair.ours, pair.theirs), False).as_py()
        what = "a pandas index" if name in self._other.index_columns else repr(name)
        if are_distinct(pair.theirs):
            way_out = f"To match rows by it, set Join(key={name!r})."
        else:
            way_out = "To match rows by key, store a column that names each row on both sides, and set Join(key=)."
        return (
            f"{self._table.label} and {self._other.label} both have {what}, and it speaks against joining them by "
            f"position: in row {pair.rows[place]} it is {pair.ours[place].as_py()!r:.60} and "
            f"{pair.theirs[place].as_py()!r:.60}. {way_out} {self._if_in_one_order()}"
        )

    def _if_in_one_order(self) -> str:
        setting = f"set Join(key={ROW!r})"
        if ROW in self._table.fields or ROW in self._other.fields:
            setting = f"rename the stored column {ROW!r}, and {setting}"
        return f"If the rows are in one order, {setting}."


def _shared_columns(table: Table, other: Table) -> list[str]:
    """The single values that both sides have under one name. Two indexes are compared whatever their names."""
    return [
        name
        for name, stored in other.fields.items()
        if name in table.fields
        and _is_single_value(stored)
        and _is_single_value(table.fields[name])
        and not (name in other.index_columns and _is_index(table, name))
    ]


def _likely_ids(table: Table, opposite: Table) -> list[str]:
    """The columns that are named like ids, or like a column of the opposite side in another case."""
    in_other_case = {name.casefold() for name in opposite.fields if name not in table.fields}
    return [
        name
        for name, stored in table.fields.items()
        if can_be_keys(stored) and (_NAME_OF_IDS.search(name) or name.casefold() in in_other_case)
    ]


def _their_row_names(other: Table) -> list[str]:
    """The columns that are there to name rows: pandas indexes, and our own metadata if it was saved."""
    names = [KEY, ROW, *other.index_columns]
    return [name for name in names if name in other.fields and can_be_keys(other.fields[name])]


def _is_index(table: Table, name: str) -> bool:
    holder, column = origin(table, name)
    return column in holder.index_columns


def _is_single_value(stored: StoredField) -> bool:
    return stored.kind == "text" or (stored.kind == "array" and stored.shape in ((), (1,)))


def _runs(rows: int, must_fetch: bool) -> list[Ints]:
    count, length = _FETCHED_RUNS if must_fetch else _LOCAL_RUNS
    starts = range(0, rows, length) if rows <= count * length else spread(rows - length + 1, count)
    return [np.arange(start, min(start + length, rows)) for start in starts]
