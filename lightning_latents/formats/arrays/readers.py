"""The reader of each format of arrays. It serves stacked files, files that are rows, and members."""

from collections.abc import Callable, Mapping
from functools import partial

from lightning_latents.formats.arrays.blobs import Blob
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.registry import ARRAY_FORMATS, FILE_FORMATS, ArrayFormat, load

# It gives the arrays of a file by name. An array that its file does not name has the name "".
Reader = Callable[[Blob], Mapping[str, StoredArray]]


def reader_for(format: str, allow_pickle: bool) -> Reader:
    return partial(load(array_format(format).reader), allow_pickle=allow_pickle)


def array_format(format: str) -> ArrayFormat:
    """The format's own entry or, for an archive, that of the format in which it is read as arrays."""
    return ARRAY_FORMATS[FILE_FORMATS[format].as_arrays or format]
