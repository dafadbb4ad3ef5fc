"""What `trace` reads from a config and a checkpoint. Nothing that either of them names is imported or called."""

import argparse
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from lightning_latents.cli.config_file import read_config
from lightning_latents.config.values import whole
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import LatentsError
from lightning_latents.loading.loader import default_options
from lightning_latents.loading.options import Batching
from lightning_latents.order.recipe import Layout, Settings
from lightning_latents.order.resume import OnDataChange
from lightning_latents.order.state import State
from lightning_latents.trainer.resume.progress import Progress, read_checkpoint
from lightning_latents.trainer.splits import Splits

_DEEPEST_STATE = 4
# The other options, such as transforms, are not needed to find a step's rows.
_ORDER_OPTIONS = {"drop_last", "on_data_change", *(field.name for field in fields(Settings))}


@dataclass(frozen=True)
class Run:
    """A training run, as far as its order goes."""

    lanes: Lanes
    layout: Layout
    on_data_change: OnDataChange
    saved: State | None
    global_step: int | None
    counts_steps: bool  # whether `global_step` moves by one for each of the data's steps
    is_scheduled: bool  # a callback sets the accumulation, so the layout holds for the checkpoint's epoch alone


def read_run(args: argparse.Namespace) -> Run:
    config = read_config(args.config)
    trainer = config.trainer
    data = config.data
    if "train" not in data:
        raise LatentsError(f"{args.config} names no training data. It needs `data.train`, or `train`.")
    saved, progress, global_step = _read_place(args)

    initial, current = progress.accumulate if progress else (1, 1)
    is_scheduled = initial != current and args.accumulate is None
    if is_scheduled:
        accumulate = current
    elif args.accumulate is None:
        accumulate = trainer.get("accumulate_grad_batches", 1)
    else:
        accumulate = args.accumulate
    world_size = _world_size(trainer) if args.world_size is None else args.world_size

    splits = Splits({"train": data["train"]}, data.get("val_fraction"), data.get("split_seed", 0))
    (dataset,) = splits.open("train")
    options = default_options(**{name: value for name, value in data.items() if name in _ORDER_OPTIONS})
    batching = Batching(data.get("batch_size"), data.get("global_batch_size"))
    layout = batching.layout(0, whole("world_size", world_size), whole("accumulate", accumulate), options.drop_last)

    has_limit = repr(trainer.get("limit_train_batches", 1.0)) != "1.0"  # the int 1 is a limit
    counts_steps = not has_limit and global_step == (progress.logger_step if progress else 0)
    lanes = Lanes(dataset, options.settings)
    return Run(lanes, layout, options.on_data_change, saved, global_step, counts_steps, is_scheduled)


def _read_place(args: argparse.Namespace) -> tuple[State | None, Progress | None, int | None]:
    """The data's state, the Trainer's progress and its `global_step`, as far as the checkpoint holds them."""
    if not args.checkpoint:
        return None, None, 0
    checkpoint = _load(args.checkpoint, args.allow_pickle)
    entry = read_checkpoint(checkpoint) if isinstance(checkpoint, Mapping) else None
    if entry is None:
        return _only_state(checkpoint, args.checkpoint), None, None
    return *entry, checkpoint.get("global_step")


def _world_size(trainer: Mapping[str, Any]) -> int:
    devices = trainer.get("devices", 1)
    if isinstance(devices, str) and "," in devices:
        devices = [part for part in devices.split(",") if part.strip()]
    if isinstance(devices, list):
        count = len(devices)
    elif str(devices).isdecimal():
        count = int(devices)
    else:
        count = 1
    return count * whole("num_nodes", trainer.get("num_nodes", 1))


def _load(name: str, allow_pickle: bool) -> Any:
    path = Path(name).expanduser()
    if path.is_dir():  # a sharded checkpoint keeps all but the weights here
        path /= "meta.pt"
    try:
        return torch.load(path, "cpu", weights_only=not allow_pickle, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        raise LatentsError(f"Cannot read {path}: {error.strerror}. Correct the path.") from error
    except Exception as error:
        holds_objects = isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error)
        advice = "holds objects. If you trust it, pass --allow-pickle" if holds_objects else "is not a whole checkpoint"
        raise LatentsError(f"{path} {advice}.") from error


def _only_state(checkpoint: object, path: str) -> State:
    states = list(_states(checkpoint, _DEEPEST_STATE))
    if not states or any(state != states[0] for state in states):
        raise LatentsError(f"{path} holds {len(states)} states of a LatentLoader. Give a checkpoint with one.")
    return State.from_dict(states[0])


def _states(value: object, depth: int) -> Iterator[object]:
    """A plain loop may file the loader's state under any key."""
    if isinstance(value, Mapping) and "lanes" in value and "version" in value:
        yield value
    elif isinstance(value, Mapping) and depth:
        for item in value.values():
            yield from _states(item, depth - 1)
