"""How the order is cut into steps: the rows of each, and which are passed over."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from lightning_latents.config import Buckets
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.order.recipe import Layout, Recipe, Stages


@dataclass(frozen=True)
class Pace:
    """The settings that may change at a resume without being a change of data. All sizes are rows of a whole step."""

    batch_sizes: Stages
    drop_last: bool
    skip_steps: Mapping[int, int] = field(default_factory=dict)
    named: Mapping[str, int] = field(default_factory=dict)  # the buckets with a size of their own
    budgeted: Mapping[str, int] = field(default_factory=dict)  # what the budget allows the others
    per_step: int = 1

    def batch_size_at(self, step: int) -> int:
        return self.batch_sizes[bisect_right(self.batch_sizes, step, key=lambda stage: stage[0]) - 1][1]

    def batch_sizes_before(self, step: int) -> Stages:
        """The stages that have begun before this step, less those that change nothing."""
        begun: list[tuple[int, int]] = []
        for first, rows in self.batch_sizes:
            if not begun or (first < step and rows != begun[-1][1]):
                begun.append((first, rows))
        return tuple(begun)

    def part_rows(self, bucket: str, batch_size: int) -> int:
        """The rows that a bucket gives to one part of a step, while the global batch size is `batch_size`."""
        budgeted = min(self.budgeted.get(bucket, batch_size), batch_size)
        return self.named.get(bucket, budgeted) // self.per_step

    def has_same_buckets(self, other: "Pace") -> bool:
        return (self.named, self.budgeted, self.per_step) == (other.named, other.budgeted, other.per_step)


def pace_of(recipe: Recipe, layout: Layout) -> Pace:
    """The pace of training on this layout. Refuses sizes that cannot give every rank a row."""
    batch_sizes = layout.stages or ((0, layout.global_batch_size),)
    buckets = recipe.buckets
    if buckets is None:
        return Pace(batch_sizes, layout.drop_last, recipe.skip_steps)

    _check_names(recipe)
    _check_sizes(buckets, recipe, layout)
    scale = 1 if layout.sizes_are_global else layout.batches_per_step
    named = {name: rows * scale for name, rows in named_rows(recipe).items()}
    budgeted = {name: rows * scale for name, rows in budgeted_rows(recipe).items()}
    return Pace(batch_sizes, layout.drop_last, recipe.skip_steps, named, budgeted, buckets.per_step)


def named_rows(recipe: Recipe) -> dict[str, int]:
    """The buckets with a size of their own, in the unit that the user gave."""
    sizes = recipe.buckets and recipe.buckets.sizes
    return {str(name): rows for name, rows in sizes.items()} if sizes else {}


def budgeted_rows(recipe: Recipe) -> dict[str, int]:
    """What the budget allows each bucket that has no size of its own, in the unit that the user gave."""
    buckets = recipe.buckets
    if buckets is None or buckets.budget is None:
        return {}
    rows = {}
    for name, cost in recipe.costs.items():
        if name not in (buckets.sizes or {}):
            fitting = _fitting(buckets.budget, cost)
            rows[name] = fitting - fitting % buckets.multiple
    return rows


def batch_rows(recipe: Recipe, layout: Layout, batch_size: int) -> dict[str, int]:
    """The rows of one rank's full batch of each bucket, while the default is `batch_size`. It is at least one."""
    batches = layout.batches_per_step if layout.sizes_are_global else 1
    sizes = {lane.bucket: batch_size for lane in recipe.lanes}
    for name, rows in budgeted_rows(recipe).items():
        sizes[name] = min(max(-(-rows // batches), 1), batch_size)
    for name, rows in named_rows(recipe).items():
        if name in sizes:
            sizes[name] = -(-rows // batches)
    return sizes


def _fitting(budget: int, cost: float) -> int:
    """A bound of values, such as 2.5 seconds, need not be whole. A row that costs nothing counts 1."""
    if cost == math.inf:
        return 0
    return budget // Fraction(str(cost)) if cost > 0 else budget


def _check_names(recipe: Recipe) -> None:
    known = sorted({lane.bucket for lane in recipe.lanes})
    for name in named_rows(recipe):
        if name not in known:
            raise LatentsError(
                f"Buckets(sizes=) gives a size for {name!r}, but no training row is in such a bucket. "
                f"{suggest(name, known)}"
            )


def _check_sizes(buckets: Buckets, recipe: Recipe, layout: Layout) -> None:
    batches = layout.batches_per_step
    cluster = f"{layout.world_size} rank(s) x {layout.accumulate} accumulated"
    if batches % buckets.per_step:
        raise LatentsError(
            f"Buckets(per_step={buckets.per_step}) needs a multiple of {buckets.per_step} batches in a step, but there "
            f"are {batches} ({cluster}). Change per_step or the accumulation."
        )
    fewest = batches if layout.sizes_are_global else 1
    needed = f"a step needs at least {fewest} ({cluster})" if layout.sizes_are_global else "a batch needs at least 1"
    for _, rows in layout.stages:
        if rows < batches:
            raise LatentsError(f"global_batch_size={rows} is too small, since {needed}. Raise it to {batches}.")
    for name, rows in named_rows(recipe).items():
        if rows < fewest:
            raise LatentsError(f"Bucket {name!r} has the size {rows}, but {needed}. Raise its size to {fewest}.")
    too_few = {name: rows for name, rows in budgeted_rows(recipe).items() if rows < fewest}
    if too_few:
        dearest = max(too_few, key=recipe.costs.__getitem__)
        cost = recipe.costs[dearest]
        if cost == math.inf:
            raise LatentsError(f"No budget pays for a row of bucket {dearest!r}. Give that bucket a size in sizes=.")
        enough = math.ceil(Fraction(str(cost)) * (fewest + -fewest % buckets.multiple))
        raise LatentsError(
            f"budget={buckets.budget} gives bucket {dearest!r} {too_few[dearest]} row(s) at a cost of {cost} each, but "
            f"{needed}. Raise the budget to {enough}, or give that bucket a size in sizes=."
        )
