"""The place in a run: one small value, the same on every rank, and its form in checkpoints."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from fractions import Fraction
from typing import Any

from lightning_latents.config import BlockShuffle, as_shuffle
from lightning_latents.config.values import number, whole
from lightning_latents.errors import LatentsError, examples
from lightning_latents.order.recipe import Settings, SourceFacts
from lightning_latents.order.saving.records import Content, HeldOut, Landmark, Split

# Version 2 only adds keys, and each of them may be absent. So one reader serves both versions.
VERSION = 2

_Saved = Mapping[str, Any]

# The keys of version 2, by the key under which their dict lies. A new feature adds keys here and saves them only when
# it is in use. A release that lacks the feature then refuses just those states that it would misread.
_KNOWN_KEYS = {
    "state": {
        *("version", "epoch", "position", "step", "clock", "grouping", "next_key", "sources", "lanes"),
        *("seed", "shuffle", "epoch_size", "bucket_by"),
    },
    "shuffle": {field.name for field in fields(BlockShuffle)},
    "sources": {"key", "name", "rows", "fingerprint", "weight", "content", "held_out"},
    "content": {"selection", "fields", "joined", "shard_orders", "buckets"},
    "held_out": {
        *("fraction", "seed", "subsample"),
        *("stored_rows", "kept_rows", "kept_checksum", "examples", "rows", "shards"),
    },
    "lanes": {"source", "bucket", "rows", "start", "quota", "count", "open_pass"},
    "open_pass": {"end", "seed", "shuffle"},
}


@dataclass(frozen=True)
class OpenPass:
    """A pass that began under another seed or shuffle. It ends in that order, so that none of its rows repeats."""

    end: int
    seed: int
    shuffle: BlockShuffle | bool


@dataclass(frozen=True)
class LaneState:
    """How far a lane has come. The current stretch serves its items `start..start + quota`; `count` is the next."""

    source: int  # the source's key
    bucket: str
    rows: int
    start: int
    quota: int
    count: int
    open_pass: OpenPass | None = None


@dataclass(frozen=True)
class State:
    """A place in a run, with the data and the settings that it is a place in.

    `sources`, `keys` and `lanes` are in the order of the recipe that the state was made or resumed for.
    """

    settings: Settings
    sources: tuple[SourceFacts, ...]
    keys: tuple[int, ...]  # a number for each source, which stays with it when others come and go
    next_key: int
    lanes: tuple[LaneState, ...]
    epoch: int
    position: int
    step: int | None  # the steps since the run began. It is None in a run that was saved with version 1
    # The rows (with buckets, steps) that are shared out by weight from the start of the stretch to the epoch's end.
    clock: int
    # With buckets the order depends on the global batch size and on drop_last. Without them, (0, False).
    grouping: tuple[int, bool]

    def step_after(self, steps: int) -> int | None:
        return None if self.step is None else self.step + steps

    def to_dict(self) -> dict[str, Any]:
        """Only int, str, bool, list and dict, so that it loads with `weights_only=True`."""
        return _present(
            version=VERSION,
            epoch=self.epoch,
            position=self.position,
            step=self.step,
            seed=self.settings.seed,
            shuffle=_dump_shuffle(self.settings.shuffle),
            epoch_size=self.settings.epoch_size,
            bucket_by=self.settings.bucket_by,
            clock=self.clock,
            grouping=list(self.grouping),
            next_key=self.next_key,
            sources=[_dump_source(key, source) for key, source in zip(self.keys, self.sources, strict=True)],
            lanes=[_dump_lane(lane) for lane in self.lanes],
        )

    @classmethod
    def from_dict(cls, saved: object) -> "State":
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
            return _load_state(saved)
        except (LatentsError, KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise LatentsError(
                f"The saved data state is damaged ({error!r}). Resume from another checkpoint."
            ) from error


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


def _load_state(saved: _Saved) -> State:
    keys = tuple(_count(source, "key") for source in saved["sources"])
    lanes = tuple(map(_load_lane, saved["lanes"]))
    if not lanes or {lane.source for lane in lanes} != set(keys) or len(set(keys)) != len(keys):
        raise ValueError("its lanes do not match its sources")
    settings = Settings(
        seed=whole("seed", saved["seed"], None),
        shuffle=as_shuffle(saved["shuffle"]),
        epoch_size=whole("epoch_size", saved["epoch_size"]) if "epoch_size" in saved else None,
        bucket_by=saved.get("bucket_by"),
    )
    if not isinstance(settings.bucket_by, str | None):
        raise TypeError("its bucket_by is not a field's name")
    global_batch_size, drop_last = saved["grouping"]
    return State(
        settings=settings,
        sources=tuple(map(_load_source, saved["sources"])),
        keys=keys,
        next_key=_count(saved, "next_key"),
        lanes=lanes,
        epoch=_count(saved, "epoch"),
        position=_count(saved, "position"),
        step=_count(saved, "step") if saved["version"] > 1 and "step" in saved else None,
        clock=_count(saved, "clock"),
        grouping=(global_batch_size, drop_last),
    )


def _dump_source(key: int, source: SourceFacts) -> dict[str, Any]:
    return _present(
        key=key,
        name=source.name,
        rows=source.rows,
        fingerprint=source.fingerprint,
        weight=None if source.weight is None else str(source.weight),
        content=source.content and _dump_content(source.content),
        held_out=source.held_out and _dump_held_out(source.held_out),
    )


def _load_source(saved: _Saved) -> SourceFacts:
    return SourceFacts(
        name=saved["name"],
        rows=_count(saved, "rows"),
        fingerprint=saved["fingerprint"],
        weight=Fraction(saved["weight"]) if "weight" in saved else None,
        content=_load_content(saved["content"]) if "content" in saved else None,
        held_out=_load_held_out(saved["held_out"]) if "held_out" in saved else None,
    )


def _dump_content(content: Content) -> dict[str, Any]:
    return _present(
        selection=content.selection,
        fields=dict(content.fields),
        joined=dict(content.joined) or None,
        shard_orders=dict(content.shard_orders) or None,
        buckets=content.buckets,
    )


def _load_content(saved: _Saved) -> Content:
    return Content(
        selection=saved["selection"],
        fields=dict(saved["fields"]),
        joined=dict(saved.get("joined", {})),
        shard_orders=dict(saved.get("shard_orders", {})),
        buckets=saved.get("buckets"),
    )


def _dump_held_out(held_out: HeldOut) -> dict[str, Any]:
    return _present(
        fraction=str(held_out.split.fraction),
        seed=held_out.split.seed,
        subsample=None if held_out.subsample is None else str(held_out.subsample),
        stored_rows=held_out.stored_rows,
        kept_rows=held_out.kept_rows,
        kept_checksum=held_out.kept_checksum,
        examples=list(held_out.examples) or None,
        rows={digest: row for row, digest in held_out.row_landmarks},
        shards={digest: row for row, digest in held_out.shard_landmarks},
    )


def _load_held_out(saved: _Saved) -> HeldOut:
    fraction = number("fraction", float(saved["fraction"]), at_most=1)
    subsample = number("subsample", float(saved["subsample"]), at_most=1) if "subsample" in saved else None
    return HeldOut(
        split=Split(fraction, whole("seed", saved["seed"], None)),
        subsample=subsample,
        stored_rows=_count(saved, "stored_rows"),
        kept_rows=_count(saved, "kept_rows"),
        kept_checksum=saved["kept_checksum"],
        examples=tuple(whole("examples", row, 0) for row in saved.get("examples", ())),
        row_landmarks=_load_landmarks(saved["rows"]),
        shard_landmarks=_load_landmarks(saved["shards"]),
    )


def _load_landmarks(saved: _Saved) -> tuple[Landmark, ...]:
    return tuple(sorted((_count(saved, digest), digest) for digest in saved))


def _dump_lane(lane: LaneState) -> dict[str, Any]:
    return _present(
        source=lane.source,
        bucket=lane.bucket,
        rows=lane.rows,
        start=lane.start,
        quota=lane.quota,
        count=lane.count,
        open_pass=lane.open_pass and _dump_open_pass(lane.open_pass),
    )


def _load_lane(saved: _Saved) -> LaneState:
    lane = LaneState(
        source=_count(saved, "source"),
        bucket=saved["bucket"],
        rows=_count(saved, "rows"),
        start=_count(saved, "start"),
        quota=_count(saved, "quota"),
        count=_count(saved, "count"),
        open_pass=_load_open_pass(saved["open_pass"]) if saved.get("open_pass") else None,
    )
    if not lane.start <= lane.count <= lane.start + lane.quota:
        raise ValueError("a lane's count lies outside its quota")
    return lane


def _dump_open_pass(open_pass: OpenPass) -> dict[str, Any]:
    return {"end": open_pass.end, "seed": open_pass.seed, "shuffle": _dump_shuffle(open_pass.shuffle)}


def _load_open_pass(saved: _Saved) -> OpenPass:
    return OpenPass(whole("end", saved["end"]), saved["seed"], as_shuffle(saved["shuffle"]))


def _dump_shuffle(shuffle: BlockShuffle | bool) -> object:
    return shuffle if isinstance(shuffle, bool) else _present(**asdict(shuffle))


def _count(saved: _Saved, name: str) -> int:
    return whole(name, saved[name], 0)


def _present(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
