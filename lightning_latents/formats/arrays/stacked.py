"""Arrays whose first axis is the rows, at a constant stride. Several formats come down to this."""

import json
import math
import pickle
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, examples, suggest
from lightning_latents.formats.arrays.blobs import MOST_FIELDS, check_end
from lightning_latents.formats.base import Cells, FileSeries, StoredField, Table, origin_of, sample_files, size_marks
from lightning_latents.storage.files.base import HEAD_BYTES, File
from lightning_latents.storage.files.fileset import FileSet

_MOST_ROWS = 2**44  # no file size vouches for rows of no bytes

# Values that are not numbers, by the name that stands in for their dtype.
ENCODED = {
    "text": StoredField("text"),
    "bytes": StoredField("bytes"),
    "json": StoredField("object", decode=json.loads),
    "pickle": StoredField("object", decode=pickle.loads, pickled=True),
}


@dataclass(frozen=True)
class StoredArray:
    """A little-endian array in C order, at an offset in a file.

    Besides a real dtype there are "void<N>", for elements of N bytes that only the user can name, and the keys of
    `ENCODED`, for a file made by `write_values`.
    """

    file: File
    offset: int
    dtype: str
    shape: tuple[int, ...]


def item_size(dtype: str) -> int:
    return ITEM_SIZES.get(dtype) or int(dtype.removeprefix("void"))


def field_of(dtype: str, shape: tuple[int, ...] | None) -> StoredField:
    if dtype in ITEM_SIZES:
        return StoredField("array", dtype, shape)
    return ENCODED.get(dtype) or StoredField("bytes", shape=shape)


def write_values(values: Sequence[bytes], stream: BinaryIO) -> None:
    stream.write(np.cumsum([8 * (len(values) + 1), *map(len, values)], dtype="<i8").tobytes())
    stream.writelines(values)


class StackedTable(Table):
    """Each shard maps field names to arrays of one length. A field's row shape may differ between shards.

    Arrays that do not fit the others are an error, unless `wanted` names the fields to read and leaves them out.
    """

    def __init__(
        self, format: str, label: str, shards: Sequence[Mapping[str, StoredArray]], wanted: Collection[str] = ()
    ) -> None:
        self.format, self.label = format, label
        origins = (origin_of(array.file) for shard in shards for array in shard.values())
        self._origins = list({id(file): file for file in origins}.values())
        shards = _fitting_arrays(shards, wanted)
        for shard in shards:
            _check_shard(shard, shards[0])
        files = {id(array.file): array.file for shard in shards for array in shard.values()}
        numbers = {key: number for number, key in enumerate(files)}
        self.files = FileSet(list(files.values()))
        self.shard_rows = np.array([next(iter(shard.values())).shape[0] for shard in shards], np.int64)
        starts = self.shard_ends - self.shard_rows

        # Per field and shard: the file, the stride, and the offset that row 0 of the whole table would have.
        self._places: dict[str, Ints] = {}
        self._shapes: dict[str, Ints] = {}
        self._encoded = {name for name, array in shards[0].items() if array.dtype in ENCODED}
        fields = {}
        for name, first in shards[0].items():
            arrays = [shard[name] for shard in shards]
            places = np.array([(numbers[id(a.file)], _stride(a), a.offset) for a in arrays]).T.copy()
            places[2] -= starts * places[1]
            self._places[name] = places
            shapes = [array.shape[1:] for array in arrays]
            is_fixed = len(set(shapes)) == 1
            fields[name] = field_of(first.dtype, shapes[0] if is_fixed else None)
            if not is_fixed and name not in self._encoded:
                rank = max(map(len, shapes))
                self._shapes[name] = np.array([shape + (-1,) * (rank - len(shape)) for shape in shapes])
        self.fields = fields
        self._finder = _ShardFinder(self.shard_ends)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards = self._finder.find(rows)
        cells = {}
        for name in names:
            files, sizes, offsets = (values.take(shards) for values in self._places[name])
            offsets += rows * sizes
            if name in self._encoded:
                offsets, ends = self.files.numbers(files, offsets, "<i8", 2).T
                sizes = ends - offsets
            shapes = self._shapes[name][shards] if name in self._shapes else None
            cells[name] = Cells(self.files.spans(files, offsets, sizes), shapes)
        return cells

    def shard_files(self, shard: int) -> Sequence[int]:
        return sorted({int(places[0, shard]) for places in self._places.values()})

    def sample(self) -> Iterable[bytes]:
        return sample_files(self._origins)

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        origins = [origin_of(file) for file in self.files.files]
        by_first_file: dict[str, list[str]] = {}
        for name in names:
            by_first_file.setdefault(origins[self._places[name][0, 0]].label, []).append(name)
        series = []
        for fields in by_first_file.values():
            files = [origins[number] for number in self._places[fields[0]][0].tolist()]
            if self.format == "npz" or files[0].label.endswith(".npz"):
                series.append(FileSeries(fields, files, sample_files(files), size_marks(files)))
            else:
                series.append(FileSeries(fields, files, sample_files(files), map(_head, files), "part"))
        return series


