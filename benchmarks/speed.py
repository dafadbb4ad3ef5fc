"""The parts of the benchmark that measure rows a second."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.meter import Entry, Window
from benchmarks.report import digits, spread
from benchmarks.run import Results, Run, median_rate, ratios
from benchmarks.workloads import DIT, FILES, TOKENS, Workload

Loaders = dict[str, list[Entry]]

LIMIT = "Gather limit"
WORKERS = {"num_workers": 2, "persistent_workers": True}
_WRITERS = {
    "npy": "datasets:write_npy",
    "safetensors": "datasets:write_safetensors",
    "MDS": "peers.mosaic:write",
    "LitData": "lit:write",
    "TensorDict": "peers.tensor_dict:write",
}
_OUR_FORMATS = ["npy", "safetensors", "MDS", "LitData"]


def formats(run: Run, workload: Workload) -> None:
    """Ours on four formats, beside the limit and the peers."""
    workload, name = workload.shrunk(run.size.shrink), f"`{workload.name}`"
    loaders = {LIMIT: [Entry("plain:Limit", stored(run, workload, "npy"))]}
    loaders |= {f"Ours, {format}": [Entry("ours:loader", stored(run, workload, format))] for format in _OUR_FORMATS}
    loaders["Ours, npy, 2 workers"] = [Entry("ours:loader", stored(run, workload, "npy"), WORKERS)]
    results = run.compare(workload, loaders | _peers(run, workload))
    show(run, f"Warm, {name}", results, LIMIT)
    run.report.rates[workload.name] = {key: [window.rate for window in windows] for key, windows in results.items()}

    def target(ours: str, baseline: str, least: float) -> None:
        run.report.at_least(f"{name}: {ours} / {baseline}", ratios(results, ours, baseline), least)

    for format in _OUR_FORMATS:
        target(f"Ours, {format}", LIMIT, 0.5 if workload.name == "emb" else 0.7)
    if workload.name != "emb":
        target("Ours, npy, 2 workers", LIMIT, 0.3)
    target("Ours, LitData", "LitData", 2.5 if workload.name == "sd" else 8)
    target("Ours, MDS", "Mosaic", 2.5 if workload.name == "sd" else 8)
    target("Ours, npy", "TensorDict", 1.5)


def variants(run: Run, workload: Workload) -> None:
    """Captions, a mixture and many shards, each beside the plain case in its format."""
    workload, shards = workload.shrunk(run.size.shrink), 2000 // run.size.shrink
    many = run.data(workload, "many-shards", "datasets:write_safetensors", shards)
    cases = {
        "MDS with captions": ("MDS", Entry("ours:loader", run.data(workload, "captions", _WRITERS["MDS"], True))),
        "3 sources": ("safetensors", Entry("ours:mixture", stored(run, workload, "safetensors"))),
        f"{shards:,} shards": ("safetensors", Entry("ours:loader", many)),
    }
    loaders = {format: [Entry("ours:loader", stored(run, workload, format))] for format in ("safetensors", "MDS")}
    results = run.compare(workload, loaders | {case: [entry] for case, (_, entry) in cases.items()})
    show(run, f"Variants, `{workload.name}`", results, "safetensors")
    for case, (format, _) in cases.items():
        run.report.at_least(f"`{workload.name}`: {case} / plain {format}", ratios(results, case, format), 0.8)


def hdf5(run: Run, workload: Workload) -> None:
    """One HDF5 file, in one piece and in chunks of a row, beside the limit and h5py on the same file."""
    workload = workload.shrunk(run.size.shrink)
    storages = {"contiguous": None, "chunked": 1}
    loaders = {LIMIT: [Entry("plain:Limit", stored(run, workload, "npy"))]}
    for storage, chunk_rows in storages.items():
        folder = run.data(workload, f"HDF5-{storage}", "hdf5:write", chunk_rows)
        loaders[f"Ours, {storage}"] = [Entry("ours:loader", folder)]
        loaders[f"h5py, {storage}"] = with_workers("hdf5:loader", folder)
    results = run.compare(workload, loaders)
    show(run, f"HDF5, `{workload.name}`", results, LIMIT)
    for storage in storages:
        ours = f"Ours, {storage}"
        for baseline, least in ((LIMIT, 0.5), (f"h5py, {storage}", 5)):
            run.report.at_least(f"HDF5, `{workload.name}`: {ours} / {baseline}", ratios(results, ours, baseline), least)


def tokens(run: Run) -> None:
    workload = TOKENS.shrunk(run.size.shrink)
    folder = run.data(workload, "LitData", "lit:write_tokens")
    loaders = {"Ours": [Entry("ours:loader", folder)], "TokensLoader": _with_backends("lit:Tokens", folder)}
    results = run.compare(workload, loaders)
    show(run, "Tokens, 1,025 x 12", results, "TokensLoader")
    run.report.at_least("Tokens: Ours / TokensLoader", ratios(results, "Ours", "TokensLoader"), 3)


def files(run: Run) -> None:
    workload = FILES.shrunk(run.size.shrink)
    folder = run.data(workload, "npy", "datasets:write_files")
    loaders = {
        "Ours": [Entry("ours:loader", folder)],
        "Ours, 2 workers": [Entry("ours:loader", folder, WORKERS)],
        "np.load": with_workers("plain:np_load", folder),
    }
    results = run.compare(workload, loaders)
    show(run, "A file per row", results, "np.load")
    run.report.at_least("A file per row: Ours / np.load", ratios(results, "Ours", "np.load"), 3)


def loop(run: Run) -> None:
    """Epochs of 50 steps, so that every window holds some boundaries."""
    workload = DIT.shrunk(run.size.shrink)
    folder = stored(run, workload, "safetensors")
    short = {"epoch_size": min(50 * workload.batch_size, workload.rows)}
    loaders = {
        "One cached batch": [Entry("plain:cached_batch", folder, {"checked": False})],
        "Ours": [Entry("ours:loader", folder, short)],
        "Ours, 2 workers": [Entry("ours:loader", folder, short | WORKERS)],
    }
    # "Not starved" has no agreed figure. A reader that held the GIL would leave the step less than a half.
    for step, title, least in [("sleeping_step", "sleeps 5 ms", 0.97), ("python_step", "is pure Python", 0.85)]:
        results = run.compare(workload, loaders, f"plain:{step}", stretch=2)
        run.settings.clear()
        show(run, f"A loop whose step {title}", results, "One cached batch")
        run.report.at_least(f"Step {title}: Ours / cached batch", ratios(results, "Ours", "One cached batch"), least)


def cold(run: Run) -> None:
    """The start of an epoch from an empty page cache, before much of the data can have come into it."""
    workload = DIT.shrunk(run.size.shrink)
    for batches in (8, 32) if run.size.tunes else (8,):
        # The epoch ends with the measurement, so that all rows that were requested ahead are used.
        options = {"read_ahead": "rows", "epoch_size": batches * workload.batch_size}
        loaders = {
            f"Ours, {format}": [Entry("ours:loader", stored(run, workload, format), options)] for format in _OUR_FORMATS
        }
        peers = _peers(run, workload)
        loaders |= peers if batches > 8 else {"np.memmap": peers["np.memmap"]}
        results = _cold_results(run, workload, loaders, batches)
        waste = {
            name: [window.bytes_from_disk / window.rows / workload.row_bytes for window in windows]
            for name, windows in results.items()
        }
        lines = [
            [name, _describe(run.settings[name]), _rates(windows), digits(statistics.median(waste[name]))]
            for name, windows in results.items()
        ]
        header = ["Loader", "Settings", "Thousand rows/s", "Bytes read per byte used"]
        run.report.add(f"Cold, `dit`, the first {batches} batches", header, lines)
        for name in list(loaders)[: len(_OUR_FORMATS)] if batches == 8 else []:
            run.report.at_least(f"Cold: {name} / np.memmap", ratios(results, name, "np.memmap"), 5)
            run.report.at_most(f"Cold: {name}, bytes read per byte used", waste[name], 2)


def _cold_results(run: Run, workload: Workload, loaders: Loaders, batches: int) -> Results:
    def measure(entry: Entry) -> Window:
        with run.start("meter:first_batches", entry, workload, batches) as task:
            return task.step()

    best = {
        name: max(entries, key=lambda entry: measure(entry).rate) if run.size.tunes and entries[1:] else entries[0]
        for name, entries in loaders.items()
    }
    results: Results = {name: [] for name in best}
    for _ in range(run.size.rounds if batches == 8 else 3):
        for name, entry in best.items():
            results[name].append(measure(entry))
            run.settings[name] = {key: value for key, value in entry.options.items() if key != "epoch_size"}
    return results


def stored(run: Run, workload: Workload, format: str) -> Path:
    return run.data(workload, format, _WRITERS[format])


def with_workers(loader: str, folder: Path, *choices: Mapping[str, Any]) -> list[Entry]:
    return [Entry(loader, folder, {**choice, "num_workers": count}) for choice in choices or [{}] for count in (0, 2)]


def _with_backends(loader: str, folder: Path, *choices: Mapping[str, Any]) -> list[Entry]:
    """LitData's workers can also be threads."""
    threads = [Entry(loader, folder, {**choice, "num_workers": 2, "backend": "thread"}) for choice in choices or [{}]]
    return with_workers(loader, folder, *choices) + threads


