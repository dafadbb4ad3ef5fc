"""A training run's moving place."""

from collections.abc import Mapping
from fractions import Fraction

from lightning_latents.order.plans.training import TrainingPlan, plan_epoch
from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.order.saving.resume import OnDataChange, Resumed, resume
from lightning_latents.order.saving.state import State


class Cursor:
    """A place in the training order, which moves as batches are taken.

    The layout is an argument of each call, because the ranks may not be known yet when a state is loaded.

    Until a batch is taken, the place is worked out anew for each layout, so an early look leaves no trace in it.
    """

    def __init__(self, recipe: Recipe, on_data_change: OnDataChange) -> None:
        self._recipe = recipe
        self._on_data_change = on_data_change
        self._origin: State | None = None
        self._plan: TrainingPlan | None = None
        self._last_resume: tuple[State, Layout, Resumed] | None = None
        self.epoch = 0
        self.taken = 0  # batches of the current plan

    @property
    def has_added_weights(self) -> bool:
        return self._origin is not None and bool(self._origin.added)

    def plan(self, layout: Layout) -> TrainingPlan:
        """The rest of the epoch. It is empty if a skip takes it all, or a larger global batch does not fit into it."""
        if self._plan is not None and self._plan.layout == layout:
            return self._plan
        if self._plan is not None and self.taken:
            self._origin = self._plan.state_after(self.taken)
            self.taken = 0
        state = None if self._origin is None else self._resume(self._origin, layout).state
        self._plan = plan_epoch(self._recipe, layout, self.epoch, state)
        return self._plan

    def state(self, layout: Layout) -> State:
        """Counts whole steps only: the batches of an unfinished accumulation are read again after a resume."""
        return self.plan(layout).state_after(self.taken)

    def step(self, layout: Layout) -> int | None:
        """The state's `step`, without the cost of the rest of it."""
        plan = self.plan(layout)
        return plan.state.step_after(plan.steps_in(self.taken))

    def unfinished_batches(self, layout: Layout) -> int:
        """The batches that were taken since the last whole step."""
        self.plan(layout)  # another layout starts anew from the last whole step
        return self.taken % layout.accumulate

    def load(self, saved: State | None, layout: Layout) -> tuple[str, ...]:
        """Go to a saved state, or with None to the start. Returns how the data differs from what was saved."""
        changes = () if saved is None else self._resume(saved, layout).changes
        epoch = saved.epoch if saved else 0
        if self.taken or (saved, epoch) != (self._origin, self.epoch):  # else its plan still holds
            self._origin = saved
            self._begin(epoch)
        return changes

    def start_over(self, recipe: Recipe) -> None:
        """Go to the start of the order of another recipe."""
        self._recipe = recipe
        self._origin = None
        self._last_resume = None
        self._begin(0)

    def set_weights(self, weights: Mapping[int, Fraction], step: int | None, layout: Layout) -> None:
        """Add a stage for the sources at these places, by default from the next step on. The place stays."""
        self.follow(self.plan(layout).with_weights(weights, step, self.taken, done=self.taken))

    @property
    def has_plan(self) -> bool:
        """It has none between an epoch's last batch and the first look at the next epoch."""
        return self._plan is not None

    def follow(self, plan: TrainingPlan) -> None:
        """Go on in a plan that takes over from the current one, at its start or after some of its steps."""
        assert self._plan is not None
        if plan is self._plan:
            return
        has_begun = bool(self.taken)
        self.taken = max(self.taken - self._plan.batches_before(plan), 0)
        self._origin = plan.state
        self._plan = plan
        if has_begun and self.taken >= len(plan):  # new weights can leave no further step in this epoch
            self.set_epoch(self.epoch + 1)

    def is_at(self, plan: TrainingPlan, taken: int) -> bool:
        """Whether it still follows this very plan, and has taken so many of its batches."""
        return self._plan is plan and self.taken == taken

    def take(self) -> None:
        """Count one batch of the current plan. After its last, the next epoch begins."""
        assert self._plan is not None
        self.taken += 1
        if self.taken == len(self._plan):
            self.set_epoch(self.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch."""
        if epoch == self.epoch:
            return
        if self._plan is not None and (self.taken or not len(self._plan)):
            self._origin = self._plan.leave(self.taken, epoch)
        self._begin(epoch)

    def _resume(self, saved: State, layout: Layout) -> Resumed:
        """A state is resumed when it is loaded and again when it is planned, which is slow with many lanes."""
        last = self._last_resume
        if last is None or last[0] is not saved or last[1] != layout:
            last = saved, layout, resume(saved, self._recipe, layout, self._on_data_change)
            self._last_resume = last
        return last[2]

    def _begin(self, epoch: int) -> None:
        self.epoch = epoch
        self.taken = 0
        self._plan = None
