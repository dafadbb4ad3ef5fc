"""What the feeds of training and evaluation share."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from lightning_latents.config import Buckets
from lightning_latents.config.values import counter
from lightning_latents.dataset.dataset import LatentDataset
from lightning_latents.dataset.fields.schema import schema_of
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import warn
from lightning_latents.loading.distributed.agreement import DataRank, agreement
from lightning_latents.loading.distributed.ranks import find_ranks_per_node, warn_of_model_parallelism
from lightning_latents.loading.feeds.place import Placement
from lightning_latents.loading.feeds.progress import SourceProgress
from lightning_latents.loading.feeds.schema import batch_schema
from lightning_latents.loading.options import Function, Options
from lightning_latents.loading.pipeline import Pipeline
from lightning_latents.order.plans.plan import Plan
from lightning_latents.order.recipe import Layout


class Feed(ABC):
    """The data, the settings and the pipeline of one loader.

    It is an object of its own because frameworks copy and rebuild loaders, and all copies must share one place. It
    does not refer to its loader, so that dropping the loader stops persistent workers at once.
    """

    is_training: bool

    def __init__(self, dataset: LatentDataset, options: Options, placement: Placement) -> None:
        self.dataset = dataset
        self.options = options
        self.placement = placement
        self.lanes = Lanes(dataset, options.arrangement(self.is_training))
        self._pipeline = Pipeline(self.lanes, options, self.is_training)
        self._iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._has_warned_of_repeats = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_iterators": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _iterators=weakref.WeakSet())

    @abstractmethod
    def whole_plan(self) -> Plan:
        """An epoch from its start."""

    @abstractmethod
    def remaining(self) -> tuple[Plan, range]:
        """The plan and the batches that a new iterator would read."""

    @abstractmethod
    def _iterate(self, worker_init_fn: Function | None) -> Generator[Any, None, None]: ...

    @property
    @abstractmethod
    def epoch(self) -> int: ...

    @property
    @abstractmethod
    def step(self) -> int: ...

    @abstractmethod
    def _check_step(self, loops_step: int) -> None: ...

    @abstractmethod
    def set_epoch(self, epoch: int) -> None: ...

    @abstractmethod
    def set_weights(self, weights: Mapping[str, float], *, step: int | None = None) -> None: ...

    @abstractmethod
    def progress(self) -> SourceProgress: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def layout(self) -> Layout:
        """A global batch size need not divide in evaluation, which has no steps, nor as the size of `Buckets`."""
        must_divide = self.is_training and not isinstance(self.options.bucket_by, Buckets)
        return self.placement.layout(self.options.drop_last, must_divide=must_divide)

    @property
    def keeps_own_place(self) -> bool:
        """Whether handing out a batch moves a place, which a checkpoint would have to hold."""
        return False

    @property
    def batch_size(self) -> int:
        return self.layout().batch_size

    def schema(self) -> Any:
        return batch_schema(self.lanes, self.options, self.is_training, self.placement.device)

    def length(self) -> int:
        return len(self.whole_plan())

    def batches(self, worker_init_fn: Function | None) -> Iterator[Any]:
        """The rest of the epoch. Nothing is decided before the first `next()`, since a state may still be loaded."""
        iterator = self._iterate(worker_init_fn)
        self._iterators.add(iterator)
        return iterator

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        self._pipeline.close()

    def facts(self) -> dict[str, object]:
        """The data and the settings that all ranks must agree on. Names and paths may differ between nodes."""
        layout = self.layout()
        facts: dict[str, object] = asdict(self.lanes.recipe.settings) | asdict(layout)
        facts["rank"] = DataRank(layout.rank, layout.world_size)
        facts["pad_eval"] = self.options.pads(self.is_training)
        facts["skip_steps"] = self.options.skip_steps
        facts["batches"] = len(self.whole_plan())
        facts |= self.lanes.facts()
        for name, output in self.lanes.outputs.items():
            facts |= {f"field {key!r}": schema for key, schema in schema_of(name, output).items()}
        return facts

    def place_facts(self) -> dict[str, object]:
        """Where the loader stands, for the same comparison."""
        return {}

    def check_ranks(self, *, step: int | None = None) -> None:
        with agreement() as facts:
            if step is not None:
                self._check_step(counter("step", step))
            facts.update(self.facts() | self.place_facts())

    def _run(self, plan: Plan, batches: range, worker_init_fn: Function | None) -> Generator[Any, None, None]:
        if self.placement.ranks is None:
            warn_of_model_parallelism()
        if plan.repeated_rows and not self._has_warned_of_repeats:
            self._has_warned_of_repeats = True
            unit = "pack" if self.options.pack else "row"
            warn(
                f"The last rows cannot give each of {plan.layout.world_size} ranks a batch, so {plan.repeated_rows} "
                f"{unit}(s) are repeated to keep the ranks in step. With metadata=True, `_valid` is false for them."
            )
        epoch_rows = len(self.whole_plan()) * plan.layout.batch_size
        if plan.recipe.has_bucket_sizes:
            epoch_rows = -(-plan.recipe.epoch_size // plan.layout.world_size)
        return self._pipeline.run(
            plan,
            batches,
            device=self.placement.device,
            ranks_per_node=self.placement.ranks_per_node or find_ranks_per_node(plan.layout.world_size),
            epoch_rows=epoch_rows,
            worker_init_fn=worker_init_fn,
        )
