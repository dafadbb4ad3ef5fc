"""Gather whole rows end to end, into packs of one length."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.config import Pack, Pad
from lightning_latents.dataset.batch.padding import Describe, pad_value
from lightning_latents.dataset.batch.segments import segment_fields
from lightning_latents.dataset.batch.tensors import Allocate, as_tensor, raw_bytes, shape_of
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.storage.memory.spans import Spans

_PIECE_BYTES = 128  # an address for each piece of this size costs about as much as its copy


class Packer:
    """Puts the rows of one batch into `count` packs. `packs` gives each row's pack, and `cells` its packed fields."""

    def __init__(self, pack: Pack, cells: Mapping[str, Cells], packs: Ints, count: int, describe: Describe) -> None:
        self._pack = pack
        self._cells = cells
        self._packs = packs
        self._count = count
        self._describe = describe
        lengths = {name: _lengths(name, own, pack.axis, describe) for name, own in cells.items()}
        refuse_unequal(lengths, describe)
        self._lengths = next(iter(lengths.values()))
        if pack.truncate:
            self._lengths = np.minimum(self._lengths, pack.length)
        starts = np.cumsum(self._lengths) - self._lengths
        self._offsets = starts - starts[np.searchsorted(packs, packs)]
        self._refuse_overflow()

    def segments(self) -> dict[str, Any]:
        return segment_fields(self._packs, self._lengths, self._count, self._pack.length)

    def field(self, name: str, dtype: torch.dtype, cast: torch.dtype, allocate: Allocate | None) -> torch.Tensor:
        """The packs of one field, whose cells hold `dtype`. The filling is a value of `cast`."""
        length = self._pack.length
        shape, axis = self._pack_shape(name)
        if not math.prod(shape):
            return torch.empty((self._count, *shape), dtype=cast)

        # A row or a pack is `runs` runs, one for each element of the axes before the packed one.
        runs = math.prod(shape[:axis])
        step_elements = math.prod(shape[axis + 1 :])
        step = step_elements * dtype.itemsize
        lines = self._packs[:, None] * runs + np.arange(runs)
        starts = lines * length + self._offsets[:, None]
        _, spans = leading_runs(self._cells[name], axis, self._lengths)
        steps = self._count * runs * length
        memory = _gather_at(spans, starts.reshape(-1), step, steps, allocate if cast is dtype else None)
        packed = as_tensor(memory, dtype, (self._count, *shape)).to(cast)

        value = raw_bytes(filling_value(self._pack, name, cast))
        if value.any():
            used = np.bincount(self._packs, self._lengths, self._count).astype(np.int64)
            line_starts = np.arange(self._count * runs) * length
            _, places = _ranges(line_starts + np.repeat(used, runs), line_starts + length)
            kind = f"V{cast.itemsize}"  # through NumPy, as torch cannot index float8 or its wider unsigned types
            raw_bytes(packed).view(kind).reshape(steps, step_elements)[places] = value.view(kind)
        return packed

    def _pack_shape(self, name: str) -> tuple[list[int], int]:
        """The shape of one pack, and the packed axis counted from the front."""
        shapes = self._cells[name].shapes
        assert shapes is not None
        first = shape_of(shapes[0])
        axis = self._pack.axis % len(first)
        differs = np.delete(shapes != shapes[0], axis, axis=1).any(axis=1)
        if differs.any():
            place = int(differs.argmax())
            raise LatentsError(
                f"Field {name!r} has shape {shape_of(shapes[place])} in {self._describe(place)} and {first} in "
                f"{self._describe(0)}. Rows of a pack may differ only along axis {self._pack.axis}: give Pack another "
                "axis, or add bucket_by."
            )
        return [*first[:axis], self._pack.length, *first[axis + 1 :]], axis

    def _refuse_overflow(self) -> None:
        ends = self._offsets + self._lengths
        place = int(ends.argmax())
        if ends[place] > self._pack.length:
            raise LatentsError(
                f"The pack that holds {self._describe(place)} has grown to length {ends[place]:,}, over its "
                f"{self._pack.length:,}. Packs are planned from the stored lengths, so a transform may shorten a row, "
                "but not lengthen it. Store the longer rows instead."
            )


