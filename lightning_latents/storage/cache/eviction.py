"""The rules of eviction: how much of the disk to leave free, and which shards go first. Nothing here does I/O."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

# Kubernetes evicts pods from a node that has less than a tenth of its disk free.
_CRITICAL_SHARE = 0.10
SPARE_SHARE = 0.11
_LEAST_SPARE_BYTES = 2**30


@dataclass(frozen=True, order=True)
class Stored:
    """A whole file in the folder."""

    modified: float
    size: int


def spare_bytes(total: int, available: int) -> int:
    """How much of a disk to leave free. `available` is what would be free if the cache were empty."""
    if available >= _CRITICAL_SHARE * total:
        return int(SPARE_SHARE * total)
    # Other files have taken the last tenth already. An empty cache would not mend that, and would fetch every epoch.
    return min(_LEAST_SPARE_BYTES, total // 50)


@dataclass
class Victims:
    """The files to evict now, and better ones that other processes have leased and may give up."""

    names: list[str] = field(default_factory=list)
    size: int = 0
    leased_names: list[str] = field(default_factory=list)
    leased_size: int = 0


def eviction_order(stored: Mapping[str, Stored], schedules: Iterable[Mapping[str, int]]) -> list[tuple[str, float]]:
    """The files, each with the number of batches until any loader needs it: the farthest first, and then the oldest."""
    distances: dict[str, float] = dict.fromkeys(stored, math.inf)
    for schedule in schedules:
        for name in schedule.keys() & distances.keys():
            distances[name] = min(distances[name], schedule[name])
    return sorted(distances.items(), key=lambda item: (-item[1], stored[item[0]]))


def choose_victims(
    candidates: Iterable[tuple[str, float]],
    stored: Mapping[str, Stored],
    leased: Collection[str],
    *,
    required: int,
    desired: int,
    distance: int,
) -> Victims:
    """Free `required` bytes, or better `desired`, for a shard that is needed in `distance` batches (-1: right now)."""
    victims = Victims()
    for name, its_distance in candidates:
        # Ranks publish their distances at different moments. Without the factor they would evict in circles.
        if victims.size >= max(required, desired) or its_distance <= 2 * distance:
            break
        if victims.size >= required and its_distance == 0:
            break
        if name not in leased:
            victims.names.append(name)
            victims.size += stored[name].size
        elif victims.size + victims.leased_size < max(required, desired):
            victims.leased_names.append(name)
            victims.leased_size += stored[name].size
    return victims
