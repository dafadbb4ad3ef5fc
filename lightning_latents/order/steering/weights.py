"""A source's weight as a function of the step. It is exact, since floats can differ between machines."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Literal

from lightning_latents.config import Schedule
from lightning_latents.lazy import cached_property

Between = Literal["hold", "linear", "cosine"]
Knot = tuple[int, Fraction]  # a step, and the weight there

_FEWEST_STAIRS = 64  # between two knots that are at least so many steps apart
_RESOLUTION = 2**20  # of the way from one knot to the next
_PI = Fraction(3_141_592_653_589_793, 10**15)
_SERIES_TERMS = 7


@dataclass(frozen=True)
class WeightSchedule:
    """Weights at some steps, of which the first is 0, and how to get from each to the next.

    A smooth schedule is followed in stairs, each at the weight of its middle. Their width is a power of two, and they
    start at its multiples, so that the stairs of many sources coincide.
    """

    knots: tuple[Knot, ...]
    between: Between = "hold"

    @cached_property
    def changes(self) -> list[int]:
        """The steps at which a stair or a stage begins, in rising order."""
        steps = [step for step, _ in self.knots]
        if self.between == "hold":
            return steps
        for (start, before), (stop, after) in pairwise(self.knots):
            if before != after:
                width = _stair_width(stop - start)
                steps += range(start + width - start % width, stop, width)
        return sorted(steps)

    def knot_before(self, step: int) -> int:
        """The place in `knots` of the last one at or before this step."""
        return bisect_right(self.knots, step, key=lambda knot: knot[0]) - 1

    def at(self, step: int) -> Fraction:
        place = self.knot_before(step)
        start, before = self.knots[place]
        if self.between == "hold" or place == len(self.knots) - 1:
            return before
        stop, after = self.knots[place + 1]
        width = _stair_width(stop - start)
        stair = step - step % width
        first = max(stair, start)
        last = min(stair + width, stop) - 1
        way = Fraction(first + last - 2 * start, 2 * (stop - start))
        if self.between == "cosine":
            way = _eased(way)
        return before + (after - before) * Fraction(round(way * _RESOLUTION), _RESOLUTION)


def exact(value: float) -> Fraction:
    """The number as it was written: 0.1 is a tenth."""
    return Fraction(str(value))


def weight_schedule(given: Schedule | Mapping[int, float] | float) -> WeightSchedule:
    """The schedule of a `Source(weight=)`. A plain weight has one knot."""
    between: Between = "hold"
    if isinstance(given, Schedule):
        between = given.between
        given = given.values
    values = given if isinstance(given, Mapping) else {0: given}
    return WeightSchedule(tuple((step, exact(weight)) for step, weight in values.items()), between)


def _stair_width(steps: int) -> int:
    return 1 << max((steps // _FEWEST_STAIRS).bit_length() - 1, 0)


def _eased(way: Fraction) -> Fraction:
    """`(1 - cos(pi * way)) / 2`, by the series of the sine around the middle."""
    angle = _PI * (way - Fraction(1, 2))
    term = angle
    sine = Fraction()
    for number in range(1, _SERIES_TERMS + 1):
        sine += term
        term *= -angle * angle / (2 * number * (2 * number + 1))
    return (1 + sine) / 2
