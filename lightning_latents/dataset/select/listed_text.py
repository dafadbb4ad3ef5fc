"""Lists of rows in lines of text and in tables, where it has to be worked out what the entries are.

A header `_row` or `_key` says so. Without one, text is keys where the rows have names, even if it looks like numbers.
In a table, a column is never chosen in silence if another one could be meant.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_latents.arrays import Ints, Mask
from lightning_latents.config import Join
from lightning_latents.dataset.join.joined import beside
from lightning_latents.dataset.join.keys import (
    are_distinct,
    as_keys,
    can_be_keys,
    find_keys,
    only_counts,
    read_keys,
    show,
)
from lightning_latents.dataset.join.names import KEY, ROW
from lightning_latents.dataset.select.entries import Entries
from lightning_latents.dataset.views import is_fetched, origin
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.detect import open_table
from lightning_latents.formats.tables.pandas_index import leading_index_columns
from lightning_latents.formats.tables.text.delimited import read_delimited

# `np.savetxt` writes 7 as 7.000000000000000000e+00.
_NUMERAL = r"^-?[0-9]{1,15}(\.[0-9]*(e\+0?[0-9]|e\+1[0-4])?)?$"
_BOOLEAN = "(?i)^(true|false)$"
_COMMENT_OR_BLANK = "^(#( |$)|$)"
_LEADING_COMMENTS = re.compile(rb"\A(?:# [^\n,;\t]*\n|\n)+")
_NUMBERED_KEY = r"(^|[/\\])[0-9]+(\.[A-Za-z0-9]+)?$"
_FIRST_KEYS = 32
_LONE_PANDAS_COLUMN = "0"  # what pandas calls a column that has no name
# Beside a pandas index, a column with such a name is more likely the list than the index is.
_NAMES_OF_LISTS = {_LONE_PANDAS_COLUMN, "id", "ids", "idx", "index", "indices", "row", "rows", "key", "name", "file"}

_Columns = Mapping[str, pa.Array]


def from_lines(entries: Entries, data: bytes) -> Ints:
    """The rows in a text with one entry on each line."""
    lines = pc.split_pattern(pa.array([data], pa.large_string()), "\n").flatten()
    lines = pc.utf8_trim_whitespace(lines)
    lines = lines.filter(pc.invert(pc.match_substring_regex(lines, _COMMENT_OR_BLANK)))
    if lines[:1].to_pylist() in ([ROW], [KEY]):
        return _from_column(entries, lines[0].as_py(), lines[1:])
    return _from_text(entries, lines)


def from_delimited(entries: Entries, data: bytes, label: str) -> Ints:
    """The rows in a CSV or TSV file, which needs no header if it has one column."""
    # With one column, nothing else tells a comment from a header. Their line ends stay, for the numbers in messages.
    data = _LEADING_COMMENTS.sub(lambda comments: b"\n" * comments[0].count(b"\n"), data)
    if b"\n" not in data.strip():
        line = data.strip().decode()
        return from_lines(entries, data if line and _is_entry(entries, line) else b"")
    parsed, _ = read_delimited([(label, data)])
    columns = {name: as_keys(column) for name, column in parsed.items()}
    index_names = leading_index_columns(columns)
    # A column with no name elsewhere in the header holds someone's notes.
    columns = {name: keys for name, keys in columns.items() if name in index_names or not name.startswith("Unnamed: ")}
    if len(columns) > 1 or index_names:
        return _from_table(entries, columns, index_names)

    ((header, column),) = columns.items()
    if header in (ROW, KEY) or not _is_entry(entries, header):
        return _from_column(entries, header, column)
    if header == _LONE_PANDAS_COLUMN:
        if pc.any(pc.equal(column, header)).as_py():
            return _from_column(entries, header, column)
        entries.warn(
            f"{entries.label} starts with the line 0, which is read as an entry. If it is the header that pandas gives "
            f"a column with no name, replace it with {KEY if entries.has_names else ROW}. If not, put that line above."
        )
    return _from_text(entries, pa.concat_arrays([pa.array([header], pa.large_string()), column.drop_null()]))


def from_stored_table(entries: Entries, path: str | os.PathLike[str]) -> Ints:
    """The rows in a Parquet or Arrow file."""
    table = open_table(beside(entries.source, path))
    names = [name for name, field in table.fields.items() if field.kind == "text" or field.shape == ()]
    if not table.rows:
        return np.empty(0, np.int64)
    columns = {name: read_keys(table, name) for name in names}
    return _from_table(entries, columns, [name for name in table.index_columns if name in columns])


def _from_table(entries: Entries, columns: _Columns, index_names: Sequence[str]) -> Ints:
    for name in (ROW, KEY):
        if name in columns and (name == ROW or entries.has_keys or entries.index is not None):
            return _from_column(entries, name, columns[name].fill_null(""))
    counting = [name for name in index_names if only_counts(columns[name])]
    telling = {name: column for name, column in columns.items() if name not in counting}
    if len(telling) == 1:
        ((name, column),) = telling.items()
        rows = _from_column(entries, name, column, name in index_names)
        if counting and _may_be_labels(entries, name, column, columns[counting[0]]):
            _warn_of_choice(entries, name, columns)
        return rows
    name = _choose_column(entries, telling, index_names)
    return _from_column(entries, name, telling[name].fill_null(""), name in index_names)


def _choose_column(entries: Entries, columns: _Columns, index_names: Sequence[str]) -> str:
    """The one of several columns that lists rows."""
    shares = {name: _share_of_entries(entries, column) for name, column in columns.items()}
    likely = [name for name, share in shares.items() if share > 0.5]
    whole = [name for name in likely if shares[name] == 1]
    if entries.has_keys:
        joins = cast(Sequence[Join], entries.source.join or ())
        # A join by a stored field says nothing about the names of the rows.
        joined_by = {join.key for join in joins if join.key not in entries.main.fields}
        chosen = [name for name in likely if name in joined_by]
        if len(chosen) == 1:
            return chosen[0]
        if len(whole) == 1 and whole[0] not in index_names:
            _doubt_key_column(entries, whole[0], {name: columns[name] for name in likely})
            return whole[0]
    # Any column of small numbers could pass for indices, so among them only an index is evidence.
    is_evidence = entries.has_keys or any(name in index_names for name in likely)
    masks = [name for name, column in columns.items() if _all_match(column, _BOOLEAN)]
    if likely and is_evidence and not masks and all(columns[name].equals(columns[likely[0]]) for name in likely):
        return likely[0]
    named = [name for name in columns if name not in index_names]
    if len(named) == 1 and named[0] in likely and named[0].lower() in _NAMES_OF_LISTS:
        _warn_of_choice(entries, named[0], columns)
        return named[0]

    unclear = {name: columns[name] for name in likely} if len(likely) > 1 else columns
    way_out = f"Name that one {_header_for(entries)}."
    if masks:
        way_out += f" If {masks[0]!r} is a mask, save it alone and in the order of the rows."
    raise LatentsError(
        f"{entries.label} has several columns, and it is not clear which one lists the rows: {_describe(unclear)}. "
        f"{way_out}"
    )


def _doubt_key_column(entries: Entries, name: str, likely: _Columns) -> None:
    """Where keys are numbers, labels can all be keys by chance, while a mistake spoils the column that is meant."""
    has_rival = any(are_distinct(column) for other, column in likely.items() if other != name)
    may_be_labels = _all_match(likely[name], _NUMERAL) and not are_distinct(likely[name])
    if has_rival or may_be_labels:
        _warn_of_choice(entries, name, likely)


def _warn_of_choice(entries: Entries, name: str, columns: _Columns) -> None:
    entries.warn(
        f"{entries.label} has several columns, and {name!r} is read as the list, which is a guess: "
        f"{_describe(columns)}. Name the one that lists the rows {_header_for(entries)}."
    )


def _describe(columns: _Columns) -> str:
    return ", ".join(f"{name!r} ({show(column)})" for name, column in list(columns.items())[:8])


def _share_of_entries(entries: Entries, column: pa.Array) -> float:
    """The share of a column's values that are keys of the source or, if it has none, whole numbers."""
    if not len(column):
        return 0.0
    if entries.has_keys:
        return float(np.mean(find_keys(column, entries.keys) >= 0))
    return float(np.mean(_whole_numbers(column.fill_null(""))[1]))


