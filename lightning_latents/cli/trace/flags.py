"""What the flags of `trace` name in a run."""

import argparse

from lightning_latents.cli.runs.config import ENDLESS
from lightning_latents.cli.trace.checkpoints import Saved
from lightning_latents.cli.trace.timeline import Timeline
from lightning_latents.config.values import whole
from lightning_latents.errors import LatentsError, suggest


def check_flags(args: argparse.Namespace) -> None:
    """Refuse those that do not go together, before any data is opened."""
    if args.count is not None and args.step is None:
        raise LatentsError("--count counts steps from --step on. Give that too.")
    if args.step is not None and args.epoch is not None:
        raise LatentsError("--step counts from the start of the run, and takes no --epoch. Use --epoch and --batch.")
    if args.row is None:
        if args.source is not None:
            raise LatentsError("--source names the source of --row. Give that too.")
        return
    if (args.epoch, args.batch, args.rank) != (None, None, None):
        raise LatentsError("--row takes no --epoch, --batch or --rank. Choose its steps with --step and --count.")
    if args.checkpoint is None and args.step is None:
        raise LatentsError("--row searches the steps before a checkpoint. Give one, or give --step and --count.")
    if not 0 <= args.row < 2**63:
        raise LatentsError(f"--row takes a row's number in its source, from 0 on, not {args.row}.")


def asks_for_the_past(timeline: Timeline, args: argparse.Namespace) -> bool:
    if args.step is not None:
        return bool(args.step < timeline.step)
    if args.epoch not in (None, timeline.state.epoch):
        return bool(args.epoch < timeline.state.epoch)
    return args.batch is not None and args.batch < timeline.next_batch


def chosen_steps(timeline: Timeline, saved: Saved, args: argparse.Namespace) -> range:
    """Those of --step and --count."""
    if saved.global_step is None and saved.state and saved.state.step is None:
        raise LatentsError("--step cannot be placed: a state of version 1 counts no steps. Use --epoch and --batch.")
    if saved.global_step not in (None, timeline.step):
        raise LatentsError(
            f"--step cannot be placed in this run. Its global_step is {saved.global_step:,} after {timeline.step:,} "
            "steps of the data, as with several optimizers. Use --epoch and --batch."
        )
    steps = range(args.step, args.step + (1 if args.count is None else whole("--count", args.count)))
    if steps.start < 0:
        raise LatentsError("That is before the start of the run.")
    if steps.stop > ENDLESS:
        raise LatentsError(f"No run gets to step {steps.stop - 1:,}. Give one below {ENDLESS:,}.")
    return steps


def step_of_batch(timeline: Timeline, epoch: int | None, batch: int | None) -> tuple[int, int]:
    """The step of --epoch and --batch, and that batch."""
    state = timeline.state
    accumulate = timeline.layout.accumulate
    epoch = state.epoch if epoch is None else epoch
    if epoch < 0:
        raise LatentsError("That is before the start of the run.")
    if epoch != state.epoch and timeline.is_scheduled:
        raise LatentsError(f"This run changes its accumulation. Give --accumulate for epoch {epoch}.")
    if batch is None:
        batch = timeline.next_batch if epoch == state.epoch else 0

    steps = []
    length = 0
    for piece in timeline.epochs_numbered(epoch):
        done = piece.plan.state.epoch_steps
        length = max(length, min((done + piece.leg.steps) * accumulate, piece.plan.epoch_length))
        if 0 <= batch // accumulate - done < piece.leg.steps:
            steps.append(piece.steps[batch // accumulate - done])
    if len(steps) > 1:
        raise LatentsError(f"Epoch {epoch} has begun several times, and batch {batch} is in steps {steps}. Use --step.")
    if steps:
        return steps[0], batch

    is_before = (epoch, batch) < (state.epoch, timeline.next_batch)
    gaps = [gap for gap in timeline.gaps if (gap.steps.start < timeline.step) == is_before]
    if gaps and batch >= 0:
        raise LatentsError(f"Batch {batch} of epoch {epoch} cannot be traced: {gaps[0].reason}.")
    if not length:
        raise LatentsError(f"Epoch {epoch} has no batch: it was passed over. Choose another.")
    raise LatentsError(f"Epoch {epoch} has batches 0 to {length - 1}, not {batch}.")


def source_name(timeline: Timeline, given: str) -> str:
    """That of --source, which may also be a number in today's list."""
    today = [source.name for source in timeline.state.sources]
    known = timeline.source_names
    if given in known:
        return given
    if given.isdecimal() and int(given) < len(today):
        return today[int(given)]
    raise LatentsError(f"The run has no source {given!r}. {suggest(given, known)}")


def check_row_exists(timeline: Timeline, source: str | None, row: int) -> None:
    """A mistyped row would look like one that was never trained on. The size of a source that is gone is not known."""
    today = zip(timeline.lanes.recipe.sources, timeline.lanes.sources, strict=True)
    sizes = {facts.name: opened.table.rows for facts, opened in today}
    searched = timeline.source_names if source is None else [source]
    if all(name in sizes and row >= sizes[name] for name in searched):
        largest = max(searched, key=sizes.__getitem__)
        raise LatentsError(f"There is no row {row:,}. Source {largest!r} has {sizes[largest]:,} rows, counted from 0.")
