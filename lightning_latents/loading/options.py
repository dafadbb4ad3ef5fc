"""The loading arguments that `LatentLoader` and `LatentDataModule` share, checked once."""

import math
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from lightning_latents.config import as_shuffle
from lightning_latents.config.values import flag, is_list, number, one_of, settle, whole
from lightning_latents.dataset.fields.schema import METADATA_FIELDS
from lightning_latents.errors import LatentsError
from lightning_latents.order.recipe import Settings
from lightning_latents.order.saving.resume import OnDataChange

Function = Callable[..., Any]

_ONE_FUNCTION = ("transform", "eval_transform", "collate_fn", "worker_init_fn")
_MANY_FUNCTIONS = ("batch_transforms", "device_transforms")
FUNCTION_OPTIONS = _ONE_FUNCTION + _MANY_FUNCTIONS

_BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Options:
    """The loading arguments. `LatentDataModule` documents them, and the two public signatures hold their defaults."""

    shuffle: Any
    seed: int
    drop_last: bool
    epoch_size: int | None
    bucket_by: str | None
    transform: Function | None
    eval_transform: Function | None
    collate_fn: Function | None
    batch_transforms: Sequence[Function]
    device_transforms: Sequence[Function]
    as_tuple: Sequence[str | int] | None
    max_skipped: float
    pad_eval: bool
    num_workers: int
    pin_memory: bool
    prefetch_factor: int | None
    persistent_workers: bool
    multiprocessing_context: Any
    worker_init_fn: Function | None
    timeout: float
    metadata: bool
    reseed: bool
    on_data_change: OnDataChange

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """Pick the loading arguments out of all those of a constructor."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        for name in ("drop_last", "pad_eval", "pin_memory", "persistent_workers", "metadata", "reseed"):
            settle(self, **{name: flag(name, getattr(self, name))})
        for name in ("epoch_size", "prefetch_factor"):
            if getattr(self, name) is not None:
                settle(self, **{name: whole(name, getattr(self, name))})
        for name in _ONE_FUNCTION:
            if getattr(self, name) is not None:
                _check_callable(name, getattr(self, name))
        for name in _MANY_FUNCTIONS:
            settle(self, **{name: _as_functions(name, getattr(self, name))})
        if self.as_tuple is not None:
            if not is_list(self.as_tuple) or not self.as_tuple:
                raise LatentsError(f"as_tuple must be a list of field names, not {self.as_tuple!r}.")
            settle(self, as_tuple=tuple(map(str, self.as_tuple)))
        if isinstance(self.multiprocessing_context, str):
            one_of("multiprocessing_context", self.multiprocessing_context, multiprocessing.get_all_start_methods())
        one_of("on_data_change", self.on_data_change, ["error", "continue", "restart"])
        settle(
            self,
            shuffle=as_shuffle(self.shuffle),
            seed=whole("seed", self.seed, None),
            bucket_by=None if self.bucket_by is None else str(self.bucket_by),
            max_skipped=number("max_skipped", self.max_skipped, zero=True, at_most=1),
            num_workers=whole("num_workers", self.num_workers, 0),
            timeout=number("timeout", self.timeout, zero=True),
        )

    @property
    def settings(self) -> Settings:
        return Settings(self.seed, self.shuffle, self.epoch_size, self.bucket_by)

    @property
    def batches_ahead(self) -> int:
        """How many batches each worker, or the copier thread, reads ahead."""
        return self.prefetch_factor or _BATCHES_AHEAD

    def pads(self, training: bool) -> bool:
        """Whether batches are filled to their full size."""
        return self.pad_eval and not training

    def added_fields(self, training: bool) -> Sequence[str]:
        """The metadata that batches hold. Rows that only fill a batch must never pass for real ones."""
        if self.metadata:
            return METADATA_FIELDS
        return ("_valid",) if self.pads(training) else ()

    def row_transform(self, training: bool) -> Function | None:
        return self.transform if training else self.eval_transform

    def normalized(self, name: str, value: Any) -> object:
        """What an option would be if it had been given this value: "block" becomes a `BlockShuffle`, for example."""
        return getattr(replace(self, **{name: value}), name)


@dataclass(frozen=True)
class Batching:
    """Rows per rank and batch, or rows per step."""

    batch_size: int | None
    global_batch_size: int | None

    def __post_init__(self) -> None:
        if (self.batch_size is None) == (self.global_batch_size is None):
            raise LatentsError(
                "Give either batch_size (rows per rank and batch) or global_batch_size (rows per step), not "
                f"{'neither' if self.batch_size is None else 'both'}."
            )
        name = "global_batch_size" if self.batch_size is None else "batch_size"
        settle(self, **{name: whole(name, getattr(self, name))})

    def __str__(self) -> str:
        if self.batch_size is None:
            return f"global_batch_size={self.global_batch_size}"
        return f"batch_size={self.batch_size}"

    def rows_per_batch(self, world_size: int, accumulate: int, *, exact: bool) -> int:
        """Unless it must be `exact`, a global size that does not divide is rounded up."""
        batch_size = self.batch_size
        if batch_size is None:
            assert self.global_batch_size is not None
            batches_in_step = world_size * accumulate
            batch_size = math.ceil(self.global_batch_size / batches_in_step)
            if exact and self.global_batch_size % batches_in_step:
                raise LatentsError(
                    f"global_batch_size={self.global_batch_size} does not divide among {world_size} ranks x "
                    f"{accumulate} accumulated batches. Use a multiple of {batches_in_step}, or another layout."
                )
        return batch_size


def _as_functions(name: str, given: Any) -> tuple[Function, ...]:
    if given is None:
        return ()
    functions = tuple(given) if is_list(given) else (given,)
    for function in functions:
        _check_callable(name, function)
    return functions


def _check_callable(name: str, value: object) -> None:
    if isinstance(value, type) and name != "collate_fn":  # a batch class is a common collate_fn
        raise LatentsError(f"{name} is the class {value.__name__}. Give an instance of it.")
    if not callable(value):
        raise LatentsError(f"{name} must be callable, not {value!r}.")
