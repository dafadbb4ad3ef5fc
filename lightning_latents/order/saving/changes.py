"""Match the sources of a saved state with today's, and say how the two differ."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields

from lightning_latents.errors import examples
from lightning_latents.order.recipe import Recipe, Settings, SourceFacts
from lightning_latents.order.saving.state import State
from lightning_latents.order.steering.edits import reweighted_sources

Matches = dict[int, int]  # a place in today's list of sources -> the place in the saved list

# The settings that decide what a lane holds.
_GROUPING = ("bucket_by", "edges", "pack")

# From the surest match to the loosest: what two sources must share, and whether their data must be the same too.
# The first tells apart two sources with the same data.
_MATCHING_RULES: tuple[tuple[Callable[[SourceFacts], object], bool], ...] = (
    (lambda source: (source.name, source.rows), True),
    (lambda source: source.fingerprint, True),
    (lambda source: source.rows, True),
    (lambda source: (source.name, source.fingerprint), False),
    (lambda source: source.fingerprint, False),
    (lambda source: (source.name, source.rows), False),
)


def match_sources(saved: Sequence[SourceFacts], today: Sequence[SourceFacts]) -> Matches:
    matches: Matches = {}
    for shared, needs_same_data in _MATCHING_RULES:
        taken = set(matches.values())
        candidates: dict[object, list[int]] = defaultdict(list)
        for then, source in enumerate(saved):
            if then not in taken:
                candidates[shared(source)].append(then)
        for now, source in enumerate(today):
            if now in matches:
                continue
            for then in candidates[shared(source)]:
                if not needs_same_data or is_same_data(saved[then], source):
                    matches[now] = then
                    candidates[shared(source)].remove(then)
                    break
    for then in sorted(set(range(len(saved))) - set(matches.values())):
        for now, source in enumerate(today):
            if now not in matches and has_grown(saved[then], source):
                matches[now] = then
                break
    return matches


def has_grown(old: SourceFacts, new: SourceFacts) -> bool:
    """Whether rows were appended to a source, in a way that lets its pass go on."""
    if old.content is None or new.content is None:
        return False
    has_other_items = old.content.lengths or new.content.lengths or old.row_weights or new.row_weights
    return not has_other_items and old.content.is_start_of(new.content)


def is_same_data(old: SourceFacts, new: SourceFacts) -> bool:
    return _data_change(old, new) is None


def list_changes(saved: State, recipe: Recipe, matches: Matches) -> Iterator[str]:
    """Each difference, as a part of a sentence."""
    for setting in fields(Settings):
        before = getattr(saved.settings, setting.name)
        after = getattr(recipe.settings, setting.name)
        if before != after:
            yield f"{setting.name} was {before!r} and is now {after!r}"

    reweighted = dict(reweighted_sources(saved, recipe, matches))
    has_same_grouping = all(getattr(saved.settings, name) == getattr(recipe.settings, name) for name in _GROUPING)
    old_buckets = _buckets_by_source((lane.source, lane.bucket, lane.rows) for lane in saved.lanes)
    new_buckets = _buckets_by_source((lane.source, lane.bucket, lane.items) for lane in recipe.lanes)
    taken = set(matches.values())
    dropped = [source for then, source in enumerate(saved.sources) if then not in taken]
    for now, new in enumerate(recipe.sources):
        if now not in matches:
            yield _arrival(new, dropped)
            continue
        old = saved.sources[matches[now]]
        is_grown = has_grown(old, new)
        growth = f"has grown from {old.rows:,} to {new.rows:,} rows"
        changes = [growth if is_grown else _data_change(old, new), reweighted.get(now)]
        if old.repeats != new.repeats:
            changes.append(f"had repeats={float(old.repeats):g} and now has repeats={float(new.repeats):g}")
        if old.row_weights != new.row_weights:
            changes.append("has other weights for its rows")
        elif has_same_grouping and not is_grown:
            changes.append(_bucket_change(old, new, old_buckets[saved.keys[matches[now]]], new_buckets[now]))
        yield from (f"source {new.name!r} {change}" for change in changes if change)
    for source in dropped:
        yield f"source {source.name!r} ({source.rows:,} rows) is gone"


def _data_change(old: SourceFacts, new: SourceFacts) -> str | None:
    """How the rows of a source or their values differ, if they do."""
    by_fingerprint = None
    if old.fingerprint != new.fingerprint:
        by_fingerprint = (
            f"has other content or another selection (fingerprint {old.fingerprint} then, {new.fingerprint} now)"
        )
    if old.content is None or new.content is None:
        return by_fingerprint
    if old.content.is_reordered(new.content):
        return "has other content: its shards are in another order"
    if old.content.selection != new.content.selection:
        return "has other content or another selection: other rows take part"
    changed = old.content.changed_fields(new.content)
    if changed:
        return f"has other content in the files that hold {examples(changed)}"
    shares_a_field = bool(old.content.fields.keys() & new.content.fields.keys())
    # A field with no name of its own is called after its file or folder, which may have been renamed.
    return None if shares_a_field or old.content.shares_a_digest(new.content) else by_fingerprint


def _bucket_change(old: SourceFacts, new: SourceFacts, before: dict[str, int], after: dict[str, int]) -> str | None:
    if old.content and new.content and old.content.lengths != new.content.lengths:
        return "has other lengths in the fields that are packed"
    if before != after and before.keys() == after.keys() == {""}:
        return f"had {before['']:,} packs and now has {after['']:,}" if old.rows == new.rows else None
    if before != after:
        return f"has other buckets ({len(before)} then, {len(after)} now)"
    if old.content and new.content and old.content.buckets != new.content.buckets:
        return "has other rows in its buckets"
    return None


def _buckets_by_source(lanes: Iterable[tuple[int, str, int]]) -> dict[int, dict[str, int]]:
    """For each source, the row count of each bucket."""
    buckets: dict[int, dict[str, int]] = defaultdict(dict)
    for source, bucket, rows in lanes:
        buckets[source][bucket] = rows
    return buckets


def _arrival(new: SourceFacts, dropped: list[SourceFacts]) -> str:
    """Describe a source that has no match. One of the same name is taken off `dropped`."""
    for old in dropped:
        if old.name == new.name:
            dropped.remove(old)
            return f"source {new.name!r} had {old.rows:,} rows and now has {new.rows:,}, so it counts as new"
    return f"source {new.name!r} ({new.rows:,} rows) is new"
