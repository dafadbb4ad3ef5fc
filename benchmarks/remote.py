"""Stream from SeaweedFS on loopback, beside LitData and Mosaic: `python -m benchmarks.remote [--quick]`.

Wrong rows end it with an error. A missed target is only reported.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.processes import Servers, Task
from benchmarks.remote_tasks import Streamer
from benchmarks.report import Report, spread
from benchmarks.run import FULL, QUICK, Run
from benchmarks.workloads import DIT, Workload
from tests.remote import servers

ROOT = Path(__file__).parents[1]
WRITERS = {"LitData": "lit:write", "MDS": "peers.mosaic:write", "ours": "remote_ours:write"}
PEERS = {"LitData": "LitData", "Mosaic": "MDS"}  # and their files
WINDOWS = (1, 16)  # LitData mixes the rows of one shard at a time; 16 is our default


@dataclass
class Figures:
    first_epoch: list[float] = field(default_factory=list)
    resume: list[float] = field(default_factory=list)
    cached: list[float] = field(default_factory=list)
    share_of_limit: list[float] = field(default_factory=list)


Name = tuple[str, str, str]  # the loader, its files and its settings


def contenders(urls: Mapping[str, str], endpoint: str, is_quick: bool) -> dict[Name, Streamer]:
    settings: list[tuple[str, str, str, dict[str, Any]]] = [
        ("Ours", files, "remote_ours", {"window_blocks": window})
        for files in urls
        for window in (WINDOWS[:1] if is_quick else WINDOWS)
    ]
    # All run without workers. With two, LitData 0.2.76 took minutes for an epoch from this server.
    settings.append(("LitData", "LitData", "remote_litdata", {"num_workers": 0, "batch_decode": 256}))
    settings.append(("Mosaic", "MDS", "peers.remote_mosaic", {"num_workers": 0}))
    return {
        (loader, files, ", ".join(f"{key}={value}" for key, value in options.items())): Streamer(
            library, urls[files], options | {"endpoint": endpoint}
        )
        for loader, files, library, options in settings
    }


def measure(run: Run, streamer: Streamer, workload: Workload, limit: Task, figures: Figures, scratch: Path) -> None:
    cache = Path(tempfile.mkdtemp(dir=scratch))
    with run.servers.start("remote_tasks:epochs", streamer, cache, workload, library=streamer.library) as task:
        first = task.step()
        os.sync()  # so that writing the cache back slows nothing that follows
        figures.first_epoch.append(first.seconds)
        figures.cached.append(task.step(run.size.window))
        if streamer.library == "remote_ours":  # as for local files: after a window to warm up, they take turns
            shares = [task.step(run.size.window) / limit.step(run.size.window) for _ in range(run.size.rounds)]
            figures.share_of_limit += shares
    shutil.rmtree(cache)

    cache.mkdir()  # LitData resumes only under the same path
    with run.servers.start("remote_tasks:resume", streamer, cache, workload, first, library=streamer.library) as task:
        figures.resume.append(task.step())
    shutil.rmtree(cache, ignore_errors=True)


def add_targets(report: Report, results: Mapping[Name, Figures]) -> None:
    """On each peer's own files."""
    for peer, files in PEERS.items():
        (theirs,) = (figures for name, figures in results.items() if name[0] == peer)
        first_epoch, resume, cached = theirs.first_epoch, theirs.resume, theirs.cached
        for name, ours in results.items():
            if name[:2] == ("Ours", files):
                label = f"{name[2]}, times as fast as {peer}"
                report.at_least(f"First epoch, {label}", _ratios(first_epoch, ours.first_epoch), 1)
                report.at_least(f"First batch after a resume, {label}", _ratios(resume, ours.resume), 1)
                report.at_least(f"Cached epoch, {label}", _ratios(ours.cached, cached), 8)
    for (loader, files, settings), ours in results.items():
        if loader == "Ours":
            report.at_least(f"Cached epoch, {settings}, files: {files}, of the gather limit", ours.share_of_limit, 0.7)


def _ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def compare(run: Run, workload: Workload, rounds: int, scratch: Path) -> dict[Name, Figures]:
    folders = {files: run.data(workload, files, writer) for files, writer in WRITERS.items()}
    arrays = run.data(workload, "npy", "datasets:write_npy")
    results: dict[Name, Figures] = defaultdict(Figures)
    with (
        servers.seaweedfs(scratch) as server,
        run.servers.start("remote_tasks:limit", arrays, workload, library="plain") as limit,
    ):
        urls = {files: server.upload(folder, files) for files, folder in folders.items()}
        streamers = contenders(urls, server.endpoint, run.size is QUICK)
        os.sync()
        limit.step()
        for number in range(rounds):
            for name in reversed(streamers) if number % 2 else streamers:
                measure(run, streamers[name], workload, limit, figures := results[name], scratch)
                latest = (
                    f"{figures.first_epoch[-1]:.2f} s, {figures.resume[-1]:.2f} s, {figures.cached[-1]:,.0f} rows/s"
                )
                print(f"Round {number + 1}: {', '.join(name)}: {latest}", file=sys.stderr, flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small size, which only shows that everything works")
    parser.add_argument("--rounds", type=int, help="default: 3, or 1 with --quick")
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/bench", help="for the data, which is kept")
    parser.add_argument("--peers", type=Path, default=ROOT / ".venv-bench/bin/python", help="a Python with Mosaic")
    args = parser.parse_args()

    size, folder = QUICK if args.quick else FULL, args.folder.absolute()
    workload, rounds = DIT.shrunk(max(size.shrink, 2)), args.rounds or (1 if args.quick else 3)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="remote-", dir=folder) as scratch:
        servers.use_dummy_settings(os.environ, Path(scratch))
        with closing(Servers(args.peers.absolute(), Path(scratch, "cache"))) as processes:
            run = Run(folder, size, processes, Report())
            results = compare(run, workload, rounds, Path(scratch))

    run.report.add(
        f"{workload.rows * workload.row_bytes / 1e6:,.0f} MB from SeaweedFS: median (least to most) of {rounds}",
        ["Loader", "Files", "Settings", "First epoch, s", "First batch after a resume, s", "Cached, 1,000 rows/s"],
        [
            [*name, spread(each.first_epoch), spread(each.resume), spread([rate / 1000 for rate in each.cached])]
            for name, each in results.items()
        ],
    )
    add_targets(run.report, results)
    run.report.finish()


if __name__ == "__main__":
    main()
