"""What the transforms share: finding fields in a batch, and treating a list of rows like a stacked tensor."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from lightning_latents.config import Pack
from lightning_latents.config.values import as_list, shortened
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.transforms.noise import check_seeds

Batch = Mapping[str, Any]
Rows = torch.Tensor | list[torch.Tensor]

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Transform:
    """The base of our transforms: checked access to a batch's fields, and errors that name the transform.

    A subclass keeps its arguments as attributes of the same names, from which its `repr` is made.
    """

    def __repr__(self) -> str:
        """The call that would make it, with only the arguments that differ from their defaults."""
        first, *others = inspect.signature(type(self)).parameters.values()
        names = as_list(getattr(self, first.name))
        arguments = [repr(names[0] if len(names) == 1 else names)]
        for parameter in others:
            text = shortened(getattr(self, parameter.name))
            default = names[0] if parameter.name == "stream" else parameter.default
            if text != repr(default):
                arguments.append(f"{parameter.name}={text}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _error(self, message: str) -> LatentsError:
        return LatentsError(f"{type(self).__name__}: {message}")

    def _name(self, name: object) -> str:
        if isinstance(name, bool) or not isinstance(name, str | int):
            raise self._error(f"a field is named by a string, not {name!r}.")
        return str(name)

    def _names(self, names: Any) -> tuple[str, ...]:
        found = tuple(map(self._name, as_list(names)))
        if not found or len(set(found)) < len(found):
            raise self._error(f"fields must name at least one field, and each once, not {names!r}.")
        return found

    def _get(self, batch: Batch, name: str) -> Any:
        if not isinstance(batch, Mapping):
            raise self._error(f"the batch must be a dict, not a {type(batch).__name__}. For tuples, use as_tuple.")
        if name not in batch:
            raise self._error(f"the batch has no field {name!r}. {suggest(name, map(str, batch))}")
        return batch[name]

    def _rows(self, batch: Batch, name: str) -> Rows:
        return self._tensors(name, self._get(batch, name))

    def _tensors(self, name: str, values: Any) -> Rows:
        if isinstance(values, torch.Tensor) and values.dim():
            return values
        if isinstance(values, list) and all(isinstance(row, torch.Tensor) for row in values):
            return values
        found = f"list of {type(values[0]).__name__}" if isinstance(values, list) else type(values).__name__
        raise self._error(f"field {name!r} must be a tensor with the rows first, or a list of tensors, not a {found}.")

    def _seeds(self, batch: Batch, *names: str) -> torch.Tensor:
        """The batch's seeds, which must be as many as the rows of the named fields."""
        if "_seed" not in batch:
            raise self._error(
                "the batch has no '_seed'. Give the transform in batch_transforms or device_transforms, or set "
                "metadata=True to call it yourself."
            )
        seeds = check_seeds(batch["_seed"])
        for name in names:
            if len(batch[name]) != len(seeds):
                raise self._error(
                    f"field {name!r} has {len(batch[name])} rows, but the batch has {len(seeds)} seeds. "
                    "Whatever adds or removes rows must do the same to '_seed'."
                )
        return seeds

    def _refuse_packed(self, names: Iterable[str], packs: Mapping[str, Pack] | None, way_out: str) -> None:
        """The loader tells in `packs` which fields it has packed."""
        for name in names:
            if name in (packs or {}):
                raise self._error(f"field {name!r} is packed, so its rows no longer lie apart. {way_out}")

    def _dim(self, name: str, stacked: torch.Tensor, axis: int) -> int:
        """The dimension of `stacked` that is a row's `axis`."""
        rank = stacked.dim() - 1
        if not -rank <= axis < rank:
            raise self._error(
                f"rows of field {name!r} have shape {tuple(stacked.shape[1:])}, with no axis {axis}. "
                "Axes are counted without the batch's."
            )
        return axis % rank + 1


def apply(function: Callable[..., torch.Tensor], *columns: Any) -> Rows:
    """Call `function` on stacked columns. If one is a list, each row is a batch of its own, and a list comes back."""
    if not any(isinstance(column, list) for column in columns):
        return function(*columns)
    results = []
    for row in zip(*columns, strict=True):
        batch_of_one = [value[None] for value in row]
        results.append(function(*batch_of_one)[0])
    return results


def float_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """The dtype to compute in, and that of the result. Integers and float8 could not hold one."""
    working = dtype if dtype == torch.float64 or dtype.is_complex else torch.float32
    result = dtype if dtype in (torch.float16, torch.bfloat16) else working
    return working, result


def movable(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits in a dtype that torch can index and select, which float8 and wide uints are not everywhere."""
    is_limited = str(tensor.dtype).startswith(("torch.float8", "torch.uint")) and tensor.dtype != torch.uint8
    return tensor.view(_SIGNED[tensor.element_size()]) if is_limited else tensor


def viewed_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Undo `movable`. A view as a tensor's own dtype would cut its gradient."""
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


class Constant:
    """A tensor that is copied once to each device and dtype that asks for it."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values
        self._copies: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}

    def __reduce__(self) -> tuple[type, Sequence[torch.Tensor]]:
        return Constant, (self.values,)

    def to(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        if (device, dtype) not in self._copies:
            # Validation often asks first, and a copy made in its inference mode could never join a backward pass.
            with torch.inference_mode(False):
                self._copies[device, dtype] = self.values.to(dtype).to(device, copy=True)
        return self._copies[device, dtype]
