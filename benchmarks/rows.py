"""The part of the benchmark that measures `row_weight` and `skip_rows` against a plain shuffle."""

import tempfile
from pathlib import Path

from benchmarks.report import digits, spread
from benchmarks.run import Run

# The rows, the float16 values in each, and the batch size.
_DATA = {"Embeddings of 1.5 KB": (500_000, 768, 1024), "Rows of 128 bytes": (5_000_000, 64, 4096)}


def balancing(run: Run) -> None:
    lines = []
    for name, (all_rows, width, batch_size) in _DATA.items():
        rows = all_rows // run.size.shrink
        with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
            paths = Path(scratch, "rows"), Path(scratch, "cache")
            run.servers.call("rows_tasks:write_classes", paths[0], rows, width)
            seconds, rounds = run.servers.call("rows_tasks:compare", *paths, batch_size, run.size.rounds)
        plain = [rates["plain"] / 1e6 for rates in rounds]
        balanced, skipping = ([rates[kind] / rates["plain"] for rates in rounds] for kind in ("balanced", "skipping"))
        lines.append([name, f"{rows:,}", spread(plain), spread(balanced), spread(skipping), digits(seconds)])
        run.report.at_least(f"{name}: 10,000 classes balanced / plain", balanced, 0.5)
    header = ["Data", "Rows", "Million rows a second", "Balanced", "1% skipped", "Seconds to weigh"]
    run.report.add("Balancing 10,000 classes, and skipping rows", header, lines)