def _peers(run: Run, workload: Workload) -> Loaders:
    npy, mds, litdata = (stored(run, workload, format) for format in ("npy", "MDS", "LitData"))
    grain = Entry("peers.grain_arrays:Loader", npy)
    datasets = [{"dataset": name} for name in ("LocalDataset", "StreamingDataset")]
    return {
        "TensorDict": with_workers("peers.tensor_dict:loader", stored(run, workload, "TensorDict")),
        "np.memmap": with_workers("plain:memmap", npy),
        "LitData": _with_backends("lit:loader", litdata, {"batch_decode": 1}, {"batch_decode": 256}),
        "Grain": [replace(grain, options={"num_threads": count}) for count in (0, 2)],
        "Mosaic": with_workers("peers.mosaic:loader", mds, *datasets),
    }


def show(run: Run, title: str, results: Results, baseline: str) -> None:
    header = ["Loader", "Settings", "Thousand rows/s", f"Ratio to {baseline}", "CPU µs/row", "Private MB"]
    lines = [
        [
            name,
            _describe(run.settings.get(name, {})),
            _rates(windows),
            digits(statistics.median(ratios(results, name, baseline))),
            digits(statistics.median(1e6 * window.cpu_seconds / window.rows for window in windows)),
            f"{max(window.private_bytes for window in windows) / 1e6:.0f}",
        ]
        for name, windows in sorted(results.items(), key=lambda item: -median_rate(item[1]))
    ]
    run.report.add(title, header, lines)


def _rates(windows: Sequence[Window]) -> str:
    return spread([window.rate / 1000 for window in windows])


def _describe(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in options.items())
