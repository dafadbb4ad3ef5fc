"""Arrange files that each hold a bare array, such as `.npy` files, as the fields and shards that their names tell."""

import re
from collections.abc import Mapping, Sequence

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.names import NUMBER, last_part, patterns_of, split_name, stem_of
from lightning_latents.storage.files.location import Location

_SHARD_NUMBER = re.compile(
    r"(?:(?<![a-z])(?:shard|part|chunk|rank|batch|of)s?[-_. ]?[0-9#]+|#)(?:[-_. ]+|$|(?=/))|#", re.IGNORECASE
)
_LAST_NUMBER = re.compile(r"(?<=[-_. ])[0-9]+$")


def arrange(location: Location, names: Sequence[str]) -> list[dict[str, str]]:
    """For each shard, each field's file.

    `x_0.npy`, `x_1.npy`, `y_0.npy` and `y_1.npy` give two shards of `x` and `y`, as do `x/0.npy` and so on. A series
    with no name of its own, such as `shard_0.npy`, takes the folder's. Where a file has no series, all are fields.
    """
    if len(names) == 1 and location.names:
        return [{stem_of(names[0]): names[0]}]
    stems = [split_name(name)[0] for name in names]
    series: dict[str, dict[str, str]] = {}  # for each pattern, each file's stem
    for name, stem, pattern in zip(names, stems, patterns_of(stems), strict=True):
        series.setdefault(pattern, {})[name] = stem
    lone = [name for files in series.values() if len(files) == 1 for name in files]
    numbered = [_numbered(files) for files in series.values() if len(files) > 1]
    names_shards = any(map(_SHARD_NUMBER.search, stems))
    if not numbered or (lone and not names_shards):
        return [_fields_of_one_shard(location, names)]

    template, first = max(numbered, key=lambda found: len(found[1]))
    if lone:
        raise LatentsError(
            f"{location.label} holds the shards {examples(first.values(), 2)}, and also {examples(lone, 3)} with no "
            'such series. Restore what is missing, choose the shards with a glob, or set layout="samples" if each '
            "file is a row."
        )
    for other, files in numbered:
        if files.keys() != first.keys():
            odd = [name for number, name in (first | files).items() if (number in first) != (number in files)]
            raise LatentsError(
                f"The series {template!r} and {other!r} in {location.label} do not pair up: {examples(odd, 3)} "
                'have no partner. Restore those, choose files with a glob, or set layout="samples" if each is a row.'
            )
    fields = _field_names(location, [template for template, _ in numbered])
    shards: dict[tuple[int, ...], dict[str, str]] = {number: {} for number in first}
    for field, (_, files) in zip(fields, numbered, strict=True):
        for number, name in files.items():
            shards[number][field] = name
    return list(shards.values())


def _numbered(stems: Mapping[str, str]) -> tuple[str, dict[tuple[int, ...], str]]:
    """A series' stem with "#" for each number that varies, and its files by those numbers."""
    pieces = list(map(NUMBER.split, stems.values()))
    if len(set(map(len, pieces))) > 1:
        raise LatentsError(f"{examples(stems, 3)} do not form one series. Rename those that have '#' in their name.")
    columns = list(zip(*pieces, strict=True))
    varying = [at for at in range(1, len(columns), 2) if len(set(columns[at])) > 1]
    numbers = zip(*(map(int, columns[at]) for at in varying), strict=True) if varying else [()] * len(stems)
    files: dict[tuple[int, ...], str] = {}
    for number, name in zip(numbers, stems, strict=True):
        if number in files:
            raise LatentsError(f"{files[number]!r} and {name!r} have the same number. Remove or rename one.")
        files[number] = name
    return "".join("#" if at in varying else piece for at, piece in enumerate(pieces[0])), files


def _fields_of_one_shard(location: Location, names: Sequence[str]) -> dict[str, str]:
    """`x_0.npy` and `y_0.npy` are `x` and `y`, as they would be with more shards."""
    stems = [split_name(name)[0] for name in names]
    matches = map(_LAST_NUMBER.search, stems)
    numbers = {match[0] if match else "" for match in matches}
    if len(numbers) == 1 and not numbers.pop().strip("0"):
        stems = [_LAST_NUMBER.sub("#", stem) for stem in stems]
    return dict(zip(_field_names(location, stems), names, strict=True))


def _field_names(location: Location, templates: Sequence[str]) -> list[str]:
    def name_of(template: str) -> str:
        parts = [_SHARD_NUMBER.sub("", part).strip("-_. ") for part in template.split("/")]
        return ".".join(dict.fromkeys(filter(None, parts))) or last_part(location.folder.label)

    fields = list(map(name_of, templates))
    if len(set(fields)) < len(fields):
        raise LatentsError(
            f"{examples(templates)} in {location.label} do not give different fields ({examples(fields)}). "
            "Rename them, or choose files with a glob."
        )
    return fields
