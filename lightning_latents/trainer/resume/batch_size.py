"""Carry a `batch_size` that hooks have assigned over a resume, since those hooks may not run again."""

from typing import Any

from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.trainer.resume.progress import BatchSizes


class BatchSizeKeeper:
    """Restores the saved sizes to a DataModule, unless its user has given the resumed run another one."""

    def __init__(self, data: Any, saved: BatchSizes | None) -> None:
        self._data = data
        self._initial = data.batch_size
        self._postponed: BatchSizes | None = None  # until the resumed epoch has been planned
        if saved and saved.initial == self._initial:
            self._postponed = saved
            data.batch_size = saved.this_epoch

    def after_planning(self) -> None:
        """A size that was assigned within the saved epoch holds from the next one on."""
        postponed = self._postponed
        if postponed and self._data.batch_size == postponed.this_epoch:
            self._data.batch_size = postponed.next_epoch
        self._postponed = None

    def sizes(self, plan: TrainingPlan | None) -> BatchSizes | None:
        """What a checkpoint must hold. `plan` is that of the epoch under way, if it has rows left."""
        assigned = self._data.batch_size
        if self._postponed or not isinstance(assigned, int) or not isinstance(self._initial, int):
            return self._postponed
        sizes = BatchSizes(self._initial, assigned if plan is None else plan.layout.batch_size, assigned)
        return sizes if len(set(sizes)) > 1 else None
