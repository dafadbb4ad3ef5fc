"""Pad rows of uneven length into one tensor and a mask."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.config import Pad
from lightning_latents.dataset.batch.axis import Axis, Purpose
from lightning_latents.dataset.batch.form import Batch, BatchForm, Describe, LocatedField
from lightning_latents.dataset.batch.lines import Frames, Lines
from lightning_latents.dataset.batch.tensors import Allocate, to_cells
from lightning_latents.errors import LatentsError

_PADDING = Purpose("to pad.", "Only axis {axis} is padded: pad another axis, or use bucket_by.")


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


def pad_rows(name: str, rows: Sequence[torch.Tensor], pad: Pad, describe: Describe) -> Batch:
    """Pad rows that are tensors already, as a transform returns them."""
    dtype = rows[0].dtype
    field = LocatedField(name, to_cells([row.to(dtype) for row in rows]), dtype, dtype, describe)
    return Padded(field, pad, BatchForm.single(len(rows))).take(0, None)


class Padded:
    """A field whose rows are padded to one length in each batch, and its mask.

    The pad value is one of the batch's dtype, so tokens stored as uint16 can be padded with -100.
    """

    def __init__(self, field: LocatedField, pad: Pad, form: BatchForm) -> None:
        self._name = field.name
        self._mask_name = mask_name(field.name, pad)
        axis = Axis(field, pad.axis, form, _PADDING)
        longest = np.maximum.reduceat(axis.lengths, form.starts)
        lengths = np.array([padded_length(pad, length) for length in longest.tolist()])
        excess = axis.lengths - lengths[form.batch_numbers]
        if excess.max() > 0 and not pad.truncate:
            _refuse_long_row(field, pad, axis.lengths, excess)

        kept = axis.lengths - np.maximum(excess, 0)
        frames = Frames(np.arange(len(kept)), kept, np.array(form.bounds), lengths, is_filled_first=pad.side == "left")
        self._lines = Lines(field, axis, frames, pad_value(field.name, pad, field.cast))

    def take(self, index: int, allocate: Allocate | None) -> Batch:
        batch = {self._name: self._lines.take(index)}
        if self._mask_name:
            batch[self._mask_name] = torch.from_numpy(self._lines.mask(index))
        return batch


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


def _refuse_long_row(field: LocatedField, pad: Pad, lengths: Ints, excess: Ints) -> NoReturn:
    place = int(excess.argmax())
    longest = int(lengths[place])
    way_out = f"Give Buckets a last edge of at least {longest}" if pad.length == "bucket" else "Pad to more"
    raise LatentsError(
        f"Field {field.name!r} of {field.describe(place)} has length {longest}, over the padded length "
        f"{longest - excess[place]}. {way_out}, or set Pad({pad.length!r}, truncate=True)."
    )
