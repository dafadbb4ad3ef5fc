"""All that we use of Lightning's private parts, under either of its import names.

No public hook can move the fit loop to a given batch, or choose the rows that are predicted. Each class here checks at
once that its parts are there, and the tests run against the oldest and the newest release that the project admits.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch

from lightning_latents.errors import LatentsError, SkipRow

Wrapper = Callable[[Callable[[], None]], None]  # gets the original function, and calls it

_FIT_PARTS = (
    "_accelerator_connector.cluster_environment",
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    "fit_loop._can_stop_early",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._data_source.dataloader",
    "fit_loop.max_batches",
    "fit_loop._restarting",
    "fit_loop._skip_backward",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.setup_data",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    "fit_loop.epoch_loop.reset",
    "fit_loop.epoch_loop.scheduler_progress.total.completed",
    "fit_loop.epoch_loop.update_lr_schedulers",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._restarting",
)


class FitLoop:
    """Reads and moves the counters of a Trainer's fit loop."""

    def __init__(self, trainer: Any) -> None:
        for part in _FIT_PARTS:
            try:
                attrgetter(part)(trainer)
            except AttributeError:
                raise LatentsError(
                    f"This release of Lightning has no `Trainer.{part}`, which exact resuming needs. "
                    "Install a release that lightning-latents admits, or upgrade lightning-latents."
                ) from None
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        self._batches = self._epoch.batch_progress

    def wrap(self, fit: Wrapper, epoch: Wrapper) -> None:
        """Send the whole fit, and each epoch's batches, through these functions."""
        self.unwrap()
        self._fit.run = partial(fit, self._fit.run)
        self._epoch.run = lambda _: epoch(self._run_batches)

    def unwrap(self) -> None:
        vars(self._fit).pop("run", None)
        vars(self._epoch).pop("run", None)
        vars(self._epoch).pop("_broadcast_sigterm_tensor", None)
        trainer_class = type(self._trainer)
        self._trainer.__class__ = vars(trainer_class).get("_original", trainer_class)

    @property
    def polls_for_sigterm(self) -> bool:
        """Newer releases ask rank 0 before each batch, in a collective, and stop all ranks if it had the signal."""
        return self._trainer.world_size > 1 and hasattr(self._epoch, "_broadcast_sigterm_tensor")

    def poll_for_sigterm_only_if(self, received: Callable[[], bool]) -> None:
        """`received` takes the place of that collective, so a batch costs no more than before."""
        poll = partial(type(self._epoch)._broadcast_sigterm_tensor, self._epoch)
        self._epoch._broadcast_sigterm_tensor = lambda: received() and poll()

    def _run_batches(self) -> None:
        # Lightning keeps an iterator that it made before the epoch was settled.
        iter(self._fit._data_fetcher)
        type(self._epoch).run(self._epoch, self._fit._data_fetcher)

    @property
    def fetched(self) -> int:
        """The batches of this epoch that Lightning has taken, counting those before a resume."""
        return int(self._fit._data_fetcher.fetched)

    @property
    def taken(self) -> int:
        """The same, also between a resume and the first batch."""
        return max(self.fetched, int(self._batches.current.ready))

    @property
    def total_batches(self) -> int:
        return int(self._batches.total.ready)

    @property
    def scheduler_steps(self) -> int:
        """How often Lightning has stepped any learning-rate scheduler."""
        return int(self._epoch.scheduler_progress.total.completed)

    @property
    def logger_step(self) -> int:
        """It moves after a step's validation and schedulers."""
        return int(self._epoch._batches_that_stepped)

    @logger_step.setter
    def logger_step(self, step: int) -> None:
        self._epoch._batches_that_stepped = step

    @property
    def next_whole_epoch(self) -> int:
        """By Lightning's own counters: the epoch under way, unless its last batch has come."""
        epochs = self._fit.epoch_progress.current
        return int(epochs.started if self._batches.is_last_batch else epochs.processed)

    @property
    def is_stopping(self) -> bool:
        """`min_epochs` and `min_steps` overrule `should_stop`."""
        trainer = self._trainer
        is_out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        return bool(is_out_of_steps or (trainer.should_stop and self._fit._can_stop_early))

    @property
    def is_forward_only(self) -> bool:
        """Weight averaging ends with an epoch that only gathers BatchNorm statistics, under a made-up accumulation."""
        return bool(self._fit._skip_backward)

    @property
    def requeue_signal(self) -> int | None:
        environment = self._trainer._accelerator_connector.cluster_environment
        return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None

    def train_loaders(self) -> list[Any]:
        if self._fit._combined_loader is None:
            self._fit.setup_data()
        return [] if self._fit._combined_loader is None else list(self._fit._combined_loader.flattened)

    def val_loaders(self) -> list[Any]:
        """Those of the validation run under way."""
        return list(self._epoch.val_loop._combined_loader.flattened)

    def is_wrapped_by_strategy(self, loader: Any) -> bool:
        """Whether `train_dataloader()` returns this very loader, and the strategy wraps it, as XLA's does."""
        wraps = self._trainer.strategy.process_dataloader(loader) is not loader
        return wraps and self._fit._data_source.dataloader() is loader

    def limited(self, length: int) -> int:
        """What `limit_train_batches` leaves of an epoch."""
        limit = self._trainer.limit_train_batches
        return min(length, limit if isinstance(limit, int) else max(int(length * limit), 1))

    def set_length(self, batches: int) -> bool:
        """Give the epoch so many batches, also while it runs. Returns whether that is a change.

        Asking for the loader anew would restart it, and refuses an epoch that is empty or too short for the intervals.
        """
        trainer = self._trainer
        if self._fit.max_batches == batches:
            return False
        self._fit.max_batches = batches
        self._fit._combined_loader.limits = batches
        self._fit._data_fetcher.length = batches
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(int(batches * trainer.val_check_interval), 1)
        return True

    def make_this_batch_the_last(self) -> None:
        self._batches.is_last_batch = True

    def forget_the_last_epochs_batches(self) -> None:
        """For an epoch whose loop does not run. Its end then steps no plateau scheduler."""
        self._batches.reset_on_run()

    def correct_estimated_steps(self, correct: Callable[[int], int]) -> None:
        """Until `unwrap`, send `estimated_stepping_batches` through this function. Only a subclass can do that."""
        original = type(self._trainer)
        estimate = property(lambda trainer: correct(original.estimated_stepping_batches.fget(trainer)))
        members = {"estimated_stepping_batches": estimate, "_original": original, "__module__": original.__module__}
        self._trainer.__class__ = type(original.__name__, (original,), members)

    def go_to_epoch(self, epoch: int, started: bool, total_batches: int) -> None:
        """Replace what Lightning restored. For a `started` epoch it skips the start hooks, from release 2.5 on."""
        for counts in (self._fit.epoch_progress.current, self._fit.epoch_progress.total):
            counts.ready = counts.started = epoch + started
            counts.processed = counts.completed = epoch
        _set_all(self._batches.total, total_batches)
        self._batches.reset_on_run()
        # The public setter would pass its value down, and turns it on whenever `max_steps` is set.
        self._fit._restarting = started
        self._epoch._restarting = False
        self._epoch.val_loop._restarting = False

    @contextmanager
    def at_batch(self, done: int) -> Iterator[None]:
        """Within this block, the epoch's loop goes on as if it had just trained its first `done` batches."""
        _set_all(self._batches.current, done)
        self._batches.is_last_batch = done >= self._fit.max_batches
        self._fit._restarting = False  # or the epoch's end would not step plateau schedulers
        # The loop resets its counters as it starts. That one call now only removes this stand-in.
        self._epoch.reset = partial(vars(self._epoch).pop, "reset")
        try:
            yield
        finally:
            vars(self._epoch).pop("reset", None)

    def validation_is_due(self) -> bool:
        return bool(self._epoch._should_check_val_fx(self._fit._data_fetcher))

    def validate(self) -> None:
        connector = self._trainer._logger_connector
        first_loop_iter = connector._first_loop_iter
        self._trainer.validating = True
        self._epoch.val_loop.run()
        connector._first_loop_iter = first_loop_iter
        self._trainer.training = True

    def step_schedulers(self, interval: str, plateau: bool) -> None:
        self._epoch.update_lr_schedulers(interval, update_plateau_schedulers=plateau)

    def metrics(self) -> dict[str, float]:
        """The scalars that callbacks can monitor, and this rank's training means so far. It uses no collective."""
        connector = self._trainer._logger_connector
        # Within a batch the public property only collects. After the last, it would reduce over the ranks.
        in_batch = self._trainer.training and connector._first_loop_iter is not None
        metrics = dict(connector.callback_metrics if in_batch else connector._callback_metrics)
        for result in self._epoch._results.values():
            if result.meta.on_epoch and result.is_tensor and not result.has_reset and result._computed is None:
                divisor = result.cumulated_batch_size if result.meta.is_mean_reduction else 1
                metrics[result.meta.forked_name(on_step=False)] = result.value / divisor
        return {name: float(value) for name, value in metrics.items() if _is_scalar(value)}

    def restore_metrics(self, metrics: Mapping[str, float]) -> None:
        device = self._trainer.strategy.root_device
        for name, value in metrics.items():
            self._trainer._logger_connector._callback_metrics.setdefault(name, torch.tensor(value, device=device))


