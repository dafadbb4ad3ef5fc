"""Lightning takes every epoch to be as long as the first. Tell it the length of each, and the steps of the run."""

from collections.abc import Callable
from typing import Any

from lightning_latents.errors import warn
from lightning_latents.loading.feeds.place import TrainerPlace
from lightning_latents.loading.feeds.training import TrainingFeed
from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.saving.state import State
from lightning_latents.order.steering.stages import Turns, with_steady_weights
from lightning_latents.trainer.internals import FitLoop
from lightning_latents.trainer.resume.progress import Progress


class EpochLength:
    """Keeps `len(loader)`, `num_training_batches` and the progress bar at the length of the epoch under way."""

    def __init__(self, trainer: Any, loop: FitLoop, feed: TrainingFeed, place: TrainerPlace) -> None:
        self._trainer = trainer
        self._loop = loop
        self._feed = feed
        self._place = place
        self._is_shown = True  # whether the progress bar has seen the length

    @property
    def to_save(self) -> int | None:
        """What a checkpoint must hold, since after the epoch's last step the data's state no longer tells."""
        return self._place.length if self._feed.is_steered else None

    def measure(self, plan: TrainingPlan, progress: Progress) -> int:
        """Set the length of the epoch that ends with `plan`. Returns how many of its batches are done."""
        whole_plan = self._feed.whole_plan()
        if progress.stage == "used_up":
            done = length = len(whole_plan) if progress.length is None else progress.length
        elif self._feed.is_steered:
            length = plan.epoch_length
            done = length - len(plan)
        elif not len(plan):
            done = length = len(whole_plan)
        else:
            done = max(whole_plan.steps - plan.steps, 0) * plan.layout.accumulate
            # Regrouped rows may fill another number of batches than the rest of a whole epoch would.
            length = done + len(plan)
        self._set(length, self._loop.limited(length))
        return int(min(done, self._trainer.num_training_batches))

    def resize(self, length: int, plan: TrainingPlan) -> None:
        """Change the length while the epoch runs. A limit that is a fraction must not cut off the step under way."""
        taken = self._loop.taken
        end_of_step = min(taken + -taken % plan.layout.accumulate, length)
        self._set(length, max(self._loop.limited(length), end_of_step))
        self.show(is_resumed=False)

    def show(self, is_resumed: bool) -> None:
        """Start the progress bar anew if its total is stale. Within a resumed epoch, Lightning has not started it."""
        trainer = self._trainer
        if trainer.progress_bar_callback and (is_resumed or not self._is_shown):
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
        self._is_shown = True

    def end_epoch(self) -> None:
        self._place.length = None
        if not self._trainer.num_training_batches:  # Lightning would take that for the end of the data
            self._loop.set_length(self._loop.limited(len(self._feed.whole_plan())))

    def warn_of_what_it_breaks(self, plan: TrainingPlan) -> None:
        trainer = self._trainer
        batches = trainer.num_training_batches
        accumulate = plan.layout.accumulate
        if plan.layout.even_steps and batches % accumulate and not trainer.fast_dev_run:
            warn(
                f"limit_train_batches ends the epoch after {batches} batches, but this strategy "
                f"steps after every {accumulate}, by a count that runs on into the next epoch. So a resume can lose "
                f"rows. Make the limit a multiple of {accumulate}."
            )
        interval = trainer.val_check_interval
        counts_in_epochs = isinstance(interval, int) and trainer.check_val_every_n_epoch is not None
        if trainer.enable_validation and counts_in_epochs and 0 < batches < interval:
            warn(
                f"An epoch has only {batches} batches, fewer than val_check_interval={interval}, so it is not "
                "validated. To count the batches across epochs, give the Trainer check_val_every_n_epoch=None."
            )

    def _set(self, length: int, batches: int) -> None:
        self._place.length = length
        if self._loop.set_length(batches):
            self._is_shown = False


class StepEstimate:
    """Corrects `estimated_stepping_batches`, by planning the epochs that lie between the run's place and its end."""

    def __init__(self, trainer: Any, loop: FitLoop, feed: TrainingFeed, state: Callable[[], State]) -> None:
        self._trainer = trainer
        self._loop = loop
        self._feed = feed
        self._state = state
        self._known: tuple[object, int] | None = None  # some models ask at every step

    def __call__(self, lightnings: int) -> int:
        trainer = self._trainer
        if trainer.max_epochs == -1 or trainer.overfit_batches or not trainer.limit_train_batches:
            return lightnings
        state = self._state()
        inputs = (self._feed.layout(), state.added, trainer.max_epochs, trainer.max_steps, trainer.limit_train_batches)
        if self._known is None or self._known[0] != inputs:
            steps = self._last_step(self._feed.plan_from(state))
            self._known = (inputs, steps if trainer.max_steps == -1 else min(steps, trainer.max_steps))
        return self._known[1]

    def _last_step(self, plan: TrainingPlan) -> int:
        """The step at the end of the last epoch, or at the end of one that goes beyond `max_steps`."""
        trainer = self._trainer
        recipe = plan.recipe
        layout = plan.layout
        state = plan.state
        if recipe.settings.bucket_by is None:  # then weights do not change the length, and their stairs take time
            state = with_steady_weights(state)
        last_turn = Turns(state).steps[-1]
        step = state.step or 0
        while state.epoch < max(trainer.max_epochs, 1) and not 0 <= trainer.max_steps <= step:
            plan = TrainingPlan(recipe, state, layout)
            epoch_steps = -(-self._loop.limited(plan.epoch_length) // layout.accumulate)
            steps = max(epoch_steps - state.epoch_steps, 0)
            if step > last_turn and not state.position:  # all further epochs are like this one
                return int(step + steps * (max(trainer.max_epochs, 1) - state.epoch))
            state = plan.leave(steps * layout.accumulate, state.epoch + 1)
            step += steps
        return step
