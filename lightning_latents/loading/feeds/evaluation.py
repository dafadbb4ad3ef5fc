"""The feed of an evaluation loader."""

from collections.abc import Generator, Mapping
from typing import Any

from lightning_latents.errors import LatentsError
from lightning_latents.loading.feeds.base import Feed
from lightning_latents.loading.feeds.progress import SourceProgress
from lightning_latents.loading.options import Function
from lightning_latents.order.plans.evaluation import EvaluationPlan
from lightning_latents.order.plans.plan import Plan


class EvaluationFeed(Feed):
    """Gives every row once, and always starts at the top. So it has no place to keep."""

    is_training = False
    _whole: EvaluationPlan | None = None

    def whole_plan(self) -> EvaluationPlan:
        layout = self.layout()
        if self._whole is None or self._whole.layout != layout:
            self._whole = EvaluationPlan(self.lanes.recipe, layout, self.options.pad_eval)
        return self._whole

    def remaining(self) -> tuple[Plan, range]:
        plan = self.whole_plan()
        return plan, range(len(plan))

    def _iterate(self, worker_init_fn: Function | None) -> Generator[Any, None, None]:
        yield from self._run(*self.remaining(), worker_init_fn)

    @property
    def epoch(self) -> int:
        return 0

    @property
    def step(self) -> int:
        return 0

    def _check_step(self, loops_step: int) -> None:
        raise LatentsError("An evaluation loader counts no steps. Give step= to the training loader's check_ranks.")

    def set_epoch(self, epoch: int) -> None:
        pass

    def set_weights(self, weights: Mapping[str, float], *, step: int | None = None) -> None:
        raise LatentsError("An evaluation loader gives every row once. Call set_weights on the training loader.")

    def progress(self) -> SourceProgress:
        raise LatentsError("An evaluation loader keeps no count of its rows. Call progress on the training loader.")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
