"""One run of the benchmark: its sizes, its data, and the way that loaders are compared."""

import os
import shutil
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import usage
from benchmarks.meter import Entry, Window
from benchmarks.processes import Servers, Task
from benchmarks.report import Report
from benchmarks.workloads import Workload

Results = dict[str, list[Window]]

_FEW_BYTES = 10**7
_TRIAL_WINDOWS = 3  # one slow window must not cost a peer its best setting


@dataclass(frozen=True)
class Size:
    shrink: int  # the workloads' rows are divided by it
    rounds: int
    window: float  # seconds
    tunes: bool  # whether each of a peer's settings is tried, or only the first


FULL = Size(shrink=1, rounds=7, window=0.25, tunes=True)
QUICK = Size(shrink=20, rounds=1, window=0.05, tunes=False)


@dataclass
class Run:
    folder: Path
    size: Size
    servers: Servers
    report: Report
    settings: dict[str, Mapping[str, Any]] = field(default_factory=dict)  # that won the last comparison, by loader

    def data(self, workload: Workload, name: str, writer: str, *arguments: Any) -> Path:
        """A folder of the workload's rows. It is written once, and kept for later runs."""
        folder = self.folder / f"{workload.name}-{workload.rows}" / name / next(iter(workload.shapes))
        done = folder.with_name("done")
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            self.servers.call(writer, folder, workload, *arguments)
            os.sync()
            done.touch()
        return folder

    def compare(
        self, workload: Workload, loaders: Mapping[str, Sequence[Entry]], step: str | None = None, stretch: int = 1
    ) -> Results:
        """Each loader on the best of its entries, warm. They take turns, since a machine's speed drifts.

        A round pools `stretch` turns. So it counts what a loader does only now and then, and the turns stay short.
        """
        folders = {entry.folder for entries in loaders.values() for entry in entries}
        for folder in folders:
            usage.evict(folder)  # how a file was written decides the size of its cached pages, and so its speed
            usage.warm(folder)
        with ExitStack() as stack:
            tasks = {name: stack.enter_context(self._best(name, workload, loaders[name], step)) for name in loaders}
            for folder in folders:
                usage.warm(folder)  # some virtual machines drop idle pages within a minute
            turns: Results = {name: [] for name in tasks}
            for number in range(self.size.rounds * stretch):
                for name in reversed(tasks) if number % 2 else tasks:
                    turns[name].append(tasks[name].step(self.size.window))
        starts = range(0, self.size.rounds * stretch, stretch)
        results = {name: [Window.pooled(own[at : at + stretch]) for at in starts] for name, own in turns.items()}
        for name, windows in results.items():
            if (read := sum(window.bytes_from_disk for window in windows)) > _FEW_BYTES:
                print(f"{name} was not wholly warm: it read {read / 1e6:.0f} MB from disk.", file=sys.stderr)
        return results

    def start(self, task: str, entry: Entry, *arguments: Any) -> Task:
        return self.servers.start(task, entry, *arguments, library=entry.loader.partition(":")[0])

    @contextmanager
    def _best(self, name: str, workload: Workload, entries: Sequence[Entry], step: str | None) -> Iterator[Task]:
        entries = entries if self.size.tunes else entries[:1]
        self.settings[name] = entries[0].options
        if len(entries) > 1:
            rates = []
            for entry in entries:
                with self._warmed_up(entry, workload, step) as task:
                    rates.append(median_rate([task.step(self.size.window) for _ in range(_TRIAL_WINDOWS)]))
            entries = [entries[rates.index(max(rates))]]
            self.settings[name] = entries[0].options
        with self._warmed_up(entries[0], workload, step) as task:
            yield task

    @contextmanager
    def _warmed_up(self, entry: Entry, workload: Workload, step: str | None) -> Iterator[Task]:
        with self.start(entry.meter, entry, entry.workload or workload, step) as task:
            task.step()
            task.step(self.size.window)
            yield task


def ratios(results: Results, name: str, baseline: str) -> list[float]:
    return [ours.rate / theirs.rate for ours, theirs in zip(results[name], results[baseline], strict=True)]


def median_rate(windows: Sequence[Window]) -> float:
    return statistics.median(window.rate for window in windows)
