"""The one way in which the package writes a file that others may read at any moment."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lightning_latents.storage.progress import CacheWrite, ProgressWriter


@contextmanager
def atomic_write(
    path: Path,
    partial: Path | None = None,
    *,
    sync: bool = True,
    overwrite: bool = True,
    task: CacheWrite | None = None,
) -> Iterator[BinaryIO]:
    """A stream whose content appears at `path` whole when the block ends, or not at all.

    Args:
        path: Where the file appears.
        partial: Where it is written meanwhile, on the same file system. No other writer may use that name.
        sync: Whether the content must be on the disk before the name is, so that a crash cannot tear it.
        overwrite: If false, a file that is already at `path` stays, and the new content is dropped.
        task: What a progress bar shows.
    """
    if partial is None:
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        # A network disk may report a full quota only when the file is closed, so that comes before the rename.
        with ProgressWriter(partial, task) as stream:
            yield stream
            stream.flush()
            if sync:
                os.fsync(stream.fileno())
        if overwrite:
            partial.replace(path)
        else:
            _rename_unless_taken(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _rename_unless_taken(partial: Path, path: Path) -> None:
    """On a network disk, replacing a file would take it from under another node that has mapped it."""
    try:
        os.link(partial, path)
    except OSError:  # the name is taken, or this file system has no hard links
        if not path.exists():
            partial.replace(path)
