"""Files in the cache that may look whole and hold zeros: those of version 0.1, and the last ones before a crash."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lightning_latents.storage.cache.eviction import Stored
from lightning_latents.storage.cache.owners import Peer, boot_id

# Its writers shared one partial file, so where locks did not reach all nodes they could rename a half-written one.
# Its names have 32 digits and ours 40, so we never read them.
_OLD_FOLDERS = ("fetched", "shards", "listings", "indexes", "heads", "tables", "joins", "rows", "buckets")
_OLD_NAME = re.compile(r"[0-9a-f]{32}(\.(lock|size|partial|json|wishes))?|all\.lock|[0-9a-f-]{36}\.boot")
OLD_FILES_STAY_SECONDS = 7 * 24 * 3600.0  # a job of that version may still be running

# The kernel writes a file out within about half a minute.
_SECONDS_TO_REACH_THE_DISK = 600


def remove_old_files(cache: Path, unused_for: float) -> int:
    """Remove what version 0.1 wrote and nobody has used for so many seconds. Returns the bytes freed."""
    freed = 0
    for path in _old_files(cache):
        with suppress(OSError):
            status = path.stat()
            if time.time() - max(status.st_atime, status.st_mtime) >= unused_for:
                path.unlink()
                freed += status.st_size
    return freed


def _old_files(cache: Path) -> Iterator[Path]:
    for folder in _OLD_FOLDERS:
        with suppress(OSError):
            names = os.listdir(cache / folder)
            yield from (cache / folder / name for name in filter(_OLD_NAME.fullmatch, names))


def note_unsynced_write(work: Path) -> None:
    """Shards are not synced, which would tie downloads to the disk's speed. So a crash can tear the last ones."""
    (work / f"{boot_id()}.boot").touch()


def notes_of_stopped_machines(work: Path, peers: Sequence[Peer]) -> list[Path]:
    """The notes of machines that are not at work here now. We cannot tell whether they crashed."""
    running = {boot_id(), *(peer.boot for peer in peers if peer.is_active)}
    return [note for note in work.glob("*.boot") if note.stem not in running]


def possibly_torn(note: Path, stored: Mapping[str, Stored]) -> list[str]:
    """The shards that were written in the last minutes before the note was."""
    last = note.stat().st_mtime
    return [name for name, file in stored.items() if last - _SECONDS_TO_REACH_THE_DISK < file.modified <= last]
