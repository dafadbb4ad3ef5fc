"""Settings that change at given steps. A step counts optimizer steps since the run began."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from lightning_latents.config.values import build, number, one_of, settle, short_repr, whole
from lightning_latents.errors import LatentsError

T = TypeVar("T")

_as_weight = partial(number, zero=True)


@dataclass(frozen=True)
class Schedule:
    """A weight that moves smoothly from one value to the next. Give it as `Source(weight=)`.

    For example, `Schedule({0: 9, 20_000: 1})` falls from 9 to 1 in the first 20,000 steps, and then stays. For a weight
    that jumps, give the plain mapping in its place.

    Args:
        values: The weight at each of some steps, of which the first is 0.
        between: How the weight moves from each of these to the next: "linear" or "cosine".
    """

    values: Mapping[int, float]
    _: KW_ONLY
    between: Literal["linear", "cosine"] = "linear"

    def __post_init__(self) -> None:
        one_of("between", self.between, ["linear", "cosine"])
        settle(self, values=stages("A Schedule", self.values, _as_weight))

    def __repr__(self) -> str:
        return short_repr(self)


def as_weight(value: Any) -> Schedule | dict[int, float] | float | None:
    """Normalise `weight=`."""
    if value is None or isinstance(value, Schedule):
        return value
    if not isinstance(value, Mapping):
        return _as_weight("weight", value)
    if "values" in value or "between" in value:
        return build(Schedule, value)
    return stages("weight", value, _as_weight)


def stages(name: str, given: Any, check: Callable[[str, Any], T]) -> dict[int, T]:
    """A mapping from steps to the values that hold from then on. It must begin at step 0."""
    values = by_step(name, given, check)
    if 0 not in values:
        raise LatentsError(f"{name} gives no value for the start of the run. Add one for step 0 to {values}.")
    return values


def by_step(name: str, given: Any, check: Callable[[str, Any], T]) -> dict[int, T]:
    """A mapping whose keys are steps, in rising order. JSON and the command line give the keys as text."""
    if not isinstance(given, Mapping):
        raise LatentsError(f"{name} must be a mapping from steps to values, such as {{0: 4, 1000: 8}}, not {given!r}.")
    values: dict[int, T] = {}
    for key, value in given.items():
        is_digits = isinstance(key, str) and key.replace("_", "").isdecimal()
        step = whole(f"A step of {name}", int(key.replace("_", "")) if is_digits else key, 0)
        if step in values:
            raise LatentsError(f"{name} names step {step} twice. Remove one.")
        values[step] = check(f"{name} at step {step}", value)
    return dict(sorted(values.items()))
