"""The loading arguments that `LatentLoader` and `LatentDataModule` share, checked once."""

import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from lightning_latents.config import Buckets, Pack, as_shuffle
from lightning_latents.config.fields import field_name
from lightning_latents.config.schedule import by_step
from lightning_latents.config.uneven import as_bucket_by, as_pack
from lightning_latents.config.values import flag, is_list, number, one_of, settle, whole
from lightning_latents.dataset.fields.schema import METADATA_FIELDS
from lightning_latents.dataset.lanes.arrangement import Arrangement
from lightning_latents.errors import LatentsError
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
    bucket_by: Buckets | str | None
    pack: Pack | None
    loss_weight: str | None
    skip_steps: Mapping[int, int] | None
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
            bucket_by=as_bucket_by(self.bucket_by),
            pack=as_pack(self.pack),
            loss_weight=None if self.loss_weight is None else field_name(self.loss_weight),
            skip_steps=None if self.skip_steps is None else by_step("skip_steps", self.skip_steps, whole),
            max_skipped=number("max_skipped", self.max_skipped, zero=True, at_most=1),
            num_workers=whole("num_workers", self.num_workers, 0),
            timeout=number("timeout", self.timeout, zero=True),
        )

    def arrangement(self, training: bool) -> Arrangement:
        return Arrangement(
            training=training,
            seed=self.seed,
            shuffle=self.shuffle,
            epoch_size=self.epoch_size,
            bucket_by=self.bucket_by,
            pack=self.pack,
            loss_weight=self.loss_weight,
            skip_steps=self.skip_steps or {},
        )

    @property
    def batches_ahead(self) -> int:
        """How many batches each worker reads ahead."""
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
