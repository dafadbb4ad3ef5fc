"""All that we ask of h5py: a file's datasets, where their bytes lie, and the values of those that cannot be mapped."""

import math
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import BlobStream, Buffered, check_end, is_shape, not_valid
from lightning_latents.storage.files.base import File, LocalFile

try:
    import h5py
except ImportError as error:
    raise LatentsError("Reading HDF5 needs h5py. Install it with: pip install 'lightning-latents[hdf5]'") from error

Dataset = Any  # an `h5py.Dataset`

_REQUEST_BYTES = 2**18
_SLAB_BYTES = 2**26
# Nothing in a file vouches for the size of a dataset that is compressed or was never written.
_MOST_GROWTH = 10_000
_HARMLESS_BYTES = 2**26
# What h5py makes of the library's errors. An `OSError` with a number comes from the system, such as a full cache.
_DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError)


@contextmanager
def opened(file: File) -> Iterator[Any]:
    """The `h5py.File`. What h5py raises while it is open becomes an error that names the file."""
    file.check_unchanged()
    place = file.path if isinstance(file, LocalFile) else BlobStream(Buffered(file, _REQUEST_BYTES))
    try:
        with h5py.File(place, "r", locking=False) as root:  # many shared disks have no locks
            yield root
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise not_valid(file, "HDF5", error) from error


def dataset_paths(root: Any) -> list[str]:
    """The path of each dataset. Soft and external links are not followed, since they can lead out of the file."""
    links: list[tuple[bytes, int]] = []
    root.id.links.visit(lambda path, link: links.append((path, link.type)), info=True)  # h5py loses errors raised here
    paths = [path for path, kind in links if kind == h5py.h5l.TYPE_HARD]
    return [path.decode() for path in paths if isinstance(h5py.h5o.open(root.id, path), h5py.h5d.DatasetID)]


def why_unreadable(dataset: Dataset) -> str | None:
    if dataset.is_virtual or dataset.external:
        return "its values lie in other files"
    if dataset.shape is None:
        return "it has no shape"
    if not is_text(dataset) and number_type(dataset) is None:
        return f"its type is {dataset.dtype!s:.80}"
    return None


def is_text(dataset: Dataset) -> bool:
    return h5py.check_string_dtype(dataset.dtype) is not None


def is_ragged(dataset: Dataset) -> bool:
    """Whether each element has a length of its own: a text, or a list of numbers."""
    return is_text(dataset) or h5py.check_vlen_dtype(dataset.dtype) is not None


def number_type(dataset: Dataset) -> str | None:
    """The dtype of the dataset's numbers, or of those in its lists."""
    dtype = np.dtype(h5py.check_vlen_dtype(dataset.dtype) or dataset.dtype)
    return dtype.name if dtype.name in ITEM_SIZES else None


def size_of(dataset: Dataset, file: File) -> int:
    """The bytes of its values, after checking that the file could hold them."""
    size: int = math.prod(dataset.shape) * dataset.dtype.itemsize
    if not is_shape(dataset.shape) or size > max(_MOST_GROWTH * file.size, _HARMLESS_BYTES):
        raise not_valid(file, "HDF5", f"{dataset.name!r} claims the shape {dataset.shape}, which it cannot hold")
    return size


def is_written(dataset: Dataset) -> bool:
    """False if some values were never stored, so that h5py gives the fill value for them."""
    if dataset.chunks is None:
        return bool(dataset.id.get_storage_size()) or not dataset.size
    grid = (-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() >= math.prod(grid))


def find_runs(dataset: Dataset, file: File) -> tuple[Ints, Ints] | None:
    """Where each unbroken run of the values starts among them, and in the file. None if they must be converted."""
    size = size_of(dataset, file)
    if not size:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    if not _is_plain(dataset) or not is_written(dataset):
        return None
    if dataset.chunks is not None:
        return _runs_of_chunks(dataset, file, size)
    offset = dataset.id.get_offset()
    if offset is None:  # a compact dataset, whose values lie in its header
        return None
    if dataset.id.get_storage_size() != size:
        raise not_valid(file, "HDF5", f"the bytes of {dataset.name!r} do not fit its shape {dataset.shape}")
    check_end(file.label, file.size, offset + size)
    return np.zeros(1, np.int64), np.array([offset], np.int64)


def _is_plain(dataset: Dataset) -> bool:
    """Whether the file holds the very bytes that NumPy would, and any chunks are made of whole rows."""
    native = h5py.h5t.py_create(dataset.dtype.newbyteorder("<"), logical=True)
    if dataset.id.get_type() != native or dataset.id.get_create_plist().get_nfilters():
        return False
    if dataset.chunks is None:
        return True
    # Versions of HDF5 disagree on whether a chunk's offset counts the user block.
    return bool(dataset.chunks[1:] == dataset.shape[1:] and not dataset.file.userblock_size)


def _runs_of_chunks(dataset: Dataset, file: File, size: int) -> tuple[Ints, Ints]:
    numbers = array("q")
    dataset.id.chunk_iter(lambda chunk: numbers.extend((chunk.chunk_offset[0], chunk.byte_offset, chunk.size)))
    first_rows, offsets, sizes = np.array(numbers, np.int64).reshape(-1, 3).T
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    starts = np.arange(len(offsets)) * chunk_bytes
    are_in_order = np.array_equal(first_rows, np.arange(len(offsets)) * dataset.chunks[0])
    if not are_in_order or len(offsets) != -(-size // chunk_bytes) or (sizes != chunk_bytes).any():
        raise not_valid(file, "HDF5", f"the chunks of {dataset.name!r} do not fit its shape {dataset.shape}")
    check_end(file.label, file.size, int(offsets.max()) + chunk_bytes)
    begins_run = np.append(True, np.diff(offsets) != chunk_bytes)
    return starts[begins_run], offsets[begins_run]


def slabs(dataset: Dataset, file: File) -> Iterator[Any]:
    """The values, some rows at a time. No chunk is inflated twice."""
    _check_filters(dataset, file)
    if not dataset.shape:
        yield dataset[...]
        return
    chunk_rows = dataset.chunks[0] if dataset.chunks else 1
    stored_bytes = file.size if is_ragged(dataset) else size_of(dataset, file)
    rows = max(len(dataset) * _SLAB_BYTES // max(stored_bytes, 1) // chunk_rows, 1) * chunk_rows
    for start in range(0, len(dataset), rows):
        yield dataset[start : start + rows]


def _check_filters(dataset: Dataset, file: File) -> None:
    filters = dataset.id.get_create_plist()
    for code, *_ in map(filters.get_filter, range(filters.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise LatentsError(
                f"{dataset.name!r} in {file.label} is compressed with the filter {code}, which h5py lacks. "
                "Install hdf5plugin, and import it before you load."
            )
