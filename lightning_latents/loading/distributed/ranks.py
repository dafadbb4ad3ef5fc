"""Which rank this is."""

import math
import os

import torch.distributed as dist

from lightning_latents.config.values import whole
from lightning_latents.errors import LatentsError, warn
from lightning_latents.loading.frameworks.internals import mesh_dimensions

# As torchtitan names the dimensions of a mesh along which all ranks need the same batch.
_MODEL_DIMENSIONS = ("tp", "pp", "cp")


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_rank() -> tuple[int, int]:
    """The rank and world size of the process group, else those that torchrun or accelerate announced."""
    if has_group():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def find_ranks_per_node(world_size: int) -> int:
    """How many ranks share this node, as far as the launcher tells."""
    announced = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE")
    if announced:
        return int(announced)
    # Lightning's own launcher announces no count, but on a single node its ranks meet at this address.
    if "NODE_RANK" in os.environ and os.environ.get("MASTER_ADDR") == "127.0.0.1":
        return world_size
    return 1


def given_ranks(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    """The `rank` and `world_size` arguments, checked. None if neither was given."""
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or whole("rank", rank, 0) >= whole("world_size", world_size):
        raise LatentsError(f"Give both rank and world_size, with rank below it, not {rank!r} and {world_size!r}.")
    return int(rank), int(world_size)


def warn_of_model_parallelism() -> None:
    """For a loader that was given no ranks. Fabric gives the right ones to a stock sampler, but not to ours."""
    if not has_group():
        return
    sizes = mesh_dimensions()
    # Lightning's mesh is judged by this dimension, since one that spans all processes has no group of its own.
    has_fewer_data_ranks = sizes.get("data_parallel", math.inf) < dist.get_world_size()
    if has_fewer_data_ranks or any(sizes.get(name, 1) > 1 for name in _MODEL_DIMENSIONS):
        warn(
            "This process is in a device mesh in which several ranks work on one batch, but the loader gives every "
            "process rows of its own. Pass the data-parallel rank= and world_size=. Under Fabric they are 'rank' and "
            "'num_replicas' of fabric.strategy.distributed_sampler_kwargs."
        )
