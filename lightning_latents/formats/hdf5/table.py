"""HDF5 files as tables: stacked rows, or a row for each file or group."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError, warn
from lightning_latents.formats.arrays.blobs import Part
from lightning_latents.formats.arrays.stacking.shards import first_array, settle_shards
from lightning_latents.formats.arrays.stored import StoredArray, field_of, item_size
from lightning_latents.formats.base import Cells, StoredField, Table, sample_files
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.derived import ShardedColumn
from lightning_latents.formats.hdf5.converted import ITEMS_COLUMN, write_arrays, write_items
from lightning_latents.formats.hdf5.index import ATTRIBUTE, read_index
from lightning_latents.formats.hdf5.runs import Runs
from lightning_latents.formats.names import last_part, refuse_mixed_splits, stem_of
from lightning_latents.formats.samples.index import ABSENT, FROM_NAMES, KEY, OTHER_DTYPE, SHAPE_START, SampleIndex
from lightning_latents.storage.cache.cache import DerivedFile
from lightning_latents.storage.files.base import File
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.memory.deferred import DeferredSpans

if TYPE_CHECKING:
    import pyarrow as pa

_VERSION = 1  # of the converted files
_ANY_SIZE = 2**62


def open_hdf5(chosen: ChosenFiles) -> Table:
    origins = [chosen.location.folder.file(name) for name in chosen.names]
    index = read_index(chosen, origins)
    if index.facts["reading"]["layout"] != "samples":
        chosen.as_shards()
    elif chosen.source.layout is None and chosen.location.names is None:
        folders = sorted({name.rpartition("/")[0] for name in chosen.names})
        refuse_mixed_splits(chosen.location.label, folders, 'If they are classes, set layout="samples".')

    for name, problem in index.facts["left_out"].items():
        way_out = "Choose other datasets with fields=, or read it with a dataset of your own, as Source(dataset)."
        if name in chosen.wanted():
            raise LatentsError(f"{problem} {way_out}")
        if chosen.source.fields is None:
            warn(f"{problem} {way_out}")
    table_class = RowTable if index.facts["shards"] is None else SliceTable
    return table_class(chosen, origins, index)


class _Hdf5Table(Table):
    """Each of the user's files is a shard. In `files` they are followed by the converted copies of their fields."""

    format = "hdf5"

    def __init__(self, chosen: ChosenFiles, origins: Sequence[File], index: SampleIndex) -> None:
        reading = index.facts["reading"]
        self.label = chosen.location.label
        self.layout = reading["layout"]
        self.layout_doubt = reading["doubt"]
        self._origins = origins
        self._copies: list[dict[str, int]] = [{} for _ in origins]  # for each origin, by field: a number in `files`
        files = list(origins)
        for number, name, size in index.facts["copies"]:
            convert = partial(write_items, name) if size is None else partial(write_arrays, reading["depth"], name)
            recipe = f"hdf5-{_VERSION}-{reading['depth']}-{name!a}"
            self._copies[number][name] = len(files)
            files.append(DerivedFile(origins[number], chosen.location.cache, recipe, convert, size))
        self.files = FileSet(files)
        self._runs = Runs(index.stored, self.files)
        self._read_in_place = set(index.facts["read_in_place"])
        self._unwritten: dict[str, str] = index.facts["unwritten"]
        self._shard_origins: Sequence[int] = range(len(origins))

    def shard_files(self, shard: int) -> Sequence[int]:
        origin = self._shard_origins[shard]
        copies = list(self._copies[origin].values())
        return [origin, *copies] if origin in self._read_in_place or not copies else copies

    def file_of(self, row: int) -> str:
        shards, _ = self.split(np.array([row]))
        return self._origins[int(self._shard_origins[shards[0]])].label

    def sample(self) -> Iterable[bytes]:
        return sample_files(self._origins)

    def _field(self, name: str, dtype: str, shape: tuple[int, ...] | None) -> StoredField:
        field = field_of(dtype, shape)
        if name not in self._unwritten:
            return field
        doubt = (
            f"Some values of {self._unwritten[name]} were never written, and are read as its fill value. If its writer "
            "stopped early, write the file again, or leave those rows out with rows=."
        )
        return replace(field, doubt=doubt)


