"""Open files of tokens, or flat arrays in other formats, as a table of blocks or of documents."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from lightning_latents.config.source import end_token
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.stacking.open import read_shards
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.base import Table
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.indexed import indexed_format
from lightning_latents.formats.tokens import megatron
from lightning_latents.formats.tokens.blocks import FIELD, DocumentTable, TokenTable
from lightning_latents.formats.tokens.borders import border_file, count_documents, ends_after
from lightning_latents.formats.tokens.cut import Cut, check_end_token, warn_of_scan
from lightning_latents.formats.tokens.indexes import find_indexes, index_name, recorded_borders
from lightning_latents.formats.tokens.padding import warn_of_filler
from lightning_latents.formats.tokens.streams import find_token_arrays, read_token_files
from lightning_latents.storage.files.base import File


def open_tokens(files: ChosenFiles) -> Table:
    format = files.format
    location = files.location
    source = files.source
    if source.format is None and indexed_format(replace(location, names=(files.names[0],))):
        raise LatentsError(
            f"{location.label} holds LitData chunks, such as {files.names[0]!r}. Give the folder of their index."
        )
    streams = _read_streams(files)
    if source.block_size is None:
        return _open_documents(files, streams)
    cut = Cut.of(source)
    borders = _recorded_borders(files, streams) if source.documents is True else []
    table = TokenTable(format, location.label, streams, cut, borders)
    if format == "tokens" and source.rows is None and source.exclude is None:
        warn_of_filler(streams, cut)
    return table


def _read_streams(files: ChosenFiles) -> list[StoredArray]:
    names = files.as_shards()
    declared = [field.dtype for name, field in files.declared() if name == FIELD and field.dtype]
    if files.format == "megatron":
        for index in _needed_indexes(files, 'If it has none, set format="tokens".'):
            megatron.read_tables(index)
    if files.format in ("tokens", "megatron"):
        return read_token_files(files.location, names, declared)
    return find_token_arrays(read_shards(files.format, files.location, names, files.source.allow_pickle), declared)


def _open_documents(files: ChosenFiles, streams: Sequence[StoredArray]) -> Table:
    location = files.location
    token = end_token(files.source)
    if token is not None:
        borders = [_scanned_borders(files, stream, token) for stream in streams]
        if location.folder.is_remote and len(streams) > 1:
            warn_of_scan(location.label, f"documents={token} looks for that id to count the rows")
    elif files.source.documents or any(find_indexes(location.folder, files.names)):
        borders = _recorded_borders(files, streams)
    else:
        raise LatentsError(
            f"{location.label} is read as a stream of tokens, which has no rows of its own. Set block_size: for "
            "next-token training, the context length plus 1. For a row of each document, set documents to the id that "
            "ends one."
        )
    for file in borders:
        if not count_documents(file):
            file.map()  # Its tokens would be passed over, unless it is checked now.
    if not any(map(count_documents, borders)):
        raise LatentsError(f"{location.label} holds no documents. Check the path.")
    return DocumentTable(files.format, location.label, streams, borders)


def _scanned_borders(files: ChosenFiles, stream: StoredArray, token: int) -> File:
    check_end_token(token, stream.dtype, stream.file.label)
    read_ends = partial(ends_after, token, stream)
    recipe = f"{stream.offset} {token}"
    return border_file(cast(File, stream.file), read_ends, None, stream, files.location.cache, recipe)


def _recorded_borders(files: ChosenFiles, streams: Sequence[StoredArray]) -> list[File]:
    indexes = _needed_indexes(files, "Otherwise set documents to the id that ends a document.")
    labels = [files.location.folder.file(name).label for name in files.names]
    by_label = dict(zip(labels, indexes, strict=True))
    return [recorded_borders(by_label[stream.file.label], stream, files.location.cache) for stream in streams]


def _needed_indexes(files: ChosenFiles, way_out: str) -> list[File]:
    folder = files.location.folder
    indexes = find_indexes(folder, files.names)
    for name, index in zip(files.names, indexes, strict=True):
        if index is None:
            raise LatentsError(
                f"Nothing says where the documents of {name!r} in {folder.label} end. "
                f"Put {index_name(name) or 'its index'} beside it. {way_out}"
            )
    return cast(list[File], indexes)
