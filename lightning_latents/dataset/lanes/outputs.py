"""The form of each field in a batch, once the buckets are known."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Pad
from lightning_latents.dataset.batch.padding import BucketPad
from lightning_latents.dataset.dataset import LatentDataset, warn_once
from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import common_shape, row_shapes
from lightning_latents.dataset.lanes.buckets import Bucketing
from lightning_latents.dataset.lanes.scan import FieldScan
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import spread

_SAMPLED_BUCKETS = 64
_SAMPLED_ROWS = 32

_Shape = tuple[int, ...]
_Sample = list[tuple[SourceReader, Ints]]  # some rows of some sources


def within_buckets(
    outputs: Mapping[str, ValueType], readers: Sequence[SourceReader], bucketing: Bucketing | None
) -> dict[str, ValueType]:
    """An uneven field becomes a tensor if each bucket has one shape of it. A range never promises one shape."""
    settled = {}
    for name, output in outputs.items():
        if output.cast is not None and bucketing is not None:
            output = _with_rare_shapes(name, output, readers, bucketing)
            output = _stacked_if_even(name, output, readers, bucketing)
        if output.pad or output.pack:
            _check_other_axes(name, output, readers, bucketing)
        if type(output.pad) is Pad and output.pad.length == "bucket":
            output = _with_bounds(name, output, bucketing)
        settled[name] = output
    return settled


def warn_of_sizes(dataset: LatentDataset, outputs: Mapping[str, ValueType], bucketing: Bucketing) -> None:
    """A field such as `[height, width]` looks like a good key, but all rows have the same shape of it."""
    reader = next(reader for reader in dataset._readers if len(reader.sample))
    for name in bucketing.fields:
        labels = {parts[name] for parts in bucketing.parts.values()}
        if len(labels) > 1 or name == bucketing.ranged or not FieldScan(reader, name, "bucket_by").holds_sizes:
            continue
        uneven = [other for other, output in outputs.items() if output.cast and not output.stacked]
        warn_once(
            dataset,
            f"bucket_by={name!r} goes by the shape of that field, which is the same in all rows, and not by the "
            f"numbers in it. So there is one bucket, and batches mix all values of {name!r}. To batch by size, name "
            f"the field whose shape differs, as in bucket_by={next(iter(uneven), 'latent')!r}, or a field with one "
            "value for each size, such as a joined column of texts like '512x768'. If one bucket is meant, remove "
            "bucket_by.",
        )


def _with_rare_shapes(name: str, output: ValueType, readers: Sequence[SourceReader], bucketing: Bucketing) -> ValueType:
    """The rows that were sampled at opening may all lie in one bucket. So look at a row of the others too."""
    shapes: set[_Shape] = set()
    for reader, found in zip(readers, bucketing.sources, strict=True):
        if output.shape and len(found.rows) > 1 and _is_read(reader) and not FieldScan(reader, name, "").has_one_shape:
            lanes = sorted(found.rows.values(), key=lambda rows: rows.count)
            firsts = [lanes[place].rows(np.zeros(1, np.int64)) for place in spread(len(lanes), _SAMPLED_BUCKETS)]
            shapes |= _shapes(name, [(reader, np.concatenate(firsts))])
    if not shapes or output.shape is None:
        return output
    shape = common_shape([output.shape, *shapes])
    row_bytes = max(output.row_bytes, max(map(math.prod, shapes)) * ITEM_SIZES[str(output.dtype)])
    return replace(output, shape=shape, stacked=output.stacked and shape == output.shape, row_bytes=row_bytes)


def _stacked_if_even(name: str, output: ValueType, readers: Sequence[SourceReader], bucketing: Bucketing) -> ValueType:
    if output.pad or output.declared_uneven:
        return output
    if name == bucketing.ranged and output.shape != ():
        shape = output.shape and _without(output.shape, bucketing.given.axis)
        return replace(output, shape=shape, stacked=False, declared_uneven=True)
    if output.stacked:
        return output
    return replace(output, stacked=all(len(_shapes(name, sample)) <= 1 for sample in _samples(readers, bucketing)))


def _check_other_axes(
    name: str, output: ValueType, readers: Sequence[SourceReader], bucketing: Bucketing | None
) -> None:
    """The rows of a batch may differ in the padded or packed axis alone."""
    joining = output.pad or output.pack
    assert joining is not None
    axis = joining.axis
    verb, adjective = ("Pad", "padded") if output.pad else ("Pack along", "packed")
    if output.shape is not None and _without(output.shape, axis).count(None) < 2:
        return
    opening_sample = [(reader, reader.sample) for reader in readers if len(reader.sample)]
    for sample in _samples(readers, bucketing) if bucketing else [opening_sample]:
        shapes = _shapes(name, sample)
        if len({_without(shape, axis) for shape in shapes}) > 1:
            way_out = "add a field that tells them apart to bucket_by" if bucketing else "use bucket_by"
            raise LatentsError(
                f"Field {name!r} has the shapes {examples(sorted(shapes))}, which differ beyond the {adjective} axis "
                f"{axis}. {verb} another axis, or {way_out}."
            )


def _with_bounds(name: str, output: ValueType, bucketing: Bucketing | None) -> ValueType:
    assert output.pad is not None
    if bucketing is None or bucketing.edges is None:
        raise LatentsError(
            f'Field {name!r} has Pad("bucket"), which pads to the upper bound of a range, but there are no ranges. '
            f'Give bucket_by=Buckets({name!r}, edges=32), or pad to "longest".'
        )
    fractions = [edge for edge in bucketing.edges if edge < math.inf and edge % 1]
    if fractions:
        raise LatentsError(
            f'Field {name!r} has Pad("bucket"), but the edge {fractions[0]} of {bucketing.ranged!r} is not a length. '
            f'Make the ranges of {name!r} itself, or pad to "longest".'
        )
    return replace(output, pad=BucketPad(**asdict(output.pad), bounds=bucketing.edges))


def _samples(readers: Sequence[SourceReader], bucketing: Bucketing) -> list[_Sample]:
    """The first rows of the largest buckets, which are the likeliest to show two shapes in one bucket.

    Buckets that differ only in their range count as one, so that the form does not depend on the edges.
    """
    pairs = zip(readers, bucketing.sources, strict=True)
    lanes = [(reader, bucket, rows) for reader, found in pairs for bucket, rows in found.rows.items()]
    samples: dict[tuple[str, ...], _Sample] = defaultdict(list)
    for reader, bucket, rows in sorted(lanes, key=lambda lane: -lane[2].count):
        group = tuple(part for entry, part in bucketing.parts[bucket].items() if entry != bucketing.ranged)
        if group in samples or len(samples) < _SAMPLED_BUCKETS:
            indices = np.array(spread(min(rows.count, 8 * _SAMPLED_ROWS), _SAMPLED_ROWS))
            samples[group].append((reader, rows.rows(indices)))
    return list(samples.values())


def _shapes(name: str, sample: _Sample) -> set[_Shape]:
    served = [(reader, np.setdiff1d(rows, reader.source.skipped)) for reader, rows in sample if _is_read(reader)]
    return {shape for reader, rows in served if len(rows) for shape in row_shapes(reader, name, rows)}


def _is_read(reader: SourceReader) -> bool:
    """Whether its rows lie in files. A dataset of the user's own has no shapes to tell."""
    return reader.source.dataset is None


def _without(shape: Sequence[int | None], axis: int) -> tuple[int | None, ...]:
    """The shape with None at this axis."""
    return tuple(None if axis in (place, place - len(shape)) else size for place, size in enumerate(shape))
