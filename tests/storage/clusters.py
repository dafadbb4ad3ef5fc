"""Stand-ins for what clusters do to a cache folder."""

import errno
import fcntl
import os
import shutil
from collections import namedtuple
from contextlib import suppress

from lightning_latents.storage.cache import owners
from lightning_latents.storage.progress import ProgressWriter

Usage = namedtuple("Usage", "total used free")


def bytes_under(folder):
    """At one moment, as a disk counts. A single walk can miss a file that another thread is renaming."""
    earlier, sizes = None, sizes_by_inode(folder)
    while sizes != earlier:
        earlier, sizes = sizes, sizes_by_inode(folder)
    return sum(sizes.values())


def sizes_by_inode(folder):
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_size
    return sizes


def after_each_write(monkeypatch, action):
    write = ProgressWriter.write

    def write_and_act(stream, data):
        count = write(stream, data)
        stream.flush()
        if ".work" in str(stream.name):  # not for the small notes beside the files
            action(stream)
        return count

    monkeypatch.setattr(ProgressWriter, "write", write_and_act)


def set_quota(monkeypatch, folder, size):
    """Writes fail beyond `size` bytes in the folder, while the disk looks free. Returns a list of those refused."""
    write, refused = ProgressWriter.write, []

    def write_within_quota(stream, data):
        if str(stream.name).startswith(str(folder)) and bytes_under(folder) + memoryview(data).nbytes > size:
            refused.append(stream.name)
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        count = write(stream, data)
        stream.flush()
        return count

    monkeypatch.setattr(ProgressWriter, "write", write_within_quota)
    return refused


def set_disk(monkeypatch, folder, total, taken):
    """The disk has `total` bytes, of which other files have `taken` some."""

    def usage(path):
        used = taken + bytes_under(folder)
        return Usage(total, used, total - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)


def move_to_node(scratch, boot, locks="local"):
    """For a child process: it runs under another kernel, whose locks no other process sees or which has none."""
    if boot is not None:
        owners.BOOT_ID = scratch / f"boot-{os.getpid()}"
        owners.BOOT_ID.write_text(boot)

    def lock(*arguments):
        if locks is None:
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    fcntl.lockf = fcntl.flock = lock
