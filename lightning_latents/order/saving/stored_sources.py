"""The form that a state's sources have in checkpoints."""

from fractions import Fraction
from typing import Any

from lightning_latents.config.values import number, one_of, whole
from lightning_latents.order.recipe import SourceFacts
from lightning_latents.order.saving.entries import Saved, count_in, present
from lightning_latents.order.saving.records import Content, HeldOut, Landmark, SkippedRows, Split
from lightning_latents.order.steering.weights import WeightSchedule


def dump_source(key: int, source: SourceFacts) -> dict[str, Any]:
    return present(
        key=key,
        name=source.name,
        rows=source.rows,
        fingerprint=source.fingerprint,
        weight=None if source.weight is None else str(source.weight),
        content=source.content and _dump_content(source.content),
        held_out=source.held_out and _dump_held_out(source.held_out),
        schedule=source.schedule and _dump_schedule(source.schedule),
        repeats=None if source.repeats == 1 else str(source.repeats),
        row_weights=source.row_weights,
        skip_rows=source.skipped and _dump_skipped(source.skipped),
    )


def load_source(saved: Saved) -> SourceFacts:
    return SourceFacts(
        name=saved["name"],
        rows=count_in(saved, "rows"),
        fingerprint=saved["fingerprint"],
        weight=Fraction(saved["weight"]) if "weight" in saved else None,
        content=_load_content(saved["content"]) if "content" in saved else None,
        held_out=_load_held_out(saved["held_out"]) if "held_out" in saved else None,
        schedule=_load_schedule(saved["schedule"]) if "schedule" in saved else None,
        repeats=Fraction(saved.get("repeats", 1)),
        row_weights=saved.get("row_weights"),
        skipped=_load_skipped(saved["skip_rows"]) if "skip_rows" in saved else None,
    )


def _dump_schedule(schedule: WeightSchedule) -> dict[str, Any]:
    return {"knots": [[step, str(weight)] for step, weight in schedule.knots], "between": schedule.between}


def _load_schedule(saved: Saved) -> WeightSchedule:
    knots = tuple((whole("step", step, 0), Fraction(weight)) for step, weight in saved["knots"])
    return WeightSchedule(knots, one_of("between", saved["between"], ["hold", "linear", "cosine"]))


def _dump_skipped(skipped: SkippedRows) -> dict[str, Any]:
    return present(digest=skipped.digest, listed=skipped.rows and list(skipped.rows))


def _load_skipped(saved: Saved) -> SkippedRows:
    rows = tuple(whole("skip_rows", row, 0) for row in saved["listed"]) if "listed" in saved else None
    return SkippedRows(saved["digest"], rows)


def _dump_content(content: Content) -> dict[str, Any]:
    return present(
        selection=content.selection,
        fields=dict(content.fields),
        joined=dict(content.joined) or None,
        shard_orders=dict(content.shard_orders) or None,
        buckets=content.buckets,
        lengths=content.lengths,
        shards=content.shards and list(content.shards),
    )


def _load_content(saved: Saved) -> Content:
    return Content(
        selection=saved["selection"],
        fields=dict(saved["fields"]),
        joined=dict(saved.get("joined", {})),
        shard_orders=dict(saved.get("shard_orders", {})),
        buckets=saved.get("buckets"),
        lengths=saved.get("lengths"),
        shards=(whole("shards", saved["shards"][0]), saved["shards"][1]) if "shards" in saved else None,
    )


def _dump_held_out(held_out: HeldOut) -> dict[str, Any]:
    return present(
        fraction=str(held_out.split.fraction),
        seed=held_out.split.seed,
        by=held_out.split.by,
        subsample=None if held_out.subsample is None else str(held_out.subsample),
        stored_rows=held_out.stored_rows,
        kept_rows=held_out.kept_rows,
        kept_checksum=held_out.kept_checksum,
        examples=list(held_out.examples) or None,
        rows={digest: row for row, digest in held_out.row_landmarks},
        shards={digest: row for row, digest in held_out.shard_landmarks},
    )


def _load_held_out(saved: Saved) -> HeldOut:
    fraction = number("fraction", float(saved["fraction"]), at_most=1)
    subsample = number("subsample", float(saved["subsample"]), at_most=1) if "subsample" in saved else None
    return HeldOut(
        split=Split(fraction, whole("seed", saved["seed"], None), saved.get("by")),
        subsample=subsample,
        stored_rows=count_in(saved, "stored_rows"),
        kept_rows=count_in(saved, "kept_rows"),
        kept_checksum=saved["kept_checksum"],
        examples=tuple(whole("examples", row, 0) for row in saved.get("examples", ())),
        row_landmarks=_load_landmarks(saved["rows"]),
        shard_landmarks=_load_landmarks(saved["shards"]),
    )


def _load_landmarks(saved: Saved) -> tuple[Landmark, ...]:
    return tuple(sorted((count_in(saved, digest), digest) for digest in saved))
