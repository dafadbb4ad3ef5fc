"""The cached listing of a folder with a file per row.

Adding, removing or renaming a file changes the times of its folder. So a listing holds for as long as the times of
all folders do, and opening again costs a `stat` for each folder and none for each file.
"""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from lightning_latents.config import Source
from lightning_latents.formats.names import split_name
from lightning_latents.formats.samples.folders.loose import find_loose_files
from lightning_latents.formats.samples.index import VERSION, IndexWriter, SampleIndex
from lightning_latents.formats.samples.naming import LABELS_FILE, group_rows, in_natural_order
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.cache.folder import file_name
from lightning_latents.storage.files.atomic import atomic_write
from lightning_latents.storage.files.base import LocalFile, LocalFolder
from lightning_latents.storage.files.location import Location

if TYPE_CHECKING:
    from lightning_latents.formats.chosen import ChosenFiles

PATH_COLUMN = "/"  # followed by a role

# A second change within one tick of the file system's clock leaves the times as they were.
_FINE_TICK = 50_000_000  # in nanoseconds
_COARSE_TICK = 2_000_000_000

Stamp = list[int] | None
Doubts = tuple[str | None, str | None]  # of the layout, and of the files


@dataclass(frozen=True)
class Walk:
    """All files below a folder. `stamps` can vouch for them later, unless it is None."""

    names: list[str]
    stamps: dict[str, Stamp] | None = None


def walk(location: Location) -> Walk:
    folder = location.folder
    if not isinstance(folder, LocalFolder):
        return Walk(list(folder.walk()))
    names: list[str] = []
    stamps = {LABELS_FILE: _stamp(folder.path, LABELS_FILE)}
    pending = [""]
    is_settled = not _is_fuse(folder.path)
    while pending:
        parent = pending.pop()
        stamps[parent] = _stamp(folder.path, parent)
        is_settled &= _is_a_tick_old(stamps[parent])
        folders, files = folder.children(parent)
        names += [parent + name for name in files]
        pending += [f"{parent}{name}/" for name in folders]
    return Walk(names, stamps if is_settled else None)


def remembered_listing(location: Location, source: Source) -> tuple[SampleIndex, Doubts] | None:
    """The listing from the last time that this folder opened as a file per row, if it has not changed since."""
    folder = location.folder
    if not isinstance(folder, LocalFolder) or location.names is not None:
        return None
    with suppress(OSError, ValueError, LookupError, TypeError):
        note = json.loads(_note_path(location, source).read_bytes())
        if all(_stamp(folder.path, name) == stamp for name, stamp in note["stamps"].items()):
            return read_listing(location.cache, note["listing"]), tuple(note["doubts"])
    return None


def read_listing(cache: Cache, name: str) -> SampleIndex:
    path = str(cache.path / "listings" / name)
    return SampleIndex.read(LocalFile(path, os.stat(path), is_ours=True))


def settled_stamps(folders: Sequence[str]) -> dict[str, Stamp] | None:
    """The stamps of these folders, unless they cannot vouch for what is in them."""
    stamps = {folder: _stamp(folder, "") for folder in folders}
    return stamps if all(map(_is_a_tick_old, stamps.values())) and not _is_fuse(folders[0]) else None


def make_listing(files: "ChosenFiles") -> SampleIndex:
    """Rows are the chosen files. Others of the same stem give them more fields."""
    location = files.location
    found = files.found
    format = files.format
    is_list = files.are_listed
    wants_labels = location.names is None or (is_list and LABELS_FILE in found.names)
    labels = location.folder.find(LABELS_FILE) if wants_labels else None
    names: Sequence[str] = found.names if is_list else sorted(found.names)

    def write(stream: BinaryIO) -> None:
        extensions = {split_name(name)[1] for name in files.names}
        ordered = files.names
        if len(ordered) < len(names):
            ordered = names if is_list else in_natural_order(names)
        rows = group_rows(location.label, ordered, extensions)
        writer = IndexWriter(stream, rows.keys)
        loose = find_loose_files(names, rows)
        for role, paths in (rows.roles | loose).items():
            writer.hold(PATH_COLUMN + role, "bytes", None, [os.fsencode(path or "") for path in paths])
        writer.hold_folders("")
        if labels:
            writer.hold_labels(labels, "")
        writer.finish(format=format, loose=list(loose))

    digest = hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()
    key = json.dumps([VERSION, format, is_list, digest, labels and labels.identity])
    return SampleIndex.read(location.cache.entry("listings", key, write))


def remember_listing(location: Location, source: Source, found: Walk, listing: SampleIndex, doubts: Doubts) -> None:
    """The doubts are kept too, since the next opening passes over the checks that found them."""
    if found.stamps is not None:
        note = {"listing": os.path.basename(listing.file.label), "stamps": found.stamps, "doubts": doubts}
        _leave_note(_note_path(location, source), json.dumps(note))


def _leave_note(path: Path, text: str) -> None:
    """The note only saves time, so a cache that has become read-only is no error."""
    with suppress(OSError), atomic_write(path, sync=False) as stream:
        stream.write(text.encode())


def _note_path(location: Location, source: Source) -> Path:
    key = json.dumps([VERSION, location.folder.label, source.format, source.layout, repr(source.fields)])
    return location.cache.path / "listings" / f"{file_name(key)}.json"


def _stamp(root: str, name: str) -> Stamp:
    try:
        status = os.stat(os.path.join(root, name))
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_a_tick_old(stamp: Stamp) -> bool:
    """Whether the next change would show in the folder's times."""
    if stamp is None:
        return False
    changed = stamp[-1]
    tick = _FINE_TICK if changed % 10**9 else _COARSE_TICK
    return time.time_ns() - changed > tick


def _is_fuse(path: str) -> bool:
    """Mounted object stores make up the times of their folders."""
    with suppress(OSError, ValueError):
        device = os.stat(path).st_dev
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].startswith("fuse")
    return False
