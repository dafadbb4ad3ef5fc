"""The feed of a training loader."""

import logging
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any

from lightning_latents.config.values import counter
from lightning_latents.dataset.dataset import LatentDataset
from lightning_latents.errors import LatentsError
from lightning_latents.loading.distributed.agreement import agreement
from lightning_latents.loading.feeds.base import Feed
from lightning_latents.loading.feeds.place import LoaderPlace, Place, Placement, TrainerPlace
from lightning_latents.loading.feeds.progress import ProgressCounter, SourceProgress
from lightning_latents.loading.log import logger
from lightning_latents.loading.options import Function, Options
from lightning_latents.loading.pipeline import Pipeline
from lightning_latents.loading.waiting import WaitWatch
from lightning_latents.order.cursor import Cursor
from lightning_latents.order.plans.checks import whole_epoch
from lightning_latents.order.plans.plan import Plan
from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.recipe import Recipe
from lightning_latents.order.saving.resume import OnDataChange, resume
from lightning_latents.order.saving.state import State
from lightning_latents.order.saving.stored import dump_state, load_state
from lightning_latents.order.steering.edits import weights_by_place
from lightning_latents.order.steering.history import counted_from, estimated_step
from lightning_latents.order.steering.stages import is_steered, unsteered

_MOST_LISTED_BUCKETS = 8
_SAME_WEIGHTS = (
    "Call set_weights on every rank, at the same step and with the same weights. If they follow from a loss, average "
    "it over the ranks first."
)


