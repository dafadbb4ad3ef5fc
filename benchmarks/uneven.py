"""The parts of the benchmark that measure uneven rows. Their lengths are log-normal, and at most 4,096."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.report import digits, spread
from benchmarks.run import Run

_ROWS = 65_536
_MANY_ROWS = 10_000_000
_SAME_TIME = 1.25  # allows for noise

_SHUFFLES = {"Full": True, "Blocks of 16,384 rows": {"block_rows": 16_384}}
# Each has about the same real tokens in a batch.
_READERS = {
    "Padded to the longest": ({"tokens": {"pad": "longest"}}, {"batch_size": 168}),
    "32 ranges": (
        {"tokens": {"pad": "bucket"}},
        {"batch_size": 2048, "bucket_by": {"by": "tokens", "edges": 32, "budget": 32 * 4096}},
    ),
    "Packed": (None, {"batch_size": 32, "pack": {"fields": "tokens", "length": 4096}}),
}


def packs(run: Run) -> None:
    rows = _ROWS // run.size.shrink
    with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
        folder = Path(scratch)
        run.servers.call("uneven_tasks:write_documents", folder, rows, False)
        passes = {name: run.servers.call("uneven_tasks:two_passes", folder, how) for name, how in _SHUFFLES.items()}
        rounds = [
            [run.servers.call("uneven_tasks:tokens_a_second", folder, *reader) for reader in _READERS.values()]
            for _ in range(run.size.rounds)
        ]
    lines = [[name, f"{fill:.2%}", f"{again:.1%}"] for name, (fill, again) in passes.items()]
    run.report.add(f"Packs of 4,096 from {rows:,} rows", ["Shuffle", "Real tokens", "Companions met again"], lines)
    lines = [
        [name, spread([rates[place] / 1e6 for rates in rounds]), spread([rates[place] / rates[0] for rates in rounds])]
        for place, name in enumerate(_READERS)
    ]
    run.report.add("Reading uneven rows", ["Batches", "Million real tokens a second", "Against padding"], lines)
    fill, again = passes["Full"]
    run.report.at_least("Packs: % of real tokens", [100 * fill], 99)
    run.report.at_most("Packs: % of companions that meet again in the next pass", [100 * again], 10)


def ranges(run: Run) -> None:
    rows = _ROWS // run.size.shrink
    with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
        run.servers.call("uneven_tasks:write_documents", Path(scratch), rows, True)
        shares = run.servers.call("padding:real_shares", Path(scratch), rows)
    lines = [[way, f"{share:.1%}"] for way, share in shares.items()]
    run.report.add(f"Padding in an epoch of {rows:,} rows", ["Batches", "Real tokens"], lines)
    run.report.at_least("32 ranges: % of real tokens", [100 * shares["32 ranges"]], 90)


def pack_index(run: Run) -> None:
    _index(run, "Packs")


def range_index(run: Run) -> None:
    _index(run, "Ranges")


def _index(run: Run, kind: str) -> None:
    rows = _MANY_ROWS // run.size.shrink
    with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
        paths = Path(scratch, "rows"), Path(scratch, "cache")
        run.servers.call("uneven_tasks:write_documents", paths[0], rows, True)
        seconds, peak = run.servers.call("uneven_tasks:build_index", kind, *paths)
        os.sync()  # or the index's pages, while they wait to be written, would count as private
        states = [run.servers.call("uneven_tasks:state_at", kind, *paths, share) for share in (0, 0.9)]
        rounds = [
            [run.servers.call("uneven_tasks:resume", kind, *paths, state) for state in states]
            for _ in range(run.size.rounds)
        ]
    early, late = ([1000 * seconds for seconds, _ in runs] for runs in zip(*rounds, strict=True))
    added = [max(size for _, size in pair) / 1e6 for pair in rounds]
    state_size = len(json.dumps(states[1])) / 1e3
    lines = [
        ["Seconds to build the index", digits(seconds)],
        ["MB at the peak of the rank that builds it, with mapped files", digits(peak / 1e6)],
        ["Private MB that a rank adds", spread(added)],
        ["ms to open, resume at 0 and get a batch", spread(early)],
        ["The same at 90% of the epoch", spread(late)],
        ["KB of the state", digits(state_size)],
    ]
    run.report.add(f"{kind} of {rows:,} rows with loss_weight, on one rank of 64", ["What", "Measured"], lines)
    run.report.at_most(f"{kind}: seconds to build", [seconds], 60)
    run.report.at_most(f"{kind}: private MB that a rank adds", added, 100)
    ratios = [at_late / at_early for at_early, at_late in zip(early, late, strict=True)]
    run.report.at_most(f"{kind}: time to resume at 90% / at 0", ratios, _SAME_TIME)
    run.report.at_most(f"{kind}: KB of the state", [state_size], 100)
