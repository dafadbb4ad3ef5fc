"""Find and read the `index.json` files of a dataset. Their content is untrusted, so each value's type is checked."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.names import format_of, is_series
from lightning_latents.storage.files.base import File, Folder, is_hidden
from lightning_latents.storage.files.location import Location, natural_key

IndexedFormat = Literal["mds", "litdata"]
Value = TypeVar("Value")

LARGEST_SHARD = 2**32 - 1  # offsets have 32 bits
LARGEST_INDEX = 2**30

_INDEX = "index.json"
_SNIFFED_BYTES = 65536
_PROBED_FOLDERS = 4
_SHARD_NAME = re.compile(r"(?:^|/)(?:(?P<mds>shard\.\d+\.mds(?:\.\w+)?)|chunk-\d+-\d+(?:\.zstd(?::\d+)?)?\.bin)$")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|eval|test|dev)(?:ing|id|idation)?(?![a-z])")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Index:
    folder: Folder
    prefix: str  # the sub-folder that holds it: empty, or with a final slash
    label: str
    content: Any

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
        # JSON can spell characters that no file name has.
        if name.startswith("/") or ".." in name.split("/") or re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):
            raise LatentsError(f"{self.label} names {name!r}, which lies outside its folder. Write it again.")
        return self.folder.find(self.prefix + name)

    def file(self, name: str, *sizes: int) -> File:
        """A shard that must exist, and have one of the sizes if any is given."""
        file = self.find(name)
        if file is None:
            raise LatentsError(
                f"{self.label} lists {name!r}, which is missing. Restore the file, or copy the folder again."
            )
        if sizes and file.size not in sizes:
            refuse_lfs_pointer(file)
            raise LatentsError(
                f"{file.label} has {file.size:,} bytes, but its index says {sizes[0]:,}. "
                "It was truncated or replaced: restore it, or copy it again."
            )
        return file

    def damaged(self, problem: str) -> LatentsError:
        return LatentsError(f"{self.label} is damaged: {problem}. Restore it, or write the dataset again.")


def indexed_format(location: Location) -> IndexedFormat | None:
    """Shards without their index count too, so that opening them can say what is missing."""
    folder = location.folder
    if location.names is not None:
        if not all(map(_is_index, location.names)):
            return _format_of_shards(location.names[:1])
        name = location.names[0]
        return _sniff(folder.find(name)) or _format_of_shards(folder.children(name.removesuffix(_INDEX))[1])
    if found := _sniff(folder.find(_INDEX)):
        return found
    folders, files = folder.children()
    if found := _format_of_shards(name for name in files if name.startswith(("shard.", "chunk-"))):
        return found
    probed = sorted(folders, key=natural_key)[:_PROBED_FOLDERS]
    for place, name in enumerate(probed):
        if found := _sniff(folder.find(f"{name}/{_INDEX}")):
            plain = [*probed[:place], *(other for other in probed[place + 1 :] if not folder.find(f"{other}/{_INDEX}"))]
            for names in (files, *(folder.children(other)[1] for other in plain)):
                _refuse_other_data(folder, name, names)
            return found
    return None


def _refuse_other_data(folder: Folder, part: str, names: Iterable[str]) -> None:
    """A converted copy in a sub-folder would be read in place of the files that it was made from."""
    others = [name for name in names if format_of(name) and not is_hidden(name) and not _SHARD_NAME.search(name)]
    if is_series(others):
        raise LatentsError(
            f"{folder.label} holds a dataset in {part!r}, and other data such as {examples(sorted(others), 3)}. "
            f"Give the sub-folder, or choose with a glob such as '*/{_INDEX}'."
        )


def read_indexes(location: Location) -> list[Index]:
    """The root's index alone if there is one: after a merge it repeats those of the sub-folders."""
    folder = location.folder
    names = location.names or ([_INDEX] if folder.find(_INDEX) else _unmerged_indexes(folder))
    if others := [name for name in names if not _is_index(name)]:
        raise LatentsError(
            f"MDS and LitData shards are read through their index, but `path` names {examples(others, 3)} in "
            f"{folder.label}. Give the folder or its {_INDEX}, and choose rows with rows= or where=."
        )
    return [_read_index(folder, name) for name in names]


def dataset_label(location: Location) -> str:
    """The folder, also where the path names the index in it."""
    return location.label.removesuffix(f"/{_INDEX}")


def refuse_repeats(label: str, shards: Iterable[File]) -> None:
    """A glob that matches a merged index and its parts would give every row twice, and so would a bad merge."""
    if repeated := [name for name, count in Counter(shard.label for shard in shards).items() if count > 1]:
        raise LatentsError(
            f"The shards {examples(repeated, 3)} of {label} are listed more than once. Give either the merged "
            f"{_INDEX} or those of its parts, and mend an index that repeats a shard. To repeat data, use weight=."
        )


def refuse_lfs_pointer(file: File) -> None:
    if file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise LatentsError(f"{file.label} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def _is_index(name: str) -> bool:
    return name.rpartition("/")[2] == _INDEX


def _sniff(file: File | None) -> IndexedFormat | None:
    head = file.read(0, _SNIFFED_BYTES) if file else b""
    if re.search(rb'"shards"\s*:\s*\[\s*\]', head) or (b'"shards"' in head and b'"raw_data"' in head):
        return "mds"
    return "litdata" if b'"chunks"' in head and b'"chunk_bytes"' in head else None


def _format_of_shards(names: Iterable[str]) -> IndexedFormat | None:
    match = next(filter(None, map(_SHARD_NAME.search, names)), None)
    return None if match is None else "mds" if match["mds"] else "litdata"


def _unmerged_indexes(folder: Folder) -> list[str]:
    folders, files = folder.children()
    parts = []
    for name in sorted(folders, key=natural_key):
        if folder.find(f"{name}/{_INDEX}"):
            parts.append(name)
        elif _format_of_shards(folder.children(name)[1]):
            raise _no_index(f"{folder.label.rstrip('/')}/{name}")
    if not parts or _format_of_shards(files):
        raise _no_index(folder.label)
    splits = {match[1]: name for name in parts if (match := _SPLIT_NAME.search(name.lower()))}
    if len(splits) > 1:
        raise LatentsError(
            f"{folder.label} holds the datasets {examples(splits.values())}, which look like different splits. "
            f"Give one of them as the path, or read them all as one with the glob '*/{_INDEX}'."
        )
    return [f"{name}/{_INDEX}" for name in parts]


def _no_index(label: str) -> LatentsError:
    return LatentsError(
        f"{label} has no {_INDEX}, which MDS and LitData writers add last. "
        "Let the writer finish, copy the folder again, or correct the path."
    )


def _read_index(folder: Folder, name: str) -> Index:
    file = folder.file(name)
    if file.size > LARGEST_INDEX:
        raise LatentsError(
            f"{file.label} has {file.size:,} bytes, above the limit of {LARGEST_INDEX:,} for an index. "
            "Open the dataset's parts as separate sources."
        )
    try:
        content = json.loads(file.read(0, file.size))
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(file)
        raise LatentsError(f"{file.label} is not valid JSON ({error}). Restore it, or copy it again.") from error
    return Index(folder, name.removesuffix(_INDEX), file.label, content)
