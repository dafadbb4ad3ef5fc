"""Apply `rows`, `exclude` and `where`, in that order: a filter never reads a row that the lists leave out."""

import hashlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.select.expression import Expression
from lightning_latents.dataset.select.listed import key_of_long_list, listed_range, listed_rows
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.select.row_lists import (
    MOST_IN_MEMORY,
    Kept,
    keep_all,
    keep_all_but,
    keep_cached,
    keep_listed,
    keep_range,
)
from lightning_latents.dataset.select.scan import scan_columns
from lightning_latents.dataset.views import identity
from lightning_latents.errors import warn
from lightning_latents.formats.base import Table
from lightning_latents.storage.cache.cache import Cache

_VERSION = 1  # of the meaning of filters


def select_rows(source: Source, table: Table, where: Expression | None, absent: Ints) -> Kept:
    """`absent` are rows that are left out whatever the source says."""
    kept = _listed(source, table, absent)
    if where is None:
        return kept
    listed = f"{table.rows} {kept.selection.count} {kept.checksum}"
    values = identity(table, where.names) if where.names else ""
    key = f"{_VERSION} where {where.text!a} {listed} {values}"

    def passing() -> Iterator[Ints]:
        announce_scan(where.setting, source, table, where.names, kept.selection)
        for columns in scan_columns(table, where.names, kept.selection, source.allow_pickle):
            yield columns.rows[np.broadcast_to(where.passes(columns), columns.rows.shape)]

    return keep_cached(Cache.of(source), key, passing)


def _listed(source: Source, table: Table, absent: Ints) -> Kept:
    """The rows that `rows` and `exclude` keep."""
    if source.rows is None and source.exclude is None and not len(absent):
        return keep_all(table.rows)
    cache = Cache.of(source)
    given = [argument for argument in ("rows", "exclude") if getattr(source, argument) is not None]
    keys = {argument: key_of_long_list(source, argument, table) for argument in given}
    short = [argument for argument in given if keys[argument] is None]
    lists = {argument: _read_list(source, argument, table, warn) for argument in short}
    held = len(absent) + sum(len(rows) for rows in lists.values() if not isinstance(rows, range))
    if held <= MOST_IN_MEMORY and not any(keys.values()):
        return _apply(cache, table, lists, absent)

    # Only one process per node reads the long lists, and the others map what it has found.
    doubts: list[str] = []

    def find_rows() -> Iterator[Ints]:
        long = {argument: _read_list(source, argument, table, doubts.append) for argument in given if keys[argument]}
        yield from in_pieces(_apply(cache, table, lists | long, absent).selection)

    keys |= {argument: _digest(rows) for argument, rows in lists.items()}
    return keep_cached(cache, ascii((_VERSION, table.rows, keys, _digest(absent))), find_rows, doubts)


def _read_list(source: Source, argument: str, table: Table, warn: Callable[[str], None]) -> Ints | range:
    if argument == "rows" and isinstance(source.rows, range) and source.rows[MOST_IN_MEMORY:]:
        return listed_range(source, table)
    return listed_rows(source, argument, table, warn)


def _apply(cache: Cache, table: Table, lists: Mapping[str, Ints | range], absent: Ints) -> Kept:
    rows = lists.get("rows")
    if rows is None:
        kept = keep_all(table.rows)
    else:
        kept = keep_range(cache, rows) if isinstance(rows, range) else keep_listed(rows)
    return keep_all_but(kept, np.union1d(absent, lists.get("exclude", absent)))


def _digest(rows: Ints | range) -> str:
    return repr(rows) if isinstance(rows, range) else hashlib.sha256(np.ascontiguousarray(rows).data).hexdigest()
