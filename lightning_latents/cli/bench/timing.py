"""Time a feed as a whole, and then its stages one after the other."""

import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_latents.errors import LatentsError
from lightning_latents.loading.feeds.training import TrainingFeed
from lightning_latents.loading.locating import Locator
from lightning_latents.loading.user_code.finisher import Finisher
from lightning_latents.order.plans.plan import Plan

Result = TypeVar("Result")

_BATCHES_COUNTED_AT_ONCE = 256
_MOST_EMPTY_EPOCHS = 1000


@dataclass(frozen=True)
class Speed:
    """What the loader gave after its first batch."""

    first_batch_seconds: float
    seconds: float
    batches: int
    rows: int


@dataclass
class StageSeconds:
    planning: float = 0.0  # drawing the rows, and finding them in their files
    disk: float = 0.0
    copying: float = 0.0
    transforms: float = 0.0  # all of the user's code on the CPU, with the datasets of their own


@dataclass(frozen=True)
class Stages:
    seconds: StageSeconds  # for a batch
    row_bytes: float  # of the tensors and strings in a finished batch


def measure_speed(feed: TrainingFeed, seconds: float) -> Speed:
    """Take batches as fast as they come, over as many epochs as fit."""
    start = time.perf_counter()
    times: list[float] = []
    taken: list[tuple[Plan, range]] = []
    while len(times) < 2 or times[-1] - times[0] < seconds:
        plan, numbers = _next_batches(feed)
        before = len(times)
        for _ in islice(feed.batches(None), len(numbers)):
            times.append(time.perf_counter())
            if len(times) > 1 and times[-1] - times[0] >= seconds:
                break
        untimed = 0 if before else 1
        taken.append((plan, numbers[untimed : len(times) - before]))
    rows = sum(_count_rows(plan, numbers) for plan, numbers in taken)
    return Speed(times[0] - start, times[-1] - times[0], len(times) - 1, rows)


def measure_stages(feed: TrainingFeed, seconds: float) -> Stages:
    """In this thread, on the batches that come next, which are as likely as any to be on disk still."""
    locator = Locator(feed.lanes, feed.options, training=True)
    finish = Finisher(locator, feed.options)
    clock = _Clock()
    plan, numbers = _next_batches(feed)
    stop = time.perf_counter() + seconds
    batches = rows = size = 0
    count = 1
    while not batches or time.perf_counter() < stop:
        if not numbers:
            feed.set_epoch(feed.epoch + 1)
            plan, numbers = _next_batches(feed)
        located = clock.read("planning", partial(locator.locate, plan, numbers[:count]))
        began = time.perf_counter()
        for index in range(len(located)):
            batch = clock.read("copying", partial(located.copy, index, None))
            stage = "transforms" if finish.runs_user_code else "copying"
            size += _size(clock.run(stage, partial(finish, located, index, batch)).batch)
        batches += len(located)
        rows += len(located.rows)
        numbers = numbers[len(located) :]
        # Each chunk is read whole, so it must not outlast the measurement by much.
        fitting = len(located) * (stop - time.perf_counter()) / (time.perf_counter() - began)
        count = max(min(locator.next_count(located), int(fitting)), 1)
    return Stages(StageSeconds(**{name: total / batches for name, total in clock.totals.items()}), size / rows)


class _Clock:
    """Adds up the seconds of each stage."""

    def __init__(self) -> None:
        self.totals = vars(StageSeconds())

    def run(self, stage: str, work: Callable[[], Result]) -> Result:
        start = time.perf_counter()
        result = work()
        self.totals[stage] += time.perf_counter() - start
        return result

    def read(self, stage: str, work: Callable[[], Result]) -> Result:
        """A call that met a page on disk was the disk's. In one that only slept, as for a store, the sleep was."""
        before = resource.getrusage(resource.RUSAGE_SELF)
        start = time.perf_counter()
        cpu_start = time.thread_time()
        result = work()
        computing = time.thread_time() - cpu_start
        seconds = time.perf_counter() - start
        after = resource.getrusage(resource.RUSAGE_SELF)

        waiting = 0.0
        if after.ru_majflt > before.ru_majflt:
            waiting = seconds
        elif after.ru_nvcsw > before.ru_nvcsw:
            waiting = max(seconds - computing, 0)
        self.totals["disk"] += waiting
        self.totals[stage] += seconds - waiting
        return result


def _next_batches(feed: TrainingFeed) -> tuple[Plan, range]:
    """Those of the first epoch from here on that has any."""
    for _ in range(_MOST_EMPTY_EPOCHS):
        plan, numbers = feed.remaining()
        if numbers:
            return plan, numbers
        feed.set_epoch(feed.epoch + 1)
    raise LatentsError(f"skip_steps leaves nothing of {_MOST_EMPTY_EPOCHS:,} epochs. Measure a config without it.")


def _count_rows(plan: Plan, numbers: range) -> int:
    starts = range(0, len(numbers), _BATCHES_COUNTED_AT_ONCE)
    return sum(plan.draw(np.array(numbers[start : start + _BATCHES_COUNTED_AT_ONCE])).bounds[-1] for start in starts)


def _size(value: Any) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.nbytes
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 0
