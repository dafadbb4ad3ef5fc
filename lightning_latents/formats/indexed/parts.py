"""Find the `index.json` files that a path means.

Writers that run in parallel each fill a sub-folder, with an index of its own. Such a sub-folder is a part. A merge adds
an index above the parts, which repeats theirs.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.formats.indexed.index import INDEX, Index, read_index
from lightning_latents.formats.names import format_of, is_series
from lightning_latents.storage.files.base import File, Folder, is_hidden
from lightning_latents.storage.files.location import Location, natural_key

IndexedFormat = Literal["mds", "litdata"]

_SNIFFED_BYTES = 65536
_PROBED_FOLDERS = 4
_SEARCHED_FOLDERS = 32
_MDS_SHARD = re.compile(r"shard\.\d+\.mds(\.\w+)?")
_LITDATA_SHARD = re.compile(r"chunk-\d+-\d+(\.zstd(:\d+)?)?\.bin")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|eval|test|dev)(?:ing|id|idation)?(?![a-z])")


def indexed_format(location: Location) -> IndexedFormat | None:
    """Which of the two formats lies here, if any. Shards without their index count, so that opening can say so."""
    folder = location.folder
    if location.names is None:
        return _format_of_folder(folder)
    first = location.names[0]
    if not all(map(_is_index, location.names)):
        return _format_of_shards([first])
    parent = first.removesuffix(INDEX)
    return _format_of_index(folder.find(first)) or _format_of_shards(folder.children(parent)[1])


def read_indexes(location: Location) -> list[Index]:
    """The indexes that the path names; or the folder's own; or else those of its parts."""
    folder = location.folder
    names: Sequence[str]
    if location.names:
        names = location.names
    elif folder.find(INDEX):
        names = [INDEX]
    else:
        names = _indexes_of_parts(folder)

    others = [name for name in names if not _is_index(name)]
    if others:
        raise LatentsError(
            f"MDS and LitData shards are read through their index, but `path` names {examples(others, 3)} in "
            f"{folder.label}. Give the folder or its {INDEX}, and choose rows with rows= or where=."
        )
    return [read_index(folder, name) for name in names]


def dataset_label(location: Location) -> str:
    """The dataset's folder, also where the path names the index in it."""
    return location.label.removesuffix(f"/{INDEX}")


def refuse_deep_parts(folder: Folder, names: Sequence[str]) -> None:
    """Say how to read a folder whose only data is in parts further down. `names` are all of its files."""
    if not any(name.endswith(INDEX) for name in names) or not _format_of_shards(names) or _other_data(names):
        return
    indexes = _outermost_indexes(folder, names)
    splits = _splits(indexes)
    problem = f"{folder.label} has no {INDEX}, but holds datasets further down: {examples(indexes, 3)}."
    if len(splits) < 2:
        raise LatentsError(f"{problem} To read them as one, give {_path_for(folder, indexes, names)}.")
    split = "train" if "train" in splits else min(splits)
    raise LatentsError(
        f"{problem} They look like different splits ({examples(sorted(splits))}). "
        f"To read {split!r}, give {_path_for(folder, splits[split], names)}."
    )


def _format_of_folder(folder: Folder) -> IndexedFormat | None:
    found = _format_of_index(folder.find(INDEX))
    if found:
        return found
    folders, files = folder.children()
    found = _format_of_shards(name for name in files if name.startswith(("shard.", "chunk-")))
    if found:
        return found

    probed = sorted(folders, key=natural_key)[:_PROBED_FOLDERS]
    for place, part in enumerate(probed):
        found = _format_of_index(folder.find(f"{part}/{INDEX}"))
        if found:
            later_without_index = [name for name in probed[place + 1 :] if not folder.find(f"{name}/{INDEX}")]
            _refuse_other_data(folder, part, files)
            for name in probed[:place] + later_without_index:
                _refuse_other_data(folder, part, folder.children(name)[1])
            return found
    return None


def _refuse_other_data(folder: Folder, part: str, names: Iterable[str]) -> None:
    """A converted copy in a sub-folder would be read in place of the files that it was made from."""
    others = _other_data(names)
    if others:
        raise LatentsError(
            f"{folder.label} holds a dataset in {part!r}, and other data such as {examples(sorted(others), 3)}. "
            f"For the datasets in its sub-folders, give the path {_within(folder, f'*/{INDEX}')!r}. "
            "For the other files, give a glob that matches them."
        )


def _other_data(names: Iterable[str]) -> list[str]:
    """The files of other formats, unless they are only a file or two of statistics."""
    others = [name for name in names if format_of(name) and not is_hidden(name) and not _format_of_shard(name)]
    return others if is_series(others) else []


