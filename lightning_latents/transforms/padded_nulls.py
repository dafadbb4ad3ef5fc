"""Fit the nulls of `DropCondition` to fields that have a mask.

The empty prompt has fewer tokens than a padded batch. It is padded as a stored row would be, since stretching it would
make every place real.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from lightning_latents.config import Pad
from lightning_latents.dataset.batch.padding import is_elastic, mask_name, padded_length
from lightning_latents.errors import LatentsError
from lightning_latents.transforms.base import Batch, movable, viewed_as

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class MaskedFields:
    """A mask of a batch, and those of the dropped fields that it describes."""

    mask: str
    axes: dict[str, int]  # each field's padded axis, counted from the end
    pads: dict[str, Pad]  # for the fields that the loader padded

    @property
    def pad(self) -> Pad | None:
        """The padding that made the mask, unless the mask is stored."""
        return next((pad for name, pad in self.pads.items() if mask_name(name, pad) == self.mask), None)

    def null_lengths(self, nulls: Tensors) -> dict[str, int]:
        """The length of each null that has the padded axis. The others are the same at every place."""
        return {name: nulls[name].shape[axis] for name, axis in self.axes.items() if nulls[name].dim() >= -axis}


def find_masks(batch: Batch, dropped: Tensors, pads: Mapping[str, Pad]) -> list[MaskedFields]:
    """A field's mask is that of its `Pad`, or `<field>_mask`, or else the one mask that is dropped with it."""
    own_masks = {mask_name(name, pad) for name, pad in pads.items()}
    dropped_masks = [name for name, values in dropped.items() if name in own_masks or _is_mask(name, values)]
    axes_by_mask: dict[str, dict[str, int]] = {mask: {} for mask in dropped_masks}
    for name, values in dropped.items():
        mask = mask_name(name, pads.get(name)) or ""
        if mask not in batch and len(dropped_masks) == 1:
            mask = dropped_masks[0]
        if name in dropped_masks or not _is_vector(batch.get(mask)):
            continue
        axis = _padded_axis(values, batch[mask].shape[-1], pads.get(name))
        if axis is not None:
            axes_by_mask.setdefault(mask, {})[name] = axis
    return [
        MaskedFields(mask, axes, {name: pads[name] for name in axes if name in pads})
        for mask, axes in axes_by_mask.items()
    ]


def stretched_fields(group: MaskedFields, batch: Batch, nulls: Tensors) -> list[str]:
    """The nulls of length 1 that are repeated at every place, although they could mean one real place."""
    if batch[group.mask].shape[-1] == 1:
        return []
    lengths = group.null_lengths(nulls)
    has_longer_null = any(length > 1 for length in lengths.values())
    mask_null = nulls.get(group.mask)
    if mask_null is not None and mask_null.dim():
        return [group.mask] if mask_null.numel() == 1 and has_longer_null else []
    if has_longer_null:
        return []
    # A null for each channel, of shape (channels, 1), has no other way to be written.
    return [name for name in lengths if nulls[name].dim() == -group.axes[name]]


def pad_nulls(
    group: MaskedFields, batch: Batch, nulls: Tensors, mask_null: torch.Tensor | None
) -> tuple[Tensors, Tensors]:
    """The nulls that need padding, padded; and the batch's fields that go with them.

    `mask_null` is on the CPU, and is None if the mask is not among the dropped fields.
    """
    mask = batch[group.mask]
    length = mask.shape[-1]
    lengths = group.null_lengths(nulls)
    longest_null = max(lengths.values(), default=1)

    if mask_null is not None and mask_null.dim():
        is_needed = any(own != length for own in (mask_null.numel(), *lengths.values()))
    else:
        is_needed = longest_null > 1 and (longest_null != length or is_elastic(group.pad))
    if not is_needed:
        return {}, {}

    if mask_null is None:
        mask_null = torch.tensor(True)
    if mask_null.numel() == 1:
        mask_null = mask_null.reshape(1).expand(longest_null)
    return _Padding(group, batch, mask_null.flatten()).apply(nulls, lengths)