def _may_be_labels(entries: Entries, name: str, column: pa.Array, index: pa.Array) -> bool:
    """Whether a lone column beside a counting index may describe the first rows, and not list any."""
    if name == _LONE_PANDAS_COLUMN or column.equals(index) or not _all_match(column, _NUMERAL):
        return False
    return not entries.has_names or _share_of_entries(entries, index) == 1


def _header_for(entries: Entries) -> str:
    return f"{KEY!r} if it holds keys, or {ROW!r} if it holds indices" if entries.has_keys else repr(ROW)


def _is_entry(entries: Entries, first_line: str) -> bool:
    """Whether the first line of a list of one column is an entry, and no header."""
    if not entries.has_names and re.fullmatch(r"true|false|-?[0-9][0-9.e+]*", first_line.lower()):
        return True
    if first_line in (ROW, KEY) or not entries.has_keys:
        return False
    return bool(find_keys(pa.array([first_line], pa.large_string()), entries.keys)[0] >= 0)


def _from_column(entries: Entries, name: str, column: pa.Array, is_index: bool = False) -> Ints:
    column = column.drop_null()
    if name == ROW:
        return _from_numerals(entries, column)
    if name == KEY:
        return entries.from_keys(column)
    if is_index and not entries.has_keys and entries.index is not None:
        return _from_labels(entries, column)
    return _from_text(entries, column, name)


