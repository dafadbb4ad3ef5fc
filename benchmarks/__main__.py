"""Measure reading beside the gather limit and other loaders. It needs Linux.

Wrong rows fail the run. A missed target is only reported, since timings depend on the machine.
"""

import argparse
import os
import platform
import sys
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from benchmarks import growth, real, rows, scale, speed, uneven
from benchmarks.processes import Servers, TaskFailed
from benchmarks.report import Report
from benchmarks.run import FULL, QUICK, Run
from benchmarks.workloads import DIT, EMB, SD

_ROOT = Path(__file__).parents[1]
_WORKLOADS = {workload.name: workload for workload in (DIT, SD, EMB)}
_FOR_EACH_WORKLOAD = {part.__name__: part for part in (speed.formats, speed.variants, speed.hdf5)}
_ONCE = {
    part.__name__: part
    for part in (
        *(speed.tokens, speed.files, speed.cold, speed.loop),
        *(real.texts, real.padded_tokens, real.packed_tokens, real.buckets),
        *(real.cast, real.fields, real.sources, real.busy_step),
        *(scale.billion, scale.shards, scale.epochs),
        *(uneven.packs, uneven.pack_index, uneven.ranges, uneven.range_index),
        rows.balancing,
        *(growth.row_lists, growth.many_lanes, growth.shards_by_buckets),
        *(growth.keyed_join, growth.large_glob, growth.small_column),
    )
}


def main() -> int:
    parts = [*_FOR_EACH_WORKLOAD, *_ONCE]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--workloads", nargs="+", choices=list(_WORKLOADS), default=list(_WORKLOADS))
    parser.add_argument("--quick", action="store_true", help="small data and one short round: a check, not a figure")
    parser.add_argument("--folder", type=Path, default=_ROOT / "runs/bench", help="for the data and the report")
    parser.add_argument("--peers", type=Path, default=_ROOT / ".venv-bench", help="the peers' virtual environment")
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("The benchmark reads /proc, so it needs Linux.")

    folder, start = args.folder.absolute(), time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    print(machine := _machine(), flush=True)
    report = Report([machine])
    with closing(Servers(args.peers.absolute() / "bin/python", folder / "cache")) as servers:
        run = Run(folder, QUICK if args.quick else FULL, servers, report)
        try:
            for workload in args.workloads:
                for part in (part for name, part in _FOR_EACH_WORKLOAD.items() if name in args.parts):
                    part(run, _WORKLOADS[workload])
            for part in (part for name, part in _ONCE.items() if name in args.parts):
                part(run)
        except TaskFailed as error:
            print(error, file=sys.stderr)
            return 1

    stem = folder / ("quick" if args.quick else "report")
    stem.with_suffix(".md").write_text(report.finish())
    if report.rates:
        from benchmarks.chart import draw

        draw(report.rates, stem.with_suffix(".png"))
    caution = " These sizes are too small for the timings to mean much." if args.quick else ""
    print(f"All rows were right. Wrote {stem}.md after {time.monotonic() - start:.0f} s.{caution}")
    return 0


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numpy", "litdata"))
    return (
        f"{processor}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB, load {os.getloadavg()[0]:.1f}. "
        f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}, {versions}.\n"
    )


if __name__ == "__main__":
    sys.exit(main())
