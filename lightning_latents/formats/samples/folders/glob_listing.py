"""The cached listing of a large glob with a file per row, which one process of a node makes for all.

It holds for as long as the times of the folders that the glob looks into do, as the listing of a whole folder does.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from lightning_latents.config import Source
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.opener import are_rows
from lightning_latents.formats.base import Table
from lightning_latents.formats.chosen import ChosenFiles, holds_streams
from lightning_latents.formats.samples.folders.listing import read_listing, settled_stamps
from lightning_latents.formats.samples.folders.table import FolderTable
from lightning_latents.formats.samples.index import VERSION
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.location import searched_folders

_FEWEST_FILES = 4096  # fewer are quickly listed by each process


def open_large_glob(
    source: Source, choose: Callable[[], ChosenFiles | None], open_files: Callable[[ChosenFiles], Table]
) -> Table | None:
    """None for any other source, which each process then opens for itself."""
    may_be_rows = source.layout != "stacked" and not holds_streams(source) and not source.copy_to_cache
    folders = searched_folders(source) if may_be_rows else []
    stamps = settled_stamps(folders) if _hold_many_files(folders) else None
    if stamps is None:
        return None
    opened = None

    def write_note(stream: BinaryIO) -> None:
        nonlocal opened
        files = choose()
        note = None
        if files is not None and are_rows(files):
            opened = open_files(files)
            assert isinstance(opened, FolderTable)
            listing = os.path.basename(opened.listing.file.label)
            note = {"root": opened.label, "listing": listing, "doubts": [opened.layout_doubt, opened.files_doubt]}
        stream.write(json.dumps(note).encode())

    cache = Cache.of(source)
    pattern = os.path.abspath(os.path.expanduser(str(source.path)))
    key = json.dumps([VERSION, pattern, source.format, source.layout, repr(source.fields), stamps])
    # The note only saves time. If anything is wrong with the data, the usual opening will say so.
    with suppress(LatentsError, OSError, ValueError):
        file = cache.entry("listings", key, write_note)
        note = None if opened else json.loads(file.read(0, file.size))
        if note:
            opened = FolderTable(note["root"], read_listing(cache, note["listing"]), source)
            opened.layout_doubt, opened.files_doubt = note["doubts"]
    return opened


def _hold_many_files(folders: list[str]) -> bool:
    """It stops as soon as it knows."""
    count = 0
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            count += sum(1 for _ in zip(range(_FEWEST_FILES), entries, strict=False))
        if count >= _FEWEST_FILES:
            return True
    return False
