"""Keep the data's place and the Trainer's loop together: in every checkpoint, and after every resume.

Rows count once an optimizer step has absorbed them. A checkpoint holds the place after the last such step, whenever it
is taken, and the duties that Lightning had still to do after that step, such as validating. A resume moves Lightning's
counters there, and does those duties first.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lightning_latents.errors import warn
from lightning_latents.loading.feed import TrainingFeed
from lightning_latents.loading.log import logger
from lightning_latents.loading.place import TrainerPlace
from lightning_latents.loading.ranks import agreement
from lightning_latents.order.resume import resume
from lightning_latents.order.state import State
from lightning_latents.order.training import TrainingPlan, plan_epoch
from lightning_latents.trainer.internals import FitLoop
from lightning_latents.trainer.resume.progress import (
    EPOCH_PLATEAU,
    EPOCH_SCHEDULERS,
    STEP_PLATEAU,
    STEP_SCHEDULERS,
    VALIDATION,
    Progress,
)
from lightning_latents.trainer.resume.signals import HeldSignal
from lightning_latents.trainer.resume.steps import StepWatch


@dataclass(frozen=True)
class Fit:
    """A Trainer, and the training loader whose place it keeps."""

    trainer: Any
    loop: FitLoop
    feed: TrainingFeed
    place: TrainerPlace
    # Asks the DataModule to give the feed this accumulation, and the batch size and ranks that hold now.
    update_placement: Callable[[int], None]


class Driver:
    """Follows one run of the fit loop, and knows at any moment what a checkpoint must hold."""

    def __init__(self, fit: Fit) -> None:
        trainer = fit.trainer
        loop = fit.loop
        self._trainer = trainer
        self._loop = loop
        self._feed = fit.feed
        self._place = fit.place
        self._update_placement = fit.update_placement
        self._initial_accumulate = trainer.accumulate_grad_batches

        self._steps = StepWatch(trainer)
        self._requeue = HeldSignal(trainer, loop.requeue_signal)
        if loop.polls_for_sigterm:
            loop.poll_for_sigterm_only_if(HeldSignal(trainer, signal.SIGTERM).release)

        self._progress = Progress(loop.next_whole_epoch, "before", loop.total_batches, loop.logger_step)
        self._data: State | None = None  # None until the first epoch has decided the layout
        self._plan: TrainingPlan | None = None  # the rest of the epoch from `_data`, while its batches run
        self._first_batch = 0  # Lightning's number for the plan's first batch
        self._absorbed = 0  # of the plan's batches
        self._was_stopped = False

    def close(self) -> None:
        self._steps.close()

    def checkpoint(self) -> tuple[State, Progress]:
        """What a checkpoint taken now must hold."""
        self._absorb(batch_ended=False)
        self._strike_off_done_duties()
        return self._state(), replace(self._progress, metrics=self._loop.metrics())

    def start(self, data: State | None, progress: Progress | None, is_checkpoint: bool) -> None:
        """Go to a saved place. With no `progress` the data decides the epoch, and with no `data` Lightning does."""
        if progress is None:
            progress = self._progress
            if data:
                progress = replace(progress, epoch=data.epoch, stage="within" if data.position else "before")
        self._data = data
        self._progress = progress

        loop = self._loop
        # Lightning moves its logger's step after the last of a step's duties.
        loop.logger_step = progress.logger_step - (STEP_PLATEAU in progress.pending)
        loop.restore_metrics(progress.metrics)
        if EPOCH_PLATEAU in progress.pending:
            loop.go_to_epoch(progress.epoch - 1, False, progress.total_batches)
            self._step_plateau("epoch", EPOCH_PLATEAU)
        loop.go_to_epoch(progress.epoch, progress.stage != "before", progress.total_batches)

        with agreement() as facts:
            self._update_placement(self._accumulation())
            self._load_data(is_checkpoint)
            facts.update(self._feed.facts() | self._feed.place_facts())
            facts.update(stage=progress.stage, global_step=self._trainer.global_step)

    def run_epoch(self, run_batches: Callable[[], None]) -> None:
        """Set the loader and the loop to the same batch, and run the rest of the epoch."""
        trainer = self._trainer
        if self._loop.is_forward_only:
            self._data = self._state()
            self._feed.go_to(self._data)
            run_batches()
            return

        stage = self._progress.stage
        accumulate = self._accumulation()
        trainer.accumulate_grad_batches = accumulate
        self._update_placement(accumulate)
        self._feed.go_to(self._state())
        plan, _ = self._feed.remaining()
        done = self._measure_epoch(plan)

        self._progress = replace(self._progress, accumulate=(self._initial_accumulate, accumulate))
        if stage != "used_up":
            self._plan = plan
            self._first_batch = done
            self._absorbed = 0
            self._progress = replace(self._progress, stage="within")
            self._mark_done(EPOCH_PLATEAU)
        try:
            if stage == "before":
                run_batches()
                return
            with self._loop.at_batch(done):
                self._do_pending_duties(ends_now=self._plan is not None and done == trainer.num_training_batches)
                run_batches()
        finally:
            self._place.length = None
            self._was_stopped = self._loop.is_stopping

    def begin_batch(self) -> None:
        self._strike_off_done_duties()
        self._steps.begin_batch()
        self._requeue.release()
        _, accumulate = self._progress.accumulate
        if self._plan is not None and self._trainer.accumulate_grad_batches != accumulate:
            warn(
                "accumulate_grad_batches changed within an epoch, so a resume may repeat the rows of one step. "
                "Change it in on_train_epoch_start."
            )

    def end_batch(self) -> None:
        self._absorb(batch_ended=True)

    def begin_validation_batch(self) -> None:
        self._requeue.release()

    def end_validation(self) -> None:
        self._mark_done(VALIDATION)

    def end_epoch(self) -> None:
        """Lightning ends an epoch on any stop. The rows that such a stop leaves are still to come."""
        self._strike_off_done_duties()
        if self._plan is not None and self._was_stopped:
            return
        self._use_up_epoch()
        loop = self._loop
        pending = frozenset({EPOCH_PLATEAU})
        self._progress = Progress(self._progress.epoch + 1, "before", loop.total_batches, loop.logger_step, pending)

    def _state(self) -> State:
        """The data's place after the last optimizer step."""
        if self._plan is not None:
            return self._plan.state_after(self._absorbed)
        return self._data or self._fresh_state(self._progress.epoch)

    def _fresh_state(self, epoch: int) -> State:
        """The start of an epoch of a run with no history. With `overfit_batches` every epoch is the first."""
        if self._trainer.overfit_batches:
            epoch = 0
        return plan_epoch(self._feed.lanes.recipe, self._feed.layout(), epoch).state

    def _load_data(self, is_checkpoint: bool) -> None:
        """Move the feed to `_data`, which checks that the data is still the same."""
        feed = self._feed
        if self._data and not is_checkpoint and feed.options.on_data_change == "error":
            # A second fit() on other data is meant, and there is no checkpoint to be true to.
            resumed = resume(self._data, feed.lanes.recipe, feed.layout(), "restart")
            if resumed.changes:
                self._data = resumed.state
        saved = self._data
        if saved and (saved.epoch or saved.position):
            feed.resume(saved)
            return
        feed.go_to(self._state())
        if is_checkpoint and not saved and self._trainer.is_global_zero:
            logger.warning(
                f"The checkpoint holds no state of lightning-latents, so the data starts afresh, at the beginning of "
                f"epoch {self._progress.epoch}. The optimizer and the step are kept."
            )

    def _accumulation(self) -> int:
        """Callbacks set it in a start hook, which Lightning does not run again within an epoch."""
        trainer = self._trainer
        given = int(trainer.accumulate_grad_batches)
        if self._progress.stage == "before":
            return given
        for callback in trainer.callbacks:
            if hasattr(callback, "get_accumulate_grad_batches"):
                return int(callback.get_accumulate_grad_batches(trainer.current_epoch))
        initial, current = self._progress.accumulate
        return current if given == initial else given

    def _measure_epoch(self, plan: TrainingPlan) -> int:
        """Tell Lightning the length of the epoch that ends with `plan`. Returns how many of its batches are done."""
        trainer = self._trainer
        stage = self._progress.stage
        whole_plan = self._feed.whole_plan()
        if stage == "used_up" or not len(plan):
            done = length = len(whole_plan)
        else:
            done = max(whole_plan.steps - plan.steps, 0) * plan.layout.accumulate
            # Regrouped rows may fill another number of batches than the rest of a whole epoch would.
            length = done + len(plan)
        self._place.length = length
        has_changed = self._loop.measure_again(length)
        if trainer.progress_bar_callback and (has_changed or stage != "before"):
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
        return int(min(done, trainer.num_training_batches))

    def _absorb(self, batch_ended: bool) -> None:
        """If the optimizer has stepped, count the batches so far, and note the duties that follow."""
        if self._plan is None or not self._steps.take_step(batch_ended):
            return
        loop = self._loop
        is_last = loop.fetched >= self._trainer.num_training_batches
        pending = {STEP_PLATEAU}
        if loop.validation_is_due():
            pending.add(VALIDATION)
        if not batch_ended:
            pending.add(STEP_SCHEDULERS)
            if is_last:
                pending.add(EPOCH_SCHEDULERS)
        self._absorbed = loop.fetched - self._first_batch
        self._progress = replace(
            self._progress,
            total_batches=loop.total_batches,
            logger_step=loop.logger_step + 1,
            pending=frozenset(pending),
        )
        if is_last:
            self._use_up_epoch()

    def _use_up_epoch(self) -> None:
        """Move the data to the start of the next epoch. Lightning has yet to end this one."""
        if self._plan is None:
            return
        if self._trainer.overfit_batches:
            self._data = self._fresh_state(0)
        else:
            self._data = self._plan.following().state
        self._plan = None
        self._progress = replace(self._progress, stage="used_up")

    def _strike_off_done_duties(self) -> None:
        """No hook follows the plateau schedulers, which come last. But Lightning's counters show when they are done."""
        progress = self._progress
        if EPOCH_PLATEAU in progress.pending:
            are_done = self._trainer.current_epoch >= progress.epoch
        else:
            are_done = STEP_PLATEAU in progress.pending and self._loop.logger_step >= progress.logger_step
        if are_done:
            self._progress = replace(progress, pending=frozenset())

    def _mark_done(self, duty: str) -> None:
        self._progress = replace(self._progress, pending=self._progress.pending - {duty})

    def _do_pending_duties(self, ends_now: bool) -> None:
        """`ends_now` if a larger global batch or a lower limit leaves nothing of the epoch."""
        loop = self._loop
        if ends_now:
            self._use_up_epoch()
            due = {EPOCH_SCHEDULERS, VALIDATION} if loop.validation_is_due() else {EPOCH_SCHEDULERS}
            self._progress = replace(self._progress, pending=self._progress.pending | due)
        for interval, duty in (("step", STEP_SCHEDULERS), ("epoch", EPOCH_SCHEDULERS)):
            if duty in self._progress.pending:
                loop.step_schedulers(interval, plateau=False)
                self._mark_done(duty)
        if VALIDATION in self._progress.pending and self._trainer.enable_validation:
            loop.validate()
        self._mark_done(VALIDATION)
        if STEP_PLATEAU in self._progress.pending:
            self._step_plateau("step", STEP_PLATEAU)
            loop.logger_step = self._progress.logger_step

    def _step_plateau(self, interval: str, duty: str) -> None:
        """A metric that was to be logged after the checkpoint is lost. That must not make it impossible to resume."""
        configs = [config for config in self._trainer.lr_scheduler_configs if config.interval == interval]
        monitored = [config.monitor for config in configs if config.reduce_on_plateau]
        if all(name in self._trainer.callback_metrics for name in monitored):
            self._loop.step_schedulers(interval, plateau=True)
        self._mark_done(duty)