def refuse_unequal(lengths: Mapping[str, Ints], describe: Describe) -> None:
    """Fields that are packed together must agree on the length of each row."""
    (first, own), *others = lengths.items()
    for name, other in others:
        if (other != own).any():
            place = int((other != own).argmax())
            raise LatentsError(
                f"In {describe(place)}, {first!r} has length {own[place]:,}, but {name!r} has {other[place]:,}. "
                "Fields that are packed together must have one length in each row: take one out of Pack(fields=), or "
                "leave the row out with exclude=."
            )


def filling_value(pack: Pack, name: str, dtype: torch.dtype) -> torch.Tensor:
    """What fills the rest of a field's packs, as a tensor of one element."""
    value = pack.value.get(name, 0) if isinstance(pack.value, Mapping) else pack.value
    return pad_value(name, Pad(pack.length, value=value), dtype)


def leading_runs(cells: Cells, axis: int, kept: Ints) -> tuple[Ints, Spans]:
    """The first `kept` steps of each row along an axis. They lie in one run for each element of the axes before it.

    Returns each run's row, and the runs.
    """
    assert cells.shapes is not None
    runs = cells.shapes[:, :axis].prod(axis=1)
    lengths = cells.shapes[:, axis]
    steps = cells.spans.sizes // np.maximum(runs * lengths, 1)
    owners, numbers = _ranges(np.zeros_like(runs), runs)
    return owners, cells.spans[owners].narrow(numbers * (lengths * steps)[owners], (kept * steps)[owners])


def _lengths(name: str, cells: Cells, axis: int, describe: Describe) -> Ints:
    shapes = cells.shapes
    assert shapes is not None
    ranks = (shapes >= 0).sum(axis=1)
    lacks_axis = (axis < -ranks) | (axis >= ranks)
    if lacks_axis.any():
        place = int(lacks_axis.argmax())
        raise LatentsError(
            f"Field {name!r} has shape {shape_of(shapes[place])} in {describe(place)}, so no axis {axis} to pack "
            "along. Give Pack another axis, or another field."
        )
    lengths: Ints = shapes[np.arange(len(shapes)), axis % ranks]
    return lengths


def _gather_at(spans: Spans, starts: Ints, step: int, steps: int, allocate: Allocate | None) -> Bytes | torch.Tensor:
    """`steps` steps of `step` bytes, in which each span lies from its start on. The rest is zeros.

    The result is cut into equal pieces. One gather brings all the pieces that lie within one span, straight into
    place. A second one brings the few steps at the spans' ends.
    """
    piece = -(-_PIECE_BYTES // step)
    pieces = -(-steps // piece)
    size = piece * step
    stops = starts + spans.sizes // step
    inner_starts = np.minimum(-(-starts // piece) * piece, stops)
    inner_stops = np.maximum(stops // piece * piece, inner_starts)

    owners, places = _ranges(inner_starts // piece, inner_stops // piece)
    inner = spans[owners].narrow((places * piece - starts[owners]) * step, size)
    blank = Spans.within(bytes(size), np.zeros(1, np.int64), size)
    whole = Spans.merge(pieces, [(slice(None), blank), (places, inner)])
    if allocate:
        memory = allocate(pieces * size)
        whole.gather(size, np.asarray(memory).reshape(pieces, size))
    else:
        memory = whole.gather(size).reshape(-1)

    ends, places = _ranges(np.append(starts, inner_stops), np.append(inner_starts, stops))
    owners = ends % len(spans)
    outer = spans[owners].narrow((places - starts[owners]) * step, step)
    np.asarray(memory).view(f"V{step}")[places] = outer.gather(step).view(f"V{step}")[:, 0]
    return memory[: steps * step]


def _ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Several ranges end to end: the range that each number is from, and the numbers."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + np.repeat(stops - np.cumsum(counts), counts)
