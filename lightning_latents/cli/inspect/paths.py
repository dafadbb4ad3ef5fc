"""Find the source that a path most likely means. Unlike a loader, `inspect` may guess, because it says what it did."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lightning_latents.cli.inspect.sized import find_sized_cache
from lightning_latents.cli.output import held_warnings
from lightning_latents.config import Field, Source
from lightning_latents.dataset.source import OpenSource, open_source
from lightning_latents.dataset.views import main_table
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.parsers.npy import has_no_header
from lightning_latents.formats.names import format_of
from lightning_latents.formats.tokens.raw import likely_dtype
from lightning_latents.storage.files.base import HEAD_BYTES
from lightning_latents.storage.files.location import find_location

_BLOCK_SIZE = 1025
_MOST_TWINS = 4
_TRAIN = re.compile(r"(?<![a-z])train(?![a-z])")
_VAL = re.compile(r"(?<![a-z])val(idation|id)?(?![a-z])")


@dataclass(frozen=True)
class Found:
    """A source that opened, with a note for each guess that it took, and the warnings that opening gave."""

    source: Source
    opened: OpenSource
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    val: str | None = None  # the path of the validation split that lies beside it
    globs: dict[str, str] = field(default_factory=dict)  # more fields that `opened` has, by their names in a batch


def find_source(source: Source) -> Found:
    """The source as given, or else the first guess that opens. If none does, the error is that of the source."""
    sized = _as_sized_cache(source, has_failed=False)
    if sized:
        return sized
    try:
        found = _open(source)
    except LatentsError:
        guessed = _as_tokens(source) or _from_children(source) or _as_sized_cache(source, has_failed=True)
        if guessed is None:
            raise
        return guessed
    if found.opened.table.is_token_stream and source.documents is None and source.format is None:
        return _as_tokens(source) or found
    return _with_labels(_narrowed(found))


def _as_sized_cache(source: Source, has_failed: bool) -> Found | None:
    cache = find_sized_cache(source, has_failed)
    if cache is None:
        return None
    found = _try_to_open(replace(cache.source, fields=[*cache.globs.values(), "_key"]), "")
    return found and replace(found, source=cache.source, notes=tuple(cache.notes), globs=cache.globs)


def _as_tokens(source: Source) -> Found | None:
    """Blocks, with their documents if the files record those."""
    if source.block_size is not None:
        return None
    notes = [f"block_size {_BLOCK_SIZE} is a guess: set it to your context length plus 1."]
    blocks = replace(source, block_size=_BLOCK_SIZE)
    dtype = _dtype_of_headerless_npy(source)
    if dtype:
        blocks = replace(blocks, format="tokens", fields=source.fields or {"tokens": Field(dtype=dtype, cast="int64")})
        notes.append(f"The files have no header, like OLMo's. They are read as tokens, and look like {dtype}.")
    if source.documents is None:
        note = "An index says where the documents end. Without block_size, each of them is a row."
        with_documents = _try_to_open(replace(blocks, documents=True), *notes, note)
        if with_documents and main_table(with_documents.opened.table).is_token_stream:
            return with_documents
    return _try_to_open(blocks, *notes)


def _dtype_of_headerless_npy(source: Source) -> str | None:
    """What the tokens look like, if the path leads to files that are named .npy but lack NumPy's header."""
    try:
        location = find_location(source)
        names = [name for name in location.names or location.folder.walk() if format_of(name) == "npy"]
        if not names or source.format not in (None, "tokens"):
            return None
        file = location.folder.file(min(names))
        return likely_dtype(file.read(0, HEAD_BYTES)) if has_no_header(file) else None
    except LatentsError:
        return None


def _from_children(source: Source) -> Found | None:
    """The training split of a folder of splits, or the join of a few sub-folders that name the same rows."""
    path = source.path
    try:
        location = find_location(source)
        if location.names is not None or not isinstance(path, str):
            return None
        folders, files = location.folder.children()
        train = _split_path(path, _TRAIN, folders, files)
        if train:
            found = find_source(replace(source, path=train))
            note = f"The folder holds several splits. This describes {train!r}."
            return replace(found, notes=(note, *found.notes), val=_split_path(path, _VAL, folders, files))
    except LatentsError:
        return None

    if not 2 <= len(folders) <= _MOST_TWINS or source.join is not None:
        return None
    labels_last = sorted(folders, key=lambda name: ("label" in name, name))
    first, *others = (_child(path, name) for name in labels_last)
    note = "The sub-folders name the same rows, so they are joined."
    return _try_to_open(replace(source, path=first, layout="samples", join=others), note)


def _split_path(path: str, split: re.Pattern[str], folders: Sequence[str], files: Sequence[str]) -> str | None:
    """The folder or file that is named for a split, or a glob for a series of such files."""
    names = list(filter(split.search, folders)) or list(filter(split.search, files))
    if not names:
        return None
    if len(names) == 1:
        return _child(path, names[0])
    words = {match[0] for match in map(split.search, names) if match}
    extensions = {os.path.splitext(name)[1] for name in names}
    if len(words) > 1 or len(extensions) > 1:
        return None
    word = words.pop()
    # `*train*` would also match `pretrain`, and `*val*` would match `eval`.
    extension = extensions.pop()
    matched = [name for name in [*folders, *files] if word in name and name.endswith(extension)]
    if len(matched) == len(names):
        return _child(path, f"*{word}*{extension}")
    if all(name.startswith(word) for name in names) and sum(name.startswith(word) for name in matched) == len(names):
        return _child(path, f"{word}*{extension}")
    return None


def _narrowed(found: Found) -> Found:
    """Where all rows lie in one sub-folder, that is the dataset, and its labels are in there with it."""
    keys = found.opened.table.keys()
    path = found.source.path
    if keys is None or not isinstance(path, str) or not os.path.isdir(os.path.expanduser(path)):
        return found
    folder, slash, _ = str(keys[0].as_py()).partition("/")
    if not slash or not str(keys[-1].as_py()).startswith(f"{folder}/"):
        return found
    inner = _try_to_open(replace(found.source, path=_child(path, folder)), f"All rows lie in {folder!r}.")
    return inner if inner and inner.opened.table.rows == found.opened.table.rows else found


def _with_labels(found: Found) -> Found:
    """A folder `features` often has a twin `labels` beside it."""
    source = found.source
    if source.join or source.fields or not isinstance(source.path, str) or found.opened.table.keys() is None:
        return found
    parent, name = os.path.split(source.path.rstrip("/"))
    twin = os.path.join(parent, re.sub(r"features|latents|codes", "labels", name))
    if os.path.basename(twin) == name or not os.path.isdir(os.path.expanduser(twin)):
        return found
    return _try_to_open(replace(source, join=twin), f"{twin!r} names the same rows, so it is joined.") or found


def _open(source: Source, *notes: str) -> Found:
    # The warnings of a guess that is given up would mislead.
    with held_warnings() as warnings:
        opened = open_source(source)
    return Found(source, opened, notes, tuple(warnings))


def _try_to_open(source: Source, *notes: str) -> Found | None:
    try:
        return _open(source, *notes)
    except LatentsError:
        return None


def _child(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}"
