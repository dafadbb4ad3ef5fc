"""The working part of a `LatentLoader`: which batches come next. The pipeline then reads them."""

import logging
import math
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any

from lightning_latents.config import Buckets
from lightning_latents.config.values import whole
from lightning_latents.dataset.dataset import LatentDataset
from lightning_latents.dataset.fields.schema import schema_of
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import LatentsError, warn
from lightning_latents.loading.distributed.agreement import DataRank, agreement
from lightning_latents.loading.distributed.ranks import find_ranks_per_node, warn_of_model_parallelism
from lightning_latents.loading.log import logger
from lightning_latents.loading.options import Function, Options
from lightning_latents.loading.pipeline import Pipeline
from lightning_latents.loading.place import LoaderPlace, Place, Placement, TrainerPlace
from lightning_latents.order.cursor import Cursor
from lightning_latents.order.plans.checks import whole_epoch
from lightning_latents.order.plans.evaluation import EvaluationPlan
from lightning_latents.order.plans.plan import Plan
from lightning_latents.order.plans.stretch import Stretch
from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.recipe import Layout
from lightning_latents.order.saving.state import State
from lightning_latents.order.saving.stored import dump_state, load_state
from lightning_latents.order.steering.edits import weights_by_place
from lightning_latents.order.steering.history import counted_from
from lightning_latents.order.steering.stages import is_steered

_MOST_LISTED_BUCKETS = 8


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
                self._check_step(whole("step", operator.index(step), 0))
            facts.update(self.facts() | self.place_facts())

    def _run(self, plan: Plan, batches: range, worker_init_fn: Function | None) -> Generator[Any, None, None]:
        if self.placement.ranks is None:
            warn_of_model_parallelism()
        if plan.repeated_rows and not self._has_warned_of_repeats:
            self._has_warned_of_repeats = True
            warn(
                f"The last rows cannot give each of {plan.layout.world_size} ranks a batch, so {plan.repeated_rows} "
                "row(s) are repeated to keep the ranks in step. With metadata=True, `_valid` is false for them."
            )
        epoch_rows = len(self.whole_plan()) * plan.layout.batch_size
        return self._pipeline.run(
            plan,
            batches,
            device=self.placement.device,
            ranks_per_node=self.placement.ranks_per_node or find_ranks_per_node(plan.layout.world_size),
            epoch_rows=epoch_rows,
            worker_init_fn=worker_init_fn,
        )


