"""Which shards make up one whole save, where their names or an index tell. Any others are refused."""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.names import split_name
from lightning_latents.storage.files.location import Location

SHARD_COUNT = re.compile(r"([0-9]+)[-_]of[-_]([0-9]+)")

_CONTENT_HASH = re.compile(r"-[0-9a-f]{16}(?=\.)")  # as in Hugging Face's train-00000-of-00002-<hash>.parquet
_HUGGING_FACE_CACHE = re.compile(r"(?:^|/)cache-[0-9a-f]{16}(?:_[0-9]+_of_[0-9]+)?\.arrow$")
_LARGEST_INDEX = 2**26
_LIST_THEM = "Remove the files of the other save, or give a list of the files that you mean as the path."


def without_hugging_face_caches(names: list[str]) -> list[str]:
    """`Dataset.map` and `shuffle` leave their results beside the shards, and the rows would come twice."""
    caches = {name for name in names if name.endswith(".arrow") and _HUGGING_FACE_CACHE.search(name)}
    return [name for name in names if name not in caches] or names


def counted_shards(names: Iterable[str]) -> list[re.Match[str]]:
    """The match of `SHARD_COUNT` in each name that has one. Looking for the word first is far quicker."""
    return list(filter(None, (SHARD_COUNT.search(name) for name in names if "of" in name)))


def check_shard_counts(location: Location, names: Sequence[str]) -> None:
    """Names such as `data-00001-of-00004` promise a count. A glob may choose some of the shards, and a folder not."""
    series: dict[str, list[re.Match[str]]] = {}
    for match in counted_shards(names):
        series.setdefault(match.string[: match.start()], []).append(match)

    for start, matches in series.items():
        name_by_count = {int(match[2]): match.string for match in matches}
        if len(name_by_count) > 1:
            raise LatentsError(
                f"{location.label} holds shards of different saves: {examples(name_by_count.values())} promise "
                f"{examples(name_by_count)} shards. {_LIST_THEM}"
            )
        _refuse_repeated_shards(location, [match.string for match in matches])
        promised = int(matches[0][2])
        found = len({int(match[1]) for match in matches})
        if found != promised and location.names is None:
            way_out = "Restore the others" if found < promised else "Remove those of an earlier save"
            raise LatentsError(
                f"{location.label} holds {found:,} shards that start with {start!r}, but their names say there are "
                f"{promised:,}. {way_out}, or give a glob as the path to read just what it matches."
            )


def _refuse_repeated_shards(location: Location, names: Iterable[str]) -> None:
    first_names: dict[str, str] = {}
    for name in names:
        first = first_names.setdefault(_CONTENT_HASH.sub("", name), name)
        if first != name:
            raise LatentsError(f"{first!r} and {name!r} in {location.label} are one shard of two saves. {_LIST_THEM}")


def check_indexes(location: Location, names: Collection[str], all_names: Iterable[str]) -> None:
    """Compare the shards with Hugging Face's `state.json` and `*.index.json`, at any depth of a folder."""
    for index in all_names:
        if index != "state.json" and not index.endswith(("/state.json", ".index.json")):
            continue
        parent = posixpath.dirname(index)
        listed = {posixpath.normpath(posixpath.join(parent, name)) for name in _read_index(location, index)}
        extensions = {split_name(name)[1] for name in listed}
        present = {name for name in names if posixpath.dirname(name) == parent and split_name(name)[1] in extensions}
        if not present:
            continue  # It is the index of something else, such as a model.
        missing = sorted(listed.difference(names))
        if missing:
            raise LatentsError(
                f"{index!r} in {location.label} lists {examples(missing, 3)}, which the folder lacks. "
                "Restore what is missing, or give a glob as the path to read just what it matches."
            )
        unlisted = sorted(present - listed)
        if unlisted:
            raise LatentsError(
                f"{location.label} holds {examples(unlisted, 3)}, but {index!r} lists only "
                f"{examples(sorted(listed), 3)}. {_LIST_THEM}"
            )


def _read_index(location: Location, name: str) -> list[str]:
    """The files that it lists. Other programs use these names too, so any other content lists none."""
    file = location.folder.find(name)
    if file is None or file.size > _LARGEST_INDEX:
        return []
    try:
        content: Any = json.loads(file.read(0, file.size))
        if "weight_map" in content:
            return [str(shard) for shard in content["weight_map"].values()]
        return [str(entry["filename"]) for entry in content["_data_files"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
