"""Arrays whose first axis is the rows, at a constant stride. Several formats come down to this."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np

from lightning_latents.arrays import Ints, repeated
from lightning_latents.formats.arrays.parsers import zips
from lightning_latents.formats.arrays.stacking.mappable import ITEMS_COLUMN
from lightning_latents.formats.arrays.stacking.shards import Shard, first_array, settle_shards
from lightning_latents.formats.arrays.stored import ENCODED, StoredArray, field_of, item_size
from lightning_latents.formats.base import Cells, Checksum, FileSeries, Table, origin_of, sample_files
from lightning_latents.formats.derived import ShardedColumn
from lightning_latents.formats.registry import ZIP_FORMATS
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet

_SLOTS_PER_SHARD = 64
_MOST_SLOTS = 2**15


class StackedTable(Table):
    """Each shard maps field names to arrays of one length, as `mappable.read_arrays` gives them.

    `wanted` names the fields that will be read, if the user has chosen. `format` is that of the files.
    """

    def __init__(self, format: str, label: str, shards: Sequence[Shard], wanted: Collection[str] = ()) -> None:
        self.format = format
        self.label = label
        self._is_zipped = format in ZIP_FORMATS
        # Fingerprints cover the files of all arrays, also of those that are no fields.
        self._origins = _distinct(map(origin_of, _files_of(shards)))
        shards = settle_shards(shards, wanted)
        self.files = FileSet(_files_of(shards))
        self.shard_rows = np.array([first_array(shard).shape[0] for shard in shards], np.int64)
        self._finder = _ShardFinder(self.shard_ends)
        numbers = {id(file): number for number, file in enumerate(self.files.files)}
        self._columns: dict[str, _Column] = {}
        for name in shards[0]:
            arrays = [shard[name] for shard in shards]
            file_numbers = np.array([numbers[id(array.file)] for array in arrays])
            self._columns[name] = _Column(arrays, self.files, file_numbers, self.shard_rows)
        self.fields = {name: column.field for name, column in self._columns.items()}

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards = self._finder.find(rows)
        return {name: self._columns[name].locate(rows, shards) for name in names}

    def shard_files(self, shard: int) -> Sequence[int]:
        return sorted({int(column.file_numbers[shard]) for column in self._columns.values()})

    def sample(self) -> Iterable[bytes]:
        return sample_files(self._origins)

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        origins = [origin_of(file) for file in self.files.files]
        by_first_file: dict[str, list[str]] = {}
        for name in names:
            by_first_file.setdefault(origins[self._columns[name].file_numbers[0]].label, []).append(name)
        series = []
        for fields in by_first_file.values():
            columns = [self._columns[name] for name in sorted(fields)]
            files = [origins[number] for number in columns[0].file_numbers.tolist()]
            crcs = [column.crcs for column in columns if column.crcs is not None]
            if crcs:
                marks = map(np.ndarray.tobytes, np.stack(crcs, axis=1))
                series.append(FileSeries(fields, files, sample_files(files), marks, "all"))
            else:
                heads = (file.head_note() for file in files)
                series.append(FileSeries(fields, files, sample_files(files), heads, "part"))
        return series

    def checksums(self, rows: Ints) -> Iterator[Checksum]:
        if not self._is_zipped:
            return
        for shard in np.unique(self._finder.find(rows)).tolist():
            for file in _distinct(origin_of(self.files.files[number]) for number in self.shard_files(shard)):
                if zips.has_crcs(file):
                    yield Checksum(file.label, self.shard_range(shard), partial(zips.compare_crcs, file))


class _Column:
    """Where one field lies in each shard. A row's shape may differ between shards."""

    def __init__(self, arrays: Sequence[StoredArray], files: FileSet, file_numbers: Ints, shard_rows: Ints) -> None:
        dtype = arrays[0].dtype
        row_shapes = [array.shape[1:] for array in arrays]
        has_one_shape = len(set(row_shapes)) == 1
        self.field = field_of(dtype, row_shapes[0] if has_one_shape else None)
        self.file_numbers = file_numbers
        self.crcs = None if arrays[0].crc is None else np.array([array.crc or 0 for array in arrays], "<u4")
        self._files = files
        self._first_rows = np.cumsum(shard_rows) - shard_rows
        self._items: ShardedColumn | None = None
        self._shapes: Ints | None = None
        if dtype in ENCODED:
            self._items = ShardedColumn(ITEMS_COLUMN, files, file_numbers, shard_rows)
            return
        sized_shapes = row_shapes[:1] if has_one_shape else row_shapes
        self._strides = np.array([math.prod(shape) * item_size(dtype) for shape in sized_shapes])
        # The offset that row 0 of the whole table would have in each shard.
        self._origins = np.array([array.offset for array in arrays]) - self._first_rows * self._strides
        if not has_one_shape:
            rank = max(map(len, row_shapes))
            self._shapes = np.array([shape + (-1,) * (rank - len(shape)) for shape in row_shapes])

    def locate(self, rows: Ints, shards: Ints) -> Cells:
        if self._items is not None:
            return Cells(self._items.spans(shards, rows - self._first_rows[shards]))
        sizes = _of_shards(self._strides, shards)
        offsets = rows * sizes
        offsets += _of_shards(self._origins, shards)
        spans = self._files.spans(_of_shards(self.file_numbers, shards), offsets, sizes)
        return Cells(spans, None if self._shapes is None else self._shapes[shards])


class _ShardFinder:
    """Finds each row's shard.

    A binary search for random rows mispredicts every step. So the rows are cut into equal slots, and a table of each
    slot's first shard answers most rows with one look-up.
    """

    def __init__(self, ends: Ints) -> None:
        rows = int(ends[-1])
        self._ends = ends
        self._shift = (rows // min(_SLOTS_PER_SHARD * len(ends), _MOST_SLOTS)).bit_length()
        slot_starts = np.arange((rows >> self._shift) + 1) << self._shift
        self._first_shards = np.searchsorted(ends, slot_starts, side="right").astype(np.int32)

    def find(self, rows: Ints) -> Ints:
        if len(self._ends) == 1:
            return np.zeros_like(rows)
        shards = self._first_shards.take(rows >> self._shift).astype(np.int64)
        beyond = np.flatnonzero(rows >= self._ends.take(shards))
        shards[beyond] = np.searchsorted(self._ends, rows[beyond], side="right")
        return shards


def _of_shards(values: Ints, shards: Ints) -> Ints:
    """Each row's value, from one for each shard or from one for all."""
    return repeated(values[0], len(shards)) if len(values) == 1 else values.take(shards)


def _files_of(shards: Sequence[Shard]) -> list[File]:
    """Each of them once. Only mappable arrays can be stacked, and those lie in files."""
    return _distinct(cast(list[File], [array.file for shard in shards for array in shard.values()]))


def _distinct(files: Iterable[File]) -> list[File]:
    return list({id(file): file for file in files}.values())
