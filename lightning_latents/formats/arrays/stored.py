"""The one description of an array in a file, which every format of arrays gives."""

import json
import math
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.formats.arrays.blobs import Blob, Memory
from lightning_latents.formats.base import StoredField

Comparison = tuple[str, Callable[[], None]]  # what a checksum covers, and the function that compares it

# Values that are not numbers, by the name that stands in for their dtype.
ENCODED = {
    "text": StoredField("text"),
    "bytes": StoredField("bytes"),
    "json": StoredField("object", decode=json.loads),
    "pickle": StoredField("object", decode=pickle.loads, pickled=True),
}


@dataclass(slots=True)
class StoredArray:
    """A little-endian array in C order, at an offset in a blob.

    Where the user's file holds the array in another form, `file` is a blob that converts it. Besides a real dtype there
    are "void<N>", for elements of N bytes that only the user can name, and the keys of `ENCODED`. An encoded value
    fills the rest of its blob. It has a shape only if it is a NumPy array of strings (as JSON) or objects (a pickle).
    """

    file: Blob
    offset: int
    dtype: str
    shape: tuple[int, ...] = ()
    crc: int | None = None  # of the zip member that holds this array and nothing else

    @classmethod
    def in_memory(cls, data: bytes, dtype: str, shape: tuple[int, ...] = ()) -> "StoredArray":
        return cls(Memory("a decoded value", data), 0, dtype, shape)

    @property
    def size(self) -> int:
        """In bytes."""
        if self.dtype in ENCODED:
            return self.file.size - self.offset
        return math.prod(self.shape) * item_size(self.dtype)

    @property
    def value_shape(self) -> tuple[int, ...] | None:
        """The shape that it has as one row's value. None if that is not an array of numbers."""
        return None if self.dtype in ENCODED else self.shape

    def read(self) -> bytes:
        return self.file.read(self.offset, self.size)


class LazyArrays(Mapping[str, StoredArray]):
    """Arrays by name, each described when it is looked up. A file may have a million, of which few are wanted."""

    def __init__(self, names: Collection[str], describe: Callable[[str], StoredArray]) -> None:
        self._names = names
        self._describe = describe

    def __getitem__(self, name: str) -> StoredArray:
        if name not in self._names:
            raise KeyError(name)
        return self._describe(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def item_size(dtype: str) -> int:
    return ITEM_SIZES.get(dtype) or int(dtype.removeprefix("void"))


def field_of(dtype: str, shape: tuple[int, ...] | None) -> StoredField:
    """The field whose rows have this dtype, in the terms of `StoredArray`, and this shape."""
    if dtype in ITEM_SIZES:
        return StoredField("array", dtype, shape)
    return ENCODED.get(dtype) or StoredField("bytes", shape=shape)
