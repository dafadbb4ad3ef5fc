"""The parts of the benchmark that measure size: of the data, of the number of files, and of the run."""

import tempfile
from pathlib import Path

from benchmarks.report import digits, spread
from benchmarks.run import Run
from benchmarks.workloads import DIT, Workload

_MOST_FILES = 200_000
# Growth "no faster than the shard count" is a constant time for each shard. This allows for noise.
_SAME_TIME = 1.25
_FLAT_MEGABYTES = 5


def billion(run: Run) -> None:
    with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
        paths = {rows: Path(scratch, f"{rows}", "row.npy") for rows in (10**6, 10**9)}
        states = {rows: run.servers.call("scale_tasks:prepare_sparse", path, rows) for rows, path in paths.items()}
        rounds = [
            [run.servers.call("scale_tasks:resume_sparse", paths[rows], states[rows]) for rows in paths]
            for _ in range(run.size.rounds)
        ]
    lines = [
        [f"{rows:,}", spread([1000 * seconds for seconds, _ in runs]), spread([added / 1e6 for _, added in runs])]
        for rows, runs in zip(paths, zip(*rounds, strict=True), strict=True)
    ]
    header = ["Rows", "ms to open, resume and get a batch", "Private MB added"]
    run.report.add("Rank 1,000 of 1,024, resumed at 90%", header, lines)
    run.report.at_most("10^9 rows: time to the first batch / 10^6 rows", [b[0] / a[0] for a, b in rounds], 2)
    run.report.at_most("10^9 rows: private MB added", [large[1] / 1e6 for _, large in rounds], 100)


def shards(run: Run) -> None:
    map_limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    counts = [2_000 // run.size.shrink, 20_000 // run.size.shrink]
    if run.size.shrink == 1 and map_limit < _MOST_FILES:
        counts.append(map_limit + 5_000)
    workloads = [Workload("shards", {"embedding": (64,)}, 4 * count, 256) for count in counts]
    folders = [
        run.data(workload, "safetensors", "datasets:write_safetensors", count)
        for workload, count in zip(workloads, counts, strict=True)
    ]
    for folder in folders:
        run.servers.call("usage:warm", folder)
    # They take turns, since a machine's speed drifts.
    rounds = [
        [run.servers.call("scale_tasks:open_shards", folder) for folder in folders] for _ in range(run.size.rounds)
    ]
    lines, per_shard = [], []
    for count, workload, folder, opens in zip(counts, workloads, folders, zip(*rounds, strict=True), strict=True):
        per_shard.append([1e6 * seconds / count for seconds in opens])
        epoch = run.servers.call("scale_tasks:read_shards", folder, workload)
        lines.append([f"{count:,}", spread(opens), spread(per_shard[-1]), digits(epoch)])
    header = ["Shards of 4 rows", "Seconds to open", "µs per shard", "Seconds for the first epoch"]
    run.report.add(f"Many shards, with 256 descriptors and vm.max_map_count = {map_limit:,}", header, lines)
    for count, times in zip(counts[1:], per_shard[1:], strict=True):
        growth = [many / few for many, few in zip(times, per_shard[0], strict=True)]
        run.report.at_most(f"{count:,} shards: time to open each / with {counts[0]:,}", growth, _SAME_TIME)


def epochs(run: Run) -> None:
    workload = DIT.shrunk(run.size.shrink)
    folder = run.data(workload, "safetensors", "datasets:write_safetensors")
    lines = []
    epochs = 50 if run.size.shrink == 1 else 10
    cases = [
        ("no workers", epochs, {}),
        ("no workers", 20 * epochs, {}),  # tells a leak from the allocator's stock for each thread, which is bounded
        ("2 workers", epochs, {"num_workers": 2}),
        ("2 persistent workers", epochs, {"num_workers": 2, "persistent_workers": True}),
    ]
    for name, count, options in cases:
        memory, descriptors = zip(*run.servers.call("scale_tasks:many_epochs", folder, workload, count, options))  # noqa: B905
        # The most in the second and in the last fifth of the run, as the allocator's stock varies from epoch to epoch.
        fifth = count // 5
        early, late = ([max(each[at : at + fifth]) for each in (memory, descriptors)] for at in (fifth, 4 * fifth))
        lines.append([name, str(count), digits(early[0] / 1e6), digits(late[0] / 1e6), str(early[1]), str(late[1])])
        run.report.at_most(f"{count} epochs, {name}: private MB gained", [(late[0] - early[0]) / 1e6], _FLAT_MEGABYTES)
        run.report.at_most(f"{count} epochs, {name}: descriptors gained", [late[1] - early[1]], 0)
    header = ["Loader", "Epochs", "Private MB, early", "Private MB, late", "Descriptors, early", "Descriptors, late"]
    run.report.add("Many epochs", header, lines)
