"""The form that a state has in checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from fractions import Fraction
from typing import Any

from lightning_latents.config import BlockShuffle, as_shuffle
from lightning_latents.config.values import flag, whole
from lightning_latents.errors import LatentsError, examples
from lightning_latents.order.recipe import Settings
from lightning_latents.order.saving.entries import Saved, count_in, count_or_zero, present
from lightning_latents.order.saving.state import AddedWeight, Cut, Era, Extent, LaneState, OpenPass, State
from lightning_latents.order.saving.stored_sources import dump_source, load_source
from lightning_latents.order.steering.pace import Pace

# Version 2 only adds keys, and each of them may be absent. So one reader serves both versions.
VERSION = 2


_VERSION_1_KEYS = {
    *("epoch", "position", "clock", "grouping", "next_key", "sources", "lanes"),
    *("seed", "shuffle", "epoch_size", "bucket_by"),
}
_PLACE_KEYS = {*_VERSION_1_KEYS, "step", "epoch_steps", "edges", "pack", "pace", "stage", "skipped", "added"}

# The keys of version 2, by the key under which their dict lies. A new feature adds keys here and saves them only when
# it is in use. A release that lacks the feature then refuses just those states that it would misread.
_KNOWN_KEYS = {
    "state": {"version", "history", *_PLACE_KEYS},
    "history": {"cuts", *_PLACE_KEYS},
    "pace": {field.name for field in fields(Pace)},
    "schedule": {"knots", "between"},
    "skip_rows": {"digest", "listed"},
    "shuffle": {field.name for field in fields(BlockShuffle)},
    "sources": {
        *("key", "name", "rows", "fingerprint", "weight", "content", "held_out"),
        *("schedule", "repeats", "row_weights", "skip_rows"),
    },
    "content": {"selection", "fields", "joined", "shard_orders", "buckets", "lengths", "shards"},
    "held_out": {
        *("fraction", "seed", "by", "subsample"),
        *("stored_rows", "kept_rows", "kept_checksum", "examples", "rows", "shards"),
    },
    "lanes": {"source", "bucket", "rows", "start", "quota", "count", "open_pass", "passed_over"},
    "open_pass": {"end", "seed", "shuffle", "earlier"},
}


def dump_state(state: State) -> dict[str, Any]:
    """Only int, str, bool, list and dict, so that it loads with `weights_only=True`."""
    saved = _dump_place(state)
    return {"version": VERSION} | saved | present(history=_dump_history(state.history, saved) or None)


def load_state(saved: object) -> State:
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise LatentsError("This is not the state of a LatentLoader. Pass what its state_dict() returned.")
    if saved["version"] not in range(1, VERSION + 1):
        raise LatentsError(
            f"The saved data state has version {saved['version']!r}, but this release reads up to {VERSION}. "
            "Upgrade lightning-latents."
        )
    # Version 1 is closed, so a key that it lacks can only be the user's own.
    unknown = [] if saved["version"] == 1 else list(dict.fromkeys(_unknown_keys(saved, "state")))
    if unknown:
        raise LatentsError(
            f"The saved data state has keys that this release does not know: {examples(unknown)}. Without them it "
            "could serve other rows. If a later release saved it, upgrade lightning-latents. If your own code "
            "added them, take them out before load_state_dict()."
        )
    try:
        if saved["version"] == 1:
            return _load_place({key: saved[key] for key in _VERSION_1_KEYS if key in saved})
        return replace(_load_place(saved), history=_load_history(saved.get("history", ()), saved))
    except (LatentsError, KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise LatentsError(f"The saved data state is damaged ({error!r}). Resume from another checkpoint.") from error


def _unknown_keys(saved: object, name: str) -> Iterator[str]:
    """`saved` lies under the key `name`. An unknown key within it comes with its path, as in `sources.repeats`."""
    if isinstance(saved, list):
        for item in saved:
            yield from _unknown_keys(item, name)
    elif isinstance(saved, Mapping):
        for key, value in saved.items():
            if key not in _KNOWN_KEYS[name]:
                yield str(key)
            elif key in _KNOWN_KEYS:
                yield from (f"{key}.{inner}" for inner in _unknown_keys(value, key))


def _dump_history(history: Sequence[Era], latest: Saved) -> list[dict[str, Any]]:
    """An era's source that the next era has too is saved as its key alone, which keeps the history short."""
    dumped = []
    for era in reversed(history):
        place = _dump_place(era.start)
        later = {source["key"]: source for source in latest["sources"]}
        sources = [source["key"] if later.get(source["key"]) == source else source for source in place["sources"]]
        dumped.append(place | present(sources=sources, cuts=[list(cut) for cut in era.cuts] or None))
        latest = place
    return dumped[::-1]


def _load_history(history: Sequence[Saved], latest: Saved) -> tuple[Era, ...]:
    eras = []
    for era in reversed(history):
        later = {source["key"]: source for source in latest["sources"]}
        sources = [source if isinstance(source, Mapping) else later[source] for source in era["sources"]]
        latest = {**era, "sources": sources}
        cuts = [Cut(*(whole("cuts", value, 0) for value in cut)) for cut in era.get("cuts", ())]
        eras.append(Era(_load_place(latest), tuple(cuts)))
    return tuple(eras[::-1])


