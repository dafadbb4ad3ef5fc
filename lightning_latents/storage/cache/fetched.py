"""Files that are fetched into the cache whole: what objects and files on a slow mount have in common."""

import hashlib
import io
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.cache.shard import CachedShard
from lightning_latents.storage.files.base import Checksum, File, Folder, LocalFile, LocalFolder
from lightning_latents.storage.files.versions import again_if_outdated
from lightning_latents.storage.memory.maps import Map

_ATTEMPTS = 3
_PIECE = 4 * 2**20


class FetchedFile(File):
    """A file that is mapped from its copy in the cache. Until it has one, `read` asks for the bytes where it lies."""

    is_cached = True

    def __init__(self, label: str, cache: Cache) -> None:
        self.label = label
        self._cache = cache
        self._checksum: Checksum | None = None

    @abstractmethod
    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        """Exactly these bytes from where the file lies, or a `LatentsError`."""

    def expect(self, checksum: Checksum | None) -> None:
        self._checksum = checksum

    def cached_shard(self) -> CachedShard:
        identity = self.identity
        write = partial(self._write, identity)
        return self._cache.shard(f"{identity}:{self._checksum}", self.label, write, self.size, is_exact=True)

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.size)
        if stop <= offset:
            return b""
        content = self.cached_shard().peek(offset, stop - offset)
        if content is not None:
            return content
        if stop - offset < self.size:
            return b"".join(self._pieces(offset, stop))
        whole = io.BytesIO()
        self._copy(whole)
        return whole.getvalue()

    def map(self) -> Map:
        return again_if_outdated(lambda: self.cached_shard().map())

    def _write(self, identity: str, stream: BinaryIO) -> None:
        self.check_identity(identity)
        self._copy(stream)
        self.check_identity(identity)

    def _copy(self, stream: BinaryIO) -> None:
        if self._checksum is None:
            for piece in self._pieces(0, self.size):
                stream.write(piece)
            return
        algorithm, expected = self._checksum
        for _ in range(_ATTEMPTS):
            stream.seek(0)
            digest = hashlib.new(algorithm, usedforsecurity=False)
            for piece in self._pieces(0, self.size):
                digest.update(piece)
                stream.write(piece)
            if digest.hexdigest() == expected.lower():
                return
        raise LatentsError(
            f"{self.label} is damaged or was replaced: fetched {_ATTEMPTS} times, it has the {algorithm} "
            f"{digest.hexdigest()}, but its index says {expected!r:.130}. Restore it, or copy it again."
        )


class CopiedFile(FetchedFile):
    """A file on a slow mount."""

    def __init__(self, origin: LocalFile, cache: Cache) -> None:
        super().__init__(origin.label, cache)
        self._origin = origin

    @property
    def identity(self) -> str:  # type: ignore[override]
        return self._origin.identity

    @property
    def size(self) -> int:
        return self._origin.size

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start, stop, _PIECE):
            yield self._origin.read(offset, min(_PIECE, stop - offset))

    def check_identity(self, identity: str) -> None:
        self._origin.check_identity(identity)

    def described_by(self, index: File) -> None:
        self._origin.described_by(index._origin if isinstance(index, CopiedFile) else index)

    def take_notes(self) -> str:
        return self._origin.take_notes()

    def add_notes(self, notes: str) -> None:
        self._origin.add_notes(notes)


class CopiedFolder(Folder):
    """A slow mounted folder."""

    is_cached = True

    def __init__(self, origin: LocalFolder, cache: Cache) -> None:
        self.label = origin.label
        self._origin = origin
        self._cache = cache

    def find(self, name: str) -> File | None:
        file = self._origin.find(name)
        return CopiedFile(file, self._cache) if isinstance(file, LocalFile) else None

    def children(self, name: str = "") -> tuple[list[str], list[str]]:
        return self._origin.children(name)
