"""The report of `plan`, as lines of text."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_latents.cli.output import Line, aligned

_MOST_LISTED_BUCKETS = 8


def report_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield from _steps(report)
    yield ""
    yield from aligned(_sources(report))
    if len(report["periods"]) > 1 and len(report["sources"]) > 1:
        yield ""
        yield from aligned(_periods(report))
    yield ""
    yield from _left_out(report)


def _steps(report: Mapping[str, Any]) -> Iterator[str]:
    lengths = " to ".join(f"{steps:,}" for steps in sorted(set(report["epoch_steps"].values())))
    yield f"{report['steps']:,} steps in {report['epochs']:,} epoch(s) of {lengths} steps."
    if not report["has_end"]:
        yield "The config sets no end, so this goes up to the epoch of its last stage. Give --steps or --epochs."
    first, *later = report["global_batch_sizes"]
    stages = "".join(f", {stage['size']:,} from step {stage['step']:,}" for stage in later)
    layout = "{world_size} rank(s) x {accumulate} accumulated".format(**report["layout"])
    buckets = " Some buckets have sizes of their own." if report["has_bucket_sizes"] else ""
    yield f"A step has {first['size']:,} {report['unit']}{stages}, on {layout}.{buckets}"


def _sources(report: Mapping[str, Any]) -> list[Line]:
    lines: list[Line] = [("source", "rows", f"{report['unit']} served", "share", "passes")]
    about = "" if report["is_exact"] else "about "
    for source in report["sources"]:
        served = f"{about}{source['served']:,}"
        lines.append(
            (source["name"], f"{source['rows']:,}", served, _share(source["share"]), f"{source['passes']:,.2f}")
        )
    return lines


def _periods(report: Mapping[str, Any]) -> list[Line]:
    periods = report["periods"]
    lines: list[Line] = [("share from step", *(f"{period['first_step']:,}" for period in periods))]
    for place, source in enumerate(report["sources"]):
        lines.append((source["name"], *(_share(period["shares"][place]) for period in periods)))
    return lines


def _left_out(report: Mapping[str, Any]) -> Iterator[str]:
    unit = report["unit"]
    dropped = report["dropped"]
    total = sum(dropped.values())
    served = sum(source["served"] for source in report["sources"])
    if total:
        yield f"drop_last leaves out {total:,} {unit}, {_share(total / (total + served))} of the run."
    else:
        yield "drop_last leaves out nothing."
    buckets = [bucket for bucket in dropped if bucket]
    for bucket in buckets[:_MOST_LISTED_BUCKETS]:
        yield f"  {dropped[bucket]:,} of bucket {bucket!r}"
    if len(buckets) > _MOST_LISTED_BUCKETS:
        yield f"  and the rest of {len(buckets) - _MOST_LISTED_BUCKETS:,} more bucket(s)"
    if report["skipped"]:
        yield f"skip_steps passes over {report['skipped']:,} {unit}."


def _share(share: float) -> str:
    """A source that comes at all never reads as 0."""
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"
