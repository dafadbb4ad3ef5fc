"""`plan`: a run's steps, and each source's share and passes, before any training."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lightning_latents.cli.output import show
from lightning_latents.cli.plan.course import Course
from lightning_latents.cli.plan.plot import plot
from lightning_latents.cli.plan.text import report_lines
from lightning_latents.cli.plots import check_plot
from lightning_latents.cli.runs.config import ENDLESS, RunConfig, add_run_arguments
from lightning_latents.config.values import whole
from lightning_latents.errors import LatentsError, warn
from lightning_latents.order.plans.checks import whole_epoch
from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.recipe import Recipe
from lightning_latents.order.saving.state import Era
from lightning_latents.order.steering.replay import Leg, Limit, batches_within, legs
from lightning_latents.order.steering.stages import Turns

_MOST_PERIODS = 8
_PERIODS_OF_A_SLOPE = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--steps", type=int, help="the run's length; by default trainer.max_steps")
    add("--epochs", type=int, help="the run's length; by default trainer.max_epochs")
    add("--plot", type=Path, metavar="FILE", help="draw the shares and the passes into a .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot(args.plot)
    config = RunConfig(args.config, args.allow_import)
    _warn_of_what_is_ignored(config, args)
    layout = config.layout(args.world_size, config.accumulation_in(0) if args.accumulate is None else args.accumulate)
    recipe = config.lanes.recipe
    first = whole_epoch(recipe, layout)
    steps, epochs = _length(config, args)
    run_legs = list(_legs(first, config.limit, steps, epochs))
    course = Course(recipe, run_legs)
    if not course.steps:
        raise LatentsError("The run has no step: skip_steps or limit_train_batches leave nothing of its epochs.")

    lengths = [-(-batches_within(leg.plan, config.limit) // layout.accumulate) for leg in run_legs]
    report = _report(first, course)
    report["epoch_steps"] = {"fewest": min(lengths), "most": max(lengths)}
    report["has_end"] = steps is not None or epochs is not None
    if args.plot:
        plot(args.plot, course, [source.name for source in recipe.sources], _pass_items(recipe))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        show(report_lines(report))
    return 0


def _warn_of_what_is_ignored(config: RunConfig, args: argparse.Namespace) -> None:
    if config.trainer.get("overfit_batches"):
        warn("This is the plan of the run without trainer.overfit_batches.")
    if len(set(config.accumulations.values())) > 1 and "batch_size" in config.data and args.accumulate is None:
        warn(
            "GradientAccumulationScheduler changes the global batch size, and this plan keeps that of epoch 0. "
            "To plan a ramp, give the batch size as {step: size}."
        )


def _length(config: RunConfig, args: argparse.Namespace) -> tuple[int | None, int | None]:
    """The most steps and epochs. Either flag takes the place of both settings, in which -1 means no bound."""
    given = {"--steps": args.steps, "--epochs": args.epochs}
    if args.steps is None and args.epochs is None:
        settings = {name: config.trainer.get(name) for name in ("max_steps", "max_epochs")}
        given = {f"trainer.{name}": None if value == -1 else value for name, value in settings.items()}
    steps, epochs = (None if value is None else whole(name, value) for name, value in given.items())
    return steps, epochs


def _legs(first: TrainingPlan, limit: Limit, steps: int | None, epochs: int | None) -> Iterator[Leg]:
    """The run's epochs. One with no end is followed up to the epoch in which its last stage begins."""
    last_turn = Turns(first.state).steps[-1]
    for leg in legs(Era(first.state), first.recipe, first.layout, min(steps or ENDLESS, ENDLESS), limit):
        epoch = leg.plan.state.epoch
        if epochs is not None and epoch + leg.epochs >= epochs:
            yield replace(leg, epochs=epochs - epoch)
            return
        yield leg
        if steps is None and epochs is None and leg.stop > last_turn:
            return


def _report(first: TrainingPlan, course: Course) -> dict[str, Any]:
    recipe = first.recipe
    layout = first.layout
    pace = first.state.known_pace
    (served,) = course.served_by([course.steps])
    sources = [
        {"name": source.name, "rows": source.rows, "served": round(items), "share": share, "passes": passes}
        for source, items, share, passes in zip(
            recipe.sources, served, served / served.sum(), served / _pass_items(recipe), strict=True
        )
    ]
    bounds = _period_bounds(recipe, course.steps)
    periods = [
        {"first_step": start, "last_step": stop - 1, "shares": (items / items.sum()).tolist()}
        for (start, stop), items in zip(pairwise(bounds), np.diff(course.served_by(bounds), axis=0), strict=True)
    ]
    return {
        "steps": course.steps,
        "epochs": course.epochs,
        "layout": {"world_size": layout.world_size, "accumulate": layout.accumulate},
        "unit": "rows" if recipe.settings.pack is None else "packs",
        "global_batch_sizes": [{"step": step, "size": size} for step, size in pace.batch_sizes_before(course.steps)],
        "has_bucket_sizes": recipe.has_bucket_sizes,
        "sources": sources,
        "periods": periods,
        "dropped": dict(course.dropped.most_common()),
        "skipped": course.skipped,
        "is_exact": course.is_exact,
    }


def _pass_items(recipe: Recipe) -> np.ndarray:
    """The items of one pass through each source."""
    return np.bincount([lane.source for lane in recipe.lanes], [lane.items for lane in recipe.lanes])


def _period_bounds(recipe: Recipe, steps: int) -> list[int]:
    """The schedules' own steps, and some more on each slope. Too many give way to even periods."""
    bounds = {0, steps}
    for schedule in filter(None, (source.schedule for source in recipe.sources)):
        for (start, before), (stop, after) in pairwise(schedule.knots):
            parts = 1 if schedule.between == "hold" or before == after else _PERIODS_OF_A_SLOPE
            bounds.update(min(start + (stop - start) * part // parts, steps) for part in range(parts + 1))
    if len(bounds) > _MOST_PERIODS + 1:
        bounds = {steps * part // _MOST_PERIODS for part in range(_MOST_PERIODS + 1)}
    return sorted(bounds)
