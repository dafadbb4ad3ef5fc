"""The last stage of the pipeline, in the caller's thread: the device, and the user's code that runs there."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import LatentsError, suggest, warn
from lightning_latents.loading.log import logger
from lightning_latents.loading.options import Options
from lightning_latents.loading.user_code.callables import BatchFunctions, seed_all_generators
from lightning_latents.loading.user_code.finisher import Finished
from lightning_latents.loading.user_code.items import skipper
from lightning_latents.loading.user_code.rows import Skip

OnSkips = Callable[[Sequence[Skip]], None]


class Delivery:
    """Hands out the batches of one run of the pipeline, and counts the rows that were skipped in it."""

    def __init__(
        self,
        lanes: Lanes,
        options: Options,
        training: bool,
        device: torch.device | None,
        epoch_items: int,
        on_skips: OnSkips | None = None,
    ) -> None:
        self._on_skips = on_skips
        self.pins = options.pin_memory and torch.cuda.is_available()
        self._options = options
        self._training = training
        self._device = device
        self._epoch_rows = round(epoch_items * lanes.rows_per_item)
        self._device_transforms = BatchFunctions(options.device_transforms, training, lanes.outputs)
        self._skipped = 0
        self._skipper = skipper(lanes)
        if device is not None:
            for function in options.device_transforms:
                if isinstance(function, torch.nn.Module):
                    with torch.inference_mode(False):  # or training could not use the buffers that evaluation moved
                        function.to(device)

    def __call__(self, finished: Finished) -> Any:
        options = self._options
        batch = finished.batch
        seeds = finished.seeds
        if finished.skipped:
            handle = self._on_skips or self._count_skips
            handle(finished.skipped)
        if self.pins:
            batch = _map_tensors(batch, _pin)
        if self._device is not None:
            batch, seeds = _map_tensors((batch, seeds), self._to_device)
        if options.reseed:
            seed_all_generators(finished.key)
        if options.device_transforms:
            batch = self._device_transforms(batch, seeds)
        if seeds is not None and not options.metadata and isinstance(batch, dict):
            batch.pop("_seed", None)
        if finished.valid is not None:
            self._keep_valid(batch, finished.valid)
        if finished.loss_weight is not None:
            self._add_loss_weight(batch, finished.loss_weight)
        if options.as_tuple is not None:
            batch = _as_tuple(batch, options.as_tuple)
        return batch

    def report_skips(self) -> None:
        if self._skipped:
            logger.warning(
                "%s skipped %d of about %d rows on this rank.", self._skipper, self._skipped, self._epoch_rows
            )

    def _keep_valid(self, batch: Any, valid: torch.Tensor) -> None:
        if not isinstance(batch, MutableMapping):
            raise LatentsError(
                f"pad_eval marks the rows that fill a batch in `_valid`, but the transforms or collate_fn gave a "
                f"{type(batch).__name__}. Let them give a dict. For a tuple, use as_tuple with '_valid' in it."
            )
        if "_valid" not in batch:
            batch["_valid"] = valid if self._device is None else self._to_device(valid)

    def _add_loss_weight(self, batch: Any, weight: float) -> None:
        if not isinstance(batch, MutableMapping):
            raise LatentsError(
                f"loss_weight gives its number in `_loss_weight`, but the dataset, the transforms or collate_fn gave a "
                f"{type(batch).__name__}. Let them give a dict. For a tuple, use as_tuple with '_loss_weight' in it."
            )
        batch["_loss_weight"] = torch.full((), weight, dtype=torch.float32, device=self._device or "cpu")

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, non_blocking=self.pins)

    def _count_skips(self, skipped: Sequence[Skip]) -> None:
        max_skipped = self._options.max_skipped
        if not max_skipped:
            raise LatentsError(
                f"{self._skipper} skipped {skipped[0]}, but no row may be skipped with max_skipped=0. "
                "Leave such rows out with where= or exclude=."
            )
        if not self._skipped:
            is_replaced = self._training and self._options.pack is None
            consequence = "Another row takes its place." if is_replaced else "It is left out."
            warn(f"{self._skipper} skipped {skipped[0]}. {consequence}")
        self._skipped += len(skipped)
        if self._skipped > max_skipped * self._epoch_rows:
            raise LatentsError(
                f"{self._skipper} has skipped {self._skipped} of the epoch's {self._epoch_rows} rows on this rank, "
                f"more than max_skipped={max_skipped} allows. The last was {skipped[-1]}. "
                "Leave such rows out with where= or exclude=, or raise max_skipped."
            )


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


def _map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply a function to the tensors in mappings, lists and tuples.

    Lightning's `apply_to_collection` would visit each caption of a batch, and rebuild `bytes` one byte at a time.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {key: _map_tensors(item, function) for key, item in value.items()}
    if type(value) is list and value and isinstance(value[0], str | bytes):
        return value
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, function) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(_map_tensors(item, function) for item in value)
    if isinstance(value, dict | UserDict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = _map_tensors(item, function)
        return mapped
    return value


def _as_tuple(batch: Any, names: Sequence[Any]) -> tuple[Any, ...]:
    if not isinstance(batch, Mapping):
        raise LatentsError(f"as_tuple needs a dict, but the transforms or collate_fn gave a {type(batch).__name__}.")
    for name in names:
        if name not in batch:
            raise LatentsError(f"as_tuple names {name!r}, which the batch lacks. {suggest(name, map(str, batch))}")
    return tuple(batch[name] for name in names)
