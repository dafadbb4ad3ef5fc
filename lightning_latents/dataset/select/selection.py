"""Apply `rows`, `exclude` and `where`, in that order: a filter never reads a row that the lists leave out."""

import hashlib
from collections.abc import Iterator

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.select.expression import Expression
from lightning_latents.dataset.select.listed import listed_rows
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.select.row_lists import (
    MOST_IN_MEMORY,
    Kept,
    keep_all,
    keep_all_but,
    keep_cached,
    keep_listed,
)
from lightning_latents.dataset.select.scan import scan_columns
from lightning_latents.dataset.views import identity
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
    left_out = absent if source.exclude is None else np.union1d(absent, listed_rows(source, "exclude", table))
    if source.rows is None:
        rows = left_out
        kept = keep_all_but(table.rows, left_out)
    else:
        rows = np.setdiff1d(listed_rows(source, "rows", table), left_out, assume_unique=True)
        kept = keep_listed(rows)
    if len(rows) <= MOST_IN_MEMORY:
        return kept
    key = f"{source.rows is None} {table.rows} {hashlib.sha256(rows.tobytes()).hexdigest()}"
    return keep_cached(Cache.of(source), key, lambda: in_pieces(kept.selection))
