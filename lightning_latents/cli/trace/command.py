"""`trace`: where a checkpoint stands, the rows of any step, and the steps of any row, without training."""

import argparse
import json
from collections.abc import Iterable
from typing import Any

from lightning_latents.cli.output import show
from lightning_latents.cli.runs.config import RunConfig, add_run_arguments
from lightning_latents.cli.trace.checkpoints import FRESH_RUN, Saved, read_saved
from lightning_latents.cli.trace.flags import (
    asks_for_the_past,
    check_flags,
    check_row_exists,
    chosen_steps,
    source_name,
    step_of_batch,
)
from lightning_latents.cli.trace.steps import Entry, Steps
from lightning_latents.cli.trace.text import gap_line, report_lines
from lightning_latents.cli.trace.timeline import Gap, Timeline
from lightning_latents.errors import LatentsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", nargs="?", help="a file or a sharded folder; without it, a fresh run")
    add("--epoch", type=int, help="the epoch of --batch; by default the checkpoint's")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--batch", type=int, help="show the batch with this batch_idx; by default the next one")
    which("--step", type=int, help="show all batches of the optimizer step with this global_step")
    add("--count", type=int, help="take so many steps, from --step on")
    add("--rank", type=int, help="show this rank alone")
    add("--row", type=int, help="list the steps that had this stored row: those before the checkpoint, or of --step")
    add("--source", help="the name or the number of the source of --row; by default all are searched")
    add("--earlier-config", action="append", metavar="CONFIG", help="a config that the run had before; may be repeated")
    add("--allow-pickle", action="store_true", help="open a checkpoint that holds objects, which can run any code")


def run(args: argparse.Namespace) -> int:
    """The status is 1 if the rows of only some of the steps can be told."""
    check_flags(args)
    configs = [RunConfig(path, args.allow_import) for path in (args.config, *(args.earlier_config or ()))]
    saved = read_saved(args.checkpoint, args.allow_pickle) if args.checkpoint else FRESH_RUN
    timeline = Timeline(configs, saved, args.world_size, args.accumulate)
    if args.rank is not None and not 0 <= args.rank < timeline.layout.world_size:
        raise LatentsError(f"There is no rank {args.rank} among {timeline.layout.world_size}. Give --world-size.")

    answer = _batches(timeline, saved, args) if args.row is None else _steps_of_row(timeline, saved, args)
    report = _standing(timeline, saved) | answer
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        show(report_lines(report))
    return 1 if report["unknown"] else 0


def _standing(timeline: Timeline, saved: Saved) -> dict[str, Any]:
    state = timeline.state
    layout = timeline.layout
    batch_size = -(-state.known_pace.batch_size_at(timeline.step) // layout.batches_per_step)
    sources = []
    for key, source in zip(state.keys, state.sources, strict=True):
        lanes = [lane for lane in state.lanes if lane.source == key]
        passes = sum(lane.count for lane in lanes) / max(sum(lane.rows for lane in lanes), 1)
        sources.append({"name": source.name, "rows": source.rows, "rows_served": round(passes * source.rows)})
    return {
        "epoch": state.epoch,
        "position": state.position,
        "epoch_size": timeline.lanes.recipe.epoch_size,
        "unit": "rows" if state.settings.pack is None else "packs",
        "step": timeline.step,
        "global_step": saved.global_step,
        "next_batch": timeline.next_batch,
        "batches_per_epoch": timeline.rest_of_epoch.epoch_length,
        "layout": {"world_size": layout.world_size, "batch_size": batch_size, "accumulate": layout.accumulate},
        "sources": sources,
        "changes": timeline.changes,
        "refused": timeline.is_refused,
    }


def _batches(timeline: Timeline, saved: Saved, args: argparse.Namespace) -> dict[str, Any]:
    """The batches that the flags name. By default it is the one that comes next."""
    if timeline.is_refused and not asks_for_the_past(timeline, args):
        return {"batches": [], "unknown": []}

    batch = None
    if args.step is not None:
        steps = chosen_steps(timeline, saved, args)
    elif args.epoch is None and args.batch is None:
        steps = range(timeline.step, timeline.step + 1)
    else:
        step, batch = step_of_batch(timeline, args.epoch, args.batch)
        steps = range(step, step + 1)
    batches, unknown = _sorted_out(Steps(timeline, args.world_size is not None).batches(steps, args.rank))
    if not batches:
        raise LatentsError(*map(gap_line, unknown))

    whole_steps = [entry["step"] for entry in batches if entry["rank"] is None]
    if whole_steps and (args.step is None or args.rank is not None):
        raise LatentsError(
            f"Step {whole_steps[0]:,} had other batches than this config gives, and a checkpoint does not record the "
            f"cluster. Give --world-size and --accumulate as they were, or ask for all of it: --step {whole_steps[0]}."
        )
    if args.step is None:
        batch = batches[0]["batch"] if batch is None else batch
        batches = [entry for entry in batches if entry["batch"] == batch]
        if not batches:
            raise LatentsError(f"The epoch ends before batch {batch}, within step {steps[0]:,}.")
    return {"batches": batches, "unknown": unknown}


def _steps_of_row(timeline: Timeline, saved: Saved, args: argparse.Namespace) -> dict[str, Any]:
    steps = range(timeline.step) if args.step is None else chosen_steps(timeline, saved, args)
    source = None if args.source is None else source_name(timeline, args.source)
    found, unknown = _sorted_out(Steps(timeline, args.world_size is not None).with_row(steps, source, args.row))
    if not found and not unknown:
        check_row_exists(timeline, source, args.row)
    return {
        "row": args.row,
        "searched": {"first_step": steps.start, "last_step": steps.stop - 1},
        "steps": sorted(found, key=lambda entry: entry["step"]),
        "unknown": unknown,
    }


def _sorted_out(answers: Iterable[Entry | Gap]) -> tuple[list[Entry], list[Entry]]:
    """The entries, and the gaps. Those that have one reason and touch are merged."""
    entries = []
    gaps: list[Entry] = []
    for answer in answers:
        if not isinstance(answer, Gap):
            entries.append(answer)
            continue
        last = next((gap for gap in reversed(gaps) if gap["reason"] == answer.reason), None)
        if last and last["last_step"] >= answer.steps.start - 1:
            last["last_step"] = answer.steps[-1]
        else:
            gaps.append({"first_step": answer.steps[0], "last_step": answer.steps[-1], "reason": answer.reason})
    return entries, gaps
