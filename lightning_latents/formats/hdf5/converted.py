"""Write what cannot be mapped in an HDF5 file to the cache: compressed or split arrays, texts, and uneven lists."""

import json
from typing import Any, BinaryIO

import numpy as np

from lightning_latents.formats.derived import ColumnWriter, byte_strings, write_columns
from lightning_latents.formats.hdf5 import datasets
from lightning_latents.formats.hdf5.layouts import find_records
from lightning_latents.storage.files.base import File

ITEMS_COLUMN = "item"


def write_arrays(depth: int, name: str, file: File, stream: BinaryIO) -> None:
    """One field's arrays in all of a file's records, end to end, but for those that are read in place."""
    with datasets.opened(file) as root:
        for paths in find_records(datasets.dataset_paths(root), depth).values():
            dataset = root[paths[name]] if name in paths else None
            if dataset is None or datasets.why_unreadable(dataset) or datasets.is_ragged(dataset):
                continue
            if datasets.find_runs(dataset, file) is None:
                for slab in datasets.slabs(dataset, file):
                    stream.write(_little_endian(slab, datasets.number_type(dataset)))


def write_items(path: str, file: File, stream: BinaryIO) -> None:
    """A ragged dataset, as a derived file with a value for each place on its first axis."""

    def fill(writer: ColumnWriter) -> None:
        with datasets.opened(file) as root:
            dtype = ragged_type(root[path], row_axes=1)
            for slab in datasets.slabs(root[path], file):
                writer.append({ITEMS_COLUMN: byte_strings([encode(item, dtype) for item in slab])})

    write_columns(fill, stream)


def ragged_type(dataset: datasets.Dataset, row_axes: int) -> str:
    """What a row of a ragged dataset is: "text", the dtype of a list of numbers, or "json" for several of either."""
    if len(dataset.shape) > row_axes:
        return "json"
    return "text" if datasets.is_text(dataset) else str(datasets.number_type(dataset))


def encode(value: Any, dtype: str) -> bytes:
    """A value from h5py, as the bytes of a field."""
    if dtype == "json":
        return json.dumps(value, default=_plain).encode()
    if dtype == "text":
        return value.encode(errors="surrogateescape") if isinstance(value, str) else bytes(value)
    return _little_endian(value, dtype)


def _plain(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value.tolist()


def _little_endian(values: Any, dtype: str | None) -> bytes:
    return np.asarray(values, np.dtype(dtype).newbyteorder("<")).tobytes()
