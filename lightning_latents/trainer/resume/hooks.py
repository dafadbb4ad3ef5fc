"""The callback that a `LatentDataModule` adds to the Trainer. It has no base class, so both import names share it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from lightning_latents.errors import warn
from lightning_latents.loading.distributed.agreement import agreement
from lightning_latents.loading.feeds.training import TrainingFeed
from lightning_latents.loading.loader import LatentLoader, feed_of
from lightning_latents.order.saving.state import State
from lightning_latents.trainer.internals import FitLoop
from lightning_latents.trainer.resume.driver import Driver, Fit
from lightning_latents.trainer.resume.lengths import StepEstimate
from lightning_latents.trainer.resume.progress import Progress, read_checkpoint, write_checkpoint


@dataclass(frozen=True)
class _Start:
    """Where the next fit starts."""

    data: State | None = None
    progress: Progress | None = None
    is_checkpoint: bool = False
    global_step: int | None = None  # where an earlier fit left it; other training makes it stale


class ResumeHooks:
    """Writes and reads our entry in checkpoints, and passes the Trainer's hooks on to a `Driver`.

    It goes first among the callbacks, and stays after a fit for `save_checkpoint` and a second `fit()`.
    """

    def __init__(self) -> None:
        self._start = _Start()
        self._fit: Fit | None = None  # from the DataModule's `setup` to its `teardown`
        self._loader: LatentLoader | None = None  # likewise
        self._driver: Driver | None = None  # while the fit loop runs
        self._damage: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_fit": None, "_loader": None, "_driver": None}

    def attach(
        self, trainer: Any, loader: LatentLoader, update_placement: Callable[[int], None], loaded: State | None
    ) -> None:
        """Keep this loader's place for the coming fit. `loaded` is a state that the user has loaded by hand."""
        feed = cast(TrainingFeed, feed_of(loader))
        loop = FitLoop(trainer)
        loop.wrap(self._run_fit, self._run_epoch)
        self._start = _Start(loaded, is_checkpoint=True) if loaded else self._valid_start(trainer)
        self._loader = loader
        self._fit = Fit(trainer, loop, feed, feed.hand_over(self._absorbed), update_placement)
        feed.go_to(None)
        if feed.is_steered:
            estimate = StepEstimate(trainer, loop, feed, self._absorbed)
            loop.correct_estimated_steps(lambda steps: estimate(steps) if self._is_only_loader(loop) else steps)

    def detach(self) -> None:
        """Give the place back to the loader, where the fit has left it."""
        fit = self._fit
        if fit is None:
            return
        if self._driver:  # an interrupt has cut the end of `_run_fit` short
            self._end_fit(fit, is_checkpoint=False)
        fit.loop.unwrap()
        fit.feed.take_back()
        self._fit = None
        self._loader = None
        if self._start.data and not self._start.is_checkpoint:
            fit.feed.go_to(self._start.data)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        start = self._valid_start(trainer)
        if self._driver:
            write_checkpoint(checkpoint, *self._driver.checkpoint())
        elif start.data and start.progress:
            write_checkpoint(checkpoint, start.data, start.progress)
        elif self._fit and not start.is_checkpoint:
            loop = self._fit.loop
            write_checkpoint(checkpoint, self._absorbed(), Progress(0, "before", loop.total_batches, loop.logger_step))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # A learning-rate finder that runs between epochs restores its own checkpoint, and the place is as it was.
        if not self._fit or self._driver:
            return
        try:
            data, progress = read_checkpoint(checkpoint) or (None, None)
            self._start = _Start(data, progress, is_checkpoint=True)
        except Exception as error:
            self._damage = error  # raised where the other ranks can hear of it

    def on_train_epoch_start(self, *_: Any) -> None:
        if self._driver:
            self._driver.begin_epoch()

    def on_train_batch_start(self, *_: Any) -> None:
        if self._driver:
            self._driver.begin_batch()

    def on_train_batch_end(self, *_: Any) -> None:
        if self._driver:
            self._driver.end_batch()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self._driver:
            self._driver.begin_validation_batch()

    def on_validation_end(self, *_: Any) -> None:
        if self._driver:
            self._driver.end_validation()

    def on_train_epoch_end(self, *_: Any) -> None:
        if self._driver:
            self._driver.end_epoch()

    def _valid_start(self, trainer: Any) -> _Start:
        is_stale = self._start.global_step not in (None, trainer.global_step)
        return _Start() if is_stale else self._start

    def _absorbed(self) -> State:
        """The data's place after the last optimizer step."""
        assert self._fit is not None
        if self._driver:
            return self._driver.state()
        return self._start.data or self._fit.place.cursor.state(self._fit.feed.layout())

    def _run_fit(self, run: Callable[[], None]) -> None:
        fit = self._fit
        start = self._start
        assert fit is not None
        if self not in fit.trainer.callbacks:  # the Tuner runs its trials without callbacks
            run()
            return
        with agreement():
            damage = self._damage
            self._damage = None
            if damage:
                raise damage
        if not self._trains_on_our_loader(fit):
            self._start = _Start()
            self.detach()
            fit.feed.repeat_early_calls()
            run()
            return

        driver = Driver(fit, start.data, start.progress)
        self._driver = driver
        is_still_to_check = start.is_checkpoint  # if the checkpoint is refused, the next fit must refuse it too
        try:
            driver.start(start.is_checkpoint)
            is_still_to_check = False
            run()
        finally:
            self._end_fit(fit, is_still_to_check)

    def _end_fit(self, fit: Fit, is_checkpoint: bool) -> None:
        """Keep the driver's last place, for `save_checkpoint` and the next fit."""
        assert self._driver is not None
        self._driver.close()
        self._start = _Start(*self._driver.checkpoint(), is_checkpoint, fit.trainer.global_step)
        self._driver = None

    def _is_only_loader(self, loop: FitLoop) -> bool:
        loaders = loop.train_loaders()
        return len(loaders) == 1 and (loaders[0] is self._loader or loop.is_wrapped_by_strategy(self._loader))

    def _trains_on_our_loader(self, fit: Fit) -> bool:
        if self._is_only_loader(fit.loop):
            return True
        if fit.loop.train_loaders():
            warn(
                "train_dataloader() does not return LatentDataModule's own loader alone, so the Trainer cannot resume "
                "it exactly. Mix sources with a `train` list, and change batches with transforms."
            )
        return False

    def _run_epoch(self, run_batches: Callable[[], None]) -> None:
        fit = self._fit
        assert fit is not None
        if self._driver and self in fit.trainer.callbacks:
            self._driver.run_epoch(run_batches)
        else:
            fit.update_placement(fit.trainer.accumulate_grad_batches)
            run_batches()
