"""Globs as the names of fields, for values whose names hold their size or dtype, such as `latents_64x48`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from lightning_latents.errors import LatentsError, examples

_Value = TypeVar("_Value")


def is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def matching(glob: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if fnmatchcase(name, glob)]


def only_match(glob: str, names: Iterable[str], place: str) -> str | None:
    """The one name that matches, or None. `place` says where the names are, for the error if several do."""
    matches = matching(glob, names)
    if len(matches) > 1:
        raise several_matches(glob, matches, place)
    return matches[0] if matches else None


def several_matches(glob: str, matches: Iterable[str], place: str) -> LatentsError:
    return LatentsError(
        f"The glob {glob!r} matches {examples(matches)} in {place}, but must match one name in each row. "
        "Narrow it: [0-9] stands for one digit."
    )


def with_globs(
    shards: Sequence[Mapping[str, _Value]], wanted: Collection[str], labels: Sequence[str]
) -> list[dict[str, _Value]]:
    """The shards, in which each value that a wanted glob matches also has the glob as its name."""
    globs = [name for name in wanted if is_glob(name) and not any(name in shard for shard in shards)]
    result = []
    for shard, label in zip(shards, labels, strict=True):
        matches = {glob: only_match(glob, shard, label) for glob in globs}
        result.append({**shard, **{glob: shard[name] for glob, name in matches.items() if name is not None}})
    return result
