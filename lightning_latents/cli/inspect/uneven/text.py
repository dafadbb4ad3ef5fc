"""The spreads and the alternative configs, as lines of text."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from lightning_latents.cli.output import Line, aligned, yaml_lines

_MOST_FIELDS = 8
_MOST_BARS = 12
_BAR_WIDTH = 40


def uneven_lines(report: Mapping[str, Any]) -> Iterator[str]:
    for name, spread in islice(report["spread"].items(), _MOST_FIELDS):
        yield ""
        yield from _spread_lines(name, spread)
    for other in report["alternatives"]:
        yield ""
        yield from _alternative_lines(other)


def _spread_lines(name: str, spread: Mapping[str, Any]) -> Iterator[str]:
    rows = spread["rows"]
    if spread["axis"] is None:
        yield f"{name!r} has {len(spread['counts']):,} shapes in {rows:,} rows"
    else:
        figures = ", ".join(f"{figure} {spread[figure]:,}" for figure in ("shortest", "median", "mean", "longest"))
        yield f"{name!r} along axis {spread['axis']}, in {rows:,} rows: {figures}"

    counts = dict(islice(spread["counts"].items(), _MOST_BARS))
    if sum(counts.values()) < rows:
        counts["others"] = rows - sum(counts.values())
    lines: list[Line] = []
    for label, count in counts.items():
        bar = "#" * -(-_BAR_WIDTH * count // max(counts.values()))
        lines.append((label, f"{count / rows:6.1%}", bar))
    yield from aligned(lines)
    if spread["padding"] is not None:
        yield f"With the last config below, {spread['padding']:.1%} of it is padding."


def _alternative_lines(other: Mapping[str, Any]) -> Iterator[str]:
    if other["kind"] == "buckets":
        yield f"# With buckets and a budget, {other['padding']:.1%} of {other['field']!r} is padding."
    else:
        yield f"# With packs, {other['padding']:.1%} of {other['field']!r} is padding."
        yield "# The model must keep a pack's rows apart, by segment_ids, position_ids or cu_seqlens."
    if other["is_sampled"]:
        yield "# This is from a sample. If another row is too large, the error at start-up gives the number to set."
    yield from yaml_lines(other["config"])
