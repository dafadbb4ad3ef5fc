"""Where each row's value lies, for formats with no constant stride. The records are mapped from the cache.

A record is int64: the value's home, its offset and size there, then its shape filled up with -1.
"""

from array import array
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups
from lightning_latents.storage.files.fileset import FileSet

# The homes: the file of the records itself, the user's shard, and the shard's converted values.
HERE, IN_SHARD, CONVERTED = range(3)
UNREADABLE = -1
HEAD = 3


class RecordList:
    """One field's records, as they are gathered. A row that is passed over has no bytes."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._shapes: dict[tuple[int, ...], int] = {}

    def add(self, row: int, home: int, offset: int, size: int, shape: tuple[int, ...] | None) -> None:
        self._numbers.extend((row, home, offset, size, self._shapes.setdefault(shape or (), len(self._shapes))))

    @property
    def count(self) -> int:
        return len(self._numbers) // 5

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return list(self._shapes)

    def write(self, stream: BinaryIO, rows: int) -> int:
        """Returns the rank."""
        rank = max(map(len, self._shapes), default=0)
        shapes = np.array([shape + (-1,) * (rank - len(shape)) for shape in self._shapes], np.int64)
        given = np.array(self._numbers, np.int64).reshape(-1, 5)
        records = np.zeros((rows, HEAD + rank), "<i8")
        records[:, HEAD:] = -1
        records[given[:, 0], :HEAD] = given[:, 1:4]
        records[given[:, 0], HEAD:] = shapes.reshape(len(shapes), rank)[given[:, 4]]
        stream.write(records.tobytes())
        return rank


def locate_records(
    files: FileSet, homes: Ints, starts: Ints | int, ranks: Ints, places: Ints, refuse: Callable[[int], LatentsError]
) -> Cells:
    """For each row: the numbers of its homes in `files`, where its shard's records start, their rank, and its place.

    `refuse` gets the position, among the rows, of one that is marked as unreadable.
    """
    records = np.full((len(places), HEAD + int(ranks.max())), -1)
    offsets = starts + places * 8 * (HEAD + ranks)
    for rank, members in groups(ranks):
        records[members, : HEAD + rank] = files.numbers(homes[members, HERE], offsets[members], "<i8", HEAD + rank)
    if (unreadable := (records[:, 0] < 0) | (records[:, 0] >= homes.shape[1])).any():
        raise refuse(int(unreadable.argmax()))
    numbers = homes[np.arange(len(places)), records[:, 0]]
    return Cells(files.spans(numbers, records[:, 1], records[:, 2].copy()), records[:, HEAD:])
