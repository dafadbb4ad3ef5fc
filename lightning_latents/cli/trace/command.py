"""`trace`: where a checkpoint stands, and the rows of any batch, without training."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_latents.cli.output import show
from lightning_latents.cli.trace.inputs import TracedRun, read_run
from lightning_latents.errors import LatentsError
from lightning_latents.order.plans.checks import whole_epoch
from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.quotas import at_epoch, first_state
from lightning_latents.order.saving.resume import resume
from lightning_latents.order.saving.state import State


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a LightningCLI config, or a YAML file with LatentDataModule's arguments")
    add("checkpoint", metavar="CHECKPOINT", nargs="?", help="a file or a sharded folder; without it, a fresh run")
    add("--epoch", type=int, help="the epoch of --batch; by default the checkpoint's")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--batch", type=int, help="show the batch with this batch_idx; by default the next one")
    which("--step", type=int, help="show all batches of the optimizer step with this global_step")
    add("--world-size", type=int, help="data-parallel ranks; by default trainer.devices x trainer.num_nodes")
    add("--accumulate", type=int, help="batches per step; by default trainer.accumulate_grad_batches")
    add("--rank", type=int, help="show this rank alone")
    add("--allow-pickle", action="store_true", help="open a checkpoint that holds objects, which can run any code")
    add("--allow-import", action="store_true", help="build the datasets that the config names, which runs their code")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    report = _Trace(read_run(args)).report(args)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        show(_report_lines(report))
    return 0


class _Trace:
    """A run as it would resume from its checkpoint, and the batches that it has on either side of that place."""

    def __init__(self, given: TracedRun) -> None:
        self._run = given
        self._recipe = given.lanes.recipe
        self._layout = given.layout
        self._whole = whole_epoch(self._recipe, self._layout)
        self._state = self._whole.state
        self._changes: list[str] = []
        if given.saved:
            mode = "continue" if given.on_data_change == "error" else given.on_data_change
            resumed = resume(given.saved, self._recipe, self._layout, mode)
            self._state = resumed.state
            self._changes = list(resumed.changes)
        # As the Trainer numbers them after a resume on this layout.
        steps_left = TrainingPlan(self._recipe, self._state, self._layout).steps
        self._steps_done = max(self._whole.steps - steps_left, 0)

    def report(self, args: argparse.Namespace) -> dict[str, Any]:
        state = self._state
        layout = self._layout
        if args.rank is not None and not 0 <= args.rank < layout.world_size:
            raise LatentsError(f"There is no rank {args.rank} among {layout.world_size}. Give --world-size.")
        is_refused = bool(self._changes) and self._run.on_data_change == "error"
        epoch, batches = self._chosen_batch(args) if args.step is None else self._chosen_step(args)
        return {
            "epoch": state.epoch,
            "position": state.position,
            "epoch_size": self._recipe.epoch_size,
            "global_step": self._run.global_step,
            "next_batch": self._steps_done * layout.accumulate,
            "batches_per_epoch": len(self._whole),
            "layout": {name: getattr(layout, name) for name in ("world_size", "batch_size", "accumulate")},
            "sources": [
                {"name": source.name, "rows": source.rows, "rows_served": _served(state, key)}
                for key, source in zip(state.keys, state.sources, strict=True)
            ],
            "changes": self._changes,
            "refused": is_refused,
            "batches": [] if is_refused else self._batches(epoch, batches, args.rank),
        }

    def _chosen_batch(self, args: argparse.Namespace) -> tuple[int, range]:
        """The epoch and the batch that --epoch and --batch name. By default it is the batch that comes next."""
        epoch = self._state.epoch if args.epoch is None else args.epoch
        if args.batch is not None:
            batch = args.batch
        elif epoch == self._state.epoch:
            batch = self._steps_done * self._layout.accumulate
        else:
            batch = 0
        return epoch, range(batch, batch + 1)

    def _chosen_step(self, args: argparse.Namespace) -> tuple[int, range]:
        """The epoch and the batches of --step."""
        now = self._run.global_step
        had_equal_epochs = now == self._state.epoch * self._whole.steps + self._steps_done
        is_counted = self._run.counts_steps and args.epoch is None
        if now is None or not is_counted or (args.step < now and not had_equal_epochs):
            raise LatentsError(
                "--step cannot be placed in this run. It needs a Trainer's checkpoint, one optimizer, epochs of one "
                "length, no limit_train_batches and no --epoch. Use --epoch and --batch."
            )
        epochs_on, step = divmod(self._steps_done + args.step - now, self._whole.steps)
        first = step * self._layout.accumulate
        stop = min(first + self._layout.accumulate, len(self._whole))
        return self._state.epoch + epochs_on, range(first, stop)

    def _batches(self, epoch: int, numbers: range, only_rank: int | None) -> list[dict[str, Any]]:
        state, skipped = self._state_for(epoch, numbers.start)
        ranks = range(self._layout.world_size) if only_rank is None else [only_rank]
        found = []
        for rank in ranks:
            plan = TrainingPlan(self._recipe, state, replace(self._layout, rank=rank))
            end = skipped + len(plan)
            if not skipped <= numbers.start < end:
                raise LatentsError(f"Epoch {epoch} has batches 0 to {end - 1}, not {numbers.start}.")
            for number in range(numbers.start, min(numbers.stop, end)):
                rows = self._rows(plan, number - skipped)
                found.append({"epoch": epoch, "batch": number, "rank": rank, "rows": rows})
        return found

    def _rows(self, plan: TrainingPlan, batch: int) -> list[dict[str, Any]]:
        draws = plan.draw(np.array([batch]))
        sources, rows = self._run.lanes.stored_rows(draws.lanes, draws.indices)
        seeds = plan.row_seeds(draws.lanes, draws.items, rows)
        return list(map(self._row, sources.tolist(), rows.tolist(), seeds.tolist(), draws.valid.tolist()))

    def _row(self, source: int, row: int, seed: int, valid: bool) -> dict[str, Any]:
        opened = self._run.lanes.readers[source].source
        return {"source": opened.name, "row": row, "file": opened.table.file_of(row), "seed": seed, "valid": valid}

    def _state_for(self, epoch: int, batch: int) -> tuple[State, int]:
        """A state at or before this batch, and the batches of its epoch that lie before that state."""
        state = self._state
        recipe = self._recipe
        layout = self._layout
        done = self._steps_done * layout.accumulate
        if epoch < 0:
            raise LatentsError("That is before the start of the run.")
        if epoch != state.epoch and self._run.is_scheduled:
            raise LatentsError(f"This run changes its accumulation. Give --accumulate for epoch {epoch}.")
        if epoch > state.epoch:
            return at_epoch(state, epoch), 0
        if epoch == state.epoch and batch >= done:
            return state, done
        fresh = first_state(recipe, layout, state.keys)
        lanes_if_unchanged = at_epoch(fresh, state.epoch).lanes
        lanes_at_epoch_start = tuple(replace(lane, count=lane.start) for lane in state.lanes)
        if self._changes or lanes_if_unchanged != lanes_at_epoch_start:
            raise LatentsError(
                "The data or its settings changed during this run, so earlier batches followed another order. "
                "Trace them with the config and a checkpoint from before the change."
            )
        return at_epoch(fresh, epoch), 0


def _served(state: State, key: int) -> int:
    return sum(lane.count for lane in state.lanes if lane.source == key)


def _report_lines(report: dict[str, Any]) -> Iterator[str]:
    step = "" if report["global_step"] is None else f", at global step {report['global_step']:,}"
    yield f"Epoch {report['epoch']}: {report['position']:,} of {report['epoch_size']:,} rows done{step}."
    layout = "{world_size} rank(s) x {batch_size} rows x {accumulate} accumulated".format(**report["layout"])
    yield f"On {layout}, batch {report['next_batch']} of {report['batches_per_epoch']} comes next."
    for source in report["sources"]:
        if source["rows"]:
            passes = source["rows_served"] / source["rows"]
            yield f"Source {source['name']!r}: {source['rows']:,} rows, {passes:.2f} passes."
    for change in report["changes"]:
        yield f"Changed: {change}."
    if report["refused"]:
        yield "A resume would be refused. Restore the data, or set on_data_change."

    for batch in report["batches"]:
        yield ""
        yield "Epoch {epoch}, batch {batch}, rank {rank}:".format(**batch)
        for row in batch["rows"]:
            repeat = "" if row["valid"] else " (a repeat, to keep the ranks in step)"
            yield f"  row {row['row']} of {row['source']!r} in {row['file']!r}{repeat}"
