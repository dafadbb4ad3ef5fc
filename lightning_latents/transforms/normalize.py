"""`Normalize`: one affine map, which also scales and dequantises."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from lightning_latents.config.values import number, plain, whole
from lightning_latents.transforms.base import Batch, Constant, Transform, apply, float_dtypes

R = TypeVar("R", torch.Tensor, list[torch.Tensor])


class Normalize(Transform):
    """Replace a field with `(x - mean) / std * scale`, in training and evaluation. Integers and float8 become float32.

    Args:
        field: The field to change.
        mean: A number, or one for each channel.
        std: A number above zero, or one for each channel.
        scale: A last factor, such as a VAE's 0.18215.
        axis: The axis of a row that holds the channels.
    """

    def __init__(
        self,
        field: str | int,
        *,
        mean: float | Sequence[float] | torch.Tensor = 0.0,
        std: float | Sequence[float] | torch.Tensor = 1.0,
        scale: float = 1.0,
        axis: int = 0,
    ) -> None:
        self.field = self._name(field)
        self.scale = number("scale", scale)
        self.axis = whole("axis", axis, None)
        means = self._numbers("mean", mean)
        stds = self._numbers("std", std)
        for channel, value in enumerate(stds.reshape(-1).tolist()):
            if value <= 0:
                where = f" for channel {channel}. Use 1 for a channel that never varies" if stds.dim() else ""
                raise self._error(f"std must be above 0, but is {value}{where}.")
        if means.dim() and stds.dim() and len(means) != len(stds):
            raise self._error(f"mean has {len(means)} values, but std has {len(stds)}. Give one for each channel.")
        self.mean = means.tolist()
        self.std = stds.tolist()
        shape = means.shape or stds.shape
        self._terms = Constant(torch.stack([means.expand(shape), stds.expand(shape) / self.scale]))

    def __call__(self, batch: Batch, *, training: bool = True) -> dict[str, Any]:
        rows = self._rows(batch, self.field)
        return {**batch, self.field: apply(lambda stacked: self._map(stacked, inverse=False), rows)}

    def inverse(self, values: R) -> R:
        """Take a batch of the field's values, such as a model's samples, back to the stored scale. Gradients flow."""
        rows = self._tensors(self.field, values)
        return cast(R, apply(lambda stacked: self._map(stacked, inverse=True), rows))

    def _map(self, stacked: torch.Tensor, inverse: bool) -> torch.Tensor:
        working, result = float_dtypes(stacked.dtype)
        terms = self._terms.to(stacked.device, working)
        if terms.dim() > 1:
            dim = self._dim(self.field, stacked, self.axis)
            if stacked.shape[dim] != terms.shape[1]:
                raise self._error(
                    f"mean and std are for {terms.shape[1]} channels, but rows of field {self.field!r} have shape "
                    f"{tuple(stacked.shape[1:])}, with {stacked.shape[dim]} on axis {self.axis}. Set axis to that of "
                    "the channels, and put any SamplePosterior first."
                )
            terms = terms.view(2, -1, *[1] * (stacked.dim() - dim - 1))
        mean, divisor = terms
        values = stacked.to(working, copy=True)
        if inverse:
            values.mul_(divisor).add_(mean)
        else:
            values.sub_(mean).div_(divisor)
        return values.to(result)

    def _numbers(self, name: str, given: Any) -> torch.Tensor:
        problem = self._error(f"{name} must be a finite number, or a list with one for each channel, not {given!r}.")
        try:
            values = torch.as_tensor(plain(given), dtype=torch.float64, device="cpu").detach().squeeze()
        except (TypeError, ValueError, RuntimeError) as error:
            raise problem from error
        if values.dim() > 1 or not values.numel() or not values.isfinite().all():
            raise problem
        return values
