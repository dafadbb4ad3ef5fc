"""A whole run around a checkpoint: the past from its history, and the future as the config would resume it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from lightning_latents.cli.runs.config import ENDLESS, RunConfig
from lightning_latents.cli.trace.checkpoints import Saved
from lightning_latents.cli.trace.cluster import cluster_at
from lightning_latents.cli.trace.sources import EraData
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.errors import LatentsError
from lightning_latents.lazy import cached_property
from lightning_latents.order.plans.checks import whole_epoch
from lightning_latents.order.plans.training import TrainingPlan
from lightning_latents.order.saving.changes import match_sources
from lightning_latents.order.saving.resume import resume
from lightning_latents.order.saving.state import Era, State
from lightning_latents.order.steering.history import counted_from, eras, estimated_step
from lightning_latents.order.steering.replay import Leg, legs, replay

_NO_HISTORY = (
    "the checkpoint's history begins at step {step:,}. A state of version 1 has none, and a long one forgets its "
    "oldest edits. Give an earlier checkpoint. Or give none, if the config has not changed since the run began"
)
_REFUSED = "a resume would be refused. Restore the data, or set on_data_change"


@dataclass(frozen=True)
class Gap:
    """Steps whose rows cannot be told, and why."""

    steps: range
    reason: str


@dataclass(frozen=True)
class Epoch:
    """The steps that an epoch has within one era."""

    leg: Leg
    data: EraData
    is_past: bool

    @property
    def plan(self) -> TrainingPlan:
        return self.leg.plan

    @property
    def steps(self) -> range:
        return range(self.leg.first_step, self.leg.stop)


class Timeline:
    """Finds the epochs that hold some steps. `state` is where a resume would start."""

    def __init__(
        self, configs: Sequence[RunConfig], saved: Saved, world_size: int | None, accumulate: int | None
    ) -> None:
        """The first config is today's. The others only lend their data to the past."""
        config = configs[0]
        self._configs = configs
        self.limit = config.limit
        cluster = cluster_at(config, saved, world_size, accumulate)
        self.layout = cluster.layout
        self.is_scheduled = cluster.is_scheduled
        self._horizon = cluster.horizon

        self.lanes = config.lanes if saved.state is None else config.lanes_for(saved.state)
        recipe = self.lanes.recipe
        self._saved = _with_step(saved, whole_epoch(recipe, self.layout).state)
        mode = config.options.on_data_change
        resumed = resume(self._saved, recipe, self.layout, "continue" if mode == "error" else mode)
        self.state = replace(resumed.state, history=())
        self.step = self.state.step or 0
        leaks = _leaks(self.lanes, saved.state)
        self.changes = [*resumed.changes, *leaks]
        self.is_refused = bool(leaks or (resumed.changes and mode == "error"))
        matches = match_sources(self._saved.sources, recipe.sources)
        self._names = {self._saved.keys[then]: recipe.sources[now].name for now, then in matches.items()}

    @property
    def source_names(self) -> list[str]:
        """Today's, and then those of the sources that are gone."""
        names = [source.name for source in self.state.sources]
        for era in eras(self._saved):
            names += self._names_in(era.start)
        return list(dict.fromkeys(names))

    @property
    def next_batch(self) -> int:
        """Its `batch_idx`."""
        return self.state.epoch_steps * self.layout.accumulate

    @cached_property
    def rest_of_epoch(self) -> TrainingPlan:
        return TrainingPlan(self.lanes.recipe, self.state, self.layout)

    def epochs_in(self, steps: range) -> Iterator[Epoch | Gap]:
        """The epochs that have any of these steps, in their order."""
        for era, span, reason in self._spans():
            wanted = range(max(steps.start, span.start), min(steps.stop, span.stop))
            if wanted and era is None:
                yield Gap(wanted, reason)
            elif wanted and era is not None:
                for leg, data in self._legs(era, wanted.stop):
                    if leg.steps:
                        first = max((wanted.start - leg.first_step) // leg.steps, 0)
                        yield from (self._epoch(leg, number, data) for number in range(first, leg.epochs))

    def epochs_numbered(self, epoch: int) -> Iterator[Epoch]:
        """The pieces of an epoch. It has several if the run was edited within it, or the checkpoint was saved."""
        for era, span, _ in self._spans():
            if era is None:
                continue
            for leg, data in self._legs(era, span.stop):
                number = epoch - leg.plan.state.epoch
                if 0 <= number < leg.epochs and leg.steps:
                    yield self._epoch(leg, number, data)
                if number < leg.epochs:
                    break

    @property
    def gaps(self) -> list[Gap]:
        """The steps that no era covers."""
        return [Gap(span, reason) for era, span, reason in self._spans() if era is None and span]

    def _spans(self) -> Iterator[tuple[Era | None, range, str]]:
        """All steps, cut into eras. Where none is known, there is the reason."""
        past = eras(self._saved)
        starts = [*(era.start.step or 0 for era in past), self.step]
        yield None, range(starts[0]), _NO_HISTORY.format(step=starts[0])
        for era, start, stop in zip(past, starts, starts[1:], strict=False):
            if start < stop:
                yield era, range(start, stop), ""

        if self.is_refused:
            yield None, range(self.step, ENDLESS), _REFUSED
            return
        future = Era(self.state)
        stop = ENDLESS
        if self._horizon:
            _, steps = next(replay(future, self.lanes.recipe, self.layout, self.limit))
            stop = self.step + steps
        yield future, range(self.step, stop), ""
        yield None, range(stop, ENDLESS), f"this run {self._horizon}. Give a later checkpoint"

    def _legs(self, era: Era, stop: int) -> Iterator[tuple[Leg, EraData]]:
        is_past = (era.start.step or 0) < self.step
        data = self._past_data(era.start) if is_past else EraData(era.start, [self.lanes], self._names_in(era.start))
        # The past's limits are in its cuts.
        for leg in legs(era, data.recipe, self.layout, stop, None if is_past else self.limit):
            yield leg, data

    def _past_data(self, start: State) -> EraData:
        """The configs are tried without their filters only where they fail as they are, since that opens them again."""
        names = self._names_in(start)
        opened = _lanes_for(start, self._configs)
        data = EraData(start, opened, names)
        if not data.doubts:
            return data
        unfiltered = [config.unfiltered for config in self._configs if config.unfiltered]
        return EraData(start, [*opened, *_lanes_for(start, unfiltered)], names)

    def _names_in(self, state: State) -> list[str]:
        """A source that is still there goes by today's name."""
        return [self._names.get(key, source.name) for key, source in zip(state.keys, state.sources, strict=True)]

    def _epoch(self, leg: Leg, number: int, data: EraData) -> Epoch:
        return Epoch(leg.epoch(number), data, leg.first_step < self.step)


def _lanes_for(start: State, configs: Sequence[RunConfig]) -> list[Lanes]:
    opened = []
    for config in configs:
        # A config may have rows beyond the edges of that time. Then it is not the one that the era had.
        with suppress(LatentsError):
            opened.append(config.lanes_for(start))
    return opened


def _with_step(saved: Saved, first: State) -> State:
    """The saved state, or the `first` of a fresh run. One of version 1 gets the step that a resume would give it."""
    state = saved.state or first
    if state.step is not None:
        return state
    return counted_from(state, estimated_step(state, first) if saved.global_step is None else saved.global_step)


def _leaks(lanes: Lanes, saved: State | None) -> list[str]:
    """Why a resume would train on held-out rows, if it would. That does not keep the past from being traced."""
    try:
        if saved:
            lanes.check_resume(saved)
    except LatentsError as error:
        return [" ".join(error.args).rstrip(".")]
    return []
