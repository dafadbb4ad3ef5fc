"""The samplers that frameworks look for on a `DataLoader`. The loader itself reads by plan, not through these."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, SequentialSampler

from lightning_latents.errors import LatentsError
from lightning_latents.loading.assignments import is_same, warn_of_assignment
from lightning_latents.loading.feeds.base import Feed
from lightning_latents.order.plans.plan import Draws, Plan

_BATCHES_AT_ONCE = 64
_WAY_OUT = "Make a new LatentLoader with that value."


class RankSampler(DistributedSampler[int]):
    """This rank's dataset indices for the rest of the epoch. Iterating it does not move the loader.

    Lightning and Fabric shard any sampler again unless it is a `DistributedSampler`.
    """

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("shuffle", "seed", "drop_last"):  # a DistributedSampler would obey these
            in_use = getattr(self.feed.options, name)
            if not is_same(value, in_use):
                warn_of_assignment(f"LatentLoader.sampler.{name}", value, in_use, _WAY_OUT)
        super().__setattr__(name, value)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.feed.layout().rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.feed.layout().world_size

    def set_epoch(self, epoch: int) -> None:
        """The loader owns its epoch. Fabric counts from zero again after a resume, so this call must not move it."""

    def batches(self) -> Iterator[list[int]]:
        """The same indices, as a list for each batch."""
        lanes = self.feed.lanes
        for draws in _draw_in_pieces(*self.feed.remaining()):
            sources, rows = lanes.stored_rows(draws.lanes, draws.indices)
            indices = lanes.dataset_indices(sources, rows)
            for batch in np.split(indices, draws.bounds[1:-1]):
                yield batch.tolist()

    def __iter__(self) -> Iterator[int]:
        return (index for batch in self.batches() for index in batch)

    def __len__(self) -> int:
        plan = self.feed.whole_plan()
        return sum(len(draws.items) for draws in _draw_in_pieces(plan, range(len(plan))))


class UnshuffledRankSampler(RankSampler, SequentialSampler):
    """`overfit_batches` replaces any sampler that is not a `SequentialSampler`."""


class RankBatchSampler:
    """Lightning's predict loop rebuilds this by its arguments, and reads the batches' indices from it."""

    def __init__(self, sampler: Any, batch_size: int | None, drop_last: bool) -> None:
        if not isinstance(sampler, RankSampler):
            raise LatentsError(
                "A LatentLoader orders and shards its rows itself, so its sampler cannot be replaced. "
                "For overfit_batches, give the Trainer a LatentDataModule."
            )
        self.sampler = sampler
        self.drop_last = drop_last
        # Our loader adds a permit before it iterates this. It is a list so that Lightning's wrapper, which copies
        # this object's attributes, shares it.
        self.permits: list[None] = []

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("batch_size", "drop_last") and hasattr(self, name) and not is_same(value, getattr(self, name)):
            warn_of_assignment(f"LatentLoader.batch_sampler.{name}", value, getattr(self, name), _WAY_OUT)
        vars(self)[name] = value

    @property
    def batch_size(self) -> int:
        """Lightning's DeepSpeed strategy asks for it, also under `validate`, where it need not divide exactly."""
        return self.sampler.feed.placement.layout(self.drop_last, must_divide=False).batch_size

    def __len__(self) -> int:
        return self.sampler.feed.length()

    def __iter__(self) -> Iterator[list[int]]:
        if not self.permits:
            raise LatentsError(
                "Another DataLoader was built from this LatentLoader's parts, and would lose the loader's place. "
                "accelerate does that in `prepare` and in `skip_first_batches`. Leave the loader out of `prepare`: it "
                "already gives each rank its own rows, and device= moves them. To resume, load its state and skip "
                "no batches: give the Hugging Face Trainer ignore_data_skip=True."
            )
        self.permits.pop()
        return self.sampler.batches()


def _draw_in_pieces(plan: Plan, batches: range) -> Iterator[Draws]:
    for start in range(0, len(batches), _BATCHES_AT_ONCE):
        yield plan.draw(np.array(batches[start : start + _BATCHES_AT_ONCE]))