class SliceTable(_Hdf5Table):
    """The stacked layout: a row is a place on the first axis of each dataset."""

    def __init__(self, chosen: ChosenFiles, origins: Sequence[File], index: SampleIndex) -> None:
        super().__init__(chosen, origins, index)
        shards = settle_shards(list(map(_as_shard, origins, index.facts["shards"])), chosen.wanted())
        numbers = {file.label: number for number, file in enumerate(origins)}
        self._shard_origins = [numbers[first_array(shard).file.label] for shard in shards]
        self.shard_rows = np.array([first_array(shard).shape[0] for shard in shards], np.int64)
        self._items: dict[str, ShardedColumn] = {}
        # For each shard: where it starts on the line, and the size and the shape of a row.
        self._arrays: dict[str, tuple[Ints, Ints, Ints | None]] = {}
        self.fields = {name: self._add_field(name, [shard[name] for shard in shards]) for name in shards[0]}

    def _add_field(self, name: str, arrays: Sequence[StoredArray]) -> StoredField:
        dtype = arrays[0].dtype
        if len({array.offset < 0 for array in arrays}) > 1:
            raise LatentsError(f"{name!r} holds lists in only some files of {self.label}. Open those separately.")
        if arrays[0].offset < 0:
            numbers = np.array([self._copies[origin][name] for origin in self._shard_origins])
            self._items[name] = ShardedColumn(ITEMS_COLUMN, self.files, numbers, self.shard_rows)
            return self._field(name, dtype, None)
        shapes = [array.shape[1:] for array in arrays]
        has_one_shape = len(set(shapes)) == 1
        rank = max(map(len, shapes))
        self._arrays[name] = (
            np.array([array.offset for array in arrays]),
            np.array([math.prod(shape) * item_size(dtype) for shape in shapes]),
            None if has_one_shape else np.array([shape + (-1,) * (rank - len(shape)) for shape in shapes]),
        )
        return self._field(name, dtype, shapes[0] if has_one_shape else None)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        shards, places = self.split(rows)
        return {name: self._cells(name, shards, places) for name in names}

    def _cells(self, name: str, shards: Ints, places: Ints) -> Cells:
        if name in self._items:
            return Cells(self._items[name].spans(shards, places))
        starts, row_sizes, shapes = self._arrays[name]
        find = self._runs.within_runs if row_sizes.all() else self._runs.anywhere
        sizes = row_sizes.take(shards)
        return Cells(find(starts.take(shards) + places * sizes, sizes), None if shapes is None else shapes[shards])


def _as_shard(file: File, arrays: dict[str, tuple[str, list[int], int]]) -> dict[str, StoredArray]:
    """For the checks that all stacked formats share. An offset is on the line, and is -1 for a ragged dataset."""
    if not arrays:
        raise LatentsError(f"{file.label} holds no dataset of numbers or texts. Choose other files with a glob.")
    line = Part(file.label, file, 0, _ANY_SIZE)
    return {name: StoredArray(line, start, dtype, tuple(shape)) for name, (dtype, shape, start) in arrays.items()}


class RowTable(_Hdf5Table):
    """A row is a file or a group, and its fields are whole datasets."""

    def __init__(self, chosen: ChosenFiles, origins: Sequence[File], index: SampleIndex) -> None:
        super().__init__(chosen, origins, index)
        self.shard_rows = np.array(index.facts["record_counts"], np.int64)
        self._index = index
        lone_name = stem_of(chosen.names[0]) if len(origins) == 1 else last_part(chosen.location.folder.label)
        self._columns = {name or lone_name: name for name in index.columns if not name.startswith("/")}
        self.fields = {}
        for name, stored_name in self._columns.items():
            column = index.columns[stored_name]
            self.fields[name] = replace(
                self._field(stored_name, column.dtype, column.shape),
                by_default=name not in FROM_NAMES and not name.startswith(ATTRIBUTE),
                has_missing=column.count < self.rows,
            )

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        return {name: self._cells(name, rows) for name in names}

    @property
    def locate_is_slow(self) -> bool:
        return True  # a dataset that lies in several runs is copied

    def keys(self) -> "pa.Array":
        return self._index.keys()

    def file_of(self, row: int) -> str:
        if self.layout == "samples":
            return super().file_of(row)
        key = self._index.held_cells(KEY, np.array([row])).spans.to_bytes()[0].decode()
        return f"{key!r} in {super().file_of(row)}"

    def _cells(self, name: str, rows: Ints) -> Cells:
        stored_name = self._columns[name]
        column = self._index.columns[stored_name]
        if column.pointer_size is None:
            cells = self._index.held_cells(stored_name, rows)
            return replace(cells, shapes=None) if column.shape is None else cells
        pointers = self._index.stored.take(stored_name, rows)
        homes, starts, sizes = pointers[:, :SHAPE_START].T
        if (homes == OTHER_DTYPE).any():
            raise LatentsError(
                f"{name!r} is not {column.dtype} in {self.file_of(int(rows[homes.argmax()]))}, as it is in earlier "
                "rows. Save all rows in one dtype, or leave that one out with exclude=."
            )
        missing = homes == ABSENT if column.count < self.rows else None
        return Cells(DeferredSpans(starts, sizes, self._runs.anywhere), pointers[:, SHAPE_START:], missing)
