"""Keep the data's place and the Trainer's loops together: in every checkpoint, and after every resume.

Rows count once an optimizer step has absorbed them. A checkpoint holds the place after the last such step, whenever it
is taken, and what Lightning still owed that step. A resume moves Lightning's counters there and pays what was owed.
"""

import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_latents.errors import warn
from lightning_latents.loading.feed import Feed
from lightning_latents.loading.log import logger
from lightning_latents.loading.ranks import agreement
from lightning_latents.order.quotas import at_epoch, first_state
from lightning_latents.order.resume import resume
from lightning_latents.order.state import State
from lightning_latents.order.training import TrainingPlan
from lightning_latents.trainer.internals import FitLoop
from lightning_latents.trainer.progress import (
    EPOCH_PLATEAU,
    EPOCH_SCHEDULERS,
    STEP_PLATEAU,
    STEP_SCHEDULERS,
    VALIDATION,
    Progress,
)
from lightning_latents.trainer.signals import HeldSignal
from lightning_latents.trainer.steps import StepWatch


class Driver:
    """Serves one run of the fit loop. `sync` passes the Trainer's batch size and accumulation on to the feed."""

    def __init__(self, trainer: Any, loop: FitLoop, feed: Feed, sync: Callable[[], None]) -> None:
        self._trainer, self._loop, self._feed, self._sync = trainer, loop, feed, sync
        self._initial_accumulate = trainer.accumulate_grad_batches
        self._steps, self._requeue = StepWatch(trainer), HeldSignal(trainer, loop.requeue_signal)
        if loop.polls_for_sigterm:
            loop.poll_for_sigterm_only_if(HeldSignal(trainer, signal.SIGTERM).release)
        self._progress = Progress(loop.next_whole_epoch, "before", loop.total_batches, loop.logger_step)
        self._data: State | None = None  # none until the first epoch settles the layout
        self._plan: TrainingPlan | None = None  # the rest of the epoch from `_data`, while its batches run
        self._first_batch = self._absorbed = 0  # Lightning's number of the plan's first batch; batches since then
        self._was_stopped = False

    def close(self) -> None:
        self._steps.close()

    def place(self) -> tuple[State, Progress]:
        """What a checkpoint taken now must hold."""
        self._absorb(batch_ended=False)
        self._settle()
        return self.data(), replace(self._progress, metrics=self._loop.metrics())

    def data(self) -> State:
        if self._plan is not None:
            return self._plan.state_after(self._absorbed)
        return self._data or self._fresh(self._progress.epoch)

    def start(self, data: State | None, progress: Progress | None, is_checkpoint: bool) -> None:
        """Go to a saved place. With no `progress` the data decides the epoch, and with no `data` Lightning does."""
        if data and not progress:
            progress = replace(self._progress, epoch=data.epoch, stage="within" if data.position else "before")
        self._data, self._progress = data, progress or self._progress
        progress, loop = self._progress, self._loop
        loop.logger_step = progress.logger_step - (STEP_PLATEAU in progress.owed)
        loop.restore_metrics(progress.metrics)
        if EPOCH_PLATEAU in progress.owed:
            loop.go_to_epoch(progress.epoch - 1, False, progress.total_batches)
            self._step_plateau("epoch", EPOCH_PLATEAU)
        loop.go_to_epoch(progress.epoch, progress.stage != "before", progress.total_batches)

        with agreement() as facts:
            self._sync()
            self._feed.accumulate = self._accumulation()
            self._check_data(is_checkpoint)
            facts.update(self._feed.facts(), stage=progress.stage, global_step=self._trainer.global_step)

    def run_epoch(self, run_batches: Callable[[], None]) -> None:
        trainer, loop, feed, before = self._trainer, self._loop, self._feed, self._progress
        assert feed.cursor is not None
        if loop.is_forward_only:
            self._data = self.data()
            feed.cursor.load(self._data, feed.layout())
            run_batches()
            return
        trainer.accumulate_grad_batches = self._accumulation()
        self._sync()
        feed.cursor.load(self.data(), feed.layout())
        plan, whole_plan = feed.cursor.plan(feed.layout()), feed.whole_plan()
        assert isinstance(whole_plan, TrainingPlan)
        done, left = max(whole_plan.steps - plan.steps, 0) * feed.accumulate, len(plan)
        if before.stage == "used_up" or not left:
            done, left = len(whole_plan), 0
        # Regrouped rows may fill another number of batches than the rest of a whole epoch would.
        feed.epoch_length = done + left
        if (loop.measure_again(done + left) or before.stage != "before") and trainer.progress_bar_callback:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)

        done = min(done, trainer.num_training_batches)
        self._progress = replace(before, accumulate=(self._initial_accumulate, feed.accumulate))
        if before.stage != "used_up":
            self._plan, self._first_batch, self._absorbed = plan, done, 0
            self._progress = replace(self._progress, stage="within", owed=before.owed - {EPOCH_PLATEAU})
        try:
            if before.stage == "before":
                run_batches()
                return
            with loop.at_batch(done):
                self._pay_what_is_owed(ends_now=self._plan is not None and done == trainer.num_training_batches)
                run_batches()
        finally:
            feed.epoch_length, self._was_stopped = None, loop.is_stopping

    def begin_batch(self) -> None:
        self._settle()
        self._steps.begin_batch()
        self._requeue.release()
        if self._plan is not None and self._trainer.accumulate_grad_batches != self._progress.accumulate[1]:
            warn(
                "accumulate_grad_batches changed within an epoch, so a resume may repeat the rows of one step. "
                "Change it in on_train_epoch_start."
            )

    def end_batch(self) -> None:
        self._absorb(batch_ended=True)

    def begin_validation_batch(self) -> None:
        self._requeue.release()

    def end_validation(self) -> None:
        self._paid(VALIDATION)

    def end_epoch(self) -> None:
        """Lightning ends an epoch on any stop. The rows that such a stop leaves are still to come."""
        self._settle()
        if self._plan is not None and self._was_stopped:
            return
        self._use_up()
        counts = self._loop.total_batches, self._loop.logger_step
        self._progress = Progress(self._progress.epoch + 1, "before", *counts, frozenset({EPOCH_PLATEAU}))

    def _absorb(self, batch_ended: bool) -> None:
        if self._plan is None or not self._steps.take_step(batch_ended):
            return
        loop = self._loop
        is_last = loop.fetched >= self._trainer.num_training_batches
        owed = {STEP_PLATEAU, VALIDATION} if loop.validation_is_due() else {STEP_PLATEAU}
        if not batch_ended:
            owed |= {STEP_SCHEDULERS, EPOCH_SCHEDULERS} if is_last else {STEP_SCHEDULERS}
        self._absorbed = loop.fetched - self._first_batch
        self._progress = replace(
            self._progress, total_batches=loop.total_batches, logger_step=loop.logger_step + 1, owed=frozenset(owed)
        )
        if is_last:
            self._use_up()

    def _settle(self) -> None:
        """Strike off what Lightning's counters show to be done."""
        progress = self._progress
        if EPOCH_PLATEAU in progress.owed:
            is_done = self._trainer.current_epoch >= progress.epoch
        else:
            is_done = self._loop.logger_step >= progress.logger_step and STEP_PLATEAU in progress.owed
        if is_done:
            self._progress = replace(progress, owed=frozenset())

    def _paid(self, duty: str) -> None:
        self._progress = replace(self._progress, owed=self._progress.owed - {duty})

    def _use_up(self) -> None:
        if self._plan is None:
            return
        state, recipe = self._plan.state, self._feed.lanes.recipe
        is_same = self._trainer.overfit_batches > 0
        self._data = self._fresh(0) if is_same else at_epoch(state, state.epoch + 1, recipe, self._plan.layout)
        self._plan, self._progress = None, replace(self._progress, stage="used_up")

    def _pay_what_is_owed(self, ends_now: bool) -> None:
        """`ends_now` if a larger global batch or a lower limit leaves nothing of the epoch."""
        loop = self._loop
        if ends_now:
            self._use_up()
            due = {EPOCH_SCHEDULERS, VALIDATION} if loop.validation_is_due() else {EPOCH_SCHEDULERS}
            self._progress = replace(self._progress, owed=self._progress.owed | due)
        for interval, duty in (("step", STEP_SCHEDULERS), ("epoch", EPOCH_SCHEDULERS)):
            if duty in self._progress.owed:
                loop.step_schedulers(interval, plateau=False)
                self._paid(duty)
        if VALIDATION in self._progress.owed and self._trainer.enable_validation:
            loop.validate()
        self._paid(VALIDATION)
        if STEP_PLATEAU in self._progress.owed:
            self._step_plateau("step", STEP_PLATEAU)
            loop.logger_step = self._progress.logger_step

    def _step_plateau(self, interval: str, duty: str) -> None:
        """A metric that was to be logged after the checkpoint is lost. That must not make it impossible to resume."""
        configs = [config for config in self._trainer.lr_scheduler_configs if config.interval == interval]
        if all(config.monitor in self._trainer.callback_metrics for config in configs if config.reduce_on_plateau):
            self._loop.step_schedulers(interval, plateau=True)
        self._paid(duty)

    def _accumulation(self) -> int:
        """Callbacks set it in a start hook, which Lightning does not run again within an epoch."""
        trainer, (initial, current) = self._trainer, self._progress.accumulate
        given = int(trainer.accumulate_grad_batches)
        if self._progress.stage == "before":
            return given
        for callback in trainer.callbacks:
            if hasattr(callback, "get_accumulate_grad_batches"):
                return int(callback.get_accumulate_grad_batches(trainer.current_epoch))
        return current if given == initial else given

    def _check_data(self, is_checkpoint: bool) -> None:
        feed, saved = self._feed, self._data
        assert feed.cursor is not None
        if saved and not is_checkpoint and feed.options.on_data_change == "error":
            # A second fit() on other data is meant, and there is no checkpoint to be true to.
            resumed = resume(saved, feed.lanes.recipe, feed.layout(), "restart")
            self._data = saved = resumed.state if resumed.changes else saved
        if saved and (saved.epoch or saved.position):
            feed.resume(saved)
            return
        feed.cursor.load(self.data(), feed.layout())
        if is_checkpoint and not saved and self._trainer.is_global_zero:
            logger.warning(
                f"The checkpoint holds no state of lightning-latents, so the data starts afresh, at the beginning of "
                f"epoch {self._progress.epoch}. The optimizer and the step are kept."
            )

    def _fresh(self, epoch: int) -> State:
        """With `overfit_batches` every epoch is the first."""
        recipe, layout = self._feed.lanes.recipe, self._feed.layout()
        return at_epoch(first_state(recipe, layout), 0 if self._trainer.overfit_batches else epoch, recipe, layout)
