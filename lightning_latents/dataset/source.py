"""Open one `Source`: its table with its joins, its output fields, and which of its rows take part."""

import hashlib
import os
from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source, is_dataset
from lightning_latents.config.source import end_token
from lightning_latents.dataset.fields.declared import Fields, settle_fields, stored_names
from lightning_latents.dataset.fields.flatten import flatten
from lightning_latents.dataset.fields.settings.classes import find_classes
from lightning_latents.dataset.join.joined import join_tables, skipped_by_joins
from lightning_latents.dataset.own import DatasetTable
from lightning_latents.dataset.provenance import check_provenance
from lightning_latents.dataset.select.expression import Expression
from lightning_latents.dataset.select.listed import listed_rows
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.select.row_lists import MOST_IN_MEMORY, Kept, keep_all
from lightning_latents.dataset.select.selection import select_rows
from lightning_latents.dataset.select.skipped import without
from lightning_latents.dataset.tokens.lists import ListBlocks
from lightning_latents.dataset.tokens.positions import WithPositions, has_segments, with_positions
from lightning_latents.dataset.views import View, main_table
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Table
from lightning_latents.formats.detect import open_table
from lightning_latents.lazy import cached_property
from lightning_latents.order.hashing import digest
from lightning_latents.order.selection import Selection, subsampled

_FINGERPRINTED_ROWS = 65_536
_ROW_LISTS = ("rows", "exclude", "skip_rows")


@dataclass(frozen=True)
class OpenSource:
    """A source whose files have been found and whose rows have been chosen."""

    config: Source  # without long lists of rows, which each worker would get a copy of
    name: str
    table: Table
    fields: Fields  # by output name, with every stored name spelt out
    kept: Kept  # by `rows`, `exclude` and `where`
    selection: Selection  # what `subsample` and `val_fraction` leave of `kept`
    # Digests of the row count and of a sample of what is stored: alone, and with `kept`.
    stored_digest: bytes
    kept_digest: bytes
    skipped: Ints  # the rising stored rows that `skip_rows` names, selected or not

    @cached_property
    def served(self) -> Selection:
        """The selected rows that are not skipped."""
        return without(self.selection, self.skipped)

    def without_skipped(self) -> "OpenSource":
        """The source as a tool reads it, which has no order to keep."""
        return replace(self, selection=self.served, skipped=self.skipped[:0])

    @cached_property
    def fingerprint(self) -> str:
        """All that a state of version 1 knows a source by. It ignores the path, the times, `fields` and `join`."""
        return fingerprint_of(self.kept_digest, self.selection)

    @cached_property
    def selection_digest(self) -> str:
        return selection_digest_of(self.table.rows, self.kept, self.selection)

    @cached_property
    def dataset(self) -> Any:
        """The user's own dataset, or None for a source of files. It has no `fields`, since it makes its own items."""
        return self.config.path if is_dataset(self.config.path) else None

    def describe(self, row: int) -> str:
        return f"row {row} of source {self.name!r} ({self.table.file_of(row)})"


def open_source(source: Source) -> OpenSource:
    is_own = is_dataset(source.path)
    table = DatasetTable(source.path, source.name) if is_own else open_table(source)
    name = source.name or os.path.basename(table.label.rstrip("/"))
    if source.expect is not None:
        check_provenance(source.expect, table)
    if not table.rows:
        raise LatentsError(f"Source {name!r} ({table.label}) has 0 rows. Check the path.")

    table = _as_blocks(table, source)
    joins = join_tables(table, source)
    table = joins[-1] if joins else table
    fields = {} if is_own else settle_fields(source, name, table, joins[-1].declared if joins else {})
    if source.read_ahead == "auto" and main_table(table).is_small_part(stored_names(fields)):
        table.files.request_rows = True  # already for the rows that opening looks at
    fields = find_classes(source, table, fields)
    if has_segments(source):
        fields = with_positions(fields, name)
    where = None if source.where is None else Expression(source.where, table.fields)
    parts = 1
    if source.flatten:
        table, fields = flatten(table, fields, where.names if where else [])
        parts = table.parts

    kept = select_rows(source, table, where, skipped_by_joins(joins, parts))
    for joined in joins:
        joined.check_rows(rows // parts for rows in in_pieces(kept.selection))
    selection = subsampled(kept.selection, source.subsample)
    if not selection.count:
        raise LatentsError(
            f"Source {name!r} ({table.label}) has {table.rows:,} rows, and none is selected. "
            "Loosen where, rows, exclude or subsample."
        )

    skipped = np.zeros(0, np.int64) if source.skip_rows is None else listed_rows(source, "skip_rows", table)
    if not without(selection, skipped).count:
        raise LatentsError(
            f"skip_rows names all {selection.count:,} selected rows of source {name!r} ({table.label}). "
            "Correct the list. To pause the source, give it the weight 0."
        )

    stored_digest, kept_digest = _content_digests(table, kept)
    if kept.files:
        table = View(table, kept.files)
    config = _without_long_lists(source)
    return OpenSource(config, name, table, fields, kept, selection, stored_digest, kept_digest, skipped)


def _as_blocks(table: Table, source: Source) -> Table:
    """Apply `block_size` and `documents`, as far as the format has not."""
    if source.block_size is not None and not table.has_blocks:
        table = ListBlocks(table, source)
    if has_segments(source):
        return WithPositions(table, end_token(source))
    if source.documents is not None and not table.is_token_stream:
        raise LatentsError(
            f"documents marks the borders within blocks, but {table.label} is read as whole rows. "
            "Set block_size, or remove documents."
        )
    return table


def fingerprint_of(content_digest: bytes, selection: Selection) -> str:
    """The fingerprint of version 1. Saved states hold it, so it may never change."""
    counted = content_digest + selection.count.to_bytes(8, "little")
    return hashlib.blake2b(counted + _some_rows(selection), digest_size=8).hexdigest()


def selection_digest_of(stored_rows: int, kept: Kept, selection: Selection) -> str:
    """Covers which rows take part, and nothing of what they hold."""
    numbers = f"{stored_rows} {kept.checksum} {selection.count}"
    return digest([numbers.encode(), _some_rows(selection)])


def _some_rows(selection: Selection) -> bytes:
    if selection.count <= _FINGERPRINTED_ROWS:
        indices = np.arange(selection.count)
    else:
        indices = np.arange(_FINGERPRINTED_ROWS) * (selection.count - 1) // (_FINGERPRINTED_ROWS - 1)
    return selection.rows(indices).astype("<i8").tobytes() + selection.digest.encode()


def _content_digests(table: Table, kept: Kept) -> tuple[bytes, bytes]:
    content = hashlib.blake2b(table.rows.to_bytes(8, "little"), digest_size=16)
    for piece in table.sample():
        content.update(piece)
    stored_digest = content.digest()
    if kept.checksum != keep_all(table.rows).checksum:
        content.update(kept.checksum.to_bytes(8, "little"))
    return stored_digest, content.digest()


def _without_long_lists(source: Source) -> Source:
    long_lists: dict[str, Any] = {name: None for name in _ROW_LISTS if _is_long_list(getattr(source, name))}
    return replace(source, **long_lists) if long_lists else source


def _is_long_list(rows: object) -> bool:
    return isinstance(rows, Sized) and not isinstance(rows, str | range) and len(rows) > MOST_IN_MEMORY
