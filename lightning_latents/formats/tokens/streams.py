"""Settle where the tokens of each file lie and what their dtype is.

A header or an index decides, and a dtype that the user declares must agree with it. Where neither exists, the
declaration decides, or else the default does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.formats.arrays.blobs import refuse_lfs_pointer
from lightning_latents.formats.arrays.parsers import magics
from lightning_latents.formats.arrays.stacking.mappable import read_arrays
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.names import format_of
from lightning_latents.formats.tokens import megatron
from lightning_latents.formats.tokens.blocks import FIELD
from lightning_latents.formats.tokens.headers import TokenHeader, UnreadableIndex, count_tokens, read_header
from lightning_latents.formats.tokens.indexes import find_indexes, read_index
from lightning_latents.formats.tokens.raw import DEFAULT_DTYPE, declaration, doubt_declared, likely_dtype
from lightning_latents.storage.files.base import HEAD_BYTES, File
from lightning_latents.storage.files.location import Location
from lightning_latents.storage.remote.ranges import in_parallel

_SAMPLED_BYTES = 2**16


@dataclass(frozen=True)
class TokenFile:
    """The tokens of one file, as a flat array."""

    array: StoredArray
    witness: str | None  # what records the dtype, for messages; None if nothing does
    doubt: str | None = None  # why a dtype that nothing records may be wrong


def read_token_files(location: Location, names: Sequence[str], declared: Sequence[str]) -> list[StoredArray]:
    """The streams in files of the format "tokens". `declared` has each dtype that `fields` gives them."""
    location.folder.read_heads(names)
    files = [location.folder.file(name) for name in names]
    indexes = _read_indexes(location, names, files)
    streams = [_read_stream(location, file, index, declared) for file, index in zip(files, indexes, strict=True)]
    _check_declarations(streams, declared)
    if declared:
        doubted = next((stream for stream in streams if stream.doubt), None)
        if doubted:
            warn(f"{doubted.array.file.label} is read as {declared[0]} tokens, as declared, but {doubted.doubt}.")
        return [replace(stream.array, dtype=declared[0]) for stream in streams]
    _check_defaults(streams)
    return [stream.array for stream in streams]


def find_token_arrays(shards: Sequence[Mapping[str, StoredArray]], declared: Sequence[str]) -> list[StoredArray]:
    """The streams in files of arrays: each shard's only flat array of whole numbers, or the one named "tokens"."""
    arrays = list(map(_only_stream, shards))
    # NumPy lacks these dtypes, so their bits are saved as integers.
    declared = [dtype for dtype in declared if not dtype.startswith(("bfloat16", "float8"))]
    _check_declarations([TokenFile(array, "its header") for array in arrays], declared)
    return arrays


def _only_stream(arrays: Mapping[str, StoredArray]) -> StoredArray:
    flat = [name for name, array in arrays.items() if _is_stream(array)]
    if FIELD in flat:
        return arrays[FIELD]
    if len(flat) == len(arrays) == 1:
        return arrays[flat[0]]
    found = [f"{name}: {array.dtype} {array.shape}" for name, array in arrays.items()]
    raise LatentsError(
        f"block_size cuts one flat array of whole numbers, but {next(iter(arrays.values())).file.label} holds "
        f"{examples(found)}. Remove block_size, or choose the files of tokens with a glob."
    )


def _is_stream(array: StoredArray) -> bool:
    return len(array.shape) == 1 and "int" in array.dtype


def _read_indexes(location: Location, names: Sequence[str], files: Sequence[File]) -> list[TokenHeader | str | None]:
    """For each file, what the index beside it says, or else why it could not say, or None if there is none."""
    if all(format_of(name) == "npy" for name in names):
        return [None] * len(names)  # Dolma's tell no dtype, and looking for them may take requests.
    try:
        indexes = find_indexes(location.folder, names)
    except LatentsError as error:
        # A store that may not be listed refuses to say that a name does not exist.
        return [f"an index beside it could not be looked for ({str(error).rstrip('.')})"] * len(names)

    def read(place: int) -> TokenHeader | str | None:
        index = indexes[place]
        if index is None:
            return None
        try:
            return read_index(index, files[place])
        except UnreadableIndex as error:
            return f"{index.label} {error}"

    places = range(len(names))
    return in_parallel(read, places) if location.folder.is_remote else list(map(read, places))


def _read_stream(location: Location, file: File, index: TokenHeader | str | None, declared: Sequence[str]) -> TokenFile:
    head = file.read(0, HEAD_BYTES)
    if head.startswith(magics.NPY):
        array = read_arrays("npy", file, location.cache, False)[""]
        if _is_stream(array):
            return TokenFile(array, "its .npy header")
    _refuse_other_format(file, head)
    header = read_header(file, head)
    if header is None and isinstance(index, TokenHeader):
        header = index
    if header is not None:
        return TokenFile(StoredArray(file, header.start, header.dtype, (count_tokens(file, header),)), header.witness)
    return _raw_stream(file, head, declared, index if isinstance(index, str) else None)


