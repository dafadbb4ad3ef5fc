"""Make the arrays of a file fit for the stacked layout: mappable, with a row for each item of the first axis.

An array that lies plainly in the user's file stays there. Any other is converted into the cache when it is first read.
"""

import io
import json
import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import BlobStream, Part, not_valid, outermost, pieces_of
from lightning_latents.formats.arrays.readers import array_format, reader_for
from lightning_latents.formats.arrays.stored import ENCODED, LazyArrays, StoredArray
from lightning_latents.formats.derived import byte_strings, write_columns
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.files.base import File, LocalFile

ITEMS_COLUMN = "item"  # of the derived file that holds the rows of an array whose dtype is one of `ENCODED`

_VERSION = 2  # of the converted files
_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "text": lambda item: item.encode(errors="backslashreplace"),
    "json": lambda item: json.dumps(item).encode(),
    "pickle": pickle.dumps,
}


def read_arrays(format: str, file: File, cache: Cache, allow_pickle: bool) -> Mapping[str, StoredArray]:
    """The arrays of a file, each in a `File`. An array that its file does not name has the name ""."""
    if array_format(format).is_local_only and not isinstance(file, LocalFile):
        raise LatentsError(
            f"{file.label} is in the format {format!r}, which is read from a local folder only, without "
            "copy_to_cache. Copy it to a disk, or save safetensors."
        )
    arrays = reader_for(format, allow_pickle)(file)

    if isinstance(arrays, dict) and all(array.file is file and array.dtype in ITEM_SIZES for array in arrays.values()):
        return arrays

    def make_mappable(name: str) -> StoredArray:
        array = arrays[name]
        whole, start = outermost(array.file)
        row_type = _type_of_items(array)
        if whole is file and row_type is None:
            return StoredArray(file, start + array.offset, array.dtype, array.shape, array.crc)
        recipe = f"array-{_VERSION}-{format}-{name!a}"
        if row_type is None:
            size = None if array.dtype in ENCODED else array.file.size
            convert = partial(_write_blob, format, allow_pickle, name)
            return replace(array, file=DerivedFile(file, cache, recipe, convert, size))
        dtype, shape = row_type
        convert = partial(_write_items, format, allow_pickle, name, dtype)
        return replace(array, file=DerivedFile(file, cache, recipe, convert), offset=0, dtype=dtype, shape=shape)

    return LazyArrays(arrays, make_mappable)


def _type_of_items(array: StoredArray) -> tuple[str, tuple[int, ...]] | None:
    """The dtype and shape of an encoded value whose items are rows. None for numbers and for a single value."""
    if array.dtype == "pickle" and array.shape:
        return "pickle", array.shape
    if array.dtype != "json":
        return None
    if array.shape:
        return ("text" if len(array.shape) == 1 else "json"), array.shape
    items = json.loads(array.read())
    if not isinstance(items, list):
        return None
    kinds = set(map(type, items))
    dtype = "json"
    if kinds == {str}:
        dtype = "text"
    elif kinds <= {bool, int, float} and np.array(items).dtype.name in ITEM_SIZES:
        dtype = np.array(items).dtype.name
    return dtype, (len(items),)


def _write_blob(format: str, allow_pickle: bool, name: str, file: File, stream: BinaryIO) -> None:
    array = reader_for(format, allow_pickle)(file)[name]
    for piece in pieces_of(array.file):
        stream.write(piece)


def _write_items(format: str, allow_pickle: bool, name: str, dtype: str, file: File, stream: BinaryIO) -> None:
    array = reader_for(format, allow_pickle)(file)[name]
    items = _unpickle(array, allow_pickle) if array.dtype == "pickle" else json.loads(array.read())
    if dtype in ENCODED:
        column = byte_strings(list(map(_ENCODERS[dtype], items)))
        write_columns(lambda writer: writer.append({ITEMS_COLUMN: column}), stream)
    else:
        stream.write(np.array(items, dtype).tobytes())


def _unpickle(array: StoredArray, allow_pickle: bool) -> Any:
    """The items of a NumPy array of objects."""
    blob = array.file
    if not allow_pickle:
        raise LatentsError(
            f"{blob.label} holds pickled objects, and unpickling can run any code. "
            "Set allow_pickle=True if you trust this file."
        )
    try:
        objects = pickle.load(io.BufferedReader(BlobStream(Part(blob.label, blob, array.offset, array.size))))
    except LatentsError:
        raise
    except (ImportError, AttributeError) as error:
        raise LatentsError(
            f"{blob.label} holds an object whose class cannot be found ({error}). Install the code that wrote it."
        ) from error
    except Exception as error:
        raise not_valid(blob, ".npy", f"its objects cannot be unpickled ({error})") from error
    if not isinstance(objects, np.ndarray) or objects.shape != array.shape:
        raise not_valid(blob, ".npy", f"its objects do not have the shape {array.shape}")
    return objects.tolist()