def _from_labels(entries: Entries, labels: pa.Array) -> Ints:
    """The list and the source both have a pandas index. The list's may still be new, and count the source's rows."""
    rows = entries.from_keys(labels)
    numbers, is_whole = _whole_numbers(labels)
    may_be_indices = (is_whole & (numbers >= 0) & (numbers < entries.table.rows)).all()
    if may_be_indices and not np.array_equal(np.unique(numbers), rows):
        entries.warn(
            f"The pandas index of {entries.label} ({show(labels)}) is matched with that of {entries.table.label}. "
            f"Read as indices that count from 0, it would name other rows. Name that column {KEY} if it holds labels "
            f"of the source's index, or {ROW} if it holds indices."
        )
    return rows


def _from_text(entries: Entries, lines: pa.Array, header: str = "") -> Ints:
    if entries.has_names:
        return entries.from_keys(lines)
    if _all_match(lines, _BOOLEAN):
        return entries.from_mask(_matches(lines, "(?i)^true$"))
    if entries.has_keys and len(lines) and _are_stored_keys(entries, lines):
        return entries.from_keys(lines)
    rows = _from_numerals(entries, lines, f" The rows of {entries.table.label} have no keys.")
    for name, stored in entries.table.fields.items():
        if name.casefold() == header.casefold() and can_be_keys(stored) and not _holds_indices(entries, name, rows):
            _warn_of_stored_field(entries, header, name, lines)
            break
    return rows


def _holds_indices(entries: Entries, name: str, rows: Ints) -> bool:
    """Whether a field is seen to hold the index of each of these rows. No shard is fetched to find out."""
    if not len(rows):
        return True
    if not is_fetched(origin(entries.table, name)[0]):
        with suppress(LatentsError):  # The rows may be listed because they are damaged.
            values = read_keys(entries.table, name, rows, allow_pickle=entries.source.allow_pickle)
            return np.array_equal(find_keys(values, as_keys(pa.array(rows))), np.arange(len(rows)))
    return False


def _warn_of_stored_field(entries: Entries, header: str, name: str, lines: pa.Array) -> None:
    values = lines[:4].to_pylist()
    if entries.table.fields[name].kind != "text":
        values = _whole_numbers(lines[:4])[0].tolist()
    field = name if name.isidentifier() else f"`{name}`"
    operator = "in" if entries.argument == "rows" else "not in"
    entries.warn(
        f"{entries.label} is read as indices that count the rows from 0, but its header {header!r} names a field of "
        f"{entries.table.label}. If it holds indices, change the header to {ROW}. If it holds values of that field, "
        f'set where="{field} {operator} [{examples(values, 3)}]" in its place.'
    )


def _are_stored_keys(entries: Entries, lines: pa.Array) -> bool:
    """Where the rows store a `_key`, numerals are indices unless they cannot be."""
    numbers, is_whole = _whole_numbers(lines)
    if not is_whole.all():
        return True
    # A look at the first keys spares most lists of indices the pass over all of them.
    first_rows = np.arange(min(entries.main.rows, _FIRST_KEYS))
    first_keys = read_keys(entries.main, KEY, first_rows, allow_pickle=entries.source.allow_pickle)
    if not _matches(first_keys, _NUMBERED_KEY).any():
        return False
    places = find_keys(lines, entries.keys)
    if (places < 0).any() or np.array_equal(np.sort(places), np.sort(numbers)):
        return False
    if numbers.max() >= entries.table.rows or _matches(lines, "^0[0-9]").any():
        return True
    entries.warn(
        f"{entries.label} lists {show(lines)}, which are read as indices. They are also the keys of other rows of "
        f"{entries.table.label}. Give the list the header {ROW} for indices, or {KEY} for keys."
    )
    return False


def _from_numerals(entries: Entries, lines: pa.Array, note: str = "") -> Ints:
    numbers, is_whole = _whole_numbers(lines)
    if not is_whole.all():
        wrong = lines.take(np.flatnonzero(~is_whole)[:9]).to_pylist()
        raise LatentsError(f"{entries.label} must hold one row index a line, but has {examples(wrong)}.{note}")
    # A program writes a point in all numbers or in none. A German spreadsheet writes 7 beside 1.000.
    is_thousand = _matches(lines, r"^[1-9][0-9]{0,2}\.000$")
    if is_thousand.any() and _matches(lines, "^[0-9]+$").any():
        raise LatentsError(
            f"{entries.label} has {show(lines.filter(is_thousand))} among plain whole numbers, so the point may set "
            "off thousands or decimals. Write each index in digits alone."
        )
    return entries.from_indices(numbers)


def _whole_numbers(lines: pa.Array) -> tuple[Ints, Mask]:
    """The value of each line, and whether it is a whole number at all."""
    is_numeral = _matches(lines, _NUMERAL)
    numbers = pc.if_else(is_numeral, lines, "0").cast(pa.float64()).to_numpy()
    return numbers.astype(np.int64), is_numeral & (numbers % 1 == 0)


def _matches(lines: pa.Array, pattern: str) -> Mask:
    matches: Mask = pc.match_substring_regex(lines, pattern).fill_null(False).to_numpy(zero_copy_only=False)
    return matches


def _all_match(lines: pa.Array, pattern: str) -> bool:
    return len(lines) > 0 and bool(_matches(lines, pattern).all())
