"""What a loader needs and no public interface gives. Nothing here fails if a release takes it away.

What the DataModule needs of Lightning's loops is in `trainer/internals.py`, since this layer does not import Lightning.
"""

import sys

import torch.distributed as dist
from torch.utils.data import get_worker_info


def is_iterated_by_trainer() -> bool:
    """Whether Lightning's Trainer has called the `__iter__` that calls this. It is our one look at a stack frame.

    A training loader that reaches the Trainer without its DataModule is not resumed exactly, and its user must hear of
    that. The Trainer tells a loader nothing, and treats it as Fabric does, so only the name of the caller can show it.
    """
    module: str = sys._getframe(2).f_globals.get("__name__", "")
    return module.endswith("utilities.combined_loader")  # under either of Lightning's import names


def stop_workers(iterator: object) -> None:
    """Stop the workers of a stock `DataLoader`'s iterator. Dropping it does that too, but a traceback may hold it."""
    shut_down = getattr(iterator, "_shutdown_workers", None)
    if shut_down:
        shut_down()


def show_as_workers_dataset(dataset: object) -> None:
    """Make this `get_worker_info().dataset`, where a user's `worker_init_fn` looks for it. That object is frozen."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def mesh_dimensions() -> dict[str, int]:
    """The size of each named dimension of this process's device meshes, which only their groups' labels tell."""
    world = getattr(dist.distributed_c10d, "_world", None)
    sizes = {}
    for group in getattr(world, "pg_map", ()):
        label = getattr(group, "group_desc", "")
        if label.startswith("mesh_"):
            sizes[label.removeprefix("mesh_")] = group.size()
    return sizes
