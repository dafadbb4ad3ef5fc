"""Symbolic links on a local disk that lead nowhere, in a circle, or to a file that has another name too."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from lightning_latents.errors import LatentsError

_FILE_EXTENSION = re.compile(r"[^/]\.[A-Za-z][A-Za-z0-9]*$")


def broken_link(path: str) -> LatentsError | None:
    """The error for a path that is a link to nothing."""
    if not os.path.islink(path) or os.path.exists(path):
        return None
    folder, name = os.path.split(path)
    return LatentsError(
        f"{name!r} is missing from {folder}: {path} is a link to {os.readlink(path)}, which does not exist. "
        "Mount or restore what it leads to, or remove the link."
    )


def refuse_broken_link(path: str) -> None:
    error = broken_link(path)
    if error:
        raise error


def refuse_broken_folder_links(root: str, names: Iterable[str]) -> None:
    """A link with an extension stands for a file. That is an error only if it is read."""
    for name in names:
        if not _FILE_EXTENSION.search(name):
            refuse_broken_link(os.path.join(root, name))


def leads_upward(link: str, root: str) -> bool:
    """Whether a link points to a folder on the way to it, so that following it would never end."""
    target = os.path.realpath(link)
    parent = os.path.dirname(link)
    while len(parent) >= len(root.rstrip(os.sep)) and parent != os.sep:
        if os.path.commonpath([target, os.path.realpath(parent)]) == target:
            return True
        parent = os.path.dirname(parent)
    return False


def find_aliases(root: str, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Pairs of `names` that are one file, through a symbolic or a hard link."""
    first_names: dict[int, str] = {}
    for name, inode in _inodes(root, set(names)):
        first = first_names.setdefault(inode, name)
        # Inodes repeat between file systems.
        if first != name and os.path.samefile(os.path.join(root, first), os.path.join(root, name)):
            yield min(first, name), max(first, name)


def _inodes(root: str, names: set[str]) -> Iterator[tuple[str, int]]:
    """A folder's listing holds them, so that only links cost a `stat`. What cannot be looked at is left out."""
    for parent in sorted({name[: name.rfind("/") + 1] for name in names}):
        with suppress(OSError), os.scandir(os.path.join(root, parent)) as entries:
            for entry in entries:
                name = parent + entry.name
                if name not in names:
                    continue
                if not entry.is_symlink():
                    yield name, entry.inode()
                elif entry.is_file():
                    yield name, entry.stat().st_ino
