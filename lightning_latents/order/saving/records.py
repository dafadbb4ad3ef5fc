"""What a state of version 2 records of a source besides its name and size. `dataset/` works it out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lightning_latents.order.hashing import digest

Landmark = tuple[int, str]  # a stored row's number, and a digest of what lies there


@dataclass(frozen=True)
class Content:
    """Digests of what a source reads. None of them depends on a path or a time.

    Two runs compare only the entries that both have, so reading other fields, or from another place, is no change.
    """

    selection: str  # which rows take part
    fields: Mapping[str, str]  # by stored name, for each field that is read from the source's own files
    joined: Mapping[str, str]  # likewise for joined tables
    # A digest of some shards in any order -> one of the same shards in their order.
    shard_orders: Mapping[str, str]
    buckets: str | None = None  # which row is in which bucket, where there are several
    lengths: str | None = None  # the room that each row takes, where rows are packed
    shards: tuple[int, str] | None = None  # their number and a digest of all, where more can be appended
    # Each shard's own digest. A state does not hold them.
    marks: Sequence[str] = field(default=(), compare=False, repr=False)

    def is_start_of(self, other: "Content") -> bool:
        """Whether the other has these shards, and then more."""
        if self.shards is None or self.shards[0] >= len(other.marks):
            return False
        return shards_of(other.marks[: self.shards[0]]) == self.shards

    def changed_fields(self, other: "Content") -> list[str]:
        return [*_differing(self.fields, other.fields), *_differing(self.joined, other.joined)]

    def shares_a_digest(self, other: "Content") -> bool:
        """Whether both read a field with the same content, under whatever names."""
        return not set(self.fields.values()).isdisjoint(other.fields.values())

    def is_reordered(self, other: "Content") -> bool:
        """Whether both have the same shards, in different orders."""
        return bool(_differing(self.shard_orders, other.shard_orders))


@dataclass(frozen=True)
class Split:
    """`val_fraction`, `split_seed` and `split_by`."""

    fraction: float
    seed: int
    by: str | None = None

    def __str__(self) -> str:
        by = "" if self.by is None else f" and split_by={self.by!r}"
        return f"val_fraction={self.fraction} with split_seed={self.seed}{by}"

    def keeps_out(self, earlier: "Split") -> bool:
        """Whether it holds out every value that `earlier` did."""
        has_same_hash = self.by is not None and (self.by, self.seed) == (earlier.by, earlier.seed)
        return has_same_hash and self.fraction >= earlier.fraction


@dataclass(frozen=True)
class HeldOut:
    """Which rows of a source were held out, in a size that does not grow with their number."""

    split: Split
    subsample: float | None
    stored_rows: int
    kept_rows: int  # by `rows`, `exclude` and `where`
    kept_checksum: str
    # Some or all of the held-out rows. Without a filter or `split_by` they follow from the numbers above.
    examples: tuple[int, ...]
    # By these, a later run finds where the same rows lie in data that has grown or shrunk.
    row_landmarks: tuple[Landmark, ...]
    shard_landmarks: tuple[Landmark, ...]


@dataclass(frozen=True)
class SkippedRows:
    """What `skip_rows` names of a source's training rows."""

    digest: str
    rows: tuple[int, ...] | None  # their stored numbers, unless there are too many for a state


def shards_of(marks: Sequence[str]) -> tuple[int, str]:
    """`Content.shards`, from each shard's digest."""
    return len(marks), digest(["".join(marks).encode()])


def _differing(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return [name for name, digest in one.items() if other.get(name, digest) != digest]
