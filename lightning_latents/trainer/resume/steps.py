"""Tell whether an optimizer step has absorbed the batch in hand."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_latents.trainer.internals import FitLoop


@dataclass(frozen=True, eq=False)
class BatchStart:
    """The Trainer's counts as one batch began. The object also stands for that batch."""

    global_step: int
    scheduler_steps: int


class StepWatch:
    """Watches `global_step` and, under manual optimization, the optimizers themselves. Asking it changes nothing."""

    def __init__(self, trainer: Any, loop: FitLoop) -> None:
        self.batch: BatchStart | None = None
        self._trainer = trainer
        self._loop = loop
        self._is_manual = not trainer.lightning_module.automatic_optimization
        # With `use_pl_optimizer=False`, steps do not move `global_step`, so a hook has to note them. An interrupt could
        # stop a Python function short of that. An exception's `__init__` is C code that keeps its arguments in `args`.
        self._last_step = Exception()
        optimizers = [item for item in trainer.optimizers if self._is_manual and hasattr(item, "param_groups")]
        self._hooks = []
        for optimizer in optimizers:
            with suppress(AttributeError):  # wrappers such as DeepSpeed's take no hooks
                self._hooks.append(optimizer.register_step_post_hook(self._last_step.__init__))  # type: ignore[misc]
        self._param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_batch(self) -> None:
        self._last_step.args = ()
        self.batch = BatchStart(self._trainer.global_step, self._loop.scheduler_steps)

    def has_stepped(self, batch_ended: bool) -> bool:
        """A manual batch that leaves no gradient behind needs no step."""
        if self.batch is None:
            return False
        if self._last_step.args or self._trainer.global_step != self.batch.global_step:
            return True
        return batch_ended and self._is_manual and not self._has_gradients()

    def have_schedulers_stepped(self) -> bool:
        return self.batch is not None and self._loop.scheduler_steps != self.batch.scheduler_steps

    def _has_gradients(self) -> bool:
        return any(weight.grad is not None for group in self._param_groups for weight in group["params"])
