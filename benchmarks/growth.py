"""The parts of the benchmark that measure what grows with the rows, sources, buckets and files of a dataset.

A first rank finds the node's cache empty, and a later rank finds it filled. Times are CPU times. Mapped files count
towards a rank's peak, but all ranks of a node share them.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import usage
from benchmarks.report import digits, spread
from benchmarks.run import Run
from benchmarks.workloads import Unlabelled, Workload

_MANY_ROWS = 10_000_000
_MOST_MEGABYTES = 50
_MOST_ROUNDS = 3  # a round takes seconds here
_OPENING_HEADER = ["Seconds", "MB at the peak, with mapped files", "Private MB that stay"]
_WIDE = Workload("wide", {"small": (2048,), "large": (512, 1024)}, 400, 10)
_WIDE_WRITERS = {"MDS": "peers.mosaic:write", "LitData": "lit:write"}


def row_lists(run: Run) -> None:
    rows = _MANY_ROWS // run.size.shrink
    lines = []
    with _scratch(run) as folder:
        run.servers.call("growth_tasks:write_row_lists", folder, rows)
        kinds = {"a range": range(1, 2 * rows, 2), "a .npy file": folder / "odd.npy", "a text file": folder / "odd.txt"}
        for kind, given in kinds.items():
            first, later = _first_and_later(run, "growth_tasks:open_listed", folder, given)
            lines += [[kind, "first", *_cells(first)], [kind, "later", *_cells(later)]]
            run.report.at_most(f"rows= as {kind}: private MB that stay", [max(first[2], later[2])], _MOST_MEGABYTES)
            if isinstance(given, Path):
                run.report.at_most(f"rows= as {kind}: time of a later rank / the first", [later[0] / first[0]], 0.1)
        ranges = [range(1, 10**4), range(1, 10**9 // run.size.shrink)]
        rounds = [[_opening(run, "growth_tasks:open_listed", folder, each) for each in ranges] for _ in _rounds(run)]
    lines.append([f"a range of {ranges[1].stop:,}", "any", *_cells(rounds[0][1])])
    run.report.add(f"rows= for {rows:,} rows, up to the first batches", ["Given as", "Rank", *_OPENING_HEADER], lines)
    ratios = [long[0] / short[0] for short, long in rounds]
    run.report.at_most(f"rows= as a range of {ranges[1].stop:,}: time / a range of 10,000", ratios, 2)


def many_lanes(run: Run) -> None:
    sources = 1000 // run.size.shrink
    with _scratch(run) as folder:
        run.servers.call("growth_tasks:write_sources", folder, sources)
        opening, savings, state, rows = run.servers.call("growth_tasks:save_mixture", folder)
        resumes = [run.servers.call("growth_tasks:resume_mixture", folder, state, rows) for _ in _rounds(run)]
    milliseconds = [1000 * seconds for seconds in savings]
    lines = [
        ["Seconds for the first rank to open", digits(opening)],
        ["ms for state_dict()", spread(milliseconds)],
        ["Seconds to load a state and get a batch", spread(resumes)],
    ]
    title = f"{sources:,} sources x 30 buckets"
    run.report.add(f"{title}, with weights", ["What", "Measured"], lines)
    run.report.at_most(f"{title}: ms for state_dict()", milliseconds, 50)
    run.report.at_most(f"{title}: seconds to resume", resumes, 1)


def shards_by_buckets(run: Run) -> None:
    shards = 10_000 // run.size.shrink
    buckets = 1000 // run.size.shrink
    with _scratch(run) as folder:
        run.servers.call("growth_tasks:write_bucketed_shards", folder, shards, buckets)
        first, later = _first_and_later(run, "growth_tasks:open_bucketed", folder, 3 * buckets)
    title = f"{shards:,} shards x {buckets:,} buckets"
    lines = [["first", *_cells(first)], ["later", *_cells(later)]]
    run.report.add(f"{title} under BlockShuffle, over {3 * buckets:,} batches", ["Rank", *_OPENING_HEADER], lines)
    run.report.at_most(f"{title}: private MB that stay", [max(first[2], later[2])], _MOST_MEGABYTES)


def keyed_join(run: Run) -> None:
    counts = [_MANY_ROWS // 10 // run.size.shrink, _MANY_ROWS // run.size.shrink]
    with _scratch(run) as few, _scratch(run) as many:
        for folder, rows in zip((few, many), counts, strict=True):
            run.servers.call("growth_tasks:write_keyed", folder, rows)
        rounds = [
            [_first_and_later(run, "growth_tasks:open_joined", folder) for folder in (few, many)] for _ in _rounds(run)
        ]
    lines = [
        [f"{rows:,}", rank, *map(spread, zip(*(each[size][place] for each in rounds), strict=True))]
        for size, rows in enumerate(counts)
        for place, rank in enumerate(("first", "later"))
    ]
    run.report.add("A shuffled CSV file, joined by key", ["Rows", "Rank", *_OPENING_HEADER], lines)
    firsts = [(small[0], large[0]) for small, large in rounds]
    title = f"A keyed join of {counts[1]:,} rows"
    run.report.at_most(f"{title}: time / a tenth of them", [large[0] / small[0] for small, large in firsts], 12)
    run.report.at_most(f"{title}: private MB that stay", [large[2] for _, large in firsts], _MOST_MEGABYTES)


def large_glob(run: Run) -> None:
    workload = Unlabelled("glob", {"latent": (8,)}, 200_000 // run.size.shrink, 64, "float16")
    data = run.data(workload, "files", "datasets:write_files")
    with _scratch(run) as folder:
        first, later = _first_and_later(run, "growth_tasks:open_glob", folder, data, workload)
        shutil.rmtree(folder / "cache")
        together = run.servers.call("growth_tasks:open_glob_together", folder, data, workload, 4)
    lines = [["first", *_cells(first)], ["later", *_cells(later)], ["4 at once, in all", digits(together), "", ""]]
    title = f"A glob of {workload.rows:,} files"
    run.report.add(f"{title}, a row in each", ["Rank", *_OPENING_HEADER], lines)
    run.report.at_most(f"{title}: time of a later rank / the first", [later[0] / first[0]], 0.1)
    run.report.at_most(f"{title}: time of 4 ranks at once / one", [together / first[0]], 1.5)


def small_column(run: Run) -> None:
    """A whole epoch of one field, from an empty page cache and with the default settings."""
    workload = _WIDE.shrunk(run.size.shrink)
    lines = []
    for format, writer in _WIDE_WRITERS.items():
        folder = run.data(workload, format, writer)
        waste = []
        for _ in _rounds(run):
            usage.evict(folder)
            waste.append(run.servers.call("growth_tasks:read_small_column", folder, workload))
        lines.append([format, spread(waste)])
        run.report.at_most(f"One small column of {format}, cold: bytes read per byte used", waste, 3)
    run.report.add("A column of 4 KB beside one of 1 MB, cold", ["Format", "Bytes read per byte used"], lines)


@contextmanager
def _scratch(run: Run) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
        yield Path(scratch)


def _rounds(run: Run) -> range:
    return range(min(run.size.rounds, _MOST_ROUNDS))


def _first_and_later(run: Run, task: str, folder: Path, *arguments: Any) -> list[list[float]]:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return [_opening(run, task, folder, *arguments) for _ in range(2)]


def _opening(run: Run, task: str, *arguments: Any) -> list[float]:
    os.sync()
    seconds, peak, private = run.servers.call(task, *arguments)
    return [seconds, peak / 1e6, private / 1e6]


def _cells(opening: list[float]) -> list[str]:
    return list(map(digits, opening))
