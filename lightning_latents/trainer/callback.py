"""The callback that a `LatentDataModule` adds to the Trainer. It has no base class, so both import names share it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_latents.errors import warn
from lightning_latents.loading.loader import LatentLoader
from lightning_latents.loading.ranks import agreement
from lightning_latents.order.state import State
from lightning_latents.trainer.driver import Driver
from lightning_latents.trainer.internals import FitLoop
from lightning_latents.trainer.progress import Progress, read_checkpoint, write_checkpoint


@dataclass(frozen=True)
class _Place:
    """Where the next fit starts."""

    data: State | None = None
    progress: Progress | None = None
    is_checkpoint: bool = False
    global_step: int | None = None  # where an earlier fit left it; other training makes it stale


@dataclass(frozen=True)
class _Fit:
    trainer: Any
    loop: FitLoop
    loader: LatentLoader
    sync: Callable[[], None]


class ResumeHooks:
    """It goes first among the callbacks, and stays after a fit for `save_checkpoint` and a second `fit()`."""

    def __init__(self) -> None:
        self._place = _Place()
        self._fit: _Fit | None = None
        self._driver: Driver | None = None
        self._damage: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_fit": None, "_driver": None}

    def attach(self, trainer: Any, loader: LatentLoader, sync: Callable[[], None], loaded: State | None) -> None:
        self._fit = _Fit(trainer, FitLoop(trainer), loader, sync)
        self._fit.loop.wrap(self._run_fit, self._run_epoch)
        self._place = _Place(loaded, is_checkpoint=True) if loaded else self._valid_place(trainer)
        assert loader._feed.cursor is not None
        loader._feed.cursor.load(None, loader._feed.layout())
        loader._feed.trainer_state = self._data

    def detach(self) -> None:
        if self._fit is None:
            return
        feed, data = self._fit.loader._feed, self._place.data
        self._fit.loop.unwrap()
        self._fit, feed.trainer_state = None, None
        if feed.cursor and data and not self._place.is_checkpoint:
            feed.cursor.load(data, feed.layout())

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._driver:
            write_checkpoint(checkpoint, *self._driver.place())
        elif (place := self._valid_place(trainer)).data and place.progress:
            write_checkpoint(checkpoint, place.data, place.progress)
        elif self._fit and not place.is_checkpoint:
            loop = self._fit.loop
            write_checkpoint(checkpoint, self._data(), Progress(0, "before", loop.total_batches, loop.logger_step))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # A learning-rate finder that runs between epochs restores its own checkpoint, and the place is as it was.
        if self._fit and not self._driver:
            try:
                data, progress = read_checkpoint(checkpoint) or (None, None)
                self._place = _Place(data, progress, is_checkpoint=True)
            except Exception as error:
                self._damage = error  # raised where the other ranks can hear of it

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

    def _valid_place(self, trainer: Any) -> _Place:
        return self._place if self._place.global_step in (None, trainer.global_step) else _Place()

    def _data(self) -> State:
        assert self._fit is not None
        if self._driver:
            return self._driver.place()[0]
        feed = self._fit.loader._feed
        assert feed.cursor is not None
        return self._place.data or feed.cursor.state(feed.layout())

    def _run_fit(self, run: Callable[[], None]) -> None:
        fit, place = self._fit, self._place
        assert fit is not None
        if self not in fit.trainer.callbacks:  # the Tuner runs its trials without callbacks
            run()
            return
        with agreement():
            damage, self._damage = self._damage, None
            if damage:
                raise damage
        if not self._is_our_loader(fit):
            run()
            return
        driver = Driver(fit.trainer, fit.loop, fit.loader._feed, fit.sync)
        try:
            driver.start(place.data, place.progress, place.is_checkpoint)
            self._driver = driver
            run()
        finally:
            driver.close()
            if self._driver:
                self._place, self._driver = _Place(*driver.place(), False, fit.trainer.global_step), None

    def _is_our_loader(self, fit: _Fit) -> bool:
        loaders = fit.loop.train_loaders()
        if len(loaders) == 1 and loaders[0] is fit.loader:
            return True
        if loaders:
            warn(
                "train_dataloader() does not return LatentDataModule's own loader alone, so the Trainer cannot resume "
                "it exactly. Mix sources with a `train` list, and change batches with transforms."
            )
        self._place = _Place()
        self.detach()
        return False

    def _run_epoch(self, run_batches: Callable[[], None]) -> None:
        assert self._fit is not None
        if self._driver and self in self._fit.trainer.callbacks:
            self._driver.run_epoch(run_batches)
            return
        self._fit.sync()
        run_batches()