class _ShardFinder:
    """A binary search for random rows mispredicts every step. A coarse table answers most rows with one look-up."""

    def __init__(self, ends: Ints) -> None:
        self._ends = ends
        self._shift = (int(ends[-1]) // min(64 * len(ends), 2**15)).bit_length()
        firsts = np.arange((int(ends[-1]) >> self._shift) + 1) << self._shift
        self._coarse = np.searchsorted(ends, firsts, side="right").astype(np.int32)

    def find(self, rows: Ints) -> Ints:
        shards = self._coarse.take(rows >> self._shift).astype(np.int64)
        beyond = np.flatnonzero(rows >= self._ends.take(shards))
        shards[beyond] = np.searchsorted(self._ends, rows[beyond], side="right")
        return shards


def _head(file: File) -> bytes:
    """Opening reads this much of every file for its header, and the first rows come with it."""
    return file.read(0, HEAD_BYTES)


def _stride(array: StoredArray) -> int:
    return 8 if array.dtype in ENCODED else math.prod(array.shape[1:]) * item_size(array.dtype)


def _fitting_arrays(
    shards: Sequence[Mapping[str, StoredArray]], wanted: Collection[str]
) -> Sequence[Mapping[str, StoredArray]]:
    """Without single values, such as a scale, and without empty shards, whose dtypes and shapes are often arbitrary."""
    leader = next((name for name in wanted if name in shards[0]), None)
    if wanted and leader is None and len({array.shape[:1] for array in shards[0].values()} - {()}) > 1:
        name = next(iter(wanted))
        raise LatentsError(f"{next(iter(shards[0].values())).file.label} has no {name!r}. {suggest(name, shards[0])}")

    def fits(name: str, shard: Mapping[str, StoredArray]) -> bool:
        if leader is None:
            return name not in shard or bool(shard[name].shape)
        return name in shard and leader in shard and shard[name].shape[:1] == shard[leader].shape[:1]

    names = {name for shard in shards for name in shard}
    kept = {name for name in names if name in wanted or all(fits(name, shard) for shard in shards)}
    shards = [{name: array for name, array in shard.items() if name in kept} or shard for shard in shards]
    return [shard for shard in shards if any(array.shape[:1] != (0,) for array in shard.values())] or shards[:1]


def _check_shard(shard: Mapping[str, StoredArray], first: Mapping[str, StoredArray]) -> None:
    leader = next(iter(shard.values()))
    if shard.keys() != first.keys():
        raise LatentsError(
            f"{leader.file.label} has the fields {examples(shard)}, but {next(iter(first.values())).file.label} has "
            f"{examples(first)}. Shards must agree: choose the files with a glob, or common ones with fields=."
        )
    if len(shard) > MOST_FIELDS:
        raise LatentsError(
            f"{leader.file.label} has {len(shard):,} arrays, and the limit on fields is {MOST_FIELDS:,}. "
            'Set layout="samples" if each is a row.'
        )
    for name, array in shard.items():
        if not array.shape:
            raise LatentsError(
                f"{name!r} in {array.file.label} is a single value, so it has no rows. Leave it out with fields=, or "
                'set layout="samples" if it is one row.'
            )
        if array.shape[0] != leader.shape[0]:
            raise LatentsError(
                f"{name!r} in {array.file.label} has {array.shape[0]:,} rows, but {next(iter(shard))!r} in "
                f"{leader.file.label} has {leader.shape[0]:,}. The fields of a source must have one length: choose "
                'some with fields=, or set layout="samples" if each array is one row.'
            )
        if array.dtype != first[name].dtype:
            raise LatentsError(
                f"{name!r} is {array.dtype} in {array.file.label}, but {first[name].dtype} in "
                f"{first[name].file.label}. Open them as separate sources with Field(cast=), or write them again."
            )
        if array.shape[0] > _MOST_ROWS:
            raise LatentsError(f"{name!r} in {array.file.label} claims {array.shape[0]:,} rows. Restore the file.")
        if array.dtype not in ENCODED:
            check_end(array.file.label, array.file.size, array.offset + array.shape[0] * _stride(array))
