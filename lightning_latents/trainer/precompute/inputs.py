"""The loader that feeds `PrecomputeLatents`, made to load only chosen batches and to tell which rows it skips."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from lightning_latents.trainer.precompute.batches import ListedBatches

Broadcast = Callable[[Any, int], Any]  # gives every rank the value of the one with that number


class Loaded(NamedTuple):
    """One batch of the input."""

    batch: Any
    rows: list[int]  # those that it holds, perhaps none
    skipped: dict[int, str]  # the others that it should have held, each with its reason


class Input(ABC):
    """The user's loader, checked. Its dataset's order is the order of the stored rows."""

    rows: int
    batch_size: int

    @abstractmethod
    def grouping(self, world_size: int, broadcast: Broadcast) -> ListedBatches | None:
        """Batches that hold each row once, the same on every rank. None if those are runs of `batch_size` rows."""

    @abstractmethod
    def load(self, batches: Iterable[list[int]], rank: int, *, are_few: bool = False) -> Iterator[Loaded]:
        """Each batch is one of the `grouping`, or a part of one. If they `are_few`, workers are not worth starting."""
