"""Warn of values that are assigned to a DataModule's settings, where they have no effect."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning_latents.config import as_sources
from lightning_latents.loading.assignments import is_same, warn_of_assignment
from lightning_latents.loading.distributed.ranks import find_rank
from lightning_latents.loading.options import FUNCTION_OPTIONS, Options
from lightning_latents.trainer.splits import SPLITS

_RANKS = ("rank", "world_size")


class AssignmentWatch:
    """Compares a DataModule's attributes and `hparams` with the settings that it uses. It warns once of each value."""

    def __init__(self, options: Options, other_settings: Mapping[str, object]) -> None:
        self._options = options
        self._in_use = {**vars(options), **other_settings}
        self._checked: dict[str, object] = {}  # what was last seen in each attribute, and in each "hparams.name"

    def check_attribute(self, data: Any, name: str, value: object) -> None:
        if name not in self._in_use or not self._is_new(name, value):
            return
        if not self._is_in_use(name, value):
            way_out = f"Pass {name}= to LatentDataModule.__init__. Only batch_size may be assigned later."
            warn_of_assignment(f"{type(data).__name__}.{name}", value, self._in_use[name], way_out)

    def check_all(self, data: Any) -> None:
        """Also find what was assigned unseen: to `hparams`, or by a subclass before `super().__init__`."""
        for name, value in list(vars(data).items()):
            self.check_attribute(data, name, value)
        for name, value in data.hparams.items():
            # Lightning keeps deep copies of the first values, and a copy of a function object is not equal to it.
            if (name in self._in_use or name == "batch_size") and name not in FUNCTION_OPTIONS:
                self._check_hyperparameter(data, name, value)

    def _check_hyperparameter(self, data: Any, name: str, value: object) -> None:
        if not self._is_new(f"hparams.{name}", value):
            return
        if name == "batch_size":
            in_use = data.batch_size
            is_in_use = is_same(value, in_use)
            way_out = "Assign to batch_size itself."
        else:
            in_use = self._in_use[name]
            is_in_use = self._is_in_use(name, value)
            way_out = f"Pass {name}= to LatentDataModule.__init__."
        if is_in_use:
            return
        # A subclass may mean something else by the name, so only a change counts.
        initial = data.hparams_initial
        if name not in initial or not is_same(value, initial[name]):
            warn_of_assignment(f"{type(data).__name__}.hparams.{name}", value, in_use, way_out)

    def _is_new(self, target: str, value: object) -> bool:
        is_known = target in self._checked and is_same(value, self._checked[target])
        self._checked[target] = value
        return not is_known

    def _is_in_use(self, name: str, value: object) -> bool:
        if name in vars(self._options):
            return is_same(value, self._in_use[name], partial(self._options.normalized, name))
        if name in _RANKS and self._in_use[name] is None:  # subclasses often note the process group's values
            return value is None or is_same(value, find_rank()[_RANKS.index(name)])
        if name in SPLITS:
            return is_same(value, self._in_use[name], as_sources)
        return is_same(value, self._in_use[name])
