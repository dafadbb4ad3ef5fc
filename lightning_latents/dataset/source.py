"""Open one `Source`: its table with its joins, its output fields, and which of its rows take part."""

import hashlib
import os
from dataclasses import dataclass, replace

import numpy as np

from lightning_latents.config import Source
from lightning_latents.dataset.fields.declared import Fields, settle_fields, stored_names
from lightning_latents.dataset.fields.flatten import flatten
from lightning_latents.dataset.fields.missing import MissingValues
from lightning_latents.dataset.join.joined import join_tables
from lightning_latents.dataset.provenance import check_provenance
from lightning_latents.dataset.select.expression import Expression
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.select.row_lists import MOST_IN_MEMORY, keep_all
from lightning_latents.dataset.select.selection import select_rows
from lightning_latents.dataset.views import View
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Table
from lightning_latents.formats.detect import open_table
from lightning_latents.formats.tables.text_table import TextTable
from lightning_latents.order.hashing import Stream, hash_int
from lightning_latents.order.selection import Selection, Share

_FINGERPRINTED_ROWS = 65_536


@dataclass(frozen=True)
class OpenSource:
    config: Source  # without long lists in `rows` and `exclude`, which each worker would get a copy of
    name: str
    table: Table
    selection: Selection
    content: bytes  # a digest of the row count, a sample of what is stored, and the rows that lists and filters keep
    fields: Fields  # by output name, with every stored name spelt out

    @property
    def fingerprint(self) -> str:
        """Covers the content and the selected rows, and not the path, the times, `fields` or `join`."""
        digest = hashlib.blake2b(self.content + self.selection.count.to_bytes(8, "little"), digest_size=8)
        count, most = self.selection.count, _FINGERPRINTED_ROWS
        indices = np.arange(count) if count <= most else np.arange(most) * (count - 1) // (most - 1)
        digest.update(self.selection.rows(indices).astype("<i8").tobytes())
        return digest.hexdigest()

    def describe(self, row: int) -> str:
        return f"row {row} of source {self.name!r} ({self.table.file_of(row)})"


def open_source(source: Source, *, check_values: bool = True) -> OpenSource:
    """Tools that show what is wrong with a table's values do without `check_values`."""
    table = main = open_table(source)
    name = source.name or os.path.basename(table.label.rstrip("/"))
    if source.expect is not None:
        check_provenance(source.expect, table)
    if not table.rows:
        raise LatentsError(f"Source {name!r} ({table.label}) has 0 rows. Check the path.")

    joins = join_tables(table, source)
    table = joins[-1] if joins else table
    fields = settle_fields(source, name, table, joins[-1].declared if joins else {})
    where = None if source.where is None else Expression(source.where, table.fields)
    parts = 1
    if source.flatten:
        table, fields = flatten(table, fields, where.names if where else [])
        parts = table.parts

    kept = select_rows(source, table, where)
    for joined in joins:
        joined.check_rows((rows // parts for rows in in_pieces(kept.selection)), fields)
    if check_values and isinstance(main, TextTable):
        missing = MissingValues(main, {name: name for name in stored_names(fields) if name in main.fields})
        for rows in in_pieces(kept.selection) if missing.watched else ():
            missing.check(np.unique(rows // parts))
    selection = kept.selection
    if source.subsample is not None and selection.count:
        selection = Share(selection, source.subsample, hash_int(Stream.SUBSAMPLE))
    if not selection.count:
        raise LatentsError(
            f"Source {name!r} ({table.label}) has {table.rows:,} rows, and none is selected. "
            "Loosen where, rows, exclude or subsample."
        )

    digest = hashlib.blake2b(table.rows.to_bytes(8, "little"), digest_size=16)
    for piece in table.sample():
        digest.update(piece)
    if kept.checksum != keep_all(table.rows).checksum:
        digest.update(kept.checksum.to_bytes(8, "little"))
    table = View(table, kept.files) if kept.files else table
    return OpenSource(_without_long_lists(source), name, table, selection, digest.digest(), fields)


def _without_long_lists(source: Source) -> Source:
    def short(rows: object) -> bool:
        return rows is None or isinstance(rows, str | os.PathLike | range) or len(rows) <= MOST_IN_MEMORY  # type: ignore[arg-type]

    if short(source.rows) and short(source.exclude):
        return source
    return replace(
        source,
        rows=source.rows if short(source.rows) else None,
        exclude=source.exclude if short(source.exclude) else None,
    )
