"""Turn a `Source.path` into a folder and, for a file, glob or list, the chosen names in it."""

import glob
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from lightning_latents.config import Source
from lightning_latents.config.secrets import is_url
from lightning_latents.config.values import as_list
from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.cache.fetched import CopiedFolder
from lightning_latents.storage.files.base import Folder, LocalFolder
from lightning_latents.storage.files.links import refuse_broken_folder_links, refuse_broken_link
from lightning_latents.storage.remote.urls import find_urls

_BRACE_RANGE = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}")
_MOST_IN_RANGES = 1_000_000
_NUMBER = re.compile(r"([0-9]+)")
_BRACE_CHOICE = re.compile(r"\{[^{}]*,[^{}]*\}")


@dataclass(frozen=True)
class Location:
    """Where a source's path leads: a folder, the files in it that the path names, and the cache to use."""

    folder: Folder
    names: tuple[str, ...] | None  # a glob's in natural order, a list's as given; None for the whole folder
    cache: Cache

    @property
    def label(self) -> str:
        """The path of a lone file, or else of the folder."""
        if self.names and len(self.names) == 1:
            return f"{self.folder.label.rstrip('/')}/{self.names[0]}"
        return self.folder.label


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts `2.npy` before `10.npy`. The row order, and so every checkpoint, depends on it."""
    parts: list[str | int] = _NUMBER.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def find_location(source: Source) -> Location:
    cache = Cache.of(source)
    patterns = [str(path) for path in source.path] if isinstance(source.path, tuple) else [str(source.path)]
    if any(map(is_url, patterns)):
        remote, matches = find_urls(patterns, source.storage_options, cache)
        names = matches and tuple(name for found in matches for name in sorted(found, key=natural_key))
        return Location(remote, names or None, cache)

    def mounted(path: str) -> Folder:
        return CopiedFolder(LocalFolder(path), cache) if source.copy_to_cache else LocalFolder(path)

    paths = [path for pattern in patterns for path in _expand(os.path.abspath(os.path.expanduser(pattern)))]
    if len(paths) == 1 and os.path.isdir(paths[0]):
        return Location(mounted(paths[0]), None, cache)
    folder = next(filter(os.path.isdir, paths), None)
    if folder:
        raise LatentsError(
            f"{folder} is a folder, but a list or glob in `path` must name files. "
            "Give its parent folder, or give each folder as a source of its own."
        )
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    return Location(mounted(root), tuple(path[len(root) :].lstrip("/") for path in paths), cache)


def _expand(path: str) -> Sequence[str]:
    """The path itself if it exists, and otherwise what it matches as a glob."""
    if os.path.exists(path):
        return [path]
    folder, parts = _split_glob(path)
    refuse_broken_link(os.path.join(folder, parts[0]))
    # A glob passes over a folder that it cannot enter.
    for depth in range(1, len(parts)):
        refuse_broken_folder_links("", _match(folder, parts[:depth]))
    matches = _match(folder, parts)
    if matches:
        return sorted(matches, key=natural_key)

    if _BRACE_CHOICE.search(path):
        raise LatentsError(
            f"Braces are not expanded in {path}, but for ranges such as {{0..9}}. "
            "Give a list of files or globs, one for each choice."
        )
    if any(character in path for character in "*?["):
        raise LatentsError(f"No file matches {path}. Correct the pattern.")
    raise LatentsError(f"{path} does not exist. Correct the path; a relative one starts at the working directory.")


def searched_folders(source: Source) -> list[str]:
    """All folders whose entries decide what a local glob matches. There are none for any other path."""
    pattern = str(source.path)
    if isinstance(source.path, tuple) or is_url(pattern):
        return []
    path = os.path.abspath(os.path.expanduser(pattern))
    if os.path.exists(path):
        return []
    folder, parts = _split_glob(path)
    deepest = len(parts) if parts[-1] == "**" else len(parts) - 1
    below = {match for depth in range(1, deepest + 1) for match in _match(folder, [*parts[:depth], ""])}
    return [folder, *sorted(below)]


def _split_glob(path: str) -> tuple[str, tuple[str, ...]]:
    """The deepest folder that exists, which may have brackets in its name, and the parts of the path below it."""
    folder = next(parent for parent in Path(path).parents if os.path.isdir(parent))
    return str(folder), Path(path).relative_to(folder).parts


def _match(folder: str, parts: Sequence[str]) -> list[str]:
    return glob.glob(os.path.join(glob.escape(folder), *parts), recursive=True)


def with_ranges_listed(source: Source) -> Source:
    """The source with each range, such as WebDataset's `shard-{000..009}.tar`, as the list that it stands for."""
    patterns = list(map(str, as_list(source.path)))
    listed = [path for pattern in patterns for path in _expand_ranges(pattern)]
    return source if listed == patterns else replace(source, path=listed)


def _expand_ranges(path: str) -> list[str]:
    """As a shell does, with leading zeros. A file or folder that has braces in its name is left as it is."""
    choices: list[Sequence[str]] = []
    done = 0
    for match in _BRACE_RANGE.finditer(path):
        rest_of_name = path[match.end() :].partition("/")[0]
        if os.path.lexists(os.path.expanduser(path[: match.end()] + rest_of_name)):
            continue
        first, last = map(int, match.groups())
        count = last - first + 1
        if not 0 < count * math.prod(map(len, choices)) <= _MOST_IN_RANGES:
            raise LatentsError(f"The range {match[0]} in {path} must count up, to at most {_MOST_IN_RANGES:,} files.")
        width = len(match[1]) if match[1].startswith("0") else 0
        choices.append([f"{path[done : match.start()]}{number:0{width}}" for number in range(first, last + 1)])
        done = match.end()
    return ["".join(parts) + path[done:] for parts in product(*choices)]
