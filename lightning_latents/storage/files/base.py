"""Files and folders as the formats see them, wherever they lie."""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from lightning_latents.errors import LatentsError
from lightning_latents.storage.files.links import broken_link, leads_upward
from lightning_latents.storage.files.notes import Notes, note_of, sampled_ranges
from lightning_latents.storage.files.versions import Outdated, note_new_identity
from lightning_latents.storage.memory.maps import Map, check_size, version_of

if TYPE_CHECKING:
    from lightning_latents.storage.cache.shard import CachedShard

HEAD_BYTES = 4096

Checksum = tuple[str, str]  # the name of a `hashlib` algorithm, and a hex digest


class File(ABC):
    """A picklable description of a file. It holds nothing open."""

    label: str  # the path or URL, for messages
    identity: str  # changes with the content, so it can name what is derived from the file in the cache
    is_remote = False  # it lies in an object store
    is_cached = False  # it is mapped from the bounded shard cache
    has_rate_limit = False  # its store allows few requests, so one download is better than many small reads

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def rough_size(self) -> int:
        """For planning room. It is the size, unless finding that out would take a request."""
        return self.size

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes, for headers and samples. It does not fetch the whole of a remote file."""

    def read_index(self) -> bytes:
        """All of a file that lists a dataset's shards. Every rank needs it, so they share it whatever its size."""
        return self.read(0, self.size)

    @abstractmethod
    def map(self) -> Map:
        """The whole file, after downloading or inflating it if need be."""

    def head_note(self) -> bytes:
        """A checksum of the first `HEAD_BYTES`. Opening reads them for the header, and the first rows come with it."""
        return note_of(0, self.read(0, HEAD_BYTES))

    def cached_shard(self) -> "CachedShard | None":
        """How it comes into the shard cache, if it `is_cached`."""
        return None

    def expect(self, checksum: Checksum | None) -> None:  # noqa: B027
        """Have the stored file checked whenever it is fetched. One that is read in place is not."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Refuse a file that has changed since it was found. `read` and `map` do that themselves."""

    def check_identity(self, identity: str) -> None:
        """Call it before and after deriving something that `identity` names. `Outdated` if the file now has another."""
        self.check_unchanged()
        if self.identity != identity:
            raise Outdated.of(self.label)

    def described_by(self, index: "File") -> None:  # noqa: B027
        """Say that the file's header lies in `index`. If the file gets another time, `index` must be unchanged too."""

    def take_notes(self) -> str:
        """Checksums of a sample, to be cached with what was learnt from the whole file."""
        return ""

    def add_notes(self, notes: str) -> None:  # noqa: B027
        """Take over what `take_notes` gave, in a run that finds the rest in the cache and so reads no header."""


class Folder(ABC):
    """Names are relative, with forward slashes. Listings leave out hidden names, such as `.DS_Store` and `._*`."""

    label: str
    is_remote = False  # these two as for its files
    is_cached = False

    @abstractmethod
    def find(self, name: str) -> File | None: ...

    @abstractmethod
    def children(self, name: str = "") -> tuple[list[str], list[str]]:
        """The names of the folders and of the files directly in a sub-folder, in no particular order."""

    def can_list(self) -> bool:
        """False where `children` finds nothing, and each `find` takes a request."""
        return True

    def raise_refusal(self) -> None:  # noqa: B027
        """For a caller that has not found what it needs: raise a store's 403 that was taken for a missing file."""

    def defer(self, name: str, find: Callable[[], File], size: int, *, is_exact: bool = True) -> File:
        """A shard that an index names. If the folder cannot be listed, `find` is not called until that is needed.

        `find` must be picklable. Unless it `is_exact`, `size` is only the file's `rough_size`.
        """
        return find()

    def look_up(self, names: Sequence[str]) -> None:  # noqa: B027
        """Prepare to `find` many files, where asking about one after another would be slow."""

    def read_heads(self, names: Sequence[str]) -> None:  # noqa: B027
        """Likewise, prepare to read the first `HEAD_BYTES` of many files. Call it before `find` or `file`."""

    def file(self, name: str, size: int | None = None) -> File:
        """A file that must exist, and have `size` bytes if that is given. The name may come from untrusted data."""
        if name.startswith("/") or ".." in name.split("/") or "\0" in name:
            raise LatentsError(f"The index of {self.label} names {name!r}, which lies outside it. Write it again.")
        file = self.find(name)
        if file is None:
            raise self._missing(name)
        if size is not None and file.size != size:
            raise LatentsError(
                f"{file.label} has {file.size:,} bytes, but its index says {size:,}. "
                "It was truncated or replaced: restore it, or copy it again."
            )
        return file

    def _missing(self, name: str) -> LatentsError:
        return LatentsError(f"{name!r} is missing from {self.label}. Restore the file, or copy the folder again.")

    def walk(self) -> Iterator[str]:
        """The names of all files at any depth, in no particular order."""
        pending = [""]
        while pending:
            parent = pending.pop()
            folders, files = self.children(parent)
            yield from (parent + name for name in files)
            pending += [f"{parent}{name}/" for name in folders]


