"""The report of `trace`, as lines of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def report_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield from _standing(report)
    yield from _row_lines(report) if "row" in report else _batch_lines(report["batches"], report["step"])
    if report["unknown"]:
        yield ""
        yield from map(gap_line, report["unknown"])


def gap_line(gap: Mapping[str, Any]) -> str:
    return f"{_span(gap).capitalize()} cannot be traced: {gap['reason']}."


def _standing(report: Mapping[str, Any]) -> Iterator[str]:
    unit = report["unit"]
    step = "" if report["global_step"] is None else f", at global step {report['global_step']:,}"
    yield f"Epoch {report['epoch']}: {report['position']:,} of {report['epoch_size']:,} {unit} done{step}."
    layout = "{world_size} rank(s) x {batch_size} {unit} x {accumulate} accumulated".format(
        unit=unit, **report["layout"]
    )
    yield f"On {layout}, batch {report['next_batch']} of {report['batches_per_epoch']} comes next."
    for source in report["sources"]:
        if source["rows"]:
            passes = source["rows_served"] / source["rows"]
            yield f"Source {source['name']!r}: {source['rows']:,} rows, {passes:.2f} passes."
    for change in report["changes"]:
        yield f"Changed: {change}."
    if report["refused"]:
        yield "A resume would be refused. Restore the data, or set on_data_change."


def _batch_lines(batches: Sequence[Mapping[str, Any]], next_step: int) -> Iterator[str]:
    has_several_steps = len({batch["step"] for batch in batches}) > 1
    for batch in batches:
        yield ""
        if batch["rank"] is None:
            yield "Epoch {epoch}, step {step}, all ranks (--world-size and --accumulate show each):".format(**batch)
        elif has_several_steps:
            yield "Epoch {epoch}, step {step}, batch {batch}, rank {rank}:".format(**batch)
        else:
            yield "Epoch {epoch}, batch {batch}, rank {rank}:".format(**batch)
        for row in batch["rows"]:
            pack = f"pack {row['pack']}: " if "pack" in row else ""
            repeat = "" if row["valid"] else " (a repeat, to keep the ranks in step)"
            yield f"  {pack}{_row(row)}{repeat}"
    if any(batch["step"] < next_step and batch["rank"] is not None for batch in batches):
        yield ""
        yield "A step has these rows on any cluster. Its ranks and batches are those of the layout above."


def _row_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield ""
    found = report["steps"]
    searched = report["searched"]
    if searched["last_step"] < searched["first_step"]:
        yield "The run has had no step yet. Give --step and --count to search those to come."
        return
    others = ", apart from those below" if report["unknown"] else ""
    count = len({entry["step"] for entry in found})
    yield f"Row {report['row']} is in {count:,} of {_span(searched)}{others}{':' if found else '.'}"
    for entry in found:
        yield f"  step {entry['step']}, epoch {entry['epoch']}: {_row(entry)}"


def _row(row: Mapping[str, Any]) -> str:
    place = ", as its files were then" if row["file"] is None else f" in {row['file']!r}"
    return f"row {row['row']} of {row['source']!r}{place}"


def _span(steps: Mapping[str, Any]) -> str:
    first = steps["first_step"]
    last = steps["last_step"]
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
