"""What `trace` reads from a config and a checkpoint. Nothing that either of them names is imported or called."""

import argparse
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_latents.cli.sources import read_yaml
from lightning_latents.config import as_shuffle
from lightning_latents.config.values import flag, number, one_of, whole
from lightning_latents.dataset.dataset import LatentDataset, hold_out
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import LatentsError
from lightning_latents.loading.options import Batching
from lightning_latents.order.recipe import Layout, Settings
from lightning_latents.order.resume import OnDataChange
from lightning_latents.order.state import State
from lightning_latents.trainer.progress import read_checkpoint

_DEEPEST_STATE = 4


@dataclass(frozen=True)
class Run:
    lanes: Lanes
    layout: Layout
    on_data_change: OnDataChange
    saved: State | None
    global_step: int | None
    counts_steps: bool  # whether `global_step` moves by one for each of the data's steps
    is_scheduled: bool  # a callback sets the accumulation, so the layout holds for the checkpoint's epoch alone


def read_run(args: argparse.Namespace) -> Run:
    config = _section(read_yaml(args.config))
    trainer, data = _section(config.get("trainer")), _section(config.get("data", config))
    data = _section(data.get("init_args", data))
    if "train" not in data:
        raise LatentsError(f"{args.config} names no training data. It needs `data.train`, or `train`.")
    checkpoint = _load(args.checkpoint, args.allow_pickle) if args.checkpoint else {}
    entry = read_checkpoint(checkpoint) if isinstance(checkpoint, Mapping) else None
    saved, progress = entry or (_only_state(checkpoint, args.checkpoint) if args.checkpoint else None, None)
    global_step = checkpoint.get("global_step") if progress else None if saved else 0
    initial, current = progress.accumulate if progress else (1, 1)
    is_scheduled = initial != current and args.accumulate is None

    dataset = LatentDataset(data["train"])
    if "val_fraction" in data:
        fraction = number("val_fraction", data["val_fraction"], at_most=1)
        dataset = hold_out(dataset, fraction, whole("split_seed", data.get("split_seed", 0), None))[0]
    settings = Settings(
        whole("seed", data.get("seed", 0), None),
        as_shuffle(data.get("shuffle", True)),
        whole("epoch_size", data["epoch_size"]) if "epoch_size" in data else None,
        str(data["bucket_by"]) if "bucket_by" in data else None,
    )
    world_size = _world_size(trainer) if args.world_size is None else args.world_size
    accumulate = trainer.get("accumulate_grad_batches", 1) if args.accumulate is None else args.accumulate
    accumulate = current if is_scheduled else accumulate
    layout = Batching(data.get("batch_size"), data.get("global_batch_size")).layout(
        0,
        whole("world_size", world_size),
        whole("accumulate", accumulate),
        flag("drop_last", data.get("drop_last", True)),
    )
    on_data_change = one_of("on_data_change", data.get("on_data_change", "error"), ["error", "continue", "restart"])
    has_limit = repr(trainer.get("limit_train_batches", 1.0)) != "1.0"  # the int 1 is a limit
    counts_steps = not has_limit and global_step == (progress.logger_step if progress else 0)
    return Run(Lanes(dataset, settings), layout, on_data_change, saved, global_step, counts_steps, is_scheduled)


def _section(value: object) -> dict[str, Any]:
    """A saved config spells out every default, as null."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, Mapping) else {}


def _world_size(trainer: Mapping[str, Any]) -> int:
    devices = trainer.get("devices", 1)
    if isinstance(devices, str) and "," in devices:
        devices = [part for part in devices.split(",") if part.strip()]
    count = len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdecimal() else 1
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