class _Padding:
    """Where the real part of a null lies in the null, and where it goes in a row of the batch."""

    def __init__(self, group: MaskedFields, batch: Batch, mask_null: torch.Tensor) -> None:
        self._group = group
        self._batch = batch
        self._mask_null = mask_null
        self._is_left = _is_left_padded(group, batch[group.mask])

        real = mask_null.nonzero().flatten().tolist() or [0, len(mask_null) - 1]
        self._first = real[0]
        self._count = real[-1] + 1 - real[0]
        self._kept = self._count
        self._length: int = batch[group.mask].shape[-1]
        if self._count > self._length:
            self._make_room()

        if len(mask_null) == self._length:
            self._start = self._first
        else:
            self._start = self._length - self._kept if self._is_left else 0

    def apply(self, nulls: Tensors, lengths: Mapping[str, int]) -> tuple[Tensors, Tensors]:
        group = self._group
        mask = self._batch[group.mask]
        padded = {group.mask: self._padded(self._mask_null.to(mask.dtype), -1, 0).to(mask.device)}
        columns = {group.mask: self._lengthened(mask, -1, 0)}
        for name, axis in group.axes.items():
            value = group.pads[name].value if name in group.pads else 0
            columns[name] = self._lengthened(self._batch[name], axis, value)
            if lengths.get(name) in (len(self._mask_null), self._count):
                padded[name] = self._padded(nulls[name], axis, value)
        return padded, columns

    def _make_room(self) -> None:
        pad = self._group.pad
        if pad and is_elastic(pad):
            self._length = max(padded_length(pad, self._count), self._length)
        self._kept = min(self._count, self._length)
        if self._kept < self._count and not (pad and pad.truncate):
            names = ", ".join(map(repr, self._group.axes)) or repr(self._group.mask)
            raise LatentsError(
                f"DropCondition: the null of {names} has {self._count} real places, but the rows have only "
                f"{self._length}. Pad the field to at least {self._count} with Field(pad=), or store a shorter null."
            )

    def _padded(self, null: torch.Tensor, axis: int, value: float) -> torch.Tensor:
        if null.shape[axis] == self._length == len(self._mask_null):
            return null
        first = self._first if null.shape[axis] == len(self._mask_null) else 0
        return _placed(null.narrow(axis, first, self._kept), axis, self._start, self._length, value)

    def _lengthened(self, values: torch.Tensor, axis: int, value: float) -> torch.Tensor:
        extra = self._length - values.shape[axis]
        if not extra:
            return values
        return _placed(values, axis, extra if self._is_left else 0, self._length, value)


def _placed(values: torch.Tensor, axis: int, start: int, length: int, value: float) -> torch.Tensor:
    """`values` from `start` on, along an axis of this length whose other places hold `value`."""
    exact_dtype = torch.float64 if isinstance(value, float) else torch.int64
    filling = movable(torch.tensor(value, dtype=exact_dtype).to(values.dtype)).item()
    shape = list(values.shape)
    shape[axis] = length
    result = movable(values).new_full(shape, filling)
    result.narrow(axis, start, values.shape[axis]).copy_(movable(values))
    return viewed_as(result, values.dtype)


def _is_left_padded(group: MaskedFields, mask: torch.Tensor) -> bool:
    if group.pad:
        return group.pad.side == "left"
    real = mask.flatten(1) != 0
    return bool((real[:, -1] & ~real[:, 0]).any())


def _is_vector(values: object) -> bool:
    """Whether each row is one vector, perhaps under axes of length 1."""
    return isinstance(values, torch.Tensor) and values.dim() > 1 and values.shape[1:-1].numel() == 1


def _is_mask(name: str, values: torch.Tensor) -> bool:
    # By convention, a padding mask is true where a row is not real.
    is_named = "mask" in name.lower() and "padding" not in name.lower()
    return is_named and _is_vector(values)


def _padded_axis(values: torch.Tensor, length: int, pad: Pad | None) -> int | None:
    """The axis of a row that has the mask's length, counted from the end."""
    rank = values.dim() - 1
    axes = [axis for axis in range(-rank, 0) if values.shape[axis] == length]
    if pad and axes and pad.axis % rank - rank in axes:
        return pad.axis % rank - rank
    return axes[0] if axes else None
