"""Read one `index.json`. Its content is untrusted, so the type of each value is checked."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from lightning_latents.errors import LatentsError, examples
from lightning_latents.storage.files.base import File, Folder

Value = TypeVar("Value")

INDEX = "index.json"
LARGEST_SHARD = 2**32 - 1  # offsets have 32 bits
LARGEST_INDEX = 2**30

_SEARCHES_FOR_COPIES = 4
_LFS_POINTER = b"version https://git-lfs"
# JSON can spell characters that no file name has.
_IMPOSSIBLE_CHARACTER = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


class MissingShard(LatentsError):
    """An index lists a file that is not there."""


@dataclass(frozen=True)
class Index:
    """The parsed `index.json` of a dataset or of one of its parts, with checked access to its values and files."""

    folder: Folder
    prefix: str  # the sub-folder that holds it: empty, or with a final slash
    label: str
    content: Any
    stored: File
    _searches: Counter[bool] = field(default_factory=Counter)  # for inflated copies, by whether they found one

    def get(self, entry: Any, key: str, kind: type[Value]) -> Value:
        value = entry.get(key) if isinstance(entry, dict) else None
        if type(value) is not kind:
            raise self.damaged(f"{key!r} is {reprlib.repr(value)}, where a value of type {kind.__name__} belongs")
        return value

    def count(self, entry: Any, key: str) -> int:
        value = self.get(entry, key, int)
        if not 0 <= value <= LARGEST_SHARD:
            raise self.damaged(f"{key!r} is {reprlib.repr(value)}, outside 0 to {LARGEST_SHARD:,}")
        return value

    def strings(self, entry: Any, key: str) -> list[str]:
        values = self.get(entry, key, list)
        if not all(isinstance(value, str) for value in values):
            raise self.damaged(f"{key!r} is {reprlib.repr(values)}, where a list of strings belongs")
        return values

    def find(self, name: str) -> File | None:
        file = self.folder.find(self._path(name))
        if file is not None:
            file.described_by(self.stored)
        return file

    def find_inflated(self, name: str) -> File | None:
        """The copy that the format's own reader leaves of a compressed shard, if there is one.

        In a folder that cannot be listed, the search ends if the first few shards have none. A later shard's copy is
        then looked for only once the compressed file is found missing.
        """
        is_hopeless = self._searches[False] >= _SEARCHES_FOR_COPIES and not self._searches[True]
        if is_hopeless and not self.folder.can_list():
            return None
        file = self.find(name)
        self._searches[file is not None] += 1
        return file

    def file(self, name: str, *sizes: int, rough_size: int = 0, or_else: str | None = None) -> File:
        """A shard that must exist, and have one of the sizes. Without any, give its `rough_size`.

        `or_else` names a file that takes its place if it is missing.
        """
        path = self._path(name)
        other_path = None if or_else is None else self._path(or_else)
        find = partial(_find_shard, self.folder, path, other_path, f"{self.label} lists {name!r}", sizes)
        file = self.folder.defer(path, find, max(sizes, default=rough_size), is_exact=len(sizes) == 1)
        file.described_by(self.stored)
        return file

    def _path(self, name: str) -> str:
        if name.startswith("/") or ".." in name.split("/") or _IMPOSSIBLE_CHARACTER.search(name):
            raise LatentsError(f"{self.label} names {name!r}, which lies outside its folder. Write it again.")
        return self.prefix + name

    def damaged(self, problem: str) -> LatentsError:
        return LatentsError(f"{self.label} is damaged: {problem}. Restore it, or write the dataset again.")


def _find_shard(folder: Folder, path: str, other_path: str | None, mention: str, sizes: tuple[int, ...]) -> File:
    file = folder.find(path)
    if file is None and other_path is not None:
        file = folder.find(other_path)
    if file is None:
        raise MissingShard(f"{mention}, which is missing. Restore the file, or copy the folder again.")
    if sizes and file.size not in sizes:
        refuse_lfs_pointer(file)
        raise LatentsError(
            f"{file.label} has {file.size:,} bytes, but its index says {sizes[0]:,}. "
            "It was truncated or replaced: restore it, or copy it again."
        )
    return file


def read_index(folder: Folder, name: str) -> Index:
    file = folder.file(name)
    if file.size > LARGEST_INDEX:
        raise LatentsError(
            f"{file.label} has {file.size:,} bytes, above the limit of {LARGEST_INDEX:,} for an index. "
            "Open the dataset's parts as separate sources."
        )
    try:
        content = json.loads(file.read_index())
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(file)
        raise LatentsError(f"{file.label} is not valid JSON ({error}). Restore it, or copy it again.") from error
    return Index(folder, name.removesuffix(INDEX), file.label, content, file)


def refuse_other_format(index: Index, own_key: str) -> None:
    """A healthy index of the other format must not be called damaged. `own_key` lists this format's shards."""
    content = index.content if isinstance(index.content, dict) else {}
    for key, format in (("shards", "mds"), ("chunks", "litdata")):
        if key in content and own_key not in content:
            raise LatentsError(
                f"{index.label} is an index of the format {format!r}. Open it as a source of its own, without format=."
            )


def refuse_repeats(label: str, shards: Iterable[File]) -> None:
    """A glob that matches a merged index and its parts would give every row twice, and so would a bad merge."""
    counts = Counter(shard.label for shard in shards)
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise LatentsError(
            f"The shards {examples(repeated, 3)} of {label} are listed more than once. Give either the merged "
            f"{INDEX} or those of its parts, and mend an index that repeats a shard. To repeat data, use weight=."
        )


def refuse_lfs_pointer(file: File) -> None:
    if file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise LatentsError(f"{file.label} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
