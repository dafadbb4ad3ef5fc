"""The records by which a writer knows what it has stored. Rows are numbered as in the input, with the skipped ones."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.formats.latents.manifest import (
    Fields,
    Shard,
    fields_to_json,
    parse_fields,
    parse_shard,
    parse_skipped,
    skipped_to_json,
)
from lightning_latents.writing.targets.base import PROGRESS


@dataclass(frozen=True)
class Stretch:
    """Consecutive rows that are done: a shard, and the rows that were skipped in and around it."""

    shard: Shard | None
    skipped: Mapping[int, str]

    @property
    def rows(self) -> range:
        if self.shard is None:
            return range(min(self.skipped), max(self.skipped) + 1)
        start = min([self.shard.first_row, *self.skipped])
        return range(start, start + self.shard.rows + len(self.skipped))

    @property
    def files(self) -> dict[str, int]:
        """The size of each file that the record vouches for."""
        return {self.shard.file: self.shard.size} if self.shard else {}

    @property
    def record_name(self) -> str:
        return f"{PROGRESS}/{self.shard.file if self.shard else self.rows.start}.json"

    def to_json(self) -> dict[str, Any]:
        return {"shard": vars(self.shard) if self.shard else None}


@dataclass(frozen=True, eq=False)
class Pile:
    """A file in the progress folder with rows that were encoded out of order, and have yet to go into shards."""

    name: str
    rows: Ints  # ascending
    bounds: Ints  # row `rows[i]` lies in the bytes from `bounds[i]` to `bounds[i + 1]`
    skipped: Mapping[int, str]

    @property
    def file(self) -> str:
        return f"{PROGRESS}/{self.name}"

    @property
    def files(self) -> dict[str, int]:
        return {self.file: int(self.bounds[-1])}

    @property
    def record_name(self) -> str:
        return f"{self.file}.json"

    def to_json(self) -> dict[str, Any]:
        return {"pile": {"name": self.name, "rows": self.rows.tolist(), "bounds": self.bounds.tolist()}}


def encode_record(stored: Stretch | Pile, fields: Fields | None) -> bytes:
    record = {"fields": fields_to_json(fields or {}), "skipped": skipped_to_json(stored.skipped)}
    return json.dumps(record | stored.to_json()).encode()


def parse_record(content: bytes) -> tuple[Stretch | Pile, Fields | None]:
    record = json.loads(content)
    fields = parse_fields(record["fields"]) if record["fields"] else None
    skipped = parse_skipped(record.get("skipped", []))
    if "pile" in record:
        pile = record["pile"]
        return Pile(pile["name"], np.array(pile["rows"], np.int64), np.array(pile["bounds"], np.int64), skipped), fields
    shard = parse_shard(record["shard"], fields or {}) if record["shard"] or not skipped else None
    return Stretch(shard, skipped), fields


@dataclass(frozen=True)
class Progress:
    """What a run has stored so far. The stretches are in order, and there may be gaps between them."""

    start: int = 0  # the rows of the finished dataset that it appends to
    fields: Fields | None = None
    stretches: tuple[Stretch, ...] = ()
    piles: tuple[Pile, ...] = ()

    @property
    def stop(self) -> int:
        return self.stretches[-1].rows.stop if self.stretches else self.start

    @property
    def records(self) -> list[Stretch | Pile]:
        return [*self.stretches, *self.piles]

    @property
    def skipped(self) -> dict[int, str]:
        return {row: reason for record in self.records for row, reason in record.skipped.items()}

    def gaps(self, rows: int) -> list[range]:
        """The rows below `rows` that are in no stretch."""
        starts = [self.start, *(stretch.rows.stop for stretch in self.stretches)]
        stops = [*(stretch.rows.start for stretch in self.stretches), rows]
        return [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def missing(self, rows: int) -> list[range]:
        """The rows below `rows` that are still to be encoded."""
        if not self.piles:
            return self.gaps(rows)
        is_missing = np.zeros(rows, bool)
        for gap in self.gaps(rows):
            is_missing[gap.start : gap.stop] = True
        for pile in self.piles:
            is_missing[pile.rows] = False
            is_missing[list(pile.skipped)] = False
        edges = np.flatnonzero(np.diff(is_missing, prepend=False, append=False)).tolist()
        return list(map(range, edges[::2], edges[1::2]))

    def before_first_gap(self) -> "Progress":
        end = next((gap.start for gap in self.gaps(0)), self.stop)
        return replace(self, stretches=tuple(stretch for stretch in self.stretches if stretch.rows.start < end))

    def without_skips(self) -> "Progress":
        """Only the records that have no skipped row, so that those rows are tried again."""
        stretches = tuple(stretch for stretch in self.stretches if not stretch.skipped)
        return replace(self, stretches=stretches, piles=tuple(pile for pile in self.piles if not pile.skipped))
