"""The rows of steps and of their batches, and the steps of a row."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_latents.cli.trace.timeline import Epoch, Gap, Timeline
from lightning_latents.order.plans.plan import Draws
from lightning_latents.order.steering.replay import batches_within

Entry = dict[str, Any]

_OTHER_DATA = "{doubt}. Give the config that the run had then, with --earlier-config. It needs the files of that time"
_OTHER_LAYOUT = (
    "limit_train_batches cut the step short, so its rows depend on a layout that the checkpoint does not record. "
    "Give --world-size and --accumulate as they were"
)


class Steps:
    """Answers for one timeline. `is_layout_given` says that the user vouches for the ranks of earlier steps."""

    def __init__(self, timeline: Timeline, is_layout_given: bool) -> None:
        self._timeline = timeline
        self._layout = timeline.layout
        self._is_layout_given = is_layout_given

    def batches(self, steps: range, rank: int | None = None) -> Iterator[Entry | Gap]:
        """Each batch of each rank, or of one. A step whose ranks are not known comes whole, as one entry."""
        for epoch in self._timeline.epochs_in(steps):
            if isinstance(epoch, Gap):
                yield epoch
                continue
            for step in range(max(steps.start, epoch.steps.start), min(steps.stop, epoch.steps.stop)):
                yield from self._step(epoch, step, rank)

    def with_row(self, steps: range, source: str | None, row: int) -> Iterator[Entry | Gap]:
        """Each time that a stored row comes, of the source with this name or of any."""
        for epoch in self._timeline.epochs_in(steps):
            if isinstance(epoch, Gap):
                yield epoch
                continue
            wanted = range(max(steps.start, epoch.steps.start), epoch.steps.stop)
            for place, name in enumerate(epoch.data.names):
                if source in (None, name):
                    yield from self._with_row(epoch, wanted, place, row)

    def _step(self, epoch: Epoch, step: int, only_rank: int | None) -> Iterator[Entry | Gap]:
        number = step - epoch.steps.start
        reason = self._doubt(epoch, step)
        if reason:
            yield Gap(range(step, step + 1), reason)
            return
        state = epoch.plan.state
        entry = {"step": step, "epoch": state.epoch, "batch": None, "rank": None}
        if not self._knows_ranks(epoch, step):
            yield entry | {"rows": _rows(epoch, epoch.plan.draw_steps(np.array([number])))}
            return
        for rank in range(self._layout.world_size) if only_rank is None else [only_rank]:
            plan = epoch.plan.for_rank(rank)
            for batch in self._batch_numbers(epoch, step):
                batch_idx = state.epoch_steps * self._layout.accumulate + batch
                yield entry | {"batch": batch_idx, "rank": rank, "rows": _rows(epoch, plan.draw(np.array([batch])))}

    def _with_row(self, epoch: Epoch, steps: range, source: int, row: int) -> Iterator[Entry | Gap]:
        data = epoch.data
        if source in data.doubts:
            yield Gap(steps, _OTHER_DATA.format(doubt=data.doubts[source]))
            return
        found = data.lane_of(source, row)
        if found is None:
            return
        name = data.names[source]
        entry = {"epoch": epoch.plan.state.epoch, "source": name, "row": row, "file": _file(epoch, source, row)}
        for step in sorted({epoch.steps[number] for number in epoch.plan.steps_with(*found, epoch.leg.steps)}):
            if step not in steps:
                continue
            if not self._is_cut_short(epoch, step):
                yield {"step": step} | entry
                continue
            for batch in self._step(epoch, step, None):
                if isinstance(batch, Gap):
                    yield batch
                elif any((each["source"], each["row"]) == (name, row) for each in batch["rows"]):
                    yield {"step": step} | entry
                    break

    def _doubt(self, epoch: Epoch, step: int) -> str | None:
        """Why a step's rows cannot be told, if they cannot."""
        if self._is_cut_short(epoch, step) and not self._knows_ranks(epoch, step):
            return _OTHER_LAYOUT
        if not epoch.data.doubts:
            return None
        plan = epoch.plan
        done = (step - epoch.steps.start) * self._layout.accumulate
        before = plan.state_after(done).lanes
        after = plan.state_after(done + self._layout.accumulate).lanes
        for lane, old, new in zip(plan.recipe.lanes, before, after, strict=True):
            has_served = new.count - new.passed_over > old.count - old.passed_over
            if has_served and lane.source in epoch.data.doubts:
                return _OTHER_DATA.format(doubt=epoch.data.doubts[lane.source])
        return None

    def _knows_ranks(self, epoch: Epoch, step: int) -> bool:
        """A state does not record the cluster. Today's is assumed, unless the step shows that the run had another."""
        if self._timeline.is_scheduled and epoch.plan.state.epoch != self._timeline.state.epoch:
            return False
        if not epoch.is_past:
            return True
        pace = epoch.plan.state.known_pace
        if self._layout.batches_per_step % pace.per_step:
            return False
        deals_by_work = any(lane.work is not None for lane in self._timeline.lanes.recipe.lanes)
        if deals_by_work and self._layout.world_size > 1 and len(epoch.data.tables) < len(epoch.data.names):
            return False
        today = self._timeline.state.known_pace
        return self._is_layout_given or pace.batch_size_at(step) == today.batch_size_at(step)

    def _batch_numbers(self, epoch: Epoch, step: int) -> range:
        """The plan's numbers for a step's batches."""
        accumulate = self._layout.accumulate
        first = (step - epoch.steps.start) * accumulate
        stop = min(first + accumulate, len(epoch.plan))
        allowed = batches_within(epoch.plan, self._timeline.limit) - epoch.plan.state.epoch_steps * accumulate
        return range(first, allowed if first < allowed < stop else stop)

    def _is_cut_short(self, epoch: Epoch, step: int) -> bool:
        """Whether `limit_train_batches` ends the epoch within this step."""
        batches = self._batch_numbers(epoch, step)
        return len(batches) < self._layout.accumulate and batches.stop < len(epoch.plan)


def _rows(epoch: Epoch, draws: Draws) -> list[Entry]:
    data = epoch.data
    rows = data.stored_rows(draws.lanes, draws.indices)
    seeds = epoch.plan.row_seeds(draws.lanes, draws.items, rows)
    entries = []
    for place, row in enumerate(rows.tolist()):
        source = data.recipe.lanes[draws.lanes[place]].source
        entry = {"source": data.names[source], "row": row, "file": _file(epoch, source, row)}
        entry |= {"seed": int(seeds[place]), "valid": bool(draws.valid[place])}
        if draws.packs is not None:
            entry["pack"] = int(draws.packs[place])
        entries.append(entry)
    return entries


def _file(epoch: Epoch, source: int, row: int) -> str | None:
    table = epoch.data.tables.get(source)
    return None if table is None else table.file_of(row)
