"""Configs with `Buckets` or `Pack` for the measured rows, and the padding that each would leave."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.cli.inspect.uneven.spread import Spread, power_of_two
from lightning_latents.dataset.lanes.ranges import equal_edges
from lightning_latents.order.uneven.packing import pack_lane

Data = dict[str, Any]  # the `data` section of a config

_MOST_RANGES = 32
_FEWEST_ROWS_IN_RANGE = 16
_ROWS_IN_PACK = 4  # on average, at least. With fewer, little fits together
_HEADROOM = 4  # a budget pays for this many of the largest measured rows, since others may be larger
_GROWTH = 4  # small rows get up to this many times the plain config's batch size
_MOST_PACKED_ROWS = 2**17


@dataclass(frozen=True)
class Alternative:
    """`padding` is the share of the places in the batches of `field` that hold no data."""

    kind: str
    field: str
    padding: float
    data: Data


def alternatives(data: Data, spreads: Sequence[Spread], selected_rows: int) -> Iterator[Alternative]:
    """They go by the field that has the most elements. `selected_rows` is how many rows the measured ones stand for."""
    shaped = [spread for spread in spreads if spread.axis is None]
    lead = max(shaped or spreads, key=lambda spread: spread.elements.sum())
    if shaped:
        if lead.pad is None and lead.elements.max() >= 2 * lead.elements.min():
            yield _by_shape(data, lead)
        return

    alike = [each for each in spreads if each.axis == lead.axis and np.array_equal(each.lengths, lead.lengths)]
    fields = _settings_by_field(data["train"], alike)
    if fields is not None and not any(each.pad and each.pad.truncate for each in alike):
        yield _in_ranges(data, fields, lead, alike, selected_rows)
        yield _packed(data, fields, lead, alike, selected_rows)


def plain_padding(spread: Spread, batch_size: int) -> float | None:
    """What the field's own `Pad` leaves in shuffled batches."""
    pad = spread.pad
    if pad is None or pad.length == "bucket" or spread.axis is None:
        return None
    lengths = np.random.default_rng(0).permutation(spread.lengths)
    if isinstance(pad.length, int):
        return _padding(lengths.clip(max=pad.length), pad.length * len(lengths))
    starts = np.arange(0, len(lengths), batch_size)
    longest = np.maximum.reduceat(lengths, starts)
    return _padding(lengths, int((longest + -longest % pad.multiple) @ np.diff(starts, append=len(lengths))))


def _by_shape(data: Data, lead: Spread) -> Alternative:
    return Alternative("buckets", lead.name, 0, _with_budget(data, {"by": lead.name}, lead.elements))


def _in_ranges(data: Data, fields: Data, lead: Spread, alike: Sequence[Spread], selected_rows: int) -> Alternative:
    lengths = lead.lengths
    count = min(max(selected_rows // _FEWEST_ROWS_IN_RANGE, 2), _MOST_RANGES)
    edges = np.array(equal_edges(lengths, count, int(lengths.max())))
    padding = _padding(lengths, int(edges[np.searchsorted(edges, lengths)].sum()))

    padded = dict(fields)
    for spread in alike:
        own = fields[spread.name].get("pad")
        kept = {key: value for key, value in own.items() if key != "multiple"} if isinstance(own, Mapping) else {}
        pad = kept | {"length": "bucket"} | _axis(spread)
        padded[spread.name] = fields[spread.name] | {"pad": pad if len(pad) > 1 else "bucket"}
    buckets = {"by": lead.name, "edges": count} | _axis(lead)
    return Alternative("buckets", lead.name, padding, _with_budget(_with_fields(data, padded), buckets, lengths))


def _packed(data: Data, fields: Data, lead: Spread, alike: Sequence[Spread], selected_rows: int) -> Alternative:
    lengths = np.resize(lead.lengths, min(selected_rows, _MOST_PACKED_ROWS))
    length = power_of_two(max(lengths.max(), _ROWS_IN_PACK * lengths.mean()))
    packs = pack_lane(lengths, length, np.array([len(lengths)]), shuffle=True).packs

    unpadded = dict(fields)
    for spread in alike:
        unpadded[spread.name] = {key: value for key, value in fields[spread.name].items() if key != "pad"} or None
    pack = {"fields": [spread.name for spread in alike], "length": length} | _axis(lead)
    values = {spread.name: spread.pad.value for spread in alike if spread.pad and spread.pad.value}
    if values:
        pack["value"] = values
    batch_size = max(round(data["batch_size"] * lengths.mean() / length), 1)
    unbucketed = {name: value for name, value in data.items() if name != "bucket_by"}
    packed = _with_fields(unbucketed, unpadded) | {"batch_size": min(batch_size, packs), "pack": pack}
    return Alternative("pack", lead.name, _padding(lengths, packs * length), packed)


def _with_budget(data: Data, buckets: Data, costs: Ints) -> Data:
    """A batch costs about what one of the plain config's holds. No rare bucket is dropped or refused."""
    budget = power_of_two(max(data["batch_size"] * costs.mean(), _HEADROOM * costs.max()))
    batch_size = _GROWTH * data["batch_size"]
    return data | {"batch_size": batch_size, "bucket_by": buckets | {"budget": budget}, "drop_last": False}


def _settings_by_field(source: Data, changed: Sequence[Spread]) -> Data | None:
    """`fields`, with a mapping for each of those that are to change. None if one of them cannot have a `pad`."""
    given = source.get("fields") or ()
    fields = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given)
    for spread in changed:
        settings = fields.get(spread.name) or {}
        if spread.name not in fields or (isinstance(settings, Mapping) and "options" in settings):
            return None
        fields[spread.name] = settings if isinstance(settings, Mapping) else {"name": settings}
    return fields


def _with_fields(data: Data, fields: Data) -> Data:
    """The validation split has the training split's fields, but may take its only one from another stored name."""
    changed = data | {"train": data["train"] | {"fields": fields}}
    if "val" in data and data["val"].get("fields") == data["train"].get("fields"):
        changed["val"] = data["val"] | {"fields": fields}
    elif "val" in data:
        ((name, own),) = data["val"]["fields"].items()
        stored_name = own["name"] if isinstance(own, Mapping) else own
        changed["val"] = data["val"] | {"fields": {name: {**(fields[name] or {}), "name": stored_name}}}
    return changed


def _axis(spread: Spread) -> Data:
    return {"axis": spread.axis} if spread.axis else {}


def _padding(lengths: Ints, places: int) -> float:
    return 1 - int(lengths.sum()) / max(places, 1)
