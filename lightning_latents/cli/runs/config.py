"""What decides a run's order in its config. Nothing that the config names is imported or called unasked."""

import argparse
import copy
from dataclasses import fields, replace

from lightning_latents.cli.config_file import read_config
from lightning_latents.cli.output import held_warnings
from lightning_latents.cli.runs.ranks import count_ranks
from lightning_latents.cli.runs.user_code import build_datasets
from lightning_latents.config import Buckets, Sources, as_sources
from lightning_latents.config.schedule import by_step
from lightning_latents.config.values import number, whole
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.dataset.lanes.arrangement import Arrangement
from lightning_latents.errors import LatentsError
from lightning_latents.lazy import cached_property
from lightning_latents.loading.feeds.batching import Batching
from lightning_latents.loading.feeds.place import Placement
from lightning_latents.loading.loader import default_options
from lightning_latents.order.recipe import Layout
from lightning_latents.order.saving.state import State
from lightning_latents.order.steering.replay import Limit
from lightning_latents.trainer.splits import Splits

# The other options, such as transforms, are not needed to find a step's rows.
_ORDER_OPTIONS = {"drop_last", "on_data_change", *(field.name for field in fields(Arrangement))}

ENDLESS = 2**40  # steps. No run has so many, and their items still fit int64


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a LightningCLI config, or a YAML file with LatentDataModule's arguments")
    add("--world-size", type=int, help="data-parallel ranks; by default trainer.devices x trainer.num_nodes")
    add("--accumulate", type=int, help="batches per step; by default trainer.accumulate_grad_batches")
    add("--allow-import", action="store_true", help="build the datasets and functions that the config names")
    add("--json", action="store_true", help="print JSON")


class RunConfig:
    """A config's training data, and how its Trainer would go through it."""

    def __init__(self, path: str, allow_import: bool) -> None:
        config = read_config(path)
        if "train" not in config.data:
            raise LatentsError(f"{path} names no training data. It needs `data.train`, or `train`.")
        self.data = config.data
        self.trainer = config.trainer
        self.options = default_options(**{name: self.data[name] for name in _ORDER_OPTIONS & self.data.keys()})
        self._sources = as_sources(build_datasets(self.data["train"], allow_import))
        self._open(self._sources)

    def _open(self, sources: Sources) -> None:
        data = self.data
        splits = Splits({"train": sources}, data.get("val_fraction"), data.get("split_seed", 0), data.get("split_by"))
        (self.dataset,) = splits.open("train")
        self.lanes = Lanes(self.dataset, self.options.arrangement(training=True))

    @cached_property
    def unfiltered(self) -> "RunConfig | None":
        """The same without `rows`, `exclude` and `where`, if it has any and opens so. A run may have begun that way."""
        if all(source.rows is None and source.exclude is None and source.where is None for source in self._sources):
            return None
        config = copy.copy(self)
        try:
            with held_warnings():  # they would be about a config that the user has not given
                config._open([replace(source, rows=None, exclude=None, where=None) for source in self._sources])
        except LatentsError:
            return None
        return config

    def lanes_for(self, saved: State) -> Lanes:
        """The lanes that a resume from this state would have."""
        return self.lanes.resumed(self.dataset, saved)

    def layout(self, world_size: int | None, accumulate: int | None, batch_size: int | None = None) -> Layout:
        placement = self.placement(world_size, accumulate, batch_size)
        return placement.layout(self.options.drop_last, must_divide=not isinstance(self.options.bucket_by, Buckets))

    def placement(self, world_size: int | None, accumulate: int | None, batch_size: int | None = None) -> Placement:
        """That of rank 0. What is None is taken from the config."""
        if world_size is None:
            world_size = self.data.get("world_size") or count_ranks(self.trainer)
        if accumulate is None:
            accumulate = self.trainer.get("accumulate_grad_batches", 1)
        return Placement(
            Batching(batch_size or self.data.get("batch_size"), self.data.get("global_batch_size")),
            accumulate=whole("accumulate", accumulate),
            ranks=(0, whole("world_size", world_size)),
            even_steps="deepspeed" in _class_name(self.trainer.get("strategy")).lower(),
        )

    @cached_property
    def limit(self) -> Limit:
        """`limit_train_batches`, if it leaves anything out. The int 1 does, and the float 1.0 does not."""
        name = "trainer.limit_train_batches"
        given = self.trainer.get("limit_train_batches", 1.0)
        if not isinstance(given, float) or (given > 1 and given.is_integer()):
            return whole(name, int(given) if isinstance(given, float) else given)
        return None if number(name, given, at_most=1) == 1 else given

    @cached_property
    def accumulations(self) -> dict[int, int]:
        """The stages of a `GradientAccumulationScheduler`, by their first epoch. Without one there are none."""
        callbacks = self.trainer.get("callbacks", [])
        for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
            if isinstance(callback, dict) and _class_name(callback).endswith("GradientAccumulationScheduler"):
                return {0: 1} | by_step("scheduling", (callback.get("init_args") or {}).get("scheduling"), whole)
        return {}

    def accumulation_in(self, epoch: int) -> int | None:
        """What that scheduler gives an epoch, if there is one."""
        begun = [first for first in self.accumulations if first <= epoch]
        return self.accumulations[max(begun)] if begun else None


def _class_name(section: object) -> str:
    return str(section.get("class_path") if isinstance(section, dict) else section)