class EvaluationFeed(Feed):
    """Gives every row once, and always starts at the top. So it has no place to keep."""

    is_training = False
    _whole: EvaluationPlan | None = None

    def whole_plan(self) -> EvaluationPlan:
        layout = self.layout()
        if self._whole is None or self._whole.layout != layout:
            self._whole = EvaluationPlan(self.lanes.recipe, layout, self.options.pad_eval)
        return self._whole

    def remaining(self) -> tuple[Plan, range]:
        plan = self.whole_plan()
        return plan, range(len(plan))

    def _iterate(self, worker_init_fn: Function | None) -> Generator[Any, None, None]:
        yield from self._run(*self.remaining(), worker_init_fn)

    @property
    def epoch(self) -> int:
        return 0

    @property
    def step(self) -> int:
        return 0

    def _check_step(self, loops_step: int) -> None:
        raise LatentsError("An evaluation loader counts no steps. Give step= to the training loader's check_ranks.")

    def set_epoch(self, epoch: int) -> None:
        pass

    def set_weights(self, weights: Mapping[str, float], *, step: int | None = None) -> None:
        raise LatentsError("An evaluation loader gives every row once. Call set_weights on the training loader.")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class TrainingFeed(Feed):
    """Follows the training order, from a place that it keeps itself or hands over to a Trainer."""

    is_training = True
    _whole: TrainingPlan | None = None

    def __init__(self, dataset: LatentDataset, options: Options, placement: Placement) -> None:
        super().__init__(dataset, options, placement)
        self._place: Place = LoaderPlace(Cursor(self.lanes.recipe, options.on_data_change))
        self._has_logged_dropped_rows = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no Trainer."""
        return super().__getstate__() | {"_place": LoaderPlace(self._place.cursor)}

    def whole_plan(self) -> TrainingPlan:
        layout = self.layout()
        if self._whole is None or self._whole.layout != layout:
            self._whole = whole_epoch(self.lanes.recipe, layout)
        return self._whole

    def remaining(self) -> tuple[TrainingPlan, range]:
        return self._rest_of_epoch(self._place.cursor)

    @property
    def keeps_own_place(self) -> bool:
        return self._place.is_the_loaders

    def length(self) -> int:
        whole_plan = self.whole_plan()
        cursor = self._place.cursor
        if is_steered(whole_plan.state) or cursor.has_added_weights:
            return self._place.epoch_length(cursor.plan(whole_plan.layout).epoch_length)
        return self._place.epoch_length(len(whole_plan))

    def _iterate(self, worker_init_fn: Function | None) -> Generator[Any, None, None]:
        cursor = self._place.cursor_to_read()
        epoch = cursor.epoch
        while cursor.epoch == epoch:
            plan, numbers = self._rest_of_epoch(cursor)
            if not numbers:  # a skip or a larger global batch has left nothing of the epoch
                cursor.set_epoch(epoch + 1)
                return
            self._log_dropped_rows(plan)
            with closing(self._run(plan, numbers, worker_init_fn)) as batches:
                for number in numbers:
                    batch = next(batches)
                    cursor.take()
                    yield batch
                    if number == numbers[-1]:
                        return
                    if not cursor.is_at(plan, number + 1):
                        break  # another iterator or a loaded state has moved the place: go on from there

    @property
    def epoch(self) -> int:
        return self._place.cursor.epoch

    @property
    def step(self) -> int:
        layout = self.layout()
        step = self._place.step(layout)
        return self._estimated_step(self._place.cursor.state(layout)) if step is None else step

    def _estimated_step(self, state: State) -> int:
        """Version 1 did not count steps. This is right if the global batch size has never changed."""
        first = self.whole_plan().state
        return state.epoch * Stretch(first).steps + math.ceil(state.position / self.layout().global_batch_size)

    def _check_step(self, loops_step: int) -> None:
        layout = self.layout()
        step = self._place.step(layout)
        if step is None:
            self.go_to(counted_from(self._place.cursor.state(layout), loops_step))
        elif step != loops_step:
            raise LatentsError(_step_mismatch(step, loops_step))

    def set_epoch(self, epoch: int) -> None:
        if self.keeps_own_place:
            self._place.cursor.set_epoch(whole("epoch", epoch.__index__(), 0))

    def set_weights(self, weights: Mapping[str, float], *, step: int | None = None) -> None:
        layout = self.layout()
        by_place = weights_by_place(self.lanes.recipe, weights)
        if self._place.step(layout) is None:
            self.go_to(counted_from(self._place.state(layout), self.step))
        first_step = None if step is None else whole("step", operator.index(step), 0)
        self._place.cursor.set_weights(by_place, first_step, layout)

    def state_dict(self) -> dict[str, Any]:
        return dump_state(self._place.state(self.layout()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.keeps_own_place:
            self.resume(load_state(state))

    def resume(self, saved: State) -> None:
        """Go to a saved state, and log it. Every resume passes through here, the Trainer's too."""
        layout = self.layout()
        cursor = self._place.cursor
        self.lanes.check_resume(saved)
        if saved.step is None and is_steered(self.whole_plan().state):
            saved = counted_from(saved, self._estimated_step(saved))
        changes = cursor.load(saved, layout)
        if layout.rank != 0:
            return
        level = logging.INFO
        data = "Same data"
        if changes:
            level = logging.WARNING
            data = f"on_data_change={self.options.on_data_change!r}: {'; '.join(changes)}"
        logger.log(
            level,
            f"Resuming the data in epoch {saved.epoch} after {cursor.state(layout).position:,} rows, on "
            f"{layout.world_size} rank(s) with a global batch of {layout.global_batch_size}. {data}.",
        )

    def go_to(self, state: State | None) -> None:
        """Go to a state of the run under way, or with None to its start."""
        self._place.cursor.load(state, self.layout())

    def place_facts(self) -> dict[str, object]:
        state = self._place.cursor.state(self.layout())
        added = [f"{float(weight):g} for source {key} from step {step}" for step, key, weight in state.added]
        return {"epoch": state.epoch, "position": state.position, "step": state.step, "set_weights": added}

    def hand_over(self, absorbed: Callable[[], State]) -> TrainerPlace:
        """Let a Trainer keep the place, until `take_back`."""
        place = TrainerPlace(self._place.cursor, absorbed)
        self._place = place
        return place

    def take_back(self) -> None:
        self._place = LoaderPlace(self._place.cursor)

    def _rest_of_epoch(self, cursor: Cursor) -> tuple[TrainingPlan, range]:
        layout = self.whole_plan().layout  # planning a whole epoch refuses settings that would hide rows
        plan = cursor.plan(layout)
        return plan, range(cursor.taken, len(plan))

    def _log_dropped_rows(self, plan: Plan) -> None:
        """Everyone expects `drop_last` to drop one tail, but each bucket has its own."""
        if self._has_logged_dropped_rows or self.options.bucket_by is None or plan.layout.rank != 0:
            return
        dropped = plan.dropped_rows
        if not dropped:
            return
        self._has_logged_dropped_rows = True
        tails = [f"{rows} of {bucket!r}" for bucket, rows in dropped.items()]
        logger.warning(
            f"drop_last=True leaves {sum(dropped.values()):,} rows of {len(dropped)} bucket(s) out of this epoch "
            f"({', '.join(tails[:_MOST_LISTED_BUCKETS])}). drop_last=False serves them all."
        )


def _step_mismatch(step: int, loops_step: int) -> str:
    if not step:
        cause = (
            "Its state was not restored. A sharded checkpoint does not call load_state_dict(), so save "
            "loader.state_dict() as a plain value, and pass that to loader.load_state_dict() yourself."
        )
    elif step < loops_step:
        cause = "Rows would be trained on twice. Check that accumulate= is the number of batches in your loop's step."
    else:
        cause = (
            "Rows would be lost. Check that accumulate= is the number of batches in your loop's step, and that the "
            "loop takes no batch that it does not train on before it saves."
        )
    return f"The loop has done {loops_step} step(s), but the loader has handed out {step}. {cause}"