def _dump_place(state: State) -> dict[str, Any]:
    settings = state.settings
    return present(
        epoch=state.epoch,
        position=state.position,
        step=state.step,
        epoch_steps=state.epoch_steps,
        seed=settings.seed,
        shuffle=_dump_shuffle(settings.shuffle),
        epoch_size=settings.epoch_size,
        bucket_by=settings.bucket_by,
        edges=settings.edges and list(map(str, settings.edges)),
        pack=settings.pack,
        pace=state.pace and _dump_pace(state.pace),
        clock=state.clock,
        grouping=list(state.grouping),
        stage=state.stage or None,
        skipped=state.skipped or None,
        added=[[step, source, str(weight)] for step, source, weight in state.added] or None,
        next_key=state.next_key,
        sources=[dump_source(key, source) for key, source in zip(state.keys, state.sources, strict=True)],
        lanes=[_dump_lane(lane) for lane in state.lanes],
    )


def _load_place(saved: Saved) -> State:
    keys = tuple(count_in(source, "key") for source in saved["sources"])
    lanes = tuple(map(_load_lane, saved["lanes"]))
    if not lanes or {lane.source for lane in lanes} != set(keys) or len(set(keys)) != len(keys):
        raise ValueError("its lanes do not match its sources")
    settings = Settings(
        seed=whole("seed", saved["seed"], None),
        shuffle=as_shuffle(saved["shuffle"]),
        epoch_size=whole("epoch_size", saved["epoch_size"]) if "epoch_size" in saved else None,
        bucket_by=saved.get("bucket_by"),
        edges=tuple(map(_load_edge, saved["edges"])) if "edges" in saved else None,
        pack=saved.get("pack"),
    )
    if not isinstance(settings.bucket_by, str | None):
        raise TypeError("its bucket_by is not a field's name")
    global_batch_size, drop_last = saved["grouping"]
    return State(
        settings=settings,
        sources=tuple(map(load_source, saved["sources"])),
        keys=keys,
        next_key=count_in(saved, "next_key"),
        lanes=lanes,
        epoch=count_in(saved, "epoch"),
        position=count_in(saved, "position"),
        step=count_in(saved, "step") if "step" in saved else None,
        clock=count_in(saved, "clock"),
        grouping=(global_batch_size, drop_last),
        pace=_load_pace(saved["pace"]) if "pace" in saved else None,
        epoch_steps=count_or_zero(saved, "epoch_steps"),
        stage=count_or_zero(saved, "stage"),
        skipped=count_or_zero(saved, "skipped"),
        added=tuple(_load_added(*stage) for stage in saved.get("added", ())),
    )


def _load_edge(text: str) -> float:
    edge = float(text)
    return int(edge) if edge.is_integer() else edge


def _load_added(step: object, source: object, weight: str) -> AddedWeight:
    return AddedWeight(whole("step", step, 0), whole("source", source, 0), Fraction(weight))


def _dump_pace(pace: Pace) -> dict[str, Any]:
    return present(
        batch_sizes=[list(stage) for stage in pace.batch_sizes],
        drop_last=pace.drop_last,
        skip_steps=[list(skip) for skip in pace.skip_steps.items()] or None,
        named=dict(pace.named) or None,
        budgeted=dict(pace.budgeted) or None,
        per_step=None if pace.per_step == 1 else pace.per_step,
    )


def _load_pace(saved: Saved) -> Pace:
    batch_sizes = _load_by_step(saved["batch_sizes"])
    if 0 not in batch_sizes:
        raise ValueError("it has no batch size for step 0")
    return Pace(
        batch_sizes=tuple(batch_sizes.items()),
        drop_last=flag("drop_last", saved["drop_last"]),
        skip_steps=_load_by_step(saved.get("skip_steps", ())),
        named={name: whole("named", rows) for name, rows in saved.get("named", {}).items()},
        budgeted={name: whole("budgeted", rows) for name, rows in saved.get("budgeted", {}).items()},
        per_step=whole("per_step", saved.get("per_step", 1)),
    )


def _load_by_step(pairs: Sequence[Sequence[object]]) -> dict[int, int]:
    return {whole("step", step, 0): whole("count", count) for step, count in pairs}


def _dump_lane(lane: LaneState) -> dict[str, Any]:
    saved: dict[str, Any] = {
        "source": lane.source,
        "bucket": lane.bucket,
        "rows": lane.rows,
        "start": lane.start,
        "quota": lane.quota,
        "count": lane.count,
    }
    if lane.open_pass:
        saved["open_pass"] = _dump_open_pass(lane.open_pass)
    if lane.passed_over:
        saved["passed_over"] = lane.passed_over
    return saved


def _load_lane(saved: Saved) -> LaneState:
    lane = LaneState(
        source=count_in(saved, "source"),
        bucket=saved["bucket"],
        rows=count_in(saved, "rows"),
        start=count_in(saved, "start"),
        quota=count_in(saved, "quota"),
        count=count_in(saved, "count"),
        open_pass=_load_open_pass(saved["open_pass"]) if saved.get("open_pass") else None,
        passed_over=count_or_zero(saved, "passed_over"),
    )
    if not lane.start <= lane.count <= lane.start + lane.quota:
        raise ValueError("a lane's count lies outside its quota")
    return lane


def _dump_open_pass(open_pass: OpenPass) -> dict[str, Any]:
    saved = {"end": open_pass.end, "seed": open_pass.seed, "shuffle": _dump_shuffle(open_pass.shuffle)}
    return saved | present(earlier=[list(extent) for extent in open_pass.earlier] or None)


def _load_open_pass(saved: Saved) -> OpenPass:
    earlier = tuple(Extent(whole("rows", rows), whole("shards", shards)) for rows, shards in saved.get("earlier", ()))
    return OpenPass(whole("end", saved["end"]), saved["seed"], as_shuffle(saved["shuffle"]), earlier)


def _dump_shuffle(shuffle: BlockShuffle | bool) -> object:
    return shuffle if isinstance(shuffle, bool) else present(**asdict(shuffle))