def _indexes_of_parts(folder: Folder) -> list[str]:
    folders, files = folder.children()
    if _format_of_shards(files):
        raise _no_index(folder.label)
    indexes = []
    other_folders = []
    for name in sorted(folders, key=natural_key):
        if folder.find(f"{name}/{INDEX}"):
            indexes.append(f"{name}/{INDEX}")
        elif _format_of_shards(folder.children(name)[1]):
            raise _no_index(_within(folder, name))
        else:
            other_folders.append(name)
    if not indexes:
        refuse_deep_parts(folder, list(folder.walk()))
        raise _no_index(folder.label)

    splits = _splits(indexes)
    every_part = _within(folder, f"*/{INDEX}")
    if len(splits) > 1:
        named = [posixpath.dirname(members[-1]) for members in splits.values()]
        split = "train" if "train" in splits else min(splits)
        raise LatentsError(
            f"{folder.label} holds the datasets {examples(named)}, which look like different splits. To read "
            f"{split!r}, give {_path_for(folder, splits[split], indexes)}. To read all as one, give {every_part!r}."
        )
    deeper = _find_deeper_index(folder, other_folders)
    if deeper:
        names = list(folder.walk())
        warn(
            f"{folder.label} is read as the {len(indexes):,} datasets in its sub-folders, without those further down, "
            f"such as {deeper!r}. If that is meant, give the path {every_part!r}. "
            f"To read them all, give {_path_for(folder, _indexes_not_merged(names), names)}."
        )
    return indexes


def _find_deeper_index(folder: Folder, subfolders: Sequence[str]) -> str | None:
    """The search is short, since a folder of millions of images may lie beside the parts."""
    pending = list(reversed(subfolders))
    for _ in range(_SEARCHED_FOLDERS):
        if not pending:
            break
        parent = pending.pop()
        folders, files = folder.children(parent)
        if INDEX in files and _format_of_index(folder.find(f"{parent}/{INDEX}")):
            return f"{parent}/{INDEX}"
        pending += [f"{parent}/{name}" for name in sorted(folders, key=natural_key)[:_PROBED_FOLDERS]]
    return None


def _outermost_indexes(folder: Folder, names: Sequence[str]) -> list[str]:
    """The indexes to read. A shard that lies under none of them is an error, as it would be left out."""
    indexes = _indexes_not_merged(names)
    indexed_folders = set(map(posixpath.dirname, indexes))
    for name in filter(_format_of_shard, names):
        if indexed_folders.isdisjoint(_parents(name)):
            raise _no_index(_within(folder, posixpath.dirname(name)))
    return indexes


def _indexes_not_merged(names: Sequence[str]) -> list[str]:
    """The indexes that have shards under them, and no other index above them."""
    above_shards = {parent for name in filter(_format_of_shard, names) for parent in _parents(name)}
    indexed_folders = {posixpath.dirname(name) for name in filter(_is_index, names)} & above_shards
    outermost = [name for name in indexed_folders if indexed_folders.isdisjoint(_parents(name))]
    return sorted((f"{name}/{INDEX}" for name in outermost), key=natural_key)


def _path_for(folder: Folder, indexes: Sequence[str], names: Sequence[str]) -> str:
    """Words for a path that matches these indexes, and no other among `names`."""
    if len(indexes) == 1:
        return f"the path {_within(folder, posixpath.dirname(indexes[0]))!r}"
    all_indexes = list(filter(_is_index, names))
    levels = list(zip(*(name.split("/") for name in indexes), strict=False))
    pattern = [level[0] if len(set(level)) == 1 else f"{posixpath.commonprefix(level)}*" for level in levels]
    if {name for name in all_indexes if _matches(name, pattern)} == set(indexes):
        return f"the path {_within(folder, '/'.join(pattern))!r}"
    shared = posixpath.commonpath(indexes)
    prefix = f"{shared}/" if shared else ""
    if {name for name in all_indexes if name.startswith(prefix)} == set(indexes):
        return f"the path {_within(folder, f'{prefix}**/{INDEX}')!r}"
    paths = [_within(folder, name) for name in indexes]
    return f"a list of their {len(paths):,} indexes as the path: [{examples(paths, 30)}]"


def _matches(name: str, pattern: Sequence[str]) -> bool:
    levels = name.split("/")
    return len(levels) == len(pattern) and all(map(fnmatchcase, levels, pattern))


def _splits(indexes: Sequence[str]) -> dict[str, list[str]]:
    """The indexes whose folders are named for a split, by that split."""
    splits: dict[str, list[str]] = {}
    for name in indexes:
        match = _SPLIT_NAME.search(name.lower())
        if match:
            splits.setdefault(match[1], []).append(name)
    return splits


def _format_of_index(file: File | None) -> IndexedFormat | None:
    head = file.read(0, _SNIFFED_BYTES) if file else b""
    if re.search(rb'"shards"\s*:\s*\[\s*\]', head) or (b'"shards"' in head and b'"raw_data"' in head):
        return "mds"
    if b'"chunks"' in head and b'"chunk_bytes"' in head:
        return "litdata"
    return None


def _format_of_shards(names: Iterable[str]) -> IndexedFormat | None:
    return next(filter(None, map(_format_of_shard, names)), None)


def _format_of_shard(name: str) -> IndexedFormat | None:
    file_name = name.rpartition("/")[2]
    if _MDS_SHARD.fullmatch(file_name):
        return "mds"
    if _LITDATA_SHARD.fullmatch(file_name):
        return "litdata"
    return None


def _is_index(name: str) -> bool:
    return name.rpartition("/")[2] == INDEX


def _parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def _within(folder: Folder, name: str) -> str:
    return f"{folder.label.rstrip('/')}/{name}"


def _no_index(label: str) -> LatentsError:
    return LatentsError(
        f"{label} has no {INDEX}, which MDS and LitData writers add last. "
        "Let the writer finish, copy the folder again, or correct the path."
    )
