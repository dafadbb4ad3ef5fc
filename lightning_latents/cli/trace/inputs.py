"""What `trace` reads from a config and a checkpoint. Nothing that they name is imported or called unasked."""

import argparse
from dataclasses import dataclass, fields

from lightning_latents.cli.config_file import read_config
from lightning_latents.cli.trace.checkpoints import FRESH_RUN, read_saved
from lightning_latents.cli.trace.datasets import build_datasets
from lightning_latents.cli.trace.ranks import count_ranks
from lightning_latents.config.values import whole
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import LatentsError
from lightning_latents.loading.feeds.batching import Batching
from lightning_latents.loading.feeds.place import Placement
from lightning_latents.loading.loader import default_options
from lightning_latents.order.recipe import Layout, Settings
from lightning_latents.order.saving.resume import OnDataChange
from lightning_latents.order.saving.state import State
from lightning_latents.trainer.splits import Splits

# The other options, such as transforms, are not needed to find a step's rows.
_ORDER_OPTIONS = {"drop_last", "on_data_change", *(field.name for field in fields(Settings))}


@dataclass(frozen=True)
class TracedRun:
    """A training run, as far as its order goes."""

    lanes: Lanes
    layout: Layout
    on_data_change: OnDataChange
    saved: State | None
    global_step: int | None
    counts_steps: bool  # whether `global_step` moves by one for each of the data's steps
    is_scheduled: bool  # a callback sets the accumulation, so the layout holds for the checkpoint's epoch alone


def read_run(args: argparse.Namespace) -> TracedRun:
    config = read_config(args.config)
    trainer = config.trainer
    data = config.data
    if "train" not in data:
        raise LatentsError(f"{args.config} names no training data. It needs `data.train`, or `train`.")
    saved = read_saved(args.checkpoint, args.allow_pickle) if args.checkpoint else FRESH_RUN
    progress = saved.progress

    initial, current = progress.accumulate if progress else (1, 1)
    is_scheduled = initial != current and args.accumulate is None
    if is_scheduled:
        accumulate = current
    elif args.accumulate is None:
        accumulate = trainer.get("accumulate_grad_batches", 1)
    else:
        accumulate = args.accumulate
    world_size = data.get("world_size") if args.world_size is None else args.world_size
    if world_size is None:
        world_size = count_ranks(trainer)

    train = build_datasets(data["train"], args.allow_import)
    splits = Splits({"train": train}, data.get("val_fraction"), data.get("split_seed", 0), data.get("split_by"))
    (dataset,) = splits.open("train")
    options = default_options(**{name: value for name, value in data.items() if name in _ORDER_OPTIONS})
    batching = Batching(data.get("batch_size"), data.get("global_batch_size"))
    placement = Placement(batching, whole("accumulate", accumulate), (0, whole("world_size", world_size)))
    layout = placement.layout(options.drop_last, must_divide=True)

    has_limit = repr(trainer.get("limit_train_batches", 1.0)) != "1.0"  # the int 1 is a limit
    counts_steps = not has_limit and saved.global_step == (progress.logger_step if progress else 0)
    lanes = Lanes(dataset, options.arrangement(training=True)).resumed(dataset, saved.state)
    return TracedRun(lanes, layout, options.on_data_change, saved.state, saved.global_step, counts_steps, is_scheduled)