class TrainingFeed(Feed):
    """Follows the training order, from a place that it keeps itself or hands over to a Trainer."""

    is_training = True
    _whole: TrainingPlan | None = None
    _has_stages = False  # known along with `_whole`
    _counter: ProgressCounter | None = None

    def __init__(self, dataset: LatentDataset, options: Options, placement: Placement) -> None:
        super().__init__(dataset, options, placement)
        self._place: Place = LoaderPlace(Cursor(self.lanes.recipe, options.on_data_change), [])
        self._has_logged_dropped_rows = False
        self._waits = WaitWatch()

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no Trainer."""
        return super().__getstate__() | {"_place": self._own_place()}

    def whole_plan(self) -> TrainingPlan:
        """The first epoch as it would be with no later stage and no skip. So it is never empty, and quick to plan."""
        layout = self.layout()
        if self._whole is None or self._whole.layout != layout:
            start = whole_epoch(self.lanes.recipe, layout).state
            self._has_stages = is_steered(start)
            self._whole = TrainingPlan(self.lanes.recipe, unsteered(start), layout)
        return self._whole

    @property
    def is_steered(self) -> bool:
        """Whether schedules, skips or `set_weights` may give each epoch a length of its own."""
        self.whole_plan()
        return self._has_stages or self._place.cursor.has_added_weights

    def remaining(self) -> tuple[TrainingPlan, range]:
        return self._rest_of_epoch(self._place.cursor)

    @property
    def keeps_own_place(self) -> bool:
        return self._place.is_the_loaders

    @property
    def batch_size(self) -> int:
        layout = self.layout()
        if len(layout.stages) < 2:
            return layout.batch_size
        step = self.step
        rows = next(rows for first_step, rows in reversed(layout.stages) if first_step <= step)
        return -(-rows // layout.batches_per_step)

    def length(self) -> int:
        if self.keeps_own_place and self.is_steered:
            return self._place.cursor.plan(self.layout()).epoch_length
        return self._place.epoch_length(len(self.whole_plan()))

    def _iterate(self, worker_init_fn: Function | None) -> Generator[Any, None, None]:
        cursor = self._place.cursor_to_read()
        epoch = cursor.epoch
        while cursor.epoch == epoch:
            plan, numbers = self._rest_of_epoch(cursor)
            if not numbers:  # a skip or a larger global batch has left nothing of the epoch
                cursor.set_epoch(epoch + 1)
                return
            self._log_dropped_rows(plan)
            # A loop of the user's own may do nothing but read.
            is_watched = not self.keeps_own_place and plan.layout.rank == 0
            with closing(self._run(plan, numbers, worker_init_fn)) as batches:
                for number in numbers:
                    batch = self._waits.take(batches, number == numbers[-1]) if is_watched else next(batches)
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
        return estimated_step(state, self.whole_plan().state)

    def _check_step(self, loops_step: int) -> None:
        layout = self.layout()
        step = self._place.step(layout)
        if step is None:
            self.go_to(counted_from(self._place.cursor.state(layout), loops_step))
        elif step != loops_step:
            raise LatentsError(_step_mismatch(step, loops_step))

    def set_epoch(self, epoch: int) -> None:
        if self.keeps_own_place:
            self._place.cursor.set_epoch(counter("epoch", epoch))

    def set_weights(self, weights: Mapping[str, float], *, step: int | None = None) -> None:
        with agreement(_SAME_WEIGHTS) as facts:
            by_place = weights_by_place(self.lanes.recipe, weights)
            first_step = None if step is None else counter("step", step)
            facts["the step of set_weights"] = f"the next after {self.step} steps" if step is None else first_step
            facts.update({f"the weight of source {place}": float(weight) for place, weight in by_place.items()})
        layout = self.layout()
        if self.keeps_own_place and self._place.step(layout) is None:
            self.go_to(counted_from(self._place.state(layout), self.step))
        self._place.set_weights(by_place, first_step, layout)

    def repeat_early_calls(self) -> None:
        """Add the stages that `set_weights` was given before the fit had found its place."""
        calls = self._place.early_calls
        self._place.early_calls = []
        for weights, step in calls:
            self._place.set_weights(weights, step, self.layout())

    def progress(self) -> SourceProgress:
        state = self._place.state(self.layout())
        lanes = self.lanes
        if (state.settings, state.sources) != (lanes.recipe.settings, lanes.recipe.sources):
            # A Trainer's checkpoint may not have been resumed yet.
            lanes = lanes.resumed(self.dataset, state)
            state = self._resumed(state, lanes.recipe)
        if self._counter is None or self._counter.lanes is not lanes:
            self._counter = ProgressCounter(lanes, self.options)
        return self._counter.count(state)

    def state_dict(self) -> dict[str, Any]:
        return dump_state(self._place.state_to_save(self.layout()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.keeps_own_place:
            self.resume(load_state(state))
            self._place.early_calls.clear()

    def resume(self, saved: State) -> None:
        """Go to a saved state, and log it. Every resume passes through here, the Trainer's too."""
        layout = self.layout()
        cursor = self._place.cursor
        self.lanes.check_resume(saved)
        self._take_up_buckets(saved)
        if saved.step is None and self.is_steered:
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

    def _take_up_buckets(self, saved: State) -> None:
        """Cut the data as the saved run did, which may have chosen other edges."""
        lanes = self.lanes.resumed(self.dataset, saved)
        if lanes is self.lanes:
            return
        resume(saved, lanes.recipe, self.layout(), self.options.on_data_change)  # A refusal must change nothing.
        self._pipeline.close()
        self.lanes = lanes
        self._pipeline = Pipeline(lanes, self.options, self.is_training)
        self._whole = None
        self._place.cursor.start_over(lanes.recipe)

    def plan_from(self, saved: State) -> TrainingPlan:
        """The rest of the epoch that a resume from this state would give, if it is not refused. Nothing moves."""
        recipe = self.lanes.resumed(self.dataset, saved).recipe
        return TrainingPlan(recipe, self._resumed(saved, recipe), self.layout())

    def _resumed(self, saved: State, recipe: Recipe) -> State:
        if saved.step is None:
            saved = counted_from(saved, self._estimated_step(saved))
        policy: OnDataChange = "restart" if self.options.on_data_change == "restart" else "continue"
        return resume(saved, recipe, self.layout(), policy).state

    def go_to(self, state: State | None) -> None:
        """Go to a state of the run under way, or with None to its start."""
        self._place.cursor.load(state, self.layout())

    def place_facts(self) -> dict[str, object]:
        state = self._place.cursor.state(self.layout())
        added = [f"{float(weight):g} for source {key} from step {step}" for step, key, weight in state.added]
        return {"epoch": state.epoch, "position": state.position, "step": state.step, "set_weights": added}

    def hand_over(self, absorbed: Callable[[], State]) -> TrainerPlace:
        """Let a Trainer keep the place, until `take_back`."""
        place = TrainerPlace(self._place.cursor, self._place.early_calls, absorbed)
        self._place = place
        return place

    def take_back(self) -> None:
        self._place = self._own_place()

    def _own_place(self) -> LoaderPlace:
        return LoaderPlace(self._place.cursor, self._place.early_calls)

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
        unit = "packs" if self.options.pack else "rows"
        logger.warning(
            f"drop_last=True leaves {sum(dropped.values()):,} {unit} of {len(dropped)} bucket(s) out of this epoch "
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
