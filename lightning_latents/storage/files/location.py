"""Turn a `Source.path` into a folder and, for a file, glob or list, the chosen names in it."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_latents.config import Source
from lightning_latents.config.secrets import is_url
from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.cache.fetched import CopiedFolder
from lightning_latents.storage.files.base import Folder, LocalFolder
from lightning_latents.storage.remote.urls import find_urls


@dataclass(frozen=True)
class Location:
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
    parts: list[str | int] = list(re.split(r"([0-9]+)", name))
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
        return CopiedFolder(LocalFolder(path), cache.shards) if source.copy_to_cache else LocalFolder(path)

    paths = [path for pattern in patterns for path in _expand(os.path.abspath(os.path.expanduser(pattern)))]
    if len(paths) == 1 and os.path.isdir(paths[0]):
        return Location(mounted(paths[0]), None, cache)
    if folder := next(filter(os.path.isdir, paths), None):
        raise LatentsError(
            f"{folder} is a folder, but a list or glob in `path` must name files. "
            "Give its parent folder, or give each folder as a source of its own."
        )
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    return Location(mounted(root), tuple(path[len(root) :].lstrip("/") for path in paths), cache)


def _expand(path: str) -> Sequence[str]:
    if os.path.exists(path):
        return [path]
    if not any(character in path for character in "*?["):
        raise LatentsError(f"{path} does not exist. Correct the path; a relative one starts at the working directory.")
    # The folders on the way may have brackets in their names.
    folder = next(parent for parent in Path(path).parents if os.path.isdir(parent))
    pattern = os.path.join(glob.escape(str(folder)), Path(path).relative_to(folder))
    if matches := glob.glob(pattern, recursive=True):
        return sorted(matches, key=natural_key)
    raise LatentsError(f"No file matches {path}. Correct the pattern.")
