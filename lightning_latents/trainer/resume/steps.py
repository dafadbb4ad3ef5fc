"""Tell whether an optimizer step has absorbed the batch in hand."""

from contextlib import suppress
from typing import Any


class StepWatch:
    """Watches `global_step` and, under manual optimization, the optimizers themselves."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_manual = not trainer.lightning_module.automatic_optimization
        # With `use_pl_optimizer=False`, steps do not move `global_step`.
        optimizers = [item for item in trainer.optimizers if self._is_manual and hasattr(item, "param_groups")]
        self._hooks = []
        for optimizer in optimizers:
            with suppress(AttributeError):  # wrappers such as DeepSpeed's take no hooks
                self._hooks.append(optimizer.register_step_post_hook(self._note))
        self._param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._step_at_start: int | None = None
        self._stepped = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_batch(self) -> None:
        self._step_at_start = self._trainer.global_step
        self._stepped = False

    def take_step(self, batch_ended: bool) -> bool:
        """True once for each absorbed batch. A manual batch that leaves no gradient behind needs no step."""
        if self._step_at_start is None:
            return False
        stepped = self._stepped or self._trainer.global_step != self._step_at_start
        if not stepped and batch_ended and self._is_manual:
            stepped = not self._has_gradients()
        if stepped:
            self._step_at_start = None
        return stepped

    def _has_gradients(self) -> bool:
        return any(weight.grad is not None for group in self._param_groups for weight in group["params"])

    def _note(self, *_: object) -> None:
        self._stepped = True
