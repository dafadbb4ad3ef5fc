"""Where the Trainer's loop stood at the last optimizer step, and our entry in its checkpoints. Plain dicts only."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lightning_latents.config.values import one_of, whole
from lightning_latents.errors import LatentsError
from lightning_latents.order.saving.state import State
from lightning_latents.order.saving.stored import dump_state, load_state

# Lightning files a DataModule's state under its class name, so a subclass or a rename would lose it.
KEY = "lightning_latents"

# Lightning's duties after an optimizer step, in its order. A checkpoint can fall between any two of them.
STEP_SCHEDULERS = "step_schedulers"
EPOCH_SCHEDULERS = "epoch_schedulers"
VALIDATION = "validation"
STEP_PLATEAU = "step_plateau"
EPOCH_PLATEAU = "epoch_plateau"
_DUTIES = (STEP_SCHEDULERS, EPOCH_SCHEDULERS, VALIDATION, STEP_PLATEAU, EPOCH_PLATEAU)

Stage = Literal["before", "within", "used_up"]


class BatchSizes(NamedTuple):
    """A DataModule's `batch_size`, which hooks may assign during a run."""

    initial: int
    this_epoch: int
    next_epoch: int


@dataclass(frozen=True)
class Progress:
    """Where the Trainer's loop stands. The data's `State` is the other half of a checkpoint's entry."""

    epoch: int
    # "before" the epoch's start hooks have all run, "within" its batches, or "used_up" with its end hooks to come.
    stage: Stage
    total_batches: int
    logger_step: int  # once no duty is pending
    pending: frozenset[str] = frozenset()  # the duties that Lightning has still to do
    # At the start of training and in this epoch. They differ if a callback schedules the accumulation.
    accumulate: tuple[int, int] = (1, 1)
    batch_sizes: BatchSizes | None = None  # only if they differ
    metrics: Mapping[str, float] = field(default_factory=dict)  # for a pending duty that monitors one
    length: int | None = None  # the batches of this epoch, in a run whose epochs differ


def write_checkpoint(checkpoint: dict[str, Any], data: State, progress: Progress) -> None:
    loop = {
        "epoch": progress.epoch,
        "stage": progress.stage,
        "total_batches": progress.total_batches,
        "logger_step": progress.logger_step,
        "owed": sorted(progress.pending),
        "accumulate": list(progress.accumulate),
        "metrics": dict(progress.metrics),
    }
    if progress.batch_sizes:
        loop["batch_sizes"] = list(progress.batch_sizes)
    if progress.length is not None:
        loop["length"] = progress.length
    checkpoint[KEY] = {"data": dump_state(data), "loop": loop}


def read_checkpoint(checkpoint: Mapping[str, Any]) -> tuple[State, Progress] | None:
    """Our entry of a checkpoint, if it has one. The data's version stands for the whole entry."""
    if KEY not in checkpoint:
        return None
    entry = checkpoint[KEY]
    data = load_state(entry.get("data") if isinstance(entry, Mapping) else None)
    try:
        loop = entry["loop"]
        initial, current = loop["accumulate"]
        sizes = [whole("batch_sizes", size) for size in loop.get("batch_sizes", ())]
        return data, Progress(
            whole("epoch", loop["epoch"], 0),
            one_of("stage", loop["stage"], ["before", "within", "used_up"]),
            whole("total_batches", loop["total_batches"], 0),
            whole("logger_step", loop["logger_step"], 0),
            frozenset(one_of("owed", duty, _DUTIES) for duty in loop["owed"]),
            (whole("accumulate", initial), whole("accumulate", current)),
            BatchSizes(*sizes) if sizes else None,
            {str(name): float(value) for name, value in loop["metrics"].items()},
            whole("length", loop["length"], 0) if "length" in loop else None,
        )
    except (LatentsError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise LatentsError(f"The checkpoint's {KEY!r} entry is damaged ({error!r}). Resume from another.") from error