class LocalFile(File):
    """A file on a disk, as it was when `status` was taken. One that `is_ours`, in the cache, may be written again.

    People touch their files to escape a purge, and copy them anew. So one with another time or inode counts as
    changed only if it differs in its size, or in the bytes that were first read from it. Its other bytes may differ
    all the same, so its `identity` follows its time: see `versions.py`.
    """

    largest_noted_read = 2**31

    def __init__(self, path: str, status: os.stat_result, *, is_ours: bool = False) -> None:
        self.label = self.path = path
        self.identity = _identity(path, status)
        self._size = status.st_size
        self._is_ours = is_ours
        self._version = version_of(status)
        self._notes = Notes()
        self._index: File | None = None

    @property
    def size(self) -> int:
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self._size - offset)
        if size <= 0:
            return b""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                content = _read_range(descriptor, offset, size)
                self._refuse_changes(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._unreadable(error) from error
        if size < self.largest_noted_read and not self._is_ours:
            self._notes.add(offset, content)
        return content

    def map(self) -> Map:
        if self._is_ours:
            return Map(self.path, self.size, self.label)
        file_map = Map(self.path, self.size, self.label, self._refuse_changes)
        if self._index is not None and not self._notes.packed:
            self.read(0, HEAD_BYTES)  # Opening has read nothing of it, and its table of offsets is needed anyway.
        return file_map

    def check_unchanged(self) -> None:
        try:
            with open(self.path, "rb", buffering=0) as stream:
                self._refuse_changes(stream.fileno())
        except OSError as error:
            raise self._unreadable(error) from error

    def described_by(self, index: File) -> None:
        self._index = index

    def head_note(self) -> bytes:
        return self._notes.find(0, min(HEAD_BYTES, self.size)) or super().head_note()

    def take_notes(self) -> str:
        return b"".join(note_of(offset, self.read(offset, size)) for offset, size in sampled_ranges(self.size)).hex()

    def add_notes(self, notes: str) -> None:
        self._notes.packed += bytes.fromhex(notes)

    def _refuse_changes(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        version = version_of(status)
        if version == self._version:
            return
        check_size(self.label, self._size, status)
        if not self._notes.hold_for(descriptor):
            raise LatentsError(
                f"{self.label} changed during the run: it holds other bytes than when the source was opened, so its "
                "header may no longer hold. Start the run again, which opens it anew."
            )
        if self._index is not None:
            self._index.check_unchanged()
        identity = _identity(self.path, status)
        if identity != self.identity:
            self.identity = identity
            note_new_identity()
        self._version = version

    def _unreadable(self, error: OSError) -> LatentsError:
        return LatentsError(f"Cannot read {self.label}: {error.strerror}. Restore it or its permissions.")


def _read_range(descriptor: int, offset: int, size: int) -> bytes:
    """One call gives at most 2 GiB, and on some mounts less."""
    content = piece = os.pread(descriptor, size, offset)
    while piece and len(content) < size:
        piece = os.pread(descriptor, size - len(content), offset + len(content))
        content += piece
    return content


def _identity(path: str, status: os.stat_result) -> str:
    return f"{path}:{status.st_size}:{status.st_mtime_ns}"


class LocalFolder(Folder):
    """A folder on a disk, or on a mount that is read in place."""

    def __init__(self, path: str) -> None:
        self.label = self.path = path
        self._prefix = os.path.join(path, "")

    def find(self, name: str) -> File | None:
        path = self._prefix + name
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise LatentsError(f"Cannot read {path}: {error.strerror}. Restore it or its permissions.") from error
        return LocalFile(path, status) if stat.S_ISREG(status.st_mode) else None

    def _missing(self, name: str) -> LatentsError:
        return broken_link(os.path.join(self.path, name)) or super()._missing(name)

    def children(self, name: str = "") -> tuple[list[str], list[str]]:
        path = os.path.join(self.path, name)
        folders: list[str] = []
        files: list[str] = []
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if is_hidden(entry.name):
                        continue
                    if not entry.is_dir():
                        files.append(entry.name)
                    elif not (entry.is_symlink() and leads_upward(entry.path, self.path)):
                        folders.append(entry.name)
        except OSError as error:
            raise LatentsError(f"Cannot list {path}: {error.strerror}. Restore it or its permissions.") from error
        return folders, files


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
