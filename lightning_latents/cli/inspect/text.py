"""The report of `inspect`, as lines of text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_latents.cli.inspect.uneven.text import uneven_lines
from lightning_latents.cli.output import Line, aligned, yaml_lines


def report_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield from aligned(_facts(report))
    yield ""
    yield from aligned(_stored_fields(report["fields"]))
    if report["batch"]:
        yield ""
        yield from aligned(_batch_fields(report["batch"]))
    yield from uneven_lines(report)

    yield ""
    if report["config"] is None:
        yield "# No config is printed, since none was found that runs."
    else:
        yield "# A config to start from. Shapes and sizes come from a sample of rows."
    for note in report["notes"]:
        yield f"# {note}"
    if report["config"] is not None:
        if report["warnings"]:
            yield "# Read the warnings first. This config reads the data as they say it was read."
        yield from yaml_lines(report["config"])


def _facts(report: Mapping[str, Any]) -> list[Line]:
    rows = f"{report['rows']:,}"
    if report["selected_rows"] != report["rows"]:
        rows += f" ({report['selected_rows']:,} selected)"
    shards = "a file per row"
    if report["shards"] is not None:
        shards = f"{report['shards']:,} ({report['bytes']:,} bytes)"
    facts = {
        "path": report["path"],
        "format": report["format"],
        "layout": report["layout"],
        "rows": rows,
        "shards": shards,
        "first key": report["first_key"],
        "provenance": json.dumps(report["provenance"]) if report["provenance"] else None,
        "fingerprint": report["fingerprint"],
    }
    return [(name, value) for name, value in facts.items() if value is not None]


def _stored_fields(fields: Mapping[str, Any]) -> list[Line]:
    lines: list[Line] = [("stored field", "dtype", "shape", "bytes", "example")]
    for name, field in fields.items():
        sizes = sorted(set(field["bytes"] or ()))
        size_range = " to ".join(f"{size:,}" for size in sizes)
        lines.append((name, field["dtype"], _shape(field["shape"]), size_range, field["example"] or ""))
    return lines


def _batch_fields(fields: Mapping[str, Any]) -> list[Line]:
    lines: list[Line] = [("batch field", "dtype", "shape")]
    lines += [(name, field["dtype"], _shape(field["shape"])) for name, field in fields.items()]
    return lines


def _shape(shape: Sequence[int | None] | None) -> str:
    if shape is None:
        return ""
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"({', '.join(sizes)})"
