"""Which rank this is, and the one collective: a check that all ranks agree."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from lightning_latents.config.values import whole
from lightning_latents.dataset.lanes import IfKnown
from lightning_latents.errors import LatentsError, examples

_MOST_DIFFERENCES = 12
_MOST_EXAMPLES = 4
_MISSING = "missing"


def find_rank() -> tuple[int, int]:
    """The rank and world size of the process group, else those that torchrun or accelerate announced."""
    if _has_group():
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


@contextmanager
def agreement() -> Iterator[dict[str, object]]:
    """Compare the facts that the block records with those of every other rank.

    A rank whose block fails still takes part, so all ranks raise together and none waits for it.
    """
    facts: dict[str, object] = {}
    try:
        yield facts
    except Exception as error:
        _gather(f"{type(error).__name__}: {error}")
        raise
    compare(_gather(facts))


def compare(reports: list[Mapping[str, object] | str]) -> None:
    """Each report is a rank's facts, or the error that it met."""
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise LatentsError(f"Rank {rank} could not set up its data, so all ranks stop. {report}")
    everyone = [report for report in reports if not isinstance(report, str)]
    differences = []
    names = dict.fromkeys(name for facts in everyone for name in facts)
    for name in names:
        holders: dict[str, list[int]] = {}  # each value, and the ranks that hold it
        for rank, facts in enumerate(everyone):
            holders.setdefault(str(facts.get(name, _MISSING)), []).append(rank)
        if any(isinstance(facts.get(name), IfKnown) for facts in everyone):
            holders.pop(_MISSING, None)
        if len(holders) > 1:
            values = [f"{value} on rank {examples(ranks, _MOST_EXAMPLES)}" for value, ranks in holders.items()]
            differences.append(f"  - {name}: {'; '.join(values[:_MOST_EXAMPLES])}")
    if differences:
        raise LatentsError(
            "The ranks disagree, and would fall out of step:",
            *differences[:_MOST_DIFFERENCES],
            "Give every node the same data, settings and checkpoint.",
        )


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _gather(report: Mapping[str, object] | str) -> list[Any]:
    if not _has_group() or dist.get_world_size() == 1:
        return [report]
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    return reports
