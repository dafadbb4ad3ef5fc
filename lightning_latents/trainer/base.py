"""All of `LatentDataModule` but its base class, so that both of Lightning's import names share it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, ClassVar, Literal

from lightning_latents.config import BlockShuffle, Buckets, Pack, Sources
from lightning_latents.config.values import whole
from lightning_latents.errors import LatentsError, warn
from lightning_latents.lazy import cached_property
from lightning_latents.loading.assignments import Step
from lightning_latents.loading.distributed.agreement import agree_patiently
from lightning_latents.loading.distributed.ranks import given_ranks
from lightning_latents.loading.feeds.base import Feed
from lightning_latents.loading.feeds.batching import Batching
from lightning_latents.loading.feeds.evaluation import EvaluationFeed
from lightning_latents.loading.feeds.place import Placement
from lightning_latents.loading.feeds.training import TrainingFeed
from lightning_latents.loading.frameworks.samplers import RankSampler, UnshuffledRankSampler
from lightning_latents.loading.loader import LatentLoader, feed_of, loader_of, set_placement
from lightning_latents.loading.options import Options
from lightning_latents.order.plans.checks import largest_global_batch
from lightning_latents.order.saving.state import State
from lightning_latents.order.saving.stored import load_state
from lightning_latents.trainer.assignments import AssignmentWatch
from lightning_latents.trainer.internals import AbsentLoader, is_tuning_batch_size
from lightning_latents.trainer.resume.hooks import ResumeHooks
from lightning_latents.trainer.splits import SPLITS, Splits

_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class LatentData:
    """Read precomputed latents, embeddings or tokens in place, and resume exactly on any cluster shape."""

    _lightning_base: ClassVar[type]
    _callback_class: ClassVar[type[ResumeHooks]]
    trainer: Any

    def __init__(
        self,
        train: Sources | None = None,
        *,
        val: Sources | None = None,
        test: Sources | None = None,
        predict: Sources | None = None,
        val_fraction: float | None = None,
        split_seed: int = 0,
        split_by: str | None = None,
        batch_size: Mapping[int, int] | int | None = None,
        global_batch_size: Mapping[int, int] | int | None = None,
        eval_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: BlockShuffle | bool | Literal["block"] = True,
        seed: int = 0,
        drop_last: bool = True,
        epoch_size: int | None = None,
        bucket_by: Buckets | str | None = None,
        pack: Pack | None = None,
        loss_weight: str | None = None,
        skip_steps: Mapping[int, int] | None = None,
        transform: Callable[..., Any] | None = None,
        eval_transform: Callable[..., Any] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        batch_transforms: Sequence[Callable[..., Any]] = (),
        device_transforms: Sequence[Callable[..., Any]] = (),
        as_tuple: Sequence[str | int] | None = None,
        max_skipped: float = 0.5,
        pad_eval: bool = False,
        num_workers: int = 0,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: str | BaseContext | None = None,
        worker_init_fn: Callable[..., Any] | None = None,
        timeout: float = 0.0,
        metadata: bool = False,
        reseed: bool = False,
        on_data_change: Literal["error", "continue", "restart"] = "error",
    ) -> None:
        """Nothing is opened before `setup`.

        `batch_size` may be assigned later, and holds from the next epoch on. The other settings are read once, and
        assigning another value to one gives a warning.

        Args:
            train: A path, a map-style dataset, a `Source`, a mapping of its arguments, or a list of these, which is one
                mixture.
            val: The same for validation, where a list gives a loader for each source.
            test: The same for testing.
            predict: The same for prediction.
            val_fraction: Hold out this share of `train` for validation.
            split_seed: Decides which rows are held out. It is independent of `seed`.
            split_by: A field, "_key" or "_row". A hash of its value decides whether a row is held out, so rows that
                share a value stay together, and no filter or growth of the data moves a row to the other side.
            batch_size: Rows per rank and batch. A mapping `{step: rows}` changes it at those steps.
            global_batch_size: Instead, rows per optimizer step, over all ranks and accumulated batches. It may
                be such a mapping too.
            eval_batch_size: Rows per rank and batch in evaluation. By default as in training.
            rank: This process's place among the data-parallel ranks. By default the Trainer's, or without one that of
                the process group. Under Fabric with tensor parallelism, give it.
            world_size: The number of data-parallel ranks. Give it together with `rank`.
            shuffle: True, False, "block" or a `BlockShuffle`. Training only.
            seed: Decides the order and every draw.
            drop_last: Leave out the rows that do not fill an epoch's last step. Training only.
            epoch_size: Rows per epoch. By default as many as the sources hold.
            bucket_by: A field whose shape, or value if it is a scalar, is the same throughout a global batch. `Buckets`
                adds ranges, several fields, and a size for each bucket.
            pack: Put whole rows end to end, as this `Pack` says. Batch sizes and `epoch_size` then count packs.
            loss_weight: "rows", or a field that counts what a row adds to the loss. It adds `_loss_weight` to each
                batch: multiply the batch's mean loss by it, and the step's gradient is the same on any cluster.
            skip_steps: `{step: count}`. Before that step, pass over the rows of so many steps. Training only.
            transform: Called with each training row. It gets `rng=` if it names it, and may raise `SkipRow`.
            eval_transform: The same for validation, testing and prediction.
            collate_fn: Makes a batch of a list of rows.
            batch_transforms: Called with each whole batch, on the CPU. They get `training=` if they name it.
            device_transforms: The same, after the batch has moved to the device.
            as_tuple: Field names. Batches become tuples of these fields.
            max_skipped: The share of a rank's rows in an epoch that a transform may skip before that is an error.
            pad_eval: Fill every evaluation batch to its full size, for loops that gather batches from all ranks. It
                adds `_valid`, which is false for the filling.
            num_workers: Worker processes. With 0 a thread reads ahead, which is fastest without a `transform`.
            pin_memory: Gather batches into pinned memory.
            prefetch_factor: The most batches read ahead: by default 2 by each worker, or 2 to 8 by the thread.
            persistent_workers: Keep the workers between epochs.
            multiprocessing_context: "fork", "forkserver" or "spawn".
            worker_init_fn: Called in each worker with its number.
            timeout: Seconds to wait for a batch before that is an error. With 0 there is no limit.
            metadata: Add `_source`, `_row`, `_seed` and `_valid` to each batch.
            reseed: Seed the global generators from the place in the order, so that noise and dropout resume too.
            on_data_change: What to do when a checkpoint was trained on other data: "error", "continue" or "restart".
        """
        arguments = locals()
        super().__init__()
        self._options = Options.among(arguments)
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._splits = Splits(given, val_fraction, split_seed, split_by)
        self._eval_batch_size = None if eval_batch_size is None else whole("eval_batch_size", eval_batch_size)
        self._global_batch_size = global_batch_size
        self._ranks = given_ranks(rank, world_size)
        self.batch_size = batch_size  # public, because the Tuner sets it
        self._batching("train" if train is not None else "val")  # refuses sizes that cannot work

        self._loaders: dict[str, list[LatentLoader]] = {}
        self._callback: ResumeHooks | None = None
        self._loaded: State | None = None
        self._is_tuned = False
        for split in ("train", "val"):  # Lightning asks for these in the other's stage too
            hook = f"{split}_dataloader"
            if split not in self._splits and getattr(type(self), hook) is getattr(LatentData, hook):
                vars(self)[hook] = AbsentLoader(self._lightning_base, split)
        others = {name: arguments[name] for name in ("global_batch_size", "eval_batch_size", "rank", "world_size")}
        self._assignments = AssignmentWatch(self._options, self._splits.arguments() | others)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_assignments" in vars(self):
            self._assignments.check_attribute(self, name, value)

    def __repr__(self) -> str:
        sizes = {
            "batch_size": self.batch_size,
            "global_batch_size": self._global_batch_size,
            "eval_batch_size": self._eval_batch_size,
            "num_workers": self._options.num_workers,
        }
        given = [f"{name}={value}" for name, value in sizes.items() if value]
        return f"{type(self).__name__}({', '.join([str(self._splits), *given])})"

    def setup(self, stage: str | None = None) -> None:
        """Open the stage's sources, and check that all ranks see the same. Call it on every rank."""
        wanted = _SPLITS_OF_STAGE[getattr(stage, "value", stage)] if stage else SPLITS
        splits = [split for split in wanted if split in self._splits]
        self._is_tuned = self._is_in_trainer and is_tuning_batch_size(self.trainer)
        if self._is_tuned and self._global_batch_size:
            raise LatentsError(
                "The Tuner looks for the largest batch_size, but this DataModule was given global_batch_size. Tune one "
                "with batch_size=, then choose accumulate_grad_batches so that each batch is no larger than that."
            )
        agree_patiently(partial(self._open_and_describe, splits))
        if self._is_in_trainer and stage == "fit" and "train" in self._splits:
            self._join_trainer()

    def teardown(self, stage: str | None = None) -> None:
        """Stop all workers. The sources stay open."""
        if self._callback:
            self._callback.detach()
            self._callback = None
        for loaders in self._loaders.values():
            for loader in loaders:
                loader.close()

    def on_exception(self, exception: BaseException) -> None:
        LatentData.teardown(self)

    def train_dataloader(self) -> LatentLoader:
        is_fitting = self._is_in_trainer and self.trainer.state.fn == "fit"
        if is_fitting and not self._callback and "train" in self._splits:
            raise LatentsError(f"{type(self).__name__}.setup must call super().setup(stage), which prepares resuming.")
        return self._placed_loaders("train")[0]

    def val_dataloader(self) -> LatentLoader | list[LatentLoader]:
        return self._evaluation("val")

    def test_dataloader(self) -> LatentLoader | list[LatentLoader]:
        return self._evaluation("test")

    def predict_dataloader(self) -> LatentLoader | list[LatentLoader]:
        return self._evaluation("predict")

    @Step
    def step(self) -> int:
        """The training loader's steps since the run began. Under the Trainer, those that the optimizer has taken."""
        return int(self._training_loader().step) if "train" in self._splits else 0

    @cached_property
    def schema(self) -> Any:
        """Each field's `dtype` and the `shape` of a row, after the transforms. An axis in which rows differ is None.

        It has the form of a training batch, or without `train` of the first split that is given. It can be read before
        `setup`, and then opens the sources.
        """
        split = next(split for split in SPLITS if split in self._splits)
        loaders = self._loaders.get(split) or self._placed_loaders(split)
        return loaders[0].schema

    def progress(self) -> dict[str, dict[str, float]]:
        """For each source by name, the `rows`, `passes` and, where lengths are known, `tokens` of all steps so far."""
        return self._training_loader().progress()

    def set_weights(self, weights: Mapping[str, float], *, step: int | None = None) -> None:
        """Give some sources new weights, as one more stage that checkpoints remember.

        It is a collective: call it on every rank. It is an error if their weights or steps differ.

        Args:
            weights: The weights, by the sources' names. Each holds until that source's next stage.
            step: The first step with these weights. By default it is the next of which the model has had no batch.
        """
        self._training_loader().set_weights(weights, step=step)

    def state_dict(self) -> dict[str, Any]:
        """The training loader's state."""
        if "train" not in self._splits or (self._is_in_trainer and "train" not in self._loaders):
            return {}
        return self._training_loader().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to a training loader's state. A Trainer resumes from its checkpoint without this."""
        if not self._is_in_trainer and "train" in self._splits:
            self._placed_loaders("train")[0].load_state_dict(state_dict)
            self._loaded = load_state(state_dict)

    @property
    def _is_in_trainer(self) -> bool:
        trainer = self.trainer
        return trainer is not None and trainer.state.status == "running" and trainer.datamodule is self

    @property
    def _strategy_accumulates(self) -> bool:
        """DeepSpeed steps by its own count of batches, and asks for the training loader's batch size in every stage."""
        return self._is_in_trainer and bool(self.trainer.strategy.handles_gradient_accumulation)

    def _open_and_describe(self, splits: Sequence[str]) -> dict[str, object]:
        """The facts that all ranks must share. The loaders' places are not among them, since a peek moves those."""
        if self._strategy_accumulates and "train" in self._splits:
            self._placed_loaders("train")
        facts = {}
        for split in splits:
            for number, loader in enumerate(self._placed_loaders(split)):
                for name, fact in feed_of(loader).facts().items():
                    facts[f"{name} ({split} loader {number})"] = fact
        return facts

    def _join_trainer(self) -> None:
        """Put our callback first among the Trainer's, and hand it the training loader's place."""
        callbacks = self.trainer.callbacks
        ours = next((item for item in callbacks if isinstance(item, ResumeHooks)), self._callback_class())
        callbacks[:] = [ours, *(item for item in callbacks if item is not ours)]
        self._callback = ours
        loaded = self._loaded
        self._loaded = None
        ours.attach(self.trainer, self._loaders["train"][0], self._update_training_placement, loaded)

    def _update_training_placement(self, accumulate: int) -> None:
        loader = self._placed_loaders("train")[0]
        set_placement(loader, replace(feed_of(loader).placement, accumulate=accumulate))

    def _training_loader(self) -> LatentLoader:
        """During a fit it stays as the epoch has placed it, since a new batch size waits for the next epoch."""
        return self._loaders["train"][0] if self._callback else self._placed_loaders("train")[0]

    def _evaluation(self, split: str) -> LatentLoader | list[LatentLoader]:
        loaders = self._placed_loaders(split)
        return loaders[0] if len(loaders) == 1 else list(loaders)

    def _placed_loaders(self, split: str) -> list[LatentLoader]:
        """The split's loaders, with the batch size, accumulation, ranks and device that hold now."""
        if split not in self._splits:
            raise LatentsError(f"LatentDataModule was given no {split} data. Pass {split}=.")
        self._assignments.check_all(self)
        if split not in self._loaders:
            # A failed `setup` may have left a thread that is still opening them. Its loaders must not replace ours.
            self._loaders.setdefault(split, self._open(split))
        loaders = self._loaders[split]
        if split == "train" and self._is_tuned and self._callback:
            self._limit_tuned_batch_size(feed_of(loaders[0]))
        is_overfitting = self._is_in_trainer and self.trainer.overfit_batches
        for number, loader in enumerate(loaders):
            feed = feed_of(loader)
            set_placement(loader, self._placement(split, feed.placement))
            if is_overfitting and not isinstance(loader.sampler, UnshuffledRankSampler):
                loaders[number] = loader_of(UnshuffledRankSampler(feed))
        return loaders

    def _limit_tuned_batch_size(self, feed: Feed) -> None:
        """The Tuner doubles the size until memory runs out, which on small data would leave no whole step."""
        if not isinstance(self.batch_size, int) or not self._options.drop_last:
            return
        layout = feed.layout()
        largest = largest_global_batch(feed.lanes.recipe, layout) // layout.batches_per_step
        if self.batch_size > largest > 0:
            warn(f"The data is too small for a batch_size above {largest}, so that is kept, whatever the Tuner says.")
            self.batch_size = largest

    def _open(self, split: str) -> list[LatentLoader]:
        feed_class = TrainingFeed if split == "train" else EvaluationFeed
        placement = Placement(self._batching(split), ranks=self._ranks, eval_batch_size=self._eval_size(split))
        feeds = [feed_class(dataset, self._options, placement) for dataset in self._splits.open(split)]
        return [loader_of(RankSampler(feed)) for feed in feeds]

    def _placement(self, split: str, last: Placement) -> Placement:
        """Outside a Trainer, only the batch size can have changed since the `last` one."""
        batching = self._batching(split)
        if not self._is_in_trainer:
            return replace(last, batching=batching)
        trainer = self.trainer
        sharding = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        # Without device transforms, the Trainer moves the batch itself.
        device = trainer.strategy.root_device if self._options.device_transforms else None
        rank, world_size = self._ranks or (sharding["rank"], sharding["num_replicas"])
        return Placement(
            batching,
            accumulate=trainer.accumulate_grad_batches,
            ranks=(rank, world_size),
            device=device,
            # Under tensor parallelism, several devices are one rank to the data.
            ranks_per_node=min(trainer.num_devices, math.ceil(world_size / trainer.num_nodes)),
            even_steps=self._strategy_accumulates,
            eval_batch_size=self._eval_size(split),
        )

    def _batching(self, split: str) -> Batching:
        has_one_size = (self.batch_size is None) != (self._global_batch_size is None)
        if self._eval_size(split) and not has_one_size:
            return Batching(self._eval_batch_size, None)
        return Batching(self.batch_size, self._global_batch_size)

    def _eval_size(self, split: str) -> int | None:
        return None if split == "train" else self._eval_batch_size
