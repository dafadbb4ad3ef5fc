"""Gather whole rows end to end, into packs of one length."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.config import Pack, Pad
from lightning_latents.dataset.batch.axis import Axis, Purpose
from lightning_latents.dataset.batch.form import Batch, BatchForm, Describe, LocatedField
from lightning_latents.dataset.batch.lines import Frames, Lines
from lightning_latents.dataset.batch.padding import pad_value
from lightning_latents.dataset.batch.segments import Segments
from lightning_latents.dataset.batch.tensors import Allocate
from lightning_latents.errors import LatentsError

_PACKING = Purpose(
    "to pack along. Give Pack another axis, or another field.",
    "Rows of a pack may differ only along axis {axis}: give Pack another axis, or add bucket_by.",
)


class Packed:
    """The packed fields of some batches, and their `segments`. `counts` are the batches' numbers of packs."""

    def __init__(self, pack: Pack, fields: Sequence[LocatedField], form: BatchForm, counts: Ints) -> None:
        assert form.packs is not None
        describe = fields[0].describe
        axes = {field.name: Axis(field, pack.axis, form, _PACKING) for field in fields}
        refuse_unequal({name: axis.lengths for name, axis in axes.items()}, describe)
        lengths = axes[fields[0].name].lengths
        if pack.truncate:
            lengths = np.minimum(lengths, pack.length)

        bounds = np.append(0, np.cumsum(counts))
        frames = Frames(bounds[form.batch_numbers] + form.packs, lengths, bounds, np.full_like(counts, pack.length))
        _refuse_overflow(frames, pack, describe)
        self.segments = Segments(frames)
        self._lines = {
            field.name: Lines(field, axes[field.name], frames, filling_value(pack, field.name, field.cast))
            for field in fields
        }

    def take(self, index: int, allocate: Allocate | None) -> Batch:
        return {name: lines.take(index) for name, lines in self._lines.items()}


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


def _refuse_overflow(frames: Frames, pack: Pack, describe: Describe) -> None:
    fullest = int(frames.used.argmax())
    if frames.used[fullest] > pack.length:
        raise LatentsError(
            f"The pack that holds {describe(int(frames.first_rows[fullest + 1]) - 1)} has grown to length "
            f"{frames.used[fullest]:,}, over its {pack.length:,}. Packs are planned from the stored lengths, so a "
            "transform may shorten a row, but not lengthen it. Store the longer rows instead."
        )
