"""The place in a run: one small value, the same on every rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from lightning_latents.config import BlockShuffle
from lightning_latents.order.recipe import Settings, SourceFacts
from lightning_latents.order.steering.pace import Pace


class Extent(NamedTuple):
    """What a lane held before rows were appended to it."""

    rows: int
    shards: int


@dataclass(frozen=True)
class OpenPass:
    """A pass that began under another seed or shuffle, or with fewer rows. It keeps its order, so no row repeats."""

    end: int
    seed: int
    shuffle: BlockShuffle | bool
    earlier: tuple[Extent, ...] = ()


# It is never changed. But there may be tens of thousands, and a frozen one takes five times as long to make.
@dataclass(slots=True, unsafe_hash=True)
class LaneState:
    """How far a lane has come. The current stretch serves its items `start..start + quota`; `count` is the next."""

    source: int  # the source's key
    bucket: str
    rows: int  # the items of one pass
    start: int
    quota: int
    count: int
    open_pass: OpenPass | None = None
    passed_over: int = 0  # the items before `count` that no step has had

    def at(self, count: int) -> "LaneState":
        """The same with another count. `replace` is many times slower."""
        if count == self.count:
            return self
        return LaneState(
            self.source, self.bucket, self.rows, self.start, self.quota, count, self.open_pass, self.passed_over
        )


class MovedLanes(Sequence[LaneState]):
    """Lanes with other counts. Each is made as it is read: keeping thousands would set off Python's full collection."""

    def __init__(self, lanes: Sequence[LaneState], counts: list[int]) -> None:
        self._lanes: Sequence[LaneState] = lanes._lanes if isinstance(lanes, MovedLanes) else lanes
        self._counts = counts

    def __len__(self) -> int:
        return len(self._counts)

    def __iter__(self) -> Iterator[LaneState]:
        return map(LaneState.at, self._lanes, self._counts)

    def __getitem__(self, place: Any) -> Any:
        return tuple(self)[place] if isinstance(place, slice) else self._lanes[place].at(self._counts[place])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)


class AddedWeight(NamedTuple):
    """A stage from `set_weights`."""

    step: int
    source: int  # its key
    weight: Fraction


class Cut(NamedTuple):
    """Epochs that the loop has left early, each after the same number of steps."""

    first_epoch: int
    last_epoch: int
    steps: int


@dataclass(frozen=True)
class Era:
    """A part of the run that follows from the state at its start. See `steering/history.py`."""

    start: "State"
    cuts: tuple[Cut, ...] = ()


@dataclass(frozen=True)
class State:
    """A place in a run, with the data and the settings that it is a place in.

    `sources`, `keys` and `lanes` are in the order of the recipe that the state was made or resumed for.

    A stage or a skip at `step` itself is still to come, so a run that is resumed here may edit it.
    """

    settings: Settings
    sources: tuple[SourceFacts, ...]
    keys: tuple[int, ...]  # a number for each source, which stays with it when others come and go
    next_key: int
    lanes: Sequence[LaneState]
    epoch: int
    position: int
    step: int | None  # the steps since the run began. It is None in a run that was saved with version 1
    # The rows (with buckets, steps) that are shared out by weight from the start of the stretch to the epoch's end.
    clock: int
    # With buckets the stretch depends on the global batch size and on drop_last. Without them, (0, False).
    grouping: tuple[int, bool]
    pace: Pace | None = None  # version 1 has none until it is resumed
    epoch_steps: int = 0  # the steps that this epoch has had
    stage: int = 0  # the step at which a schedule last began a stretch. The weights of that step hold
    skipped: int = 0  # how much of the skip at `step` an earlier epoch has taken
    added: tuple[AddedWeight, ...] = ()
    history: tuple[Era, ...] = ()

    @property
    def known_pace(self) -> Pace:
        assert self.pace is not None, "the state has not been resumed"
        return self.pace

    def step_after(self, steps: int) -> int | None:
        return None if self.step is None else self.step + steps

    def added_to(self, key: int) -> list[AddedWeight]:
        return [stage for stage in self.added if stage.source == key]
