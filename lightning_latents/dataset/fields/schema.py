"""The form of each field in a batch. It is settled once, at opening, so it never depends on the luck of a batch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from lightning_latents.arrays import Ints
from lightning_latents.config import Pad
from lightning_latents.dataset.batch.padding import mask_name, pad_value
from lightning_latents.dataset.batch.tensors import shape_of, torch_dtype
from lightning_latents.dataset.fields.field import ValueType, merge_types
from lightning_latents.dataset.fields.reader import SourceReader, in_runs
from lightning_latents.dataset.tokens.positions import has_segments
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Cells
from lightning_latents.storage.remote.ranges import is_probe, takes_requests

METADATA_FIELDS = ("_source", "_row", "_seed", "_valid")

_PYTHON_TYPES = {"text": str, "bytes": bytes, "object": object}

_Shape = tuple[int, ...]
_CommonShape = tuple[int | None, ...]  # with None where rows differ


@dataclass(frozen=True)
class FieldSchema:
    """A field as `LatentDataset.schema` shows it.

    `dtype` is a torch dtype, or `str`, `bytes`, `int` or `object`. `shape` is a row's, with None where rows differ.
    """

    dtype: torch.dtype | type
    shape: tuple[int | None, ...] | None


def schema_of(name: str, output: ValueType) -> dict[str, FieldSchema]:
    """What an output field puts in a batch: itself and, if it is padded or packed, what tells its rows apart."""
    if output.cast is None:
        return {name: FieldSchema(_PYTHON_TYPES[output.kind], None)}
    dtype = torch_dtype(output.cast)
    if output.marks_documents:
        return _segment_schemas(output.shape)
    if output.pack and output.shape:
        shape = list(output.shape)
        shape[output.pack.axis] = output.pack.length
        return {name: FieldSchema(dtype, tuple(shape)), **_segment_schemas((output.pack.length,))}
    if output.pad is None or output.shape is None:
        return {name: FieldSchema(dtype, output.shape)}
    length = None if isinstance(output.pad.length, str) else output.pad.length
    shape = list(output.shape)
    shape[output.pad.axis] = length
    padded = {name: FieldSchema(dtype, tuple(shape))}
    mask = mask_name(name, output.pad)
    return padded | {mask: FieldSchema(torch.bool, (length,))} if mask else padded


def settle_outputs(readers: Sequence[SourceReader]) -> dict[str, ValueType]:
    """The one type of each output field in all these sources, with its form in a batch."""
    readers = [reader for reader in readers if reader.source.dataset is None]
    if not readers:
        return {}
    first = readers[0]
    has_documents = _have_documents(readers)
    for reader in readers[1:]:
        if reader.types.keys() != first.types.keys():
            raise LatentsError(
                f"Source {first.source.name!r} has the fields {examples(first.types, 30)}, but {reader.source.name!r} "
                f"has {examples(reader.types, 30)}. Mixed sources must agree: choose and rename with fields=, or "
                "fill in what one lacks with Field(default=)."
            )
    outputs = {name: settle_output(name, readers) for name in first.types}
    _check_mask_names(outputs)
    if has_documents:
        outputs["position_ids"] = replace(outputs["position_ids"], marks_documents=True)
    return outputs


def _have_documents(readers: Sequence[SourceReader]) -> bool:
    names = {has_segments(reader.source.config): reader.source.name for reader in readers}
    if len(names) > 1:
        raise LatentsError(
            f"Source {names[True]!r} has blocks with documents, and {names[False]!r} has not. Mixed sources must "
            "agree: set block_size and documents for all of them."
        )
    sizes = {reader.source.config.block_size for reader in readers}
    if True in names and len(sizes) > 1:
        raise LatentsError(f"With documents, all sources need one block_size, and not {examples(sizes)}. Set one.")
    return True in names


def settle_output(name: str, readers: Sequence[SourceReader]) -> ValueType:
    types = {f"source {number} ({reader.source.name!r})": reader.types[name] for number, reader in enumerate(readers)}
    merged = merge_types(name, types)
    if merged.dtype is None:
        return replace(merged, row_bytes=max(_size_of_first_row(reader, name) for reader in readers))

    pad = _common_pad(name, readers)
    declared_uneven = any(name in reader.declared_uneven for reader in readers)
    shapes = sorted({shape for reader in readers for shape in row_shapes(reader, name, reader.sample)})
    shape = common_shape(shapes)
    if pad:
        shape = _with_free_axis(name, shapes, pad.axis)
        pad_value(name, pad, torch_dtype(str(merged.cast)))  # A value that the dtype cannot hold is refused now.
    elif declared_uneven and shape and None not in shape:
        shape = (None,) * len(shape)
    return replace(
        merged,
        shape=shape,
        pad=pad,
        stacked=len(shapes) == 1 and not pad and not declared_uneven,
        declared_uneven=declared_uneven,
        row_bytes=max(map(math.prod, shapes)) * ITEM_SIZES[merged.dtype],
    )


def _check_mask_names(outputs: Mapping[str, ValueType]) -> None:
    taken = {*outputs, *METADATA_FIELDS}
    for name, output in outputs.items():
        mask = mask_name(name, output.pad)
        if output.pad is None or mask is None:
            continue
        if mask in taken:
            raise LatentsError(
                f"Padding {name!r} adds {mask!r}, which is already a field. Rename one, or add no mask with "
                "Pad(mask=False)."
            )
        taken.add(mask)


def _segment_schemas(shape: _CommonShape | None) -> dict[str, FieldSchema]:
    ids = FieldSchema(torch.int64, shape)
    bounds = FieldSchema(torch.int32, (None,))
    return {"position_ids": ids, "segment_ids": ids, "cu_seqlens": bounds, "max_seqlen": FieldSchema(int, None)}


def _size_of_first_row(reader: SourceReader, name: str) -> int:
    names = reader.stored_names(name)
    located = reader.source.table.locate(reader.sample[:1], names) if names else {}
    return max((int(cells.spans.sizes[0]) for cells in located.values()), default=0)


def _common_pad(name: str, readers: Sequence[SourceReader]) -> Pad | None:
    pads = {pad for reader in readers for pad in reader.pads[name]}
    if len(pads) > 1:
        raise LatentsError(
            f"Field {name!r} is padded in different ways ({examples(pads)}). Give it one pad everywhere."
        )
    return pads.pop()


def row_shapes(reader: SourceReader, name: str, rows: Ints) -> Iterator[_Shape]:
    """The shape of each variant of each of these rows."""
    # Each run would wait for its own requests, and probed rows are all kept anyway.
    files = reader.source.table.files.files
    at_once = is_probe(len(rows)) and len(files) > 0 and takes_requests(files[0])
    runs = [rows] if at_once else in_runs(rows)
    for run in runs:
        for cells in reader.variants(name, run):
            assert isinstance(cells, Cells)
            assert cells.shapes is not None
            yield from map(shape_of, cells.shapes)


def common_shape(shapes: Sequence[_CommonShape]) -> _CommonShape | None:
    """None if the shapes differ in their number of axes."""
    if len(set(map(len, shapes))) > 1:
        return None
    axes = zip(*shapes, strict=True)
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)


def _with_free_axis(name: str, shapes: Sequence[_Shape], axis: int) -> _CommonShape:
    """The common shape of rows that are padded along an axis. Only buckets let them differ in others too."""
    common = common_shape(shapes)
    if common is None or not -len(common) <= axis < len(common):
        raise LatentsError(f"Field {name!r} has the shapes {examples(shapes)}, so no axis {axis} to pad.")
    sizes = list(common)
    sizes[axis] = None
    return tuple(sizes)
