"""`split_by`: a hash of each row's value decides its side. The two lists of rows are made once a node."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.config import Field
from lightning_latents.dataset.fields.flatten import FlatTable
from lightning_latents.dataset.join.names import KEY, ROW
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.select.row_lists import MOST_IN_MEMORY, ROW_COLUMN, MappedRows
from lightning_latents.dataset.select.scan import Array, Columns, Reference, find_reference, scan_columns
from lightning_latents.dataset.select.values import hash_scalars, hash_spans, hash_texts
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.views import View, identity, main_table
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.derived import ColumnWriter, derive
from lightning_latents.order.hashing import Keys, Stream, digest, hash_arrays, uniform
from lightning_latents.order.saving.records import Split
from lightning_latents.order.selection import ListedRows, Selection
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.fileset import FileSet

if TYPE_CHECKING:
    import pyarrow as pa

_VERSION = 1  # of the cached file. The hash may never change
_ROWS_AT_ONCE = 2**20


class SplitValues:
    """The values that `split_by` names in one source. Under `flatten`, `_row` and `_key` are the stored row's."""

    def __init__(self, source: OpenSource, by: str) -> None:
        self._source = source
        self._setting = f"split_by={by!r}"
        self._flat = _flat_table(source)
        self._names = main_table(source.table).keys() if by == KEY else None
        self._reference = None if by == ROW or self._names is not None else _reference(source, by)

    @property
    def key(self) -> str:
        """All that the values depend on, for the cache."""
        if self._reference is not None:
            return f"{self._reference!a} {identity(self._source.table, [self._reference.name])}"
        parts = self._flat.parts if self._flat else 1
        return f"{parts} {ROW if self._names is None else _digest_names(self._names)}"

    @property
    def keeps_sequences(self) -> bool:
        """Whether the rows that `flatten` makes of one stored row share their value."""
        return self._flat is None or self._reference is None or not self._flat.is_cut(self._reference.name)

    def sides(self, selection: Selection, split: Split) -> Iterator[tuple[Ints, Mask]]:
        """The rows in pieces, and which of them are held out."""
        for rows, keys in self._hashed(selection):
            yield rows, uniform(hash_arrays(Stream.SPLIT_BY, split.seed, keys)) < split.fraction

    def _hashed(self, selection: Selection) -> Iterator[tuple[Ints, Keys]]:
        source = self._source
        if self._reference is None:
            for rows in in_pieces(selection):
                stored = rows // self._flat.parts if self._flat else rows
                yield rows, hash_scalars(stored) if self._names is None else hash_texts(self._names.take(stored))
            return
        names = [self._reference.name]
        announce_scan(self._setting, source.config, source.table, names, selection)
        for columns in scan_columns(source.table, names, selection, source.config.allow_pickle, source.skipped):
            yield columns.rows, self._hash_field(columns, self._reference)

    def _hash_field(self, columns: Columns, reference: Reference) -> Keys:
        if self._source.table.fields[reference.name].kind in ("text", "bytes"):
            spans = columns.located[reference.name].spans
            self._refuse(columns.rows, spans.sizes == 0)
            return hash_spans(spans)
        scalars = columns.read(reference)
        values = scalars.values
        self._refuse(columns.rows, scalars.is_blank)
        if values.dtype.kind in "fc":
            # A fraction has other digits in each dtype.
            with np.errstate(invalid="ignore"):
                whole = values.real.astype(np.int64)
            self._refuse(columns.rows, whole != values, values)
            values = whole
        return hash_scalars(values)

    def _refuse(self, rows: Ints, is_wrong: Mask, values: Array | None = None) -> None:
        if not is_wrong.any():
            return
        place = int(is_wrong.argmax())
        found = "no value" if values is None else f"the value {values[place]}"
        raise LatentsError(
            f"{self._setting} needs a whole number or a text in each row, but "
            f"{self._source.describe(int(rows[place]))} has {found}. Name another field, or leave such rows out with "
            "where= or exclude=."
        )


def split_by_value(source: OpenSource, split: Split) -> tuple[Selection, Selection, FileSet]:
    """The rows to train on, those that are held out, and where their lists lie."""
    assert split.by is not None
    values = SplitValues(source, split.by)
    key = f"{_VERSION} {split.fraction!r} {split.seed} {source.fingerprint} {values.key}"
    file = derive(Cache.of(source.config), "splits", key, partial(_write_sides, source, values, split))

    def side(start: int, stop: int) -> Selection:
        rows = MappedRows(file, start, stop - start)
        rows.digest = file.metadata["digest"]
        return rows if rows.count > MOST_IN_MEMORY else ListedRows(rows.rows(np.arange(rows.count)))

    trained = file.metadata["trained"]
    return side(0, trained), side(trained, file.rows), file.files


def _write_sides(source: OpenSource, values: SplitValues, split: Split, writer: ColumnWriter) -> None:
    """The rows to train on, and then the others."""
    is_held = np.concatenate([held for _, held in values.sides(source.selection, split)])
    for side in (False, True):
        for start in range(0, len(is_held), _ROWS_AT_ONCE):
            indices = start + np.flatnonzero(is_held[start : start + _ROWS_AT_ONCE] == side)
            writer.append({ROW_COLUMN: source.selection.rows(indices)})
    writer.metadata["trained"] = len(is_held) - int(np.count_nonzero(is_held))
    writer.metadata["digest"] = digest([np.packbits(is_held).tobytes()])


def _reference(source: OpenSource, by: str) -> Reference:
    """`by` is a stored field, a member of one, or an output that is one stored field under another name."""
    declared = source.fields.get(by)
    name = declared.name if isinstance(declared, Field) and isinstance(declared.name, str) else by
    reference = find_reference(name, source.table.fields)
    if reference is not None:
        return reference
    if by == KEY:
        raise LatentsError(
            f"split_by={KEY!r} needs rows that have names, but those of source {source.name!r} have none. "
            f"Name a field that identifies them, or give {ROW!r} for their numbers."
        )
    raise LatentsError(
        f"split_by names {by!r}, which source {source.name!r} does not store. {suggest(by, source.table.fields)} "
        f"It also takes {KEY!r} and {ROW!r}."
    )


def _flat_table(source: OpenSource) -> FlatTable | None:
    table = source.table
    while isinstance(table, View):
        if isinstance(table, FlatTable):
            return table
        table = table.inner
    return None


def _digest_names(names: "pa.Array") -> str:
    return f"{names.offset} {len(names)} {digest(buffer for buffer in names.buffers() if buffer)}"
