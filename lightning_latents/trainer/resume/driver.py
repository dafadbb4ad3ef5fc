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
from lightning_latents.loading.distributed.agreement import agreement
from lightning_latents.loading.feeds.place import TrainerPlace
from lightning_latents.loading.feeds.training import TrainingFeed
from lightning_latents.loading.loader import LatentLoader
from lightning_latents.loading.log import logger
from lightning_latents.order.plans.training import TrainingPlan, plan_epoch
from lightning_latents.order.saving.resume import resume
from lightning_latents.order.saving.state import State
from lightning_latents.order.steering.history import counted_from
from lightning_latents.trainer.internals import FitLoop
from lightning_latents.trainer.resume.account import Account
from lightning_latents.trainer.resume.batch_size import BatchSizeKeeper
from lightning_latents.trainer.resume.progress import (
    EPOCH_PLATEAU,
    EPOCH_SCHEDULERS,
    STEP_PLATEAU,
    STEP_SCHEDULERS,
    VALIDATION,
    Progress,
)
from lightning_latents.trainer.resume.signals import HeldSignals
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
    """Follows one run of the fit loop, and knows at any moment what a checkpoint must hold.

    It starts from a saved place. With no `progress` the data decides the epoch, and with no `data` Lightning does.
    """

    def __init__(self, fit: Fit, data: State | None, progress: Progress | None) -> None:
        trainer = fit.trainer
        loop = fit.loop
        self._trainer = trainer
        self._loop = loop
        self._feed = fit.feed
        self._place = fit.place
        self._update_placement = fit.update_placement
        self._initial_accumulate = trainer.accumulate_grad_batches
        self._was_stopped = False
        self._has_moved_the_loop = False  # until then, Lightning's counters say nothing of our duties

        if progress is None:
            progress = Progress(loop.next_whole_epoch, "before", loop.total_batches, loop.logger_step)
            if data:
                progress = replace(progress, epoch=data.epoch, stage="within" if data.position else "before")
        if data and data.step is None:
            data = counted_from(data, trainer.global_step)
        self._account = Account(progress, data)
        self._batch_size = BatchSizeKeeper(trainer.datamodule, progress.batch_sizes)

        self._steps = StepWatch(trainer, loop)
        sigterm = signal.SIGTERM if loop.polls_for_sigterm else None
        self._signals = HeldSignals(trainer, [loop.requeue_signal, sigterm])
        if sigterm:
            loop.poll_for_sigterm_only_if(lambda: sigterm in self._signals.release(loop.requeue_signal, sigterm))

    def close(self) -> None:
        self._steps.close()

    def state(self) -> State:
        """The data's place after the last optimizer step."""
        self._absorb(batch_ended=False)
        return self._account.state() or self._fresh_state(self._account.progress.epoch)

    def checkpoint(self) -> tuple[State, Progress]:
        """What a checkpoint taken now must hold."""
        state = self.state()
        self._strike_off_done_duties()
        progress = self._account.progress
        metrics = self._loop.metrics() if self._has_moved_the_loop else progress.metrics
        return state, replace(progress, metrics=metrics, batch_sizes=self._batch_size.sizes(self._account.plan))

    def start(self, is_checkpoint: bool) -> None:
        """Move Lightning's loop and the loader to the saved place."""
        loop = self._loop
        progress = self._account.progress
        loop.restore_metrics(progress.metrics)
        # Lightning moves its logger's step after the last of a step's duties.
        loop.logger_step = progress.logger_step - (STEP_PLATEAU in progress.pending)
        if EPOCH_PLATEAU in progress.pending:
            loop.go_to_epoch(progress.epoch - 1, False, progress.total_batches)
            self._step_schedulers(EPOCH_PLATEAU)
        loop.go_to_epoch(progress.epoch, progress.stage != "before", progress.total_batches)
        self._has_moved_the_loop = True

        with agreement() as facts:
            self._update_placement(self._accumulation())
            self._load_data(is_checkpoint)
            facts.update(self._feed.facts() | self._feed.place_facts())
            facts.update(stage=progress.stage, global_step=self._trainer.global_step)

    def run_epoch(self, run_batches: Callable[[], None]) -> None:
        """Set the loader and the loop to the same batch, and run the rest of the epoch."""
        trainer = self._trainer
        if self._loop.is_forward_only:
            self._account = replace(self._account, data=self.state())
            self._feed.go_to(self._account.data)
            run_batches()
            return

        stage = self._account.progress.stage
        accumulate = self._accumulation()
        trainer.accumulate_grad_batches = accumulate
        self._update_placement(accumulate)
        self._feed.go_to(self.state())
        plan, _ = self._feed.remaining()
        done = self._measure_epoch(plan)
        self._warn_of_a_step_across_epochs(plan)

        account = self._account.with_progress(accumulate=(self._initial_accumulate, accumulate))
        if stage != "used_up":
            account = replace(account, plan=plan, first_batch=done, absorbed=0, counted=self._steps.batch)
            account = account.with_progress(stage="within").with_done([EPOCH_PLATEAU])
        self._account = account
        self._batch_size.after_planning()
        try:
            if stage == "before":
                run_batches()
                return
            with self._loop.at_batch(done):
                self._do_pending_duties(ends_now=stage == "within" and done == trainer.num_training_batches)
                run_batches()
        finally:
            self._place.length = None
            self._was_stopped = self._loop.is_stopping

    def begin_batch(self) -> None:
        self._strike_off_done_duties()
        self._steps.begin_batch()
        if not self._loop.polls_for_sigterm:  # or that poll has covered this signal too
            self._signals.release(self._loop.requeue_signal)
        _, accumulate = self._account.progress.accumulate
        if self._account.plan is not None and self._trainer.accumulate_grad_batches != accumulate:
            warn(
                "accumulate_grad_batches changed within an epoch, so a resume may repeat the rows of one step. "
                "Change it in on_train_epoch_start."
            )

    def end_batch(self) -> None:
        self._absorb(batch_ended=True)

    def begin_validation_batch(self) -> None:
        # Another loader may give the ranks different numbers of batches, and then a collective would hang.
        if all(isinstance(loader, LatentLoader) for loader in self._loop.val_loaders()):
            self._signals.release(self._loop.requeue_signal)

    def end_validation(self) -> None:
        self._account = self._account.with_done([VALIDATION])

    def end_epoch(self) -> None:
        """Lightning ends an epoch on any stop. The rows that such a stop leaves are still to come."""
        self._strike_off_done_duties()
        if self._account.plan is not None and self._was_stopped:
            return
        account = self._used_up(self._account)
        loop = self._loop
        pending = frozenset({EPOCH_PLATEAU})
        progress = Progress(account.progress.epoch + 1, "before", loop.total_batches, loop.logger_step, pending)
        self._account = replace(account, progress=progress)

    def _fresh_state(self, epoch: int) -> State:
        """The start of an epoch of a run with no history. With `overfit_batches` every epoch is the first."""
        if self._trainer.overfit_batches:
            epoch = 0
        state = plan_epoch(self._feed.lanes.recipe, self._feed.layout(), epoch).state
        return counted_from(state, self._trainer.global_step)

    def _load_data(self, is_checkpoint: bool) -> None:
        """Move the feed to the saved state, which checks that the data is still the same."""
        feed = self._feed
        saved = self._account.data
        if saved and not is_checkpoint and feed.options.on_data_change == "error":
            # A second fit() on other data is meant, and there is no checkpoint to be true to.
            resumed = resume(saved, feed.lanes.resumed(feed.dataset, saved).recipe, feed.layout(), "restart")
            if resumed.changes:
                saved = resumed.state
                self._account = replace(self._account, data=saved)
        if saved and (saved.epoch or saved.position):
            feed.resume(saved)
            return
        feed.go_to(self.state())
        if is_checkpoint and not saved and self._trainer.is_global_zero:
            logger.warning(
                f"The checkpoint holds no state of lightning-latents, so the data starts afresh, at the beginning of "
                f"epoch {self._account.progress.epoch}. The optimizer and the step are kept."
            )

    def _accumulation(self) -> int:
        """Callbacks set it in a start hook, which Lightning does not run again within an epoch."""
        trainer = self._trainer
        progress = self._account.progress
        given = int(trainer.accumulate_grad_batches)
        if progress.stage == "before":
            return given
        for callback in trainer.callbacks:
            if hasattr(callback, "get_accumulate_grad_batches"):
                return int(callback.get_accumulate_grad_batches(trainer.current_epoch))
        initial, current = progress.accumulate
        return current if given == initial else given

    def _measure_epoch(self, plan: TrainingPlan) -> int:
        """Tell Lightning the length of the epoch that ends with `plan`. Returns how many of its batches are done."""
        trainer = self._trainer
        stage = self._account.progress.stage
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

    def _warn_of_a_step_across_epochs(self, plan: TrainingPlan) -> None:
        trainer = self._trainer
        accumulate = plan.layout.accumulate
        if plan.layout.even_steps and trainer.num_training_batches % accumulate and not trainer.fast_dev_run:
            warn(
                f"limit_train_batches ends the epoch after {trainer.num_training_batches} batches, but this strategy "
                f"steps after every {accumulate}, by a count that runs on into the next epoch. So a resume can lose "
                f"rows. Make the limit a multiple of {accumulate}."
            )

    def _absorb(self, batch_ended: bool) -> None:
        """If the optimizer has stepped, count the batches so far, and note the duties that follow."""
        account = self._account
        steps = self._steps
        if account.plan is None or account.counted is steps.batch or not steps.has_stepped(batch_ended):
            return
        loop = self._loop
        is_last = loop.fetched >= self._trainer.num_training_batches
        pending = {STEP_PLATEAU}
        if loop.validation_is_due():
            pending.add(VALIDATION)
        if not batch_ended and not steps.have_schedulers_stepped():
            pending.add(STEP_SCHEDULERS)
            if is_last:
                pending.add(EPOCH_SCHEDULERS)
        account = replace(account, absorbed=loop.fetched - account.first_batch, counted=steps.batch)
        account = account.with_progress(
            total_batches=loop.total_batches, logger_step=loop.logger_step + 1, pending=frozenset(pending)
        )
        self._account = self._used_up(account) if is_last else account

    def _used_up(self, account: Account) -> Account:
        if account.plan is None:
            return account
        if self._trainer.overfit_batches:
            return account.used_up(self._fresh_state(0))
        plan = account.plan
        # `limit_train_batches` can end an epoch with a short step, which counts as a whole one.
        batches = account.absorbed + -account.absorbed % plan.layout.accumulate
        return account.used_up(plan.leave(batches, plan.state.epoch + 1))

    def _strike_off_done_duties(self) -> None:
        """No hook follows the schedulers. But Lightning's counters show when they are done."""
        account = self._account
        loop = self._loop
        if account.under_way:
            duty, scheduler_steps = account.under_way
            if loop.scheduler_steps != scheduler_steps:
                self._account = account.with_done([duty])
        elif self._has_moved_the_loop and self._are_plateaus_done(account.progress):
            self._account = account.with_done(account.progress.pending)

    def _are_plateaus_done(self, progress: Progress) -> bool:
        """They are the last of the duties."""
        if EPOCH_PLATEAU in progress.pending:
            return bool(self._trainer.current_epoch >= progress.epoch)
        return STEP_PLATEAU in progress.pending and self._loop.logger_step >= progress.logger_step

    def _do_pending_duties(self, ends_now: bool) -> None:
        """`ends_now` if a larger global batch or a lower limit leaves nothing of the epoch."""
        loop = self._loop
        if ends_now:
            due = {EPOCH_SCHEDULERS, VALIDATION} if loop.validation_is_due() else {EPOCH_SCHEDULERS}
            account = self._used_up(self._account)
            self._account = account.with_progress(pending=account.progress.pending | due)
        pending = self._account.progress.pending
        for duty in (STEP_SCHEDULERS, EPOCH_SCHEDULERS):
            if duty in pending:
                self._step_schedulers(duty)
        if VALIDATION in pending and self._trainer.enable_validation:
            loop.validate()
        self._account = self._account.with_done([VALIDATION])
        if STEP_PLATEAU in pending:
            self._step_schedulers(STEP_PLATEAU)
            loop.logger_step = self._account.progress.logger_step

    def _step_schedulers(self, duty: str) -> None:
        interval = "step" if duty in (STEP_SCHEDULERS, STEP_PLATEAU) else "epoch"
        is_plateau = duty in (STEP_PLATEAU, EPOCH_PLATEAU)
        self._account = replace(self._account, under_way=(duty, self._loop.scheduler_steps))
        if not is_plateau or self._are_monitored_metrics_known(interval):
            self._loop.step_schedulers(interval, plateau=is_plateau)
        self._account = self._account.with_done([duty])

    def _are_monitored_metrics_known(self, interval: str) -> bool:
        """A metric that was to be logged after the checkpoint is lost. That must not make it impossible to resume."""
        configs = [config for config in self._trainer.lr_scheduler_configs if config.interval == interval]
        monitored = [config.monitor for config in configs if config.reduce_on_plateau]
        return all(name in self._trainer.callback_metrics for name in monitored)
