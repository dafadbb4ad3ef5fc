"""Time one loader, inside its own process, and check the rows that it delivers."""

import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import usage
from benchmarks.processes import resolve
from benchmarks.workloads import Workload, WrongRows

# More than any loader here keeps ready. They were read while no clock ran, so they are not counted.
_READY_BATCHES = 10


@dataclass(frozen=True)
class Entry:
    """`loader` names a function of the folder, the workload and the options. Its result is iterated once an epoch."""

    loader: str
    folder: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    workload: Workload | None = None  # if it is not that of the comparison
    meter: str = "meter:windows"  # the task that times it

    def open(self, workload: Workload) -> Iterable[Any]:
        return resolve(self.loader)(self.folder, workload, **self.options)


@dataclass(frozen=True)
class Window:
    rows: int
    seconds: float
    cpu_seconds: float
    private_bytes: int
    bytes_from_disk: int

    @classmethod
    def pooled(cls, windows: Sequence["Window"]) -> "Window":
        return cls(
            sum(window.rows for window in windows),
            sum(window.seconds for window in windows),
            sum(window.cpu_seconds for window in windows),
            max(window.private_bytes for window in windows),
            sum(window.bytes_from_disk for window in windows),
        )

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


class CheckedStream:
    """Batches, epoch after epoch. Only the labels are noted on the way: `check` does the work, off the clock."""

    def __init__(self, entry: Entry, workload: Workload) -> None:
        self._workload = workload
        self._epoch_size = entry.options.get("epoch_size", workload.rows)
        self._epochs: list[list[np.ndarray]] = []
        self._last: Any = None
        self._is_one_pass = self._epoch_size == workload.rows
        self._has_many_passes = self._epoch_size > 2 * workload.rows
        self.rows = 0
        self.batches = self._batches(entry.open(workload))

    def _batches(self, loader: Iterable[Any]) -> Generator[Any, None, None]:
        identify = self._workload.identify
        while True:
            self._epochs.append(labels := [])
            for self._last in loader:
                labels.append(identify(self._last))
                self.rows += len(labels[-1])
                yield self._last

    def check(self) -> None:
        """Every byte of the last batch; and that each epoch is shuffled, repeats no row, and leaves out only a tail."""
        self._workload.check(self._last)
        for labels in self._epochs:
            rows = np.concatenate(labels)
            if (np.diff(rows) == 1).mean() > 0.5:
                raise WrongRows("An epoch is not shuffled.")
            if self._has_many_passes:
                continue
            # An epoch of another size than the data's can span two passes.
            if np.bincount(rows).max() > (1 if self._is_one_pass else 2):
                raise WrongRows("An epoch repeats a row.")
            left_out = self._epoch_size - len(rows)
            if labels is not self._epochs[-1] and not 0 <= left_out < self._workload.tails * len(labels[0]):
                raise WrongRows(f"An epoch has {len(rows):,} of {self._epoch_size:,} rows.")
        del self._epochs[:-1]


def windows(entry: Entry, workload: Workload, step: str | None) -> Generator[Window | None, float, None]:
    """Send the length of a window in seconds. `step` names what a training loop does with each batch."""
    stream = CheckedStream(entry, workload)
    train: Callable[[], None] | None = resolve(step) if step else None
    is_checked = entry.options.get("checked", True)
    window = None
    try:
        while train and stream.rows < 2 * workload.rows:  # at a step's pace, mapping the pages would take all windows
            next(stream.batches)
        while True:
            seconds = yield window
            for _ in range(_READY_BATCHES):
                next(stream.batches)
            window = _measure(stream, seconds, None, train)
            if is_checked:
                stream.check()
    finally:
        stream.batches.close()


def first_batches(entry: Entry, workload: Workload, count: int) -> Generator[Window, None, None]:
    """From an empty page cache. Opening is not timed, but starting the workers is."""
    stream = CheckedStream(entry, workload)
    usage.evict(entry.folder)
    try:
        window = _measure(stream, float("inf"), count, None)
        stream.check()
        yield window
    finally:
        stream.batches.close()


def _measure(stream: CheckedStream, seconds: float, most: int | None, train: Callable[[], None] | None) -> Window:
    rows_before = stream.rows
    processes = usage.family()
    read, cpu, count = usage.bytes_from_disk(processes), usage.cpu_seconds(processes), 0
    start = now = time.perf_counter()
    while now - start < seconds and count != most:
        next(stream.batches)
        if train:
            train()
        count, now = count + 1, time.perf_counter()
    processes = usage.family()
    cpu, read = usage.cpu_seconds(processes) - cpu, usage.bytes_from_disk(processes) - read
    return Window(stream.rows - rows_before, now - start, cpu, usage.private_bytes(processes), read)