class LoaderSwap:
    """When the prediction loop asks for its loaders, it gets what `replace` makes of them. It keeps no predictions.

    The loop has built its iterator before `on_predict_start`, so this stands in for its data source, for one request.
    """

    def __init__(self, trainer: Any, replace: Callable[[Any], Iterable[Any]]) -> None:
        self._loop = trainer.predict_loop
        self._replace = replace
        self._source: Any = getattr(self._loop, "_data_source", None)
        if isinstance(self._source, LoaderSwap):
            raise LatentsError("The trainer has two PrecomputeLatents callbacks. Use one for each `predict` run.")
        if not hasattr(self._source, "dataloader") or not hasattr(self._loop, "return_predictions"):
            raise LatentsError(
                "PrecomputeLatents does not know the prediction loop of this release of Lightning. "
                "Upgrade lightning-latents, or write with LatentWriter."
            )
        self._loop.return_predictions = False
        self._loop._data_source = self

    def dataloader(self) -> Iterable[Any]:
        self.undo()
        return self._replace(self._source.dataloader())

    def undo(self) -> None:
        self._loop._data_source = self._source


class PredictStep:
    """Until `undo`, a `SkipRow` that `predict_step` raises becomes its result, and does not end the loop."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._step = trainer.strategy.predict_step
        self._arguments: tuple[Any, ...] = ()  # those after the batch, such as its index
        trainer.strategy.predict_step = self

    def __call__(self, batch: Any, *arguments: Any) -> Any:
        self._arguments = arguments
        try:
            return self._step(batch, *arguments)
        except SkipRow as skip:
            return skip.with_traceback(None)

    def run(self, batch: Any) -> Any:
        """Predict one more batch, as the loop would have done it in the place of its last one."""
        trainer = self._trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return self(trainer.strategy.batch_to_device(batch, dataloader_idx=0), *self._arguments)

    def undo(self) -> None:
        vars(self._trainer.strategy).pop("predict_step", None)


class AbsentLoader:
    """Stands in for a hook such as `val_dataloader`. Lightning looks through `__wrapped__`, and sees no such data."""

    def __init__(self, lightning_base: Any, split: str) -> None:
        self.__wrapped__ = getattr(lightning_base, f"{split}_dataloader")
        self._split = split

    def __call__(self) -> NoReturn:
        arguments = "val= or val_fraction=" if self._split == "val" else f"{self._split}="
        raise LatentsError(f"LatentDataModule was given no {self._split} data. Pass {arguments}.")


def is_tuning_batch_size(trainer: Any) -> bool:
    """Whether a `BatchSizeFinder`, which `Tuner.scale_batch_size` adds, is going to assign to `batch_size`."""
    return any(getattr(callback, "_batch_arg_name", None) == "batch_size" for callback in trainer.callbacks)


def worker_seeder(rank: int) -> Callable[[int], None] | None:
    """The `worker_init_fn` that Lightning gives a loader after `seed_everything(workers=True)`."""
    if os.environ.get("PL_SEED_WORKERS") != "1":
        return None
    from lightning.fabric.utilities.seed import pl_worker_init_function

    return partial(pl_worker_init_function, rank=rank)


def _set_all(counts: Any, value: int) -> None:
    counts.ready = counts.started = counts.processed = counts.completed = value


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
