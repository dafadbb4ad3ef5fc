"""Where a loader runs, and where it stands in the training order."""

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import torch

from lightning_latents.errors import warn
from lightning_latents.loading.distributed.ranks import find_rank
from lightning_latents.loading.feeds.batching import Batching
from lightning_latents.order.cursor import Cursor
from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.recipe import Layout
from lightning_latents.order.saving.state import State

Weights = Mapping[int, Fraction]  # by the place of each source
WeightCall = tuple[Weights, int | None]  # the arguments of `set_weights`


@dataclass(frozen=True)
class Placement:
    """How a loader's rows are shared out, and where its batches go. Whoever made the loader replaces it as a whole."""

    batching: Batching
    accumulate: int = 1
    ranks: tuple[int, int] | None = None  # the rank and the world size; by default they are looked up at each use
    device: torch.device | None = None
    ranks_per_node: int | None = None  # these share a cache; by default the launcher is asked
    even_steps: bool = False  # see `Layout`
    eval_batch_size: int | None = None  # in evaluation, it takes the place of what `batching` gives

    def layout(self, drop_last: bool, *, must_divide: bool) -> Layout:
        """Unless it `must_divide`, a global size that does not is rounded up to give the batch size."""
        rank, world_size = self.ranks or find_rank()
        batches = world_size * self.accumulate
        stages = self.batching.global_sizes(world_size, self.accumulate, must_divide=must_divide)
        first_size = stages[0][1]
        is_plain = len(stages) == 1 and not first_size % batches
        return Layout(
            batch_size=self.eval_batch_size or -(-first_size // batches),
            rank=rank,
            world_size=world_size,
            accumulate=self.accumulate,
            drop_last=drop_last,
            even_steps=self.even_steps,
            stages=() if is_plain else stages,
            sizes_are_global=self.batching.is_global,
        )


class Place(ABC):
    """Where a training loader stands, and who may move it."""

    def __init__(self, cursor: Cursor, early_calls: list[WeightCall]) -> None:
        self.cursor = cursor
        # A fit starts from a state of its own, so it has to repeat the calls of `set_weights` that came before it.
        self.early_calls = early_calls

    @property
    @abstractmethod
    def is_the_loaders(self) -> bool:
        """Whether the loader's `set_epoch` and `load_state_dict` may move it."""

    @abstractmethod
    def cursor_to_read(self) -> Cursor:
        """The cursor that a new iterator moves."""

    @abstractmethod
    def state(self, layout: Layout) -> State:
        """The place after the last whole step."""

    def state_to_save(self, layout: Layout) -> State:
        """The same, for a checkpoint that is taken now."""
        return self.state(layout)

    @abstractmethod
    def step(self, layout: Layout) -> int | None:
        """That state's `step`."""

    @abstractmethod
    def epoch_length(self, whole: int) -> int:
        """What `len(loader)` gives, where a whole epoch has so many batches."""

    @abstractmethod
    def set_weights(self, weights: Weights, step: int | None, layout: Layout) -> None:
        """Add a stage, by default from the first step of which the loop has had no batch."""


class LoaderPlace(Place):
    """The place in your own loop: each batch that is handed out moves it."""

    is_the_loaders = True

    def cursor_to_read(self) -> Cursor:
        return self.cursor

    def state(self, layout: Layout) -> State:
        return self.cursor.state(layout)

    def state_to_save(self, layout: Layout) -> State:
        unfinished = self.cursor.unfinished_batches(layout)
        if unfinished:
            warn(
                f"The loader's state was taken within a step, after {unfinished} of its {layout.accumulate} batches. "
                "It stands at the start of that step, so a resume reads them again. That is right if their gradients "
                "are not saved. If the optimizer has stepped on them, correct accumulate=."
            )
        return self.state(layout)

    def step(self, layout: Layout) -> int | None:
        return self.cursor.step(layout)

    def epoch_length(self, whole: int) -> int:
        return whole

    def set_weights(self, weights: Weights, step: int | None, layout: Layout) -> None:
        if step is None:
            step = self.cursor.plan(layout).next_step(self.cursor.taken)
        self.cursor.set_weights(weights, step, layout)
        self.early_calls.append((weights, step))


class TrainerPlace(Place):
    """The place during `Trainer.fit`: only optimizer steps move it, so a peek from a callback costs no batch.

    The Trainer's driver sets the cursor as each epoch starts, and `absorbed` asks it how far the steps have come.
    """

    is_the_loaders = False

    def __init__(self, cursor: Cursor, early_calls: list[WeightCall], absorbed: Callable[[], State]) -> None:
        super().__init__(cursor, early_calls)
        self._absorbed = absorbed
        self._readers: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self.length: int | None = None  # of the epoch under way, which a resume or a schedule may have changed
        self.steer: Callable[[Weights, int | None], None] | None = None  # the driver's `set_weights`, while it runs

    def cursor_to_read(self) -> Cursor:
        reader = copy.copy(self.cursor)
        self._readers.add(reader)
        return reader

    def state(self, layout: Layout) -> State:
        return self._absorbed()

    def step(self, layout: Layout) -> int | None:
        return self._absorbed().step

    def epoch_length(self, whole: int) -> int:
        return whole if self.length is None else self.length

    def set_weights(self, weights: Weights, step: int | None, layout: Layout) -> None:
        if self.steer:
            self.steer(weights, step)
        else:
            self.early_calls.append((weights, step))

    def follow(self, plan: TrainingPlan) -> None:
        """Change the plan of the epoch under way. Its iterators then drop what they have read ahead."""
        for cursor in (self.cursor, *self._readers):
            if cursor.epoch == plan.state.epoch and cursor.has_plan:
                cursor.follow(plan)
