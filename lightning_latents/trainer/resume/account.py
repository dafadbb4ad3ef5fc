"""How far a fit has come, as one value."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.saving.state import State
from lightning_latents.trainer.resume.progress import Progress
from lightning_latents.trainer.resume.steps import BatchStart


@dataclass(frozen=True)
class Account:
    """All that a checkpoint is made from. It is only ever replaced whole, so no interrupt finds it half changed."""

    progress: Progress
    data: State | None = None  # None until the first epoch has decided the layout
    plan: TrainingPlan | None = None  # the rest of the epoch from `data`, while its batches run
    first_batch: int = 0  # Lightning's number for the plan's first batch
    absorbed: int = 0  # of the plan's batches
    counted: BatchStart | None = None  # the last batch that `absorbed` includes
    # A duty of schedulers that the driver is doing itself, and the schedulers' count of steps before it.
    under_way: tuple[str, int] | None = None

    def state(self) -> State | None:
        """The data's place after the last optimizer step."""
        return self.data if self.plan is None else self.plan.state_after(self.absorbed)

    def with_progress(self, **changes: Any) -> "Account":
        return replace(self, progress=replace(self.progress, **changes))

    def with_done(self, duties: Collection[str]) -> "Account":
        return replace(self, under_way=None).with_progress(pending=self.progress.pending.difference(duties))

    def used_up(self, next_start: State) -> "Account":
        """The data goes on at the start of the next epoch. Lightning has yet to end this one."""
        return replace(self, data=next_start, plan=None).with_progress(stage="used_up")
