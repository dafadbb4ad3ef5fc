"""The parts of the benchmark that read batches as real runs have them: uneven, converted, mixed, and beside a model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from benchmarks.meter import Entry
from benchmarks.real_workloads import BUCKETS, FIELDS, MIXED, PACKS, TEXTS, UNEVEN_TOKENS, WIDENED, Uneven
from benchmarks.run import Run, ratios
from benchmarks.speed import LIMIT, WORKERS, Loaders, show, stored, with_workers
from benchmarks.workloads import DIT, Workload

Targets = Mapping[tuple[str, str], float]  # the least ratio of one loader to another

_STEP_TURNS = 16  # in a round. The step's own speed varies by more than the loader costs


def texts(run: Run) -> None:
    workload = TEXTS.shrunk(run.size.shrink)
    folder = _rows(run, workload)
    loaders = {
        LIMIT: [_limit(run, workload)],
        "Padded": [Entry("ours:loader", folder, {"field": {"pad": "longest"}})],
        "As a list": [Entry("ours:loader", folder)],
    }
    targets = {("Padded", LIMIT): 0.5, ("As a list", LIMIT): 0.5}
    _compare(run, "Uneven text embeddings", workload, loaders, targets)


def padded_tokens(run: Run) -> None:
    workload = UNEVEN_TOKENS.shrunk(run.size.shrink)
    theirs = run.data(workload, "datasets", "peers.hugging_face:write")
    formats = [{"format": name} for name in (None, "numpy")]
    loaders = {
        LIMIT: [_limit(run, workload)],
        "Ours": [Entry("ours:loader", _rows(run, workload), {"field": {"pad": "longest"}})],
        "datasets": with_workers("peers.hugging_face:loader", theirs, *formats),
    }
    _compare(run, "Padded tokens", workload, loaders, {("Ours", LIMIT): 0.2, ("Ours", "datasets"): 10})


def packed_tokens(run: Run) -> None:
    workload = PACKS.shrunk(run.size.shrink)
    theirs = run.data(workload, "LitData", "lit:write_rows")
    runners = [
        {"num_lanes": 1},
        *({"num_lanes": 2, "num_workers": 2, "runner": name} for name in ("thread", "process")),
    ]
    loaders = {
        LIMIT: [_limit(run, workload)],
        "Ours": [Entry("ours:packs", _rows(run, workload))],
        "Pipeline.pack": [Entry("lit:packs", theirs, options) for options in runners],
    }
    _compare(run, "Packed tokens", workload, loaders, {("Ours", LIMIT): 0.2, ("Ours", "Pipeline.pack"): 10})


def buckets(run: Run) -> None:
    workload = BUCKETS.shrunk(run.size.shrink)
    loaders = {
        LIMIT: [_limit(run, workload)],
        "Ours": [Entry("ours:loader", _rows(run, workload), {"bucket_by": "latent"})],
    }
    _compare(run, "10 buckets", workload, loaders, {("Ours", LIMIT): 0.6})


def cast(run: Run) -> None:
    workload = WIDENED.shrunk(run.size.shrink)
    folder = stored(run, workload, "npy")
    numpy = "take and convert"
    loaders = {
        numpy: [Entry("plain:WideningLimit", folder)],
        "Ours": [Entry("ours:loader", folder, {"field": {"cast": "float32"}})],
    }
    _compare(run, "Cast to float32", workload, loaders, {("Ours", numpy): 0.8})


def fields(run: Run) -> None:
    workload = FIELDS.shrunk(run.size.shrink)
    folder = stored(run, workload, "npy")
    loaders = {LIMIT: [Entry("plain:Limit", folder)], "Ours": [Entry("ours:loader", folder)]}
    _compare(run, "50 small fields", workload, loaders, {("Ours", LIMIT): 0.5})


def sources(run: Run) -> None:
    """The same shards as one source and as a source each. Epochs are long, as they are with so many sources."""
    workload = MIXED.shrunk(run.size.shrink)
    count = 1000 // run.size.shrink
    folder = run.data(workload, "many-shards", "datasets:write_safetensors", count)
    many = f"{count:,} sources"
    striped = f"{many}, stripes, a rank of 4,096"
    three = "3 sources, stripes, a rank of 4,096"
    long = {"epoch_size": 100 * workload.rows}
    loaders = {
        "One source": [Entry("ours:loader", folder, long)],
        many: [Entry("ours:many_sources", folder, long)],
        striped: [Entry("ours:many_sources", folder, long | {"world_size": 4096})],
        three: [Entry("ours:many_sources", folder, long | {"world_size": 4096, "count": 3})],
    }
    targets = {(many, "One source"): 0.5, (striped, "One source"): 0.5}
    _compare(run, "A mixture", workload, loaders, targets, stretch=4)


def busy_step(run: Run) -> None:
    """A step of thousands of tiny torch calls, as a thread that launches kernels makes them."""
    workload = DIT.shrunk(run.size.shrink)
    folder = stored(run, workload, "safetensors")
    cached = Entry("plain:cached_batch", folder, {"checked": False})
    ours = Entry("ours:loader", folder)
    loaders = {"Cached": [cached], "Ours": [ours], "Ours, 2 workers": [replace(ours, options=WORKERS)]}
    targets = {("Ours", "Cached"): 0.97, ("Ours, 2 workers", "Cached"): 0.9}
    _compare(run, "A step of tiny torch calls", workload, loaders, targets, "plain:torch_step", _STEP_TURNS)

    loaders = {
        "Cached": [Entry("fitting:cached_module", folder, meter="fitting:windows")],
        "Ours": [Entry("fitting:our_module", folder, meter="fitting:windows")],
    }
    targets = {("Ours", "Cached"): 0.97}
    _compare(run, "The same in `Trainer.fit`", workload, loaders, targets, "plain:torch_step", _STEP_TURNS)


def _rows(run: Run, workload: Uneven) -> Path:
    return run.data(workload, "latents", "ours:write_rows")


def _limit(run: Run, workload: Uneven) -> Entry:
    return Entry("plain:Limit", stored(run, workload.even, "npy"), workload=workload.even)


def _compare(
    run: Run,
    title: str,
    workload: Workload,
    loaders: Loaders,
    targets: Targets,
    step: str | None = None,
    stretch: int = 1,
) -> None:
    results = run.compare(workload, loaders, step, stretch)
    show(run, title, results, next(iter(loaders)))
    for (name, baseline), least in targets.items():
        run.report.at_least(f"{title}: {name} / {baseline}", ratios(results, name, baseline), least)
