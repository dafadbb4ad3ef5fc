"""`SamplePosterior`: a fresh latent from a stored mean and spread."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch

from lightning_latents.config import Pack
from lightning_latents.config.values import flag, one_of, whole
from lightning_latents.transforms.base import Batch, Transform, apply, float_dtypes
from lightning_latents.transforms.noise import keyed_randn

# The bounds that the common VAEs put on their own output.
_LOGVAR_RANGE = (-30.0, 20.0)
_POSITION_STRIDE = 0x2545F4914F6CDD1D  # any large odd number


class SamplePosterior(Transform):
    """Replace a field with `mean + std * noise`. Evaluation gets the mean.

    Args:
        field: The mean and then the spread, as two halves of an axis; or the mean alone, with `spread_field`.
        spread: What is stored beside the mean, since no file says. A "logvar" is clamped to [-30, 20].
        spread_field: The field that holds the spread, if it is stored apart. It leaves the batch.
        axis: The axis of a row that holds the two halves.
        sample_in_eval: Sample in evaluation too. A row then gets the same sample every time.
        stream: The name that the draw is keyed on; by default the field's.
    """

    def __init__(
        self,
        field: str | int,
        *,
        spread: Literal["std", "logvar"],
        spread_field: str | int | None = None,
        axis: int = 0,
        sample_in_eval: bool = False,
        stream: str | None = None,
    ) -> None:
        self.field = self._name(field)
        self.spread = one_of("spread", spread, ["std", "logvar"])
        self.spread_field = None if spread_field is None else self._name(spread_field)
        self.axis = whole("axis", axis, None)
        self.sample_in_eval = flag("sample_in_eval", sample_in_eval)
        self.stream = self.field if stream is None else str(stream)
        if self.spread_field == self.field:
            raise self._error(
                f"spread_field is the field itself, {field!r}. Leave it out to use two halves of an axis."
            )

    def __call__(
        self, batch: Batch, *, training: bool = True, _packs: Mapping[str, Pack] | None = None
    ) -> dict[str, Any]:
        pack = self._pack(batch, _packs or {})
        stored = self._rows(batch, self.field)
        if self.spread_field is None:
            means = apply(lambda stacked: self._halves(stacked)[0], stored)
            spreads = apply(lambda stacked: self._halves(stacked)[1], stored)
        else:
            means = stored
            spreads = self._rows(batch, self.spread_field)
        if not training and not self.sample_in_eval:
            latents = apply(self._mean_alone, means)
        elif pack:
            latents = apply(partial(self._sample_packs, batch, pack), means, spreads)
        else:
            seeds = self._seeds(batch, self.field, self.spread_field or self.field)
            latents = apply(self._sample, means, spreads, seeds)
        others = {name: values for name, values in batch.items() if name != self.spread_field}
        return others | {self.field: latents}

    def _pack(self, batch: Batch, packs: Mapping[str, Pack]) -> Pack | None:
        """How the loader has packed the field, if it has."""
        pack = packs.get(self.field)
        if self.spread_field is not None and pack != packs.get(self.spread_field):
            raise self._error(f"only one of {self.field!r} and {self.spread_field!r} is packed. Give both to Pack.")
        if pack and self.spread_field is None:
            stacked = self._get(batch, self.field)
            if self._dim(self.field, stacked, self.axis) == self._dim(self.field, stacked, pack.axis):
                raise self._error(
                    f"field {self.field!r} is packed along axis {pack.axis}, which therefore cannot hold the mean and "
                    f"the {self.spread}. Set axis to that of the channels."
                )
        return pack

    def _sample_packs(self, batch: Batch, pack: Pack, mean: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        """Each token draws from its row's seed and its place in that row, so its companions change nothing."""
        row_seeds = self._seeds(batch)[self._get(batch, "segment_ids") - 1]
        seeds = row_seeds + self._get(batch, "position_ids") * _POSITION_STRIDE
        dim = self._dim(self.field, mean, pack.axis)
        tokens = self._sample(mean.movedim(dim, 1).flatten(0, 1), spread.movedim(dim, 1).flatten(0, 1), seeds.flatten())
        return tokens.reshape(*seeds.shape, *tokens.shape[1:]).movedim(1, dim).contiguous()

    def _halves(self, stacked: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        dim = self._dim(self.field, stacked, self.axis)
        half, odd = divmod(stacked.shape[dim], 2)
        if odd:
            raise self._error(
                f"rows of field {self.field!r} have shape {tuple(stacked.shape[1:])}, and axis {self.axis} does not "
                f"split into a mean and a {self.spread}. Set axis to that of the channels, or give spread_field."
            )
        return stacked.narrow(dim, 0, half), stacked.narrow(dim, half, half)

    def _dtypes(self, stacked: torch.Tensor) -> tuple[torch.dtype, torch.dtype]:
        if not stacked.is_floating_point():
            raise self._error(f"field {self.field!r} holds {stacked.dtype}. Dequantise it first, with Normalize.")
        return float_dtypes(stacked.dtype)

    def _mean_alone(self, mean: torch.Tensor) -> torch.Tensor:
        _, result = self._dtypes(mean)
        return mean.to(result).contiguous()

    def _sample(self, mean: torch.Tensor, spread: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
        working, result = self._dtypes(mean)
        if spread.shape != mean.shape or not spread.is_floating_point():
            raise self._error(
                f"field {self.spread_field!r} must hold floats shaped like {self.field!r}, {tuple(mean.shape[1:])}, "
                f"not {spread.dtype} {tuple(spread.shape[1:])}."
            )
        std = spread.to(working)
        if self.spread == "logvar":
            std = std.clamp(*_LOGVAR_RANGE).mul_(0.5).exp_()
        elif std.is_cpu and std.numel() and std.min() < 0:  # on a device, looking would stall its queue
            raise self._error(
                f"the std of field {self.field!r} goes down to {std.min().item():.3g}, and a std is never negative. "
                'If a log-variance is stored, set spread="logvar".'
            )
        noise = keyed_randn(seeds.to(mean.device), mean.shape, stream=f"SamplePosterior/{self.stream}", dtype=working)
        return noise.mul_(std).add_(mean.to(working)).to(result)
