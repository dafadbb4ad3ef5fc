"""One field of Parquet or Arrow files, decoded into a derived file for each of them.

The derived file has two columns. `value` holds a row's bytes, unless an uncompressed Arrow file already holds them as
they are needed. `record` holds the row's state, the offset and size of its bytes in such a file, and its shape.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_latents.arrays import Ints
from lightning_latents.errors import BadRow
from lightning_latents.formats.base import Cells
from lightning_latents.formats.derived import ColumnWriter, ShardedColumn, split_bytes
from lightning_latents.formats.tables.arrow.arrow_columns import cells_of, null_rows
from lightning_latents.formats.tables.arrow.arrow_schema import LeafColumn
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory.maps import Map
from lightning_latents.storage.memory.spans import Spans

_STATE, _OFFSET, _SIZE, _SHAPE = range(4)  # the places in a record
_DECODED, _IN_SHARD, _NULL, _NO_ARRAY = range(4)  # the states. With the last, `value` says what is wrong.

_PIECE_BYTES = 32 * 2**20
_PIECE_ROWS = 65536


class DecodedField:
    """Finds rows in the derived files of one field, which are `files` from `first_file` on.

    If rows may lie in the user's own files, those come first in `files`.
    """

    def __init__(self, leaf: LeafColumn, files: FileSet, first_file: int, shard_rows: Ints) -> None:
        self.first_file = first_file
        self._rank = leaf.rank
        self._files = files
        numbers = first_file + np.arange(len(shard_rows))
        self._records = ShardedColumn("record", files, numbers, shard_rows)
        self._values = ShardedColumn("value", files, numbers, shard_rows)

    def cells(self, shards: Ints, places: Ints, refuse: Callable[[int, str], Exception]) -> Cells:
        """`refuse` gets the position, among these rows, of one that is no array, and the reason."""
        records = self._records.spans(shards, places).gather(8 * (_SHAPE + self._rank)).view("<i8")
        states = records[:, _STATE]
        is_bad = states == _NO_ARRAY
        if is_bad.any():
            problem = self._values.spans(shards[is_bad], places[is_bad]).to_bytes()[0]
            raise refuse(int(is_bad.argmax()), problem.decode())
        shapes = records[:, _SHAPE:] if self._rank else None
        is_null = states == _NULL
        return Cells(self._spans(shards, places, records), shapes, is_null if is_null.any() else None)

    def _spans(self, shards: Ints, places: Ints, records: Ints) -> Spans:
        is_mapped = records[:, _STATE] == _IN_SHARD
        if not is_mapped.any():
            return self._values.spans(shards, places)
        if is_mapped.all():
            return self._files.spans(shards, records[:, _OFFSET], records[:, _SIZE].copy())
        parts = map(np.flatnonzero, (is_mapped, ~is_mapped))
        return Spans.merge(len(shards), [(at, self._spans(shards[at], places[at], records[at])) for at in parts])


def write_field(leaf: LeafColumn, arrays: Iterable[pa.Array], shard: Map | None, writer: ColumnWriter) -> None:
    """Fill the derived file of one shard. `shard` is its map, if the arrays may point into that."""
    writer.append(_encode(leaf, pa.nulls(0), shard))  # A shard may have no rows.
    for array in arrays:
        fitting_rows = _PIECE_BYTES * len(array) // max(array.get_total_buffer_size(), 1)
        step = min(max(fitting_rows, 1), _PIECE_ROWS)
        for start in range(0, len(array), step):
            writer.append(_encode(leaf, array.slice(start, step), shard))


def _encode(leaf: LeafColumn, array: pa.Array, shard: Map | None) -> dict[str, Any]:
    is_null = null_rows(array)
    nulls = np.flatnonzero(is_null)
    parts, problems = _split_off_bad_rows(array, np.flatnonzero(~is_null))
    bad_rows = np.array(list(problems), np.int64)
    stand_in = _stand_in_for_null(leaf, array.type)
    parts.append((nulls, Cells(Spans.within(stand_in, np.zeros_like(nulls), len(stand_in)))))
    parts.append((bad_rows, Cells(Spans.of_values([problem.encode() for problem in problems.values()]))))
    cells = Cells.merge(len(array), parts)

    records = np.full((len(array), _SHAPE + leaf.rank), -1, "<i8")
    records[:, _STATE] = _DECODED
    if leaf.field.kind != "object":  # Among objects, a null is a value like any other.
        records[nulls, _STATE] = _NULL
    records[bad_rows, _STATE] = _NO_ARRAY
    if cells.shapes is not None and leaf.rank:
        records[:, _SHAPE:] = cells.shapes

    sizes = cells.spans.sizes
    if shard is not None:
        offsets = cells.spans.addresses - shard.address
        is_mapped = (records[:, _STATE] == _DECODED) & (offsets >= 0) & (offsets + sizes <= shard.size)
        records[is_mapped, _STATE] = _IN_SHARD
        records[is_mapped, _OFFSET] = offsets[is_mapped]
        records[is_mapped, _SIZE] = sizes[is_mapped]
        sizes = np.where(is_mapped, 0, sizes)
    values = cells.spans.narrow(0, sizes).concatenated().tobytes()
    return {"record": records, "value": split_bytes(values, sizes)}


def _split_off_bad_rows(array: pa.Array, rows: Ints) -> tuple[list[tuple[Ints | slice, Cells]], dict[int, str]]:
    """The cells of the good rows, in parts, and what is wrong with each of the others."""
    parts: list[tuple[Ints | slice, Cells]] = []
    problems = {}
    pending = [rows] if len(rows) else []
    while pending:
        rows = pending.pop()
        try:
            parts.append((rows, cells_of(array, rows)))
        except BadRow as error:
            if len(rows) == 1:
                problems[int(rows[0])] = error.problem
            else:
                pending += np.array_split(rows, 2)
    return parts, problems


def _stand_in_for_null(leaf: LeafColumn, arrow_type: pa.DataType) -> bytes:
    if leaf.field.kind == "object":
        return b"null"
    if pa.types.is_floating(arrow_type):
        return np.array(np.nan, leaf.field.dtype).tobytes()
    return b""
