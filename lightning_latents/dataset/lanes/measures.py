"""One number for each selected row of a source, such as its length. It is found once a node, and then mapped."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.dataset.fields.field import Values
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.lanes.scan import FieldScan
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.select.scan import Array
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.formats.derived import ColumnFile, ColumnWriter, derive
from lightning_latents.order.selection import Selection
from lightning_latents.storage.cache.cache import Cache

_VERSION = 1  # of the cached file
_COLUMN = "number"
_PART_ROWS = 2**18


@dataclass(frozen=True)
class RowNumbers:
    """A `Column` with a number for each index of a source's selection. It holds nothing for each row."""

    file: ColumnFile
    selection: Selection
    key: str  # all that the numbers depend on, for the keys of what is derived from them

    @property
    def largest(self) -> float:
        return cast(float, self.file.metadata["largest"])

    @property
    def row_of_largest(self) -> int:
        """The first stored row that has the largest number."""
        return int(self.file.metadata["row_of_largest"])

    def take(self, indices: Ints, /) -> Ints:
        return self.file.take(_COLUMN, indices)

    def parts(self) -> Iterator[Array]:
        """All the numbers in order, a part at a time."""
        for start in range(0, self.file.rows, _PART_ROWS):
            yield self.take(np.arange(start, min(start + _PART_ROWS, self.file.rows)))

    def of_lane(self, rows: Selection) -> "RowNumbers | LaneNumbers":
        """The `Column` for some of the selected rows, such as a bucket's."""
        return self if rows is self.selection else LaneNumbers(self, rows)


@dataclass(frozen=True)
class LaneNumbers:
    """A `Column` with a number for each index of `rows`."""

    numbers: RowNumbers
    rows: Selection

    def take(self, indices: Ints, /) -> Ints:
        return self.numbers.take(self.numbers.selection.count_below(self.rows.rows(indices)))


def row_lengths(reader: SourceReader, name: str, axis: int, setting: str) -> RowNumbers:
    """Each selected row's length along an axis of a field, which the argument `setting` names. There must be a row.

    It is the length after a `Crop` and before a `Pad`. Of a `Choice` it is that of the longest variant.
    """
    scan = FieldScan(reader, name, setting)

    def find() -> Iterator[Array]:
        if scan.has_one_shape:
            length = _lengths(scan, reader.sample, scan.first_row(), axis)[0]
            return (np.full_like(rows, length) for rows in in_pieces(scan.source.selection))
        return (
            np.max([_lengths(scan, rows, values, axis) for values in variants], axis=0)
            for rows, variants in scan.pieces()
        )

    return row_numbers(scan.source, f"lengths {axis} {scan.key}", find)


def row_numbers(source: OpenSource, key: str, find: Callable[[], Iterable[Array]]) -> RowNumbers:
    """What `find` gives for the selected rows, piece by piece. One process of each node calls it."""

    def fill(writer: ColumnWriter) -> None:
        largest = -np.inf
        index_of_largest = 0
        start = 0
        for numbers in find():
            writer.append({_COLUMN: numbers})
            if plain_number(numbers.max()) > largest:
                largest = plain_number(numbers.max())
                index_of_largest = start + int(numbers.argmax())
            start += len(numbers)
        writer.metadata["largest"] = largest
        writer.metadata["row_of_largest"] = int(source.selection.rows(np.array([index_of_largest]))[0])

    return RowNumbers(derive(Cache.of(source.config), "numbers", f"{_VERSION} {key}", fill), source.selection, key)


def plain_number(number: np.generic) -> float:
    """A whole number as an `int`. Any other gets the fewest digits that its dtype needs, so float32's 0.1 is 0.1."""
    value = float(str(number))
    return int(value) if value.is_integer() else value


def _lengths(scan: FieldScan, rows: Ints, values: Values, axis: int) -> Ints:
    if not isinstance(values, Cells):
        raise LatentsError(
            f"{scan.named_by} holds {scan.type} values, which have no length. Name a field of numbers, or declare this "
            "one in fields=: raw bytes with Field(dtype=), and other values with Field(cast=)."
        )
    shapes = cast(Ints, values.shapes)
    ranks = (shapes >= 0).sum(axis=1)
    axes = axis + ranks * (axis < 0)
    lacks_axis = (axes < 0) | (axes >= ranks)
    if lacks_axis.any():
        place = int(lacks_axis.argmax())
        raise LatentsError(
            f"{scan.named_by} goes by the length along axis {axis}, but {scan.source.describe(int(rows[place]))} has "
            f"shape {shape_of(shapes[place])}. Give another axis=, or leave the row out with exclude=."
        )
    lengths: Ints = shapes[np.arange(len(shapes)), axes]
    return lengths.astype(np.int64)
