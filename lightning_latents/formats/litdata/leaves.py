"""What the bytes of each LitData serializer mean."""

import inspect
import pickle
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.formats.base import StoredField
from lightning_latents.formats.indexed.headers import ArrayHeader, Prefixes
from lightning_latents.formats.indexed.images import decode_list, open_image_file, pixels_header
from lightning_latents.formats.indexed.rows import Column
from lightning_latents.formats.litdata.schema import Leaf
from lightning_latents.formats.litdata.tagged import NUMBER_LISTS, decode_tagged

SCALARS = {"int": "int64", "float": "float64", "bool": "bool"}

# torch has two names for many dtypes, and LitData numbers the names.
_TORCH_NAMES = (
    "float32 float32 float64 float64 complex64 complex64 complex128 complex128 float16 float16 bfloat16 "
    "uint8 int8 int16 int16 int32 int32 int64 int64 bool uint16"
)
_NUMPY_NAMES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128 bool"
_TORCH_DTYPES = dict(enumerate(_TORCH_NAMES.split()))
_NUMPY_DTYPES = dict(enumerate(_NUMPY_NAMES.split()))
_FLAT_DTYPES = {
    **{f"no_header_tensor:{code}": dtype for code, dtype in _TORCH_DTYPES.items()},
    **{f"no_header_numpy:{code}": dtype for code, dtype in _NUMPY_DTYPES.items()},
}
# data_format -> its class in litdata.streaming.serializers
_MEDIA = {
    "audio": "AudioSerializer",
    "graph": "GraphSerializer",
    "image": "ImageSerializer",
    "jpeg": "JPEGSerializer",
    "jpeg_array": "JPEGArraySerializer",
    "mesh": "MeshSerializer",
    "nifti": "NiftiSerializer",
    "pdf": "PDFSerializer",
    "pil": "PILSerializer",
    "tiff": "TIFFSerializer",
    "tifffile": "TIFFSerializer",
    "video": "VideoSerializer",
}


class _NumpyHeader(ArrayHeader):
    """`u32` dtype code, rank and dimensions."""

    prefix_size = 8
    dimension_types: ClassVar[tuple[str, ...]] = ("<u4",)
    dtypes: ClassVar[Mapping[int, str]] = _NUMPY_DTYPES

    @classmethod
    def parse(cls, prefixes: npt.NDArray[np.uint8]) -> Prefixes:
        codes, ranks = prefixes.view("<u4").T.astype(np.int64, order="C")
        return Prefixes(codes, ranks, np.zeros_like(ranks))


class _TensorHeader(_NumpyHeader):
    """The same, but big-endian from release 0.2.57 on. Code 0 is never written, so a first byte of 0 tells."""

    dimension_types = ("<u4", ">u4")
    dtypes: ClassVar[Mapping[int, str]] = _TORCH_DTYPES

    @classmethod
    def parse(cls, prefixes: npt.NDArray[np.uint8]) -> Prefixes:
        is_big = prefixes[:, 0] == 0
        little, big = (prefixes.view(order).T.astype(np.int64, order="C") for order in cls.dimension_types)
        codes, ranks = np.where(is_big, big, little)
        return Prefixes(codes, ranks, is_big.astype(np.int64))


class _ListHeader(ArrayHeader):
    """A tag and a `u32` count."""

    prefix_size = 1
    dimension_types = ("<u4",)
    dtypes: ClassVar[Mapping[int, str]] = NUMBER_LISTS

    @classmethod
    def parse(cls, prefixes: npt.NDArray[np.uint8]) -> Prefixes:
        tags = prefixes[:, 0].astype(np.int64)
        return Prefixes(tags, np.ones_like(tags), np.zeros_like(tags))

    def _check_codes(self, codes: Ints | None, sizes: Ints) -> None:
        """An empty list has no dtype, and so whichever tag."""
        assert codes is not None
        own = next(tag for tag, dtype in NUMBER_LISTS.items() if dtype == self.dtype)
        is_empty = sizes == self.prefix_size + 4
        super()._check_codes(np.where(is_empty, own, codes), sizes)


def flat_dtype(serializer: str) -> str | None:
    """The dtype of a serializer for arrays of one dimension."""
    return _FLAT_DTYPES.get(serializer)


def column_of(leaf: Leaf) -> Column:
    name = leaf.serializer
    family = name.partition(":")[0]
    if name in SCALARS:
        return Column(StoredField("array", SCALARS[name], ()))
    if name in _FLAT_DTYPES:
        return Column(StoredField("array", _FLAT_DTYPES[name]))
    if name in ("tensor", "numpy"):
        return Column(StoredField("array"), header=_TensorHeader if name == "tensor" else _NumpyHeader)
    if name in ("str", "text"):
        return Column(StoredField("text"))
    if leaf.list_dtype:
        return Column(StoredField("array", leaf.list_dtype), header=_ListHeader)
    if name == "json":
        return Column(StoredField("object", decode=decode_tagged))
    if name == "pickle":
        return Column(StoredField("object", decode=pickle.loads, pickled=True))
    if family in _MEDIA:
        return Column(StoredField("object", decode=partial(_decode_media, name), pickled=family == "graph"))
    if name == "bytes" or family == "file":
        return Column(StoredField("bytes"))
    return Column(StoredField("bytes", unknown_serializer=name))


def _decode_media(name: str, data: bytes) -> Any:
    is_image_file = name.startswith(("jpeg", "image"))
    # The serializers allocate whatever size an image claims.
    if name == "pil":
        pixels_header(data)
    elif name == "jpeg_array":
        decode_list(data, start=0, decode=open_image_file)
    elif is_image_file:
        open_image_file(data)
    try:
        # torch warns about buffers that are not writable.
        return _serializer(name).deserialize(bytearray(data) if is_image_file else data)
    except ImportError as error:
        raise ValueError(f"{str(error).rstrip('.')}; or leave the field out with fields=") from error


@cache
def _serializer(name: str) -> Any:
    from litdata.streaming import serializers

    family = name.partition(":")[0]
    kind = getattr(serializers, _MEDIA[family])
    # Newer releases ask for consent too. A graph is only decoded where the source has allow_pickle=True.
    asks_consent = family == "graph" and "allow_pickle" in inspect.signature(kind).parameters
    serializer = kind(allow_pickle=True) if asks_consent else kind()
    serializer.setup(name)
    return serializer
