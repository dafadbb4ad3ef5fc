"""Find the data's state in a checkpoint: one file, or the folder that a sharded strategy writes."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_latents.errors import LatentsError, examples
from lightning_latents.order.saving.state import State
from lightning_latents.order.saving.stored import load_state
from lightning_latents.trainer.resume.progress import Progress, read_checkpoint

_DEEPEST_STATE = 4
# FSDP and ModelParallel keep all but the weights in the first. DeepSpeed adds what its caller saves to the model's
# states: the second file, or under ZeRO stage 3 the third.
_STATE_FILES = ("meta.pt", "mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_DEEPSPEED_TAG = "checkpoint"  # the sub-folder that Lightning and Fabric have DeepSpeed write


@dataclass(frozen=True)
class Saved:
    """What a checkpoint says of a run. Only the Trainer's have a `progress` and a `global_step`."""

    state: State | None
    progress: Progress | None
    global_step: int | None


FRESH_RUN = Saved(None, None, 0)


def read_saved(name: str, allow_pickle: bool) -> Saved:
    path = Path(name).expanduser()
    if path.is_dir():
        path = _state_file(path)
    checkpoint = _load(path, allow_pickle)
    entry = read_checkpoint(checkpoint) if isinstance(checkpoint, Mapping) else None
    if entry is None:
        return Saved(_only_state(checkpoint, path), None, None)
    state, progress = entry
    return Saved(state, progress, checkpoint.get("global_step"))


def _state_file(folder: Path) -> Path:
    candidates = [parent / name for parent in (folder, folder / _DEEPSPEED_TAG) for name in _STATE_FILES]
    found = [path for path in candidates if path.is_file()]
    if not found:
        raise LatentsError(
            f"{folder} is no sharded checkpoint: it has none of {examples(_STATE_FILES)}. "
            "Give one checkpoint, and not the folder that holds several."
        )
    if len(found) > 1:
        raise LatentsError(
            f"{folder} was written by several saves: it has {examples(map(str, found))}. Give the file that you mean."
        )
    return found[0]


def _load(path: Path, allow_pickle: bool) -> Any:
    try:
        # Mapped, so that the weights are never read.
        return torch.load(path, "cpu", weights_only=not allow_pickle, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        raise LatentsError(f"Cannot read {path}: {error.strerror}. Correct the path.") from error
    except (ImportError, AttributeError) as error:
        raise LatentsError(
            f"{path} holds an object whose class cannot be imported ({error}). "
            "Run this in the environment that wrote it, with your own code on PYTHONPATH."
        ) from error
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise LatentsError(f"{path} holds objects. If you trust it, pass --allow-pickle.") from error
        raise LatentsError(f"{path} is not a whole checkpoint. Give another.") from error


def _only_state(checkpoint: object, path: Path) -> State:
    states = list(_states(checkpoint, _DEEPEST_STATE))
    if not states or any(state != states[0] for state in states):
        raise LatentsError(f"{path} holds {len(states)} states of a LatentLoader. Give a checkpoint with one.")
    return load_state(states[0])


def _states(value: object, depth: int) -> Iterator[object]:
    """A plain loop may file the loader's state under any key."""
    if not isinstance(value, Mapping):
        return
    if "lanes" in value and "version" in value:
        yield value
    elif depth:
        for item in value.values():
            yield from _states(item, depth - 1)
