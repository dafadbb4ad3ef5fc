"""The form of each field in a batch. It is settled once, at opening, so it never depends on the luck of a batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.config import Pad
from lightning_latents.dataset.batch.padding import pad_value
from lightning_latents.dataset.batch.tensors import element_counts, shape_of, torch_dtype
from lightning_latents.dataset.fields.field import ValueType, merge_types
from lightning_latents.dataset.fields.reader import SourceReader, in_runs
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Cells
from lightning_latents.storage.remote.ranges import is_probe, takes_requests

METADATA_FIELDS = ("_source", "_row", "_seed", "_valid")


@dataclass(frozen=True)
class FieldSchema:
    """`dtype` is a torch dtype, or `str`, `bytes` or `object`. `shape` is a row's, with None where rows differ."""

    dtype: torch.dtype | type
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Output:
    type: ValueType
    shape: tuple[int | None, ...] | None = None  # before padding; None for values that are not arrays of one rank
    pad: Pad | None = None
    stacked: bool = False  # all rows of a batch have one shape
    declared_uneven: bool = False
    row_bytes: int = 64

    def schema(self, name: str) -> dict[str, FieldSchema]:
        if self.type.cast is None:
            return {name: FieldSchema({"text": str, "bytes": bytes}.get(self.type.kind, object), None)}
        if self.pad is None or self.shape is None:
            return {name: FieldSchema(torch_dtype(self.type.cast), self.shape)}
        shape = list(self.shape)
        shape[self.pad.axis] = length = None if self.pad.length == "longest" else self.pad.length
        return {
            name: FieldSchema(torch_dtype(self.type.cast), tuple(shape)),
            f"{name}_mask": FieldSchema(torch.bool, (length,)),
        }


def settle_outputs(readers: Sequence[SourceReader]) -> dict[str, Output]:
    first = readers[0]
    for reader in readers[1:]:
        if reader.types.keys() != first.types.keys():
            raise LatentsError(
                f"Source {first.source.name!r} has the fields {examples(first.types, 30)}, but {reader.source.name!r} "
                f"has {examples(reader.types, 30)}. Mixed sources must agree: choose and rename with fields=."
            )
    outputs = {name: _settle(name, readers) for name in first.types}
    for name, output in outputs.items():
        if output.pad and f"{name}_mask" in outputs:
            raise LatentsError(f"Padding {name!r} adds {name + '_mask'!r}, which is already a field. Rename one.")
    return outputs


def stack_within_buckets(
    outputs: Mapping[str, Output], readers: Sequence[SourceReader], samples: Sequence[Sequence[tuple[int, Ints]]]
) -> dict[str, Output]:
    """Uneven fields become tensors where no bucket's sample (source numbers with rows) holds two shapes."""

    def is_even(name: str) -> bool:
        return all(
            len({shape for source, rows in sample for shape in _shapes(readers[source], name, rows)}) == 1
            for sample in samples
        )

    return {
        name: replace(output, stacked=True)
        if output.type.cast and not (output.stacked or output.pad or output.declared_uneven) and is_even(name)
        else output
        for name, output in outputs.items()
    }


def _shapes(reader: SourceReader, name: str, rows: Ints) -> Iterator[tuple[int, ...]]:
    # Each run would wait for its own requests, and probed rows are all kept anyway.
    files = reader.source.table.files.files
    at_once = is_probe(len(rows)) and len(files) > 0 and takes_requests(files[0])
    for cells in (cells for run in ([rows] if at_once else in_runs(rows)) for cells in reader.variants(name, run)):
        assert isinstance(cells, Cells)
        assert cells.shapes is not None
        yield from map(shape_of, cells.shapes)


def _settle(name: str, readers: Sequence[SourceReader]) -> Output:
    labels = [f"source {number} ({reader.source.name!r})" for number, reader in enumerate(readers)]
    value_type = merge_types(name, {label: reader.types[name] for label, reader in zip(labels, readers, strict=True)})
    if value_type.dtype is None:
        sizes = [reader.source.table.locate(reader.sample[:1], reader.stored_names(name)) for reader in readers]
        return Output(
            value_type, row_bytes=max(int(cells.spans.sizes[0]) for found in sizes for cells in found.values())
        )

    pads = {pad for reader in readers for pad in reader.pads[name]}
    if len(pads) > 1:
        raise LatentsError(
            f"Field {name!r} is padded in different ways ({examples(pads)}). Give it one pad everywhere."
        )
    pad, declared_uneven = pads.pop(), any(name in reader.declared_uneven for reader in readers)
    shapes = sorted({shape for reader in readers for shape in _shapes(reader, name, reader.sample)})
    row_bytes = (
        max(int(element_counts(np.array([shape], np.int64))[0]) for shape in shapes) * ITEM_SIZES[value_type.dtype]
    )

    common: list[int | None] | None = None
    if len(set(map(len, shapes))) == 1:
        common = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    if pad:
        if common is None or not -len(common) <= pad.axis < len(common):
            raise LatentsError(f"Field {name!r} has the shapes {examples(shapes)}, so no axis {pad.axis} to pad.")
        pad_value(name, pad, torch_dtype(str(value_type.cast)))
        common[pad.axis] = None
        if common.count(None) > 1:
            raise LatentsError(
                f"Field {name!r} has the shapes {examples(shapes)}, which differ beyond the padded axis {pad.axis}. "
                "Pad another axis, or use bucket_by."
            )
    elif declared_uneven and common and None not in common:
        common = [None] * len(common)
    stacked = len(shapes) == 1 and not pad and not declared_uneven
    return Output(value_type, None if common is None else tuple(common), pad, stacked, declared_uneven, row_bytes)
