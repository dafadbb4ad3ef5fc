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
from lightning_latents.loading.feeds.place import TrainerPlace, Weights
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
from lightning_latents.trainer.resume.lengths import EpochLength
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
        self._length = EpochLength(trainer, loop, fit.feed, fit.place)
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
        self._place.steer = None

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
            self._place.steer = self.set_weights
            self._feed.repeat_early_calls()
            facts.update(self._feed.facts() | self._feed.place_facts())
            facts.update(stage=progress.stage, global_step=self._trainer.global_step)

    def begin_epoch(self) -> None:
        """Let the other start hooks see this epoch's length. They may yet change it."""
        if self._feed.is_steered and not self._loop.is_forward_only:
            self._length.measure(self._rest_of_epoch(), self._account.progress)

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
        plan = self._rest_of_epoch()
        done = self._length.measure(plan, self._account.progress)
        self._length.show(is_resumed=stage != "before")
        self._length.warn_of_what_it_breaks(plan)

        account = self._account.with_progress(accumulate=(self._initial_accumulate, accumulate))
        account = account.with_progress(length=self._length.to_save)
        if stage != "used_up":
            account = replace(account, plan=plan, first_batch=done, absorbed=0, counted=self._steps.batch)
            account = account.with_progress(stage="within").with_done([EPOCH_PLATEAU])
        self._account = account
        self._batch_size.after_planning()
        try:
            if not trainer.num_training_batches:
                self._pass_empty_epoch()
                return
            if stage == "before":
                run_batches()
                return
            with self._loop.at_batch(done):
                self._do_pending_duties(ends_now=stage == "within" and done == trainer.num_training_batches)
                run_batches()
        finally:
            self._length.end_epoch()
            self._was_stopped = self._loop.is_stopping

    def set_weights(self, weights: Weights, step: int | None) -> None:
        """Add a stage, by default from the first step of which Lightning has had no batch."""
        self._absorb(batch_ended=False)
        account = self._account
        if account.plan is None:
            edited = self._rest_of_epoch().with_weights(weights, step, taken=0, done=0)
            self._account = replace(account, data=edited.state)
            self._feed.go_to(edited.state)
            return

        taken = self._loop.taken
        plan = account.plan.with_weights(weights, step, taken - account.first_batch, account.absorbed)
        if plan is account.plan:
            return
        done = account.plan.batches_before(plan)
        self._account = replace(
            account, plan=plan, first_batch=account.first_batch + done, absorbed=account.absorbed - done
        )
        self._place.follow(plan)
        if self._place.length is not None and taken < self._trainer.num_training_batches:
            self._resize_epoch(plan)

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
        if STEP_SCHEDULERS in self._account.progress.pending:  # the state was asked for just before they stepped
            self._account = self._account.with_done([STEP_SCHEDULERS, EPOCH_SCHEDULERS])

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
        pending = frozenset(() if account.progress.length == 0 else [EPOCH_PLATEAU])
        progress = Progress(account.progress.epoch + 1, "before", loop.total_batches, loop.logger_step, pending)
        self._account = replace(account, progress=progress)

    def _rest_of_epoch(self) -> TrainingPlan:
        """Move the feed to the data's place, and plan from there."""
        self._feed.go_to(self.state())
        return self._feed.remaining()[0]

    def _pass_empty_epoch(self) -> None:
        """A skip has taken all its rows. Schedulers count the epoch, but there is nothing new to validate."""
        if self._account.plan is not None:
            self._end_here({EPOCH_SCHEDULERS})
        self._loop.forget_the_last_epochs_batches()
        if EPOCH_SCHEDULERS in self._account.progress.pending:
            self._step_schedulers(EPOCH_SCHEDULERS)

    def _resize_epoch(self, plan: TrainingPlan) -> None:
        """Where buckets differ in size, other weights give the rest of the epoch another number of steps."""
        account = self._account
        loop = self._loop
        self._length.resize(account.first_batch + len(plan), plan)
        self._account = account.with_progress(length=self._length.to_save)
        if loop.taken < self._trainer.num_training_batches:
            return
        loop.make_this_batch_the_last()
        if loop.taken > account.first_batch + account.absorbed:
            return  # its step is still to come, and Lightning then ends the epoch as usual
        is_to_validate = not self._trainer.validating and loop.validation_is_due()
        self._end_here({EPOCH_SCHEDULERS, VALIDATION} if is_to_validate else {EPOCH_SCHEDULERS})
        if STEP_SCHEDULERS not in account.progress.pending:  # Lightning is past the point where it steps them
            self._step_schedulers(EPOCH_SCHEDULERS)

    def _end_here(self, duties: set[str]) -> None:
        """The epoch has no further step, which was not known at the last one. So more duties follow that."""
        account = self._used_up(self._account)
        self._account = account.with_progress(pending=account.progress.pending | duties)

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
        """`ends_now` if a skip, a larger global batch or a lower limit leaves nothing of the epoch."""
        loop = self._loop
        if ends_now:
            # A count of batches has had its turn at this batch already, unless the batches are counted anew.
            is_settled = self._feed.is_steered and isinstance(self._trainer.val_check_interval, int)
            is_to_validate = not is_settled and loop.validation_is_due()
            self._end_here({EPOCH_SCHEDULERS, VALIDATION} if is_to_validate else {EPOCH_SCHEDULERS})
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
