"""Arrays that a stored field only stands for: behind a glob, in a cell's file, or as bytes beside their shape."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.cli.inspect import guesses
from lightning_latents.cli.inspect.fields import SampledField
from lightning_latents.cli.inspect.paths import Found
from lightning_latents.config import Field
from lightning_latents.dataset.fields.declared import resolve
from lightning_latents.dataset.fields.factory import field_reader
from lightning_latents.dataset.fields.settings.loaded import folder_of
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import Blob, Memory
from lightning_latents.formats.arrays.readers import reader_for
from lightning_latents.formats.base import Cells, StoredField
from lightning_latents.formats.globs import matching
from lightning_latents.formats.names import format_of
from lightning_latents.formats.registry import ARRAY_FORMATS
from lightning_latents.formats.samples.folders.row_files import open_file
from lightning_latents.storage.memory.page_hints import reading_parts

_Settings = dict[str, Any]  # the arguments of a `Field`

_FILE_STARTS = {"npy": rb"\x93NUMPY", "pt": rb"PK\x03\x04.{26,300}/data\.pkl", "safetensors": rb'.{4}\0{4}\{"'}
_HOLDER = re.compile(r"_(bytes|path|file)$")
_READ_ROWS = 32


def unwrapped(found: Found, sampled: Mapping[str, SampledField], rows: Ints) -> dict[str, SampledField]:
    """The sampled fields, with the arrays in place of the fields that only wrap or describe them."""
    result = dict(sampled)
    for output, glob in found.globs.items():
        for name in [*matching(glob, result), glob]:
            result.pop(name, None)
        stored = replace(sampled[glob].stored, by_default=True)
        result[output] = replace(sampled[glob], name=output, stored=stored, column=glob, settings={"name": glob})
    for name, column in sampled.items():
        if not column.values or column.problem:
            continue
        stem = _HOLDER.sub("", name)
        try:
            for member, settings in [*_files(found, column), *_shaped(column, stem, sampled)]:
                output = stem if stem and stem not in sampled and not member else settings["name"]
                array = _sample_array(found, column, output, settings, rows)
                describing = [f"{stem}_shape", f"{stem}_dtype"] if "shape" in settings else []
                for other in (name, *describing):
                    result.pop(other, None)
                result[output] = array
        except LatentsError as error:
            result[name] = replace(column, problem=str(error))
    return result


def _files(found: Found, column: SampledField) -> Iterator[tuple[str, _Settings]]:
    """The arrays in a column of files or of their paths, by their names there. A lone one has none."""
    first = column.values[0]
    blob: Blob
    if column.stored.kind == "bytes":
        format = next((format for format, start in _FILE_STARTS.items() if re.match(start, first, re.DOTALL)), None)
        settings: _Settings = {"load": format}
        blob = Memory(f"The first value of {column.name!r}", first)
    elif column.stored.kind == "text" and format_of(os.fsdecode(first)) in ARRAY_FORMATS:
        format = format_of(os.fsdecode(first))
        located = _locate(folder_of(found.opened.table, column.name), list(map(os.fsdecode, column.values)))
        if located is None:
            return
        path, settings = located
        blob = open_file(path)
    else:
        return
    if format is not None:
        arrays = reader_for(format, found.source.allow_pickle)(blob)
        members = [""] if len(arrays) == 1 else [name for name in arrays if arrays[name].value_shape is not None]
        for member in members:
            yield member, {"name": f"{column.name}.{member}" if member else column.name, **settings}


def _locate(folder: str, paths: list[str]) -> tuple[str, _Settings] | None:
    """The first file, and the settings that find them all: beside the table, or else from the working directory."""
    for start in (folder, os.getcwd()):
        files = [os.path.normpath(os.path.join(start, path)) for path in paths]
        if not all(map(os.path.isfile, files)):
            continue
        if start == folder and os.path.commonpath([folder, *files]) == folder:
            return files[0], {"load": "path"}
        if all(map(os.path.isabs, paths)):
            return files[0], {"load": "path", "root": os.path.commonpath([folder, *files])}
        if start != folder:
            return files[0], {"load": "path", "root": "."}
    return None


def _shaped(column: SampledField, stem: str, sampled: Mapping[str, SampledField]) -> Iterator[tuple[str, _Settings]]:
    """Raw bytes whose shape lies in `<stem>_shape`. `<stem>_dtype` is believed if it fits their size."""
    shapes = sampled.get(f"{stem}_shape")
    if column.stored.kind != "bytes" or shapes is None or "int" not in str(shapes.stored.dtype):
        return
    count = math.prod(shapes.numbers(str(shapes.stored.dtype)))
    labels = sampled[f"{stem}_dtype"].values[:1] if f"{stem}_dtype" in sampled else []
    candidates = [*(os.fsdecode(label).removeprefix("torch.") for label in labels), guesses.guess_dtype(column)]
    for dtype in candidates:
        if dtype in ITEM_SIZES and ITEM_SIZES[dtype] * count == len(column.values[0]):
            yield "", {"name": column.name, "dtype": dtype, "shape": shapes.name}
            return


def _sample_array(found: Found, column: SampledField, output: str, settings: _Settings, rows: Ints) -> SampledField:
    """What some of the rows that have a value give with these settings."""
    table = found.opened.table
    filled = rows[np.flatnonzero(column.sizes)]
    field = cast(Field, resolve(output, Field(**settings), table.fields, table.label))
    reader = field_reader(found.opened, output, field, filled)
    stored = StoredField("array", reader.type.dtype, has_missing=column.stored.has_missing)
    if stored.dtype is None:
        raise LatentsError(f"Its files record no dtype. Declare it beside load: {field.load}.")
    array = SampledField(output, stored, column=column.name, settings=settings)
    with reading_parts():
        for start in range(0, len(filled), _READ_ROWS):
            array.add(cast(Cells, reader.read(filled[start : start + _READ_ROWS])))
    return replace(array, sizes=column.sizes, missing=[not size for size in column.sizes])
