"""Index a source's HDF5 files with h5py. One process a node does that, and later runs find the index in the cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.hdf5 import datasets
from lightning_latents.formats.hdf5.converted import encode, ragged_type
from lightning_latents.formats.hdf5.layouts import choose_reading, find_records
from lightning_latents.formats.hdf5.runs import RunsWriter
from lightning_latents.formats.names import split_name
from lightning_latents.formats.samples.index import IN_ARCHIVE, OTHER_DTYPE, IndexWriter, Pointers, SampleIndex
from lightning_latents.formats.samples.naming import as_key
from lightning_latents.order.hashing import digest
from lightning_latents.storage.files.base import File
from lightning_latents.storage.progress import Bar, can_show_bars

ATTRIBUTE = "@"  # starts the name of a field that is an attribute of its row's file or group

_VERSION = 1  # of the index, and of the rules that fill it

_Array = tuple[str, tuple[int, ...], int]  # its dtype, its shape, and its start on the line of `runs.py`


def read_index(chosen: ChosenFiles, files: Sequence[File]) -> SampleIndex:
    described = (ascii((name, file.identity)).encode() for name, file in zip(chosen.names, files, strict=True))
    key = f"{_VERSION} {chosen.source.layout} {digest(described)}"
    index = SampleIndex.read(chosen.location.cache.entry("hdf5", key, partial(_write_index, chosen, files)))
    for file, notes in zip(files, index.facts["notes"], strict=True):
        file.add_notes(notes)
    return index


def _write_index(chosen: ChosenFiles, files: Sequence[File], stream: BinaryIO) -> None:
    indexer = _Indexer(chosen, files)
    bar = Bar("Indexing HDF5")
    try:
        for number in range(len(files)):
            if number and can_show_bars():
                bar.show(number / len(files), f"{number:,} of {len(files):,} files")
            indexer.add_file(number)
    finally:
        bar.wipe()
    indexer.finish(stream)


class _Indexer:
    """Gathers the records of all files. A record is a row or, in the stacked layout, a shard."""

    def __init__(self, chosen: ChosenFiles, files: Sequence[File]) -> None:
        self._names = chosen.names
        self._files = files
        self._reading = choose_reading(chosen, files)
        self._is_stacked = self._reading.layout == "stacked"
        self._runs = RunsWriter()
        self._keys: list[str] = []
        self._record_counts: list[int] = []
        # By field, and then by record.
        self._arrays: dict[str, dict[int, _Array]] = defaultdict(dict)
        self._held: dict[str, dict[int, tuple[str, Any]]] = defaultdict(dict)  # a dtype, and a value from h5py
        # By a file's number and a field: the number of the converted copy among all files, and its size.
        self._copies: dict[tuple[int, str], tuple[int, int | None]] = {}
        self._read_in_place: set[int] = set()  # the files that hold runs themselves
        self._left_out: dict[str, str] = {}
        self._unwritten: dict[str, str] = {}

    def add_file(self, number: int) -> None:
        file = self._files[number]
        with datasets.opened(file) as root:
            records = find_records(datasets.dataset_paths(root), self._reading.depth)
            if not any(records.values()):
                raise LatentsError(f"{file.label} holds no dataset of a row. Remove it, or choose files with a glob.")
            self._record_counts.append(len(records))
            for record, paths in records.items():
                for name, path in paths.items():
                    self._add_dataset(number, name, root[path])
                if not self._is_stacked:
                    self._add_attributes(root[record or "/"])
                self._keys.append(self._key(number, record))

    def _key(self, number: int, record: str) -> str:
        stem = as_key(split_name(self._names[number])[0])
        if not record:
            return stem
        return record if len(self._files) == 1 else f"{stem}/{record}"

    def _add_dataset(self, number: int, name: str, dataset: datasets.Dataset) -> None:
        file = self._files[number]
        record = len(self._keys)
        subject = f"{dataset.name!r} in {file.label}"
        reason = datasets.why_unreadable(dataset)
        if reason:
            self._left_out.setdefault(name, f"{subject} is not read, since {reason}.")
            return
        size = datasets.size_of(dataset, file)
        if not datasets.is_written(dataset):
            self._unwritten.setdefault(name, subject)

        if not datasets.is_ragged(dataset):
            start = self._lay_out(number, name, dataset, size)
            self._arrays[name][record] = str(datasets.number_type(dataset)), dataset.shape, start
        elif self._is_stacked:
            self._copies[number, name] = len(self._files) + len(self._copies), None
            self._arrays[name][record] = ragged_type(dataset, row_axes=1), dataset.shape[:1], -1
        else:
            self._held[name][record] = ragged_type(dataset, row_axes=0), dataset[()]

    def _lay_out(self, number: int, name: str, dataset: datasets.Dataset, size: int) -> int:
        runs = datasets.find_runs(dataset, self._files[number])
        if runs is not None:
            self._read_in_place.add(number)
            return self._runs.add(size, number, *runs)
        copy, used = self._copies.get((number, name), (len(self._files) + len(self._copies), 0))
        assert used is not None
        self._copies[number, name] = copy, used + size
        return self._runs.add(size, copy, np.zeros(1, np.int64), np.array([used]))

    def _add_attributes(self, group: Any) -> None:
        """Those that are one number or one text."""
        for name in group.attrs:
            if group.attrs.get_id(name).shape != ():
                continue
            value = group.attrs[name]
            dtype = "text" if isinstance(value, str | bytes) else np.asarray(value).dtype.name
            if dtype == "text" or dtype in ITEM_SIZES:
                self._held[f"{ATTRIBUTE}{name}"][len(self._keys)] = dtype, value

    def finish(self, stream: BinaryIO) -> None:
        index = IndexWriter(stream, self._keys)
        self._runs.finish(index, len(self._keys))
        if not self._is_stacked:
            self._finish_rows(index)
        index.finish(
            reading=asdict(self._reading),
            record_counts=self._record_counts,
            shards=[dict(self._arrays_of(shard)) for shard in range(len(self._keys))] if self._is_stacked else None,
            copies=[(number, name, size) for (number, name), (_, size) in self._copies.items()],
            read_in_place=sorted(self._read_in_place),
            left_out=self._left_out,
            unwritten=self._unwritten,
            notes=[file.take_notes() for file in self._files],
        )

    def _arrays_of(self, record: int) -> Iterator[tuple[str, _Array]]:
        return ((name, arrays[record]) for name, arrays in self._arrays.items() if record in arrays)

    def _finish_rows(self, index: IndexWriter) -> None:
        if len(set(self._keys)) < len(self._keys):
            raise LatentsError(f"Some of the files beside {self._files[0].label} differ only in their extension.")
        index.hold_folders("")
        for name, arrays in self._arrays.items():
            index.point(name, _pointers(arrays))
        for name, values in self._held.items():
            if name not in self._arrays:
                _hold(index, name, values, len(self._keys))


def _pointers(arrays: dict[int, _Array]) -> Pointers:
    """An empty array is often saved with the shape `(0,)` and any dtype. It gets those of the others."""
    filled = (array for array in arrays.values() if 0 not in array[1])
    usual_dtype, usual_shape, _ = next(filled, next(iter(arrays.values())))
    pointers = Pointers(usual_dtype)
    for record, (dtype, shape, start) in arrays.items():
        size = int(np.prod(shape)) * ITEM_SIZES[dtype]
        home = IN_ARCHIVE if dtype == usual_dtype or not size else OTHER_DTYPE
        pointers.add(record, home, start, size, (0, *usual_shape[1:]) if shape == (0,) else shape)
    return pointers


def _hold(index: IndexWriter, name: str, values: dict[int, tuple[str, Any]], records: int) -> None:
    """Values whose types differ between rows become JSON, unless all are numbers."""
    dtypes = {dtype for dtype, _ in values.values()}
    if dtypes <= ITEM_SIZES.keys():
        dtype = np.result_type(*dtypes).name
    else:
        dtype = dtypes.pop() if len(dtypes) == 1 else "json"
    # With a shape, a value of no bytes counts as missing.
    is_list = dtype in ITEM_SIZES and not name.startswith(ATTRIBUTE)
    is_whole_text = dtype == "text" and len(values) == records
    encoded = [encode(values[record][1], dtype) if record in values else b"" for record in range(records)]
    index.hold(name, dtype, None if is_list or is_whole_text else (), encoded)
