"""The batch size as the user gives it, and what that means on a cluster."""

from collections.abc import Mapping
from dataclasses import dataclass

from lightning_latents.config.schedule import stages
from lightning_latents.config.values import settle, whole
from lightning_latents.errors import LatentsError
from lightning_latents.order.recipe import Stages

Size = Mapping[int, int] | int  # one for the whole run, or one from each of some steps on


@dataclass(frozen=True)
class Batching:
    """Rows per rank and batch, or rows per step."""

    batch_size: Size | None
    global_batch_size: Size | None

    def __post_init__(self) -> None:
        if (self.batch_size is None) == (self.global_batch_size is None):
            raise LatentsError(
                "Give either batch_size (rows per rank and batch) or global_batch_size (rows per step), not "
                f"{'neither' if self.batch_size is None else 'both'}."
            )
        given = getattr(self, self._name)
        size = stages(self._name, given, whole) if isinstance(given, Mapping) else whole(self._name, given)
        settle(self, **{self._name: size})

    def __str__(self) -> str:
        return f"{self._name}={getattr(self, self._name)}"

    @property
    def is_global(self) -> bool:
        return self.batch_size is None

    @property
    def fixed_batch_size(self) -> int | None:
        """`batch_size`, if that is one number."""
        return self.batch_size if isinstance(self.batch_size, int) else None

    def global_sizes(self, world_size: int, accumulate: int, *, must_divide: bool) -> Stages:
        """The rows of a step, from each stage's step on."""
        given = getattr(self, self._name)
        sizes = given if isinstance(given, Mapping) else {0: given}
        batches = world_size * accumulate
        if not self.is_global:
            return tuple((step, rows * batches) for step, rows in sizes.items())
        for step, rows in sizes.items():
            if must_divide and rows % batches:
                stage = f", from step {step:,} on," if step else ""
                raise LatentsError(
                    f"global_batch_size={rows}{stage} does not divide among {world_size} ranks x "
                    f"{accumulate} accumulated batches. Use a multiple of {batches}, or another layout."
                )
        return tuple(sizes.items())

    @property
    def _name(self) -> str:
        return "global_batch_size" if self.is_global else "batch_size"
