"""Pad rows of uneven length into one tensor and a mask."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.config import Pad
from lightning_latents.dataset.batch.tensors import as_tensor, raw_bytes, shape_of, to_cells
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells
from lightning_latents.storage.memory.spans import Spans

# From this size on, an address for each step along the axis costs less than copying the rows twice.
_LARGE_STEP_BYTES = 256

Describe = Callable[[int], str]  # names the row at a place in the batch


@dataclass(frozen=True, kw_only=True, repr=False)
class BucketPad(Pad):
    """`Pad("bucket")`, once the ranges are known."""

    bounds: tuple[float, ...]


def is_elastic(pad: Pad | None) -> bool:
    """Whether the padded length depends on the batch."""
    return pad is not None and isinstance(pad.length, str)


def mask_name(name: str, pad: Pad | None) -> str | None:
    """What the mask of a field is called. That of a field with no `Pad` may be stored under this name."""
    if pad is None or pad.mask is True:
        return f"{name}_mask"
    return pad.mask or None


def padded_length(pad: Pad, longest: int) -> int:
    """The length of a batch whose longest row has this one. Where that row does not fit, it is the greatest allowed."""
    if isinstance(pad.length, int):
        return pad.length
    if isinstance(pad, BucketPad):
        bound = next((bound for bound in pad.bounds if bound >= longest), pad.bounds[-1])
        return longest if bound == math.inf else max(int(bound), 0)
    return longest + -longest % pad.multiple


def pad_rows(name: str, rows: Sequence[torch.Tensor], pad: Pad, describe: Describe) -> dict[str, torch.Tensor]:
    """Pad rows that are tensors already, as a transform returns them."""
    dtype = rows[0].dtype
    return pad_cells(name, to_cells([row.to(dtype) for row in rows]), dtype, dtype, pad, describe)


def pad_cells(
    name: str, cells: Cells, dtype: torch.dtype, cast: torch.dtype, pad: Pad, describe: Describe
) -> dict[str, torch.Tensor]:
    """The padded field and its mask, by their names in a batch.

    `cells` hold `dtype`. The pad value is one of `cast`, so tokens stored as uint16 can be padded with -100.
    """
    assert cells.shapes is not None
    shape, axis = _common_shape(name, cells.shapes, pad, describe)
    lengths = cells.shapes[:, axis]
    longest = int(lengths.max())
    length = padded_length(pad, longest)
    shape[axis] = length
    if longest > length and not pad.truncate:
        way_out = f"Give Buckets a last edge of at least {longest}" if pad.length == "bucket" else "Pad to more"
        raise LatentsError(
            f"Field {name!r} of {describe(int(lengths.argmax()))} has length {longest}, over the padded length "
            f"{length}. {way_out}, or set Pad({pad.length!r}, truncate=True)."
        )
    kept = np.minimum(lengths, length)
    is_left = pad.side == "left"
    steps = np.arange(length - 1, -1, -1) if is_left else np.arange(length)
    mask = steps < kept[:, None]

    # A row is `runs` runs, one for each element of the axes before the padded one, and a run is a number of steps.
    runs = math.prod(shape[:axis])
    step_elements = math.prod(shape[axis + 1 :])
    padded = torch.empty((len(kept), *shape), dtype=cast)
    if padded.numel():
        step = step_elements * dtype.itemsize
        owner = np.repeat(np.arange(len(kept)), runs)
        starts = np.tile(np.arange(runs), len(kept)) * lengths[owner] * step
        spans = cells.spans[owner].narrow(starts, kept[owner] * step)
        gather = _gather_steps if step >= _LARGE_STEP_BYTES else _gather_runs
        gathered = gather(spans, step, length, is_left)
        padded = as_tensor(gathered, dtype, padded.shape).to(cast)
        filling = pad_value(name, pad, cast).repeat(step_elements)
        _fill(padded, (len(kept), runs, length), ~mask[:, None, :], filling)
    name_of_mask = mask_name(name, pad)
    return {name: padded, name_of_mask: torch.from_numpy(mask)} if name_of_mask else {name: padded}


def pad_value(name: str, pad: Pad, dtype: torch.dtype) -> torch.Tensor:
    """The value as a tensor of one element. Unchecked, torch would wrap -1 in an unsigned type and cut 0.5 to 0."""
    with suppress(RuntimeError, OverflowError):
        if dtype.is_floating_point:
            # By conversion, since torch 2.4 cannot fill float8.
            value = torch.tensor([float(pad.value)], dtype=torch.float64).to(dtype)
            fits = not torch.finfo(dtype).max < abs(pad.value) < math.inf
        else:
            value = torch.full((1,), pad.value, dtype=dtype)
            fits = value.item() == pad.value or dtype.is_complex
        if fits:
            return value
    raise LatentsError(
        f"Field {name!r} is {dtype}, which cannot hold the pad value {pad.value}. Change the value, or add cast=."
    )


def _common_shape(name: str, shapes: Ints, pad: Pad, describe: Describe) -> tuple[list[int], int]:
    """The first row's shape, and the padded axis counted from the front."""
    first = shape_of(shapes[0])
    axis = pad.axis + len(first) if pad.axis < 0 else pad.axis
    if not 0 <= axis < len(first):
        raise LatentsError(f"Field {name!r} has shape {first} in {describe(0)}, so no axis {pad.axis} to pad.")
    differs = shapes != shapes[0]
    differs[:, axis] = shapes[:, axis] < 0
    if differs.any():
        place = int(differs.any(axis=1).argmax())
        raise LatentsError(
            f"Field {name!r} has shape {shape_of(shapes[place])} in {describe(place)} and {first} in {describe(0)}. "
            f"Only axis {pad.axis} is padded: pad another axis, or use bucket_by."
        )
    return list(first), axis


def _gather_steps(runs: Spans, step: int, length: int, is_left: bool) -> Bytes:
    """One copy, straight to the place of each step. Where the padding goes, the bytes are arbitrary."""
    counts = runs.sizes[:, None] // step
    first_places = length - counts if is_left else np.zeros_like(counts)
    numbers = np.arange(length) - first_places
    places = np.flatnonzero((numbers >= 0) & (numbers < counts))
    real = runs[places // length].narrow(numbers.reshape(-1)[places] * step, step)
    blank = Spans.within(bytes(step), np.zeros(1, np.int64), step)
    return Spans.merge(numbers.size, [(slice(None), blank), (places, real)]).gather(step)


def _gather_runs(runs: Spans, step: int, length: int, is_left: bool) -> Bytes:
    """Copy the runs out, then take a window of the full length over each. It overlaps neighbours in the padding."""
    buffer, starts = runs.gather_uneven()
    size = step * length
    margin = np.zeros(size, np.uint8)
    with_margins = np.concatenate([margin, buffer, margin])
    # On the left a window ends where its run does, and on the right it starts where its run does.
    window_starts = starts + runs.sizes if is_left else starts + size
    return Spans.within(with_margins, window_starts, size).gather(size)


def _fill(padded: torch.Tensor, steps: tuple[int, int, int], where: npt.NDArray[np.bool_], step: torch.Tensor) -> None:
    """Through NumPy, as torch cannot fill float8 or its wider unsigned types by a mask."""
    kind = f"u{step.nbytes}" if step.nbytes in (1, 2, 4, 8) else f"V{step.nbytes}"
    target = raw_bytes(padded).view(kind).reshape(steps)
    np.copyto(target, raw_bytes(step).view(kind), where=where)
