"""The last touches to a batch, in the caller's thread."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_latents.dataset.fields.schema import Output
from lightning_latents.errors import LatentsError, suggest, warn
from lightning_latents.loading.callables import BatchFunctions, seed_all_generators
from lightning_latents.loading.collate import map_tensors
from lightning_latents.loading.finishing import Finished
from lightning_latents.loading.log import logger
from lightning_latents.loading.options import Options


class Delivery:
    """Serves one trip through a plan of about `rows` rows."""

    def __init__(
        self, options: Options, training: bool, device: torch.device | None, rows: int, outputs: Mapping[str, Output]
    ) -> None:
        self._options, self._device, self._rows = options, device, rows
        self.pins = options.pin_memory and torch.cuda.is_available()
        self._device_transforms = BatchFunctions(options.device_transforms, training, outputs)
        self._consequence = "Another row takes its place." if training else "It is left out."
        self._skipped = 0
        if device is not None:
            for module in options.device_transforms:
                if isinstance(module, torch.nn.Module):
                    module.to(device)

    def __call__(self, finished: Finished) -> Any:
        options, batch, seeds = self._options, finished.batch, finished.seeds
        if finished.skipped:
            self._note_skips(finished)
        if self.pins:
            batch = map_tensors(batch, lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)
        if self._device is not None:
            batch, seeds = map_tensors((batch, seeds), lambda tensor: tensor.to(self._device, non_blocking=self.pins))
        if options.reseed:
            seed_all_generators(finished.key)
        if options.device_transforms:
            batch = self._device_transforms(batch, seeds)
        if seeds is not None and not options.metadata and isinstance(batch, dict):
            batch.pop("_seed", None)
        return batch if options.as_tuple is None else _as_tuple(batch, options.as_tuple)

    def report(self) -> None:
        if self._skipped:
            logger.warning("The transform skipped %d of about %d rows on this rank.", self._skipped, self._rows)

    def _note_skips(self, finished: Finished) -> None:
        if not self._options.max_skipped:
            raise LatentsError(
                f"The transform skipped {finished.skipped[0]}, but no row may be skipped with max_skipped=0 or under "
                "PrecomputeLatents. Leave such rows out with where= or exclude=."
            )
        if not self._skipped:
            warn(f"The transform skipped {finished.skipped[0]}. {self._consequence}")
        self._skipped += len(finished.skipped)
        if self._skipped > self._options.max_skipped * self._rows:
            raise LatentsError(
                f"The transform has skipped {self._skipped} of the epoch's {self._rows} rows on this rank, more than "
                f"max_skipped={self._options.max_skipped} allows. The last was {finished.skipped[-1]}. "
                "Leave such rows out with where= or exclude=, or raise max_skipped."
            )


def _as_tuple(batch: Any, names: Any) -> tuple[Any, ...]:
    if not isinstance(batch, Mapping):
        raise LatentsError(f"as_tuple needs a dict, but the transforms or collate_fn gave a {type(batch).__name__}.")
    for name in names:
        if name not in batch:
            raise LatentsError(f"as_tuple names {name!r}, which the batch lacks. {suggest(name, map(str, batch))}")
    return tuple(batch[name] for name in names)
