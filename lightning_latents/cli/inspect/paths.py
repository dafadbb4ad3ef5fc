"""Find the source that a path most likely means. Unlike a loader, `inspect` may guess, because it says what it did."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from lightning_latents.config import Source
from lightning_latents.dataset.source import OpenSource, open_source
from lightning_latents.errors import LatentsError
from lightning_latents.storage.files.location import find_location

_BLOCK_SIZE = 1025
_MOST_TWINS = 4
_TRAIN = re.compile(r"(?<![a-z])train(?![a-z])")
_VAL = re.compile(r"(?<![a-z])val(idation|id)?(?![a-z])")


@dataclass(frozen=True)
class Found:
    source: Source
    opened: OpenSource
    notes: tuple[str, ...] = ()
    val: str | None = None  # the path of the validation split that lies beside it


def find_source(source: Source) -> Found:
    """If no guess opens either, the error is that of the source as given."""
    try:
        found = Found(source, open_source(source))
    except LatentsError:
        if (guessed := next(_guesses(source), None)) is None:
            raise
        return guessed
    return _with_labels(_narrowed(found))


def _guesses(source: Source) -> Iterator[Found]:
    if source.block_size is None:
        note = f"block_size {_BLOCK_SIZE} is a guess: set it to your context length plus 1."
        yield from _opened(replace(source, block_size=_BLOCK_SIZE), note)
    try:
        location = find_location(source)
        if location.names is not None or not isinstance(source.path, str):
            return
        folders, files = location.folder.children()
    except LatentsError:
        return

    if train := _split_path(source.path, _TRAIN, folders, files):
        with suppress(LatentsError):
            found = find_source(replace(source, path=train))
            note = f"The folder holds several splits. This describes {train!r}."
            yield replace(found, notes=(note, *found.notes), val=_split_path(source.path, _VAL, folders, files))
    elif 2 <= len(folders) <= _MOST_TWINS and source.join is None:
        first, *others = (_child(source.path, name) for name in sorted(folders, key=lambda n: ("label" in n, n)))
        note = "The sub-folders name the same rows, so they are joined."
        yield from _opened(replace(source, path=first, layout="samples", join=others), note)


def _split_path(path: str, split: re.Pattern[str], folders: Sequence[str], files: Sequence[str]) -> str | None:
    names = [name for name in folders if split.search(name)] or [name for name in files if split.search(name)]
    if len(names) < 2:
        return _child(path, names[0]) if names else None
    words = {match[0] for match in map(split.search, names) if match}
    extensions = {os.path.splitext(name)[1] for name in names}
    return _child(path, f"*{words.pop()}*{extensions.pop()}") if len(words) == len(extensions) == 1 else None


def _narrowed(found: Found) -> Found:
    """Where all rows lie in one sub-folder, that is the dataset, and its labels are in there with it."""
    keys, path = found.opened.table.keys(), found.source.path
    if keys is None or not isinstance(path, str) or not os.path.isdir(os.path.expanduser(path)):
        return found
    (first, slash, _), (last, *_) = (str(keys[place].as_py()).partition("/") for place in (0, -1))
    if slash and first == last:
        for inner in _opened(replace(found.source, path=_child(path, first)), f"All rows lie in {first!r}."):
            if inner.opened.table.rows == found.opened.table.rows:
                return inner
    return found


def _with_labels(found: Found) -> Found:
    """A folder `features` often has a twin `labels` beside it."""
    source = found.source
    if source.join or source.fields or not isinstance(source.path, str) or found.opened.table.keys() is None:
        return found
    parent, name = os.path.split(source.path.rstrip("/"))
    twin = os.path.join(parent, re.sub(r"features|latents|codes", "labels", name))
    if os.path.basename(twin) == name or not os.path.isdir(os.path.expanduser(twin)):
        return found
    return next(_opened(replace(source, join=twin), f"{twin!r} names the same rows, so it is joined."), found)


def _opened(source: Source, note: str) -> Iterator[Found]:
    with suppress(LatentsError):
        yield Found(source, open_source(source), (note,))


def _child(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}"