def _refuse_other_format(file: File, head: bytes) -> None:
    refuse_lfs_pointer(file)
    if head.startswith((megatron.MAGIC, megatron.OLD_MAGIC)):
        raise LatentsError(f"{file.label} is an index, and holds no tokens. Give the .bin beside it as the path.")
    format = magics.format_by_content(file)
    if format is None and magics.is_surely_pickle(file):
        raise LatentsError(
            f"{file.label} is a pickle, not a raw stream of tokens. Whole pickles are not read, since they can run "
            "code. If you trust it, load it with pickle, and save its tokens with np.save."
        )
    if format in magics.COMPRESSIONS:
        raise LatentsError(f"{file.label} is compressed with {format}. Decompress it, and give the result as the path.")
    if format is not None:
        raise LatentsError(
            f'{file.label} has a header of another format, so it is not a raw stream of tokens. Set format="{format}", '
            "with the file or a glob as the path. Keep block_size only if it holds one flat array of whole numbers."
        )


def _raw_stream(file: File, head: bytes, declared: Sequence[str], doubt: str | None) -> TokenFile:
    dtype = declared[0] if declared else DEFAULT_DTYPE
    if "int" not in dtype:
        raise LatentsError(
            f"{file.label} is read as tokens, which are whole numbers, but {dtype} is declared. "
            "Declare the dtype that they were written in, and convert with cast=."
        )
    count, left_over = divmod(file.size, ITEM_SIZES[dtype])
    if left_over:
        raise LatentsError(
            f"{file.label} has {file.size:,} bytes, which do not divide into {dtype} tokens. It was truncated, or has "
            f"another dtype: declare that, as in {declaration('uint8')} for a byte to a token."
        )
    array = StoredArray(file, 0, dtype, (count,))
    if declared:
        return TokenFile(array, None, doubt_declared(head, dtype))
    likely = likely_dtype(head)
    if ITEM_SIZES[likely] > ITEM_SIZES[dtype]:
        raise LatentsError(
            f"{file.label} does not record its dtype, and its tokens look wider than the default, {DEFAULT_DTYPE}. "
            f"They look like {likely}: if they are, set {declaration(likely)}."
        )
    if likely != dtype:
        doubt = "its bytes look like text, which would be uint8 tokens"
    return TokenFile(array, None, doubt)


def _check_defaults(streams: Sequence[TokenFile]) -> None:
    """Refuse the default dtype where other files record another, and warn where it is in doubt."""
    guessed = [stream for stream in streams if stream.witness is None and stream.array.shape[0]]
    if not guessed:
        return
    for stream in streams:
        if stream.witness is not None and stream.array.dtype != DEFAULT_DTYPE:
            raise LatentsError(
                f"{guessed[0].array.file.label} does not record its dtype, but {stream.array.file.label} holds "
                f"{stream.array.dtype} tokens by {stream.witness}. If both do, set {declaration(stream.array.dtype)}. "
                "Otherwise open them as separate sources."
            )
    doubted = next((stream for stream in guessed if stream.doubt), None)
    if doubted:
        warn(
            f"{doubted.array.file.label} is read as {DEFAULT_DTYPE} tokens, the default, but {doubted.doubt}. "
            f"Settle it by declaring the dtype that they were written in, as in {declaration(DEFAULT_DTYPE)}."
        )


def _check_declarations(streams: Sequence[TokenFile], declared: Sequence[str]) -> None:
    """A declaration may differ from what is recorded only in its sign, and only if that changes no token."""
    recorded = {stream.array.dtype: stream for stream in reversed(streams) if stream.witness is not None}
    for stored, stream in recorded.items():
        for dtype in set(declared) - {stored}:
            problem = f"{stream.array.file.label} holds {stored} tokens by {stream.witness}, but {dtype} is declared."
            way_out = "Remove dtype=, and convert with cast= if you need another."
            if dtype.removeprefix("u") != stored.removeprefix("u"):
                raise LatentsError(f"{problem} {way_out}")
            # No token is negative, and no vocabulary reaches 2**31.
            if dtype not in ("int8", "int16"):
                continue
            if _first_tokens(stream.array).max(initial=0) > np.iinfo(dtype).max:
                raise LatentsError(f"{problem} {way_out}")
            warn(f"{problem} They are read as {dtype}, so any above {np.iinfo(dtype).max:,} is negative. {way_out}")


def _first_tokens(array: StoredArray) -> npt.NDArray[Any]:
    size = min(array.shape[0] * ITEM_SIZES[array.dtype], _SAMPLED_BYTES)
    return np.frombuffer(array.file.read(array.offset, size), array.dtype)
