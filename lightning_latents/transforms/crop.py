"""`RandomCrop`: a window along one axis, inside the real part of a padded row."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from lightning_latents.config import Pack, Pad
from lightning_latents.config.values import flag, one_of, whole
from lightning_latents.dataset.batch.padding import mask_name
from lightning_latents.transforms.base import Batch, Rows, Transform, apply, movable, viewed_as
from lightning_latents.transforms.noise import keyed_bits


class RandomCrop(Transform):
    """Cut the same random window out of a group of fields. Evaluation draws nothing.

    Args:
        fields: A field, or several of one length along the axis.
        length: The window's length.
        axis: The axis of a row to crop.
        mask: The field that is true where a row is real. The window stays there, and the mask is cropped too. True
            takes that of the field's `Pad`, or `<field>_mask`. Give false if the padding is along another axis.
        in_eval: What evaluation gets: the window at the "center" or the "start", or the "whole" row.
        stack: Turn a list of rows into one tensor. Give false if they still differ along another axis.
        stream: The name that the draw is keyed on, beside the axis; by default the first field's.
    """

    def __init__(
        self,
        fields: Sequence[str | int] | str | int,
        *,
        length: int,
        axis: int = 0,
        mask: bool | str = True,
        in_eval: Literal["center", "start", "whole"] = "center",
        stack: bool = True,
        stream: str | None = None,
    ) -> None:
        self.fields = self._names(fields)
        self.length = whole("length", length)
        self.axis = whole("axis", axis, None)
        self.mask = mask if isinstance(mask, str) else flag("mask", mask)
        self.in_eval = one_of("in_eval", in_eval, ["center", "start", "whole"])
        self.stack = flag("stack", stack)
        self.stream = self.fields[0] if stream is None else str(stream)

    def __call__(
        self,
        batch: Batch,
        *,
        training: bool = True,
        _pads: Mapping[str, Pad] | None = None,
        _packs: Mapping[str, Pack] | None = None,
    ) -> dict[str, Any]:
        self._refuse_packed(self.fields, _packs, "Crop it before it is packed, with Field(crop=).")
        columns = {name: self._rows(batch, name) for name in self.fields}
        if not training and self.in_eval == "whole":
            return dict(batch)
        masks = self._mask_names(batch, _pads or {})
        columns |= {name: self._rows(batch, name) for name in masks}
        axes = dict.fromkeys(self.fields, self.axis) | dict.fromkeys(masks, -1)
        self._check_lengths(columns, axes, bool(masks))

        first = self.fields[0]
        spans = apply(self._span_of_mask, columns[masks[0]]) if masks else apply(self._span_of_row, columns[first])
        if isinstance(spans, list):
            spans = torch.stack(spans)
        real_starts, real_lengths, lengths = spans.unbind(1)
        slack = (real_lengths - self.length).clamp(min=0)
        if training:
            dim = self._dim(first, columns[first][0][None], self.axis)
            seeds = self._seeds(batch, *columns).to(slack.device)
            moves = keyed_bits(seeds, stream=f"RandomCrop/{dim - 1}/{self.stream}") % (slack + 1)
        elif self.in_eval == "center":
            moves = slack // 2
        else:
            moves = torch.zeros_like(slack)
        last_starts = (lengths - self.length).clamp(min=0)
        starts = torch.minimum(real_starts + moves, last_starts)
        cropped = {name: self._crop(name, rows, axes[name], starts) for name, rows in columns.items()}
        return {**batch, **cropped}

    def _mask_names(self, batch: Batch, pads: Mapping[str, Pad]) -> list[str]:
        """The masks to crop with the fields. The first one says where a row is real."""
        names = [self.mask] if isinstance(self.mask, str) else []
        if self.mask:
            own_masks = (mask_name(name, pads.get(name)) for name in self.fields)
            names += [mask for mask in own_masks if mask and mask in batch]
        return list(dict.fromkeys(names))

    def _check_lengths(self, columns: dict[str, Rows], axes: dict[str, int], padded: bool) -> None:
        first = self.fields[0]
        wanted = self._lengths(first, columns[first], axes[first])
        for name, rows in columns.items():
            lengths = self._lengths(name, rows, axes[name])
            if len(lengths) != len(wanted):
                raise self._error(f"field {name!r} has {len(lengths)} rows, but {first!r} has {len(wanted)}.")
            if lengths != wanted:
                own, other = next(pair for pair in zip(lengths, wanted, strict=True) if pair[0] != pair[1])
                raise self._error(
                    f"a row has length {other} in field {first!r}, along axis {self.axis}, but {own} in {name!r}. "
                    "Fields that are cropped together must agree. For a mask of another axis, set mask=False."
                )
        if not padded and wanted and min(wanted) < self.length:
            raise self._error(
                f"a row of field {first!r} has length {min(wanted)} along axis {self.axis}, under the window's "
                f'{self.length}. Pad the field with Field(pad=Pad("longest", axis={self.axis})), or leave short rows '
                "out with where=."
            )

    def _lengths(self, name: str, rows: Rows, axis: int) -> list[int]:
        """The length of each row along the axis."""
        if isinstance(rows, list):
            return [row.shape[self._dim(name, row[None], axis) - 1] for row in rows]
        return [rows.shape[self._dim(name, rows, axis)]] * len(rows)

    def _span_of_row(self, stacked: torch.Tensor) -> torch.Tensor:
        """For each row: where its real part starts, that part's length, and the whole length."""
        length = stacked.shape[self._dim(self.fields[0], stacked, self.axis)]
        lengths = torch.full((len(stacked),), length, device=stacked.device)
        return torch.stack([torch.zeros_like(lengths), lengths, lengths], 1)

    def _span_of_mask(self, mask: torch.Tensor) -> torch.Tensor:
        if mask.shape[1:-1].numel() != 1:
            raise self._error(
                f"a mask has one value for each place along the axis, but its rows have shape {tuple(mask.shape[1:])}. "
                "List it in fields, and set mask=False."
            )
        real = mask.flatten(1) != 0
        real_starts = (real.cumsum(1) == 0).sum(1)
        real_lengths = real.sum(1)
        lengths = torch.full_like(real_lengths, real.shape[1])
        return torch.stack([real_starts, real_lengths, lengths], 1)

    def _crop(self, name: str, rows: Rows, axis: int, starts: torch.Tensor) -> Rows:
        if isinstance(rows, list):
            return self._crop_list(name, rows, axis, starts)
        dim = self._dim(name, rows, axis)
        values = movable(self._lengthened(rows, dim))
        # A view of every possible window, indexed by the row and the window's start.
        windows = values.movedim(dim, 1).unfold(1, self.length, 1).movedim(-1, dim + 1)
        picked = windows[torch.arange(len(rows), device=rows.device), starts.to(rows.device)]
        return viewed_as(picked.contiguous(), rows.dtype)

    def _crop_list(self, name: str, rows: list[torch.Tensor], axis: int, starts: torch.Tensor) -> Rows:
        pairs = zip(rows, starts.tolist(), strict=True)
        cropped = [self._lengthened(row, axis).narrow(axis, start, self.length) for row, start in pairs]
        if not self.stack:
            return cropped
        for row in cropped:
            if row.shape != cropped[0].shape:
                raise self._error(
                    f"cropped rows of field {name!r} have shapes {tuple(cropped[0].shape)} and {tuple(row.shape)}. "
                    "Set stack=False to keep a list."
                )
        return viewed_as(torch.stack([movable(row) for row in cropped]), rows[0].dtype)

    def _lengthened(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """A batch that was padded to its longest row may by chance be shorter than the window."""
        shape = list(tensor.shape)
        shape[dim] = self.length - shape[dim]
        if shape[dim] <= 0:
            return tensor
        values = movable(tensor)
        return viewed_as(torch.cat([values, values.new_zeros(shape)], dim), tensor.dtype)
