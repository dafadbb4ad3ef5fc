"""Files that are read through the shard cache: what objects and files on a slow mount have in common."""

import hashlib
import io
import os
from abc import abstractmethod
from collections.abc import Iterator
from typing import BinaryIO

from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.shard_cache import Entry, ShardCache
from lightning_latents.storage.files.base import Checksum, File, Folder, LocalFile, LocalFolder
from lightning_latents.storage.memory.maps import Map

_ATTEMPTS = 3
_PIECE = 4 * 2**20


class FetchedFile(File):
    is_cached = True

    def __init__(self, label: str, identity: str, size: int, cache: ShardCache) -> None:
        self.label, self.identity, self._size, self._cache = label, identity, size, cache
        self._checksum: Checksum | None = None

    @abstractmethod
    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        """Exactly these bytes from where the file lies, or a `LatentsError`."""

    @property
    def size(self) -> int:
        return self._size

    def expect(self, checksum: Checksum | None) -> None:
        self._checksum = checksum

    def entry(self) -> Entry:
        return Entry(self._cache, f"{self.identity}:{self._checksum}", self.label, self._size, self._copy)

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self._size)
        if stop <= offset:
            return b""
        if (content := self.entry().peek(offset, stop - offset)) is not None:
            return content
        if stop - offset < self._size:
            return b"".join(self._pieces(offset, stop))
        self._copy(whole := io.BytesIO())
        return whole.getvalue()

    def map(self) -> Map:
        return self.entry().map()

    def _copy(self, stream: BinaryIO) -> None:
        if self._checksum is None:
            for piece in self._pieces(0, self._size):
                stream.write(piece)
            return
        algorithm, expected = self._checksum
        for _ in range(_ATTEMPTS):
            stream.seek(0)
            digest = hashlib.new(algorithm, usedforsecurity=False)
            for piece in self._pieces(0, self._size):
                digest.update(piece)
                stream.write(piece)
            if digest.hexdigest() == expected.lower():
                return
        raise LatentsError(
            f"{self.label} is damaged or was replaced: fetched {_ATTEMPTS} times, it has the {algorithm} "
            f"{digest.hexdigest()}, but its index says {expected!r:.130}. Restore it, or copy it again."
        )


class CopiedFile(FetchedFile):
    def __init__(self, origin: LocalFile, cache: ShardCache) -> None:
        super().__init__(origin.label, origin.identity, origin.size, cache)

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        try:
            with open(self.label, "rb") as stream:
                stream.seek(start)
                while start < stop and (piece := stream.read(min(_PIECE, stop - start))):
                    start += len(piece)
                    yield piece
                now = LocalFile(self.label, os.fstat(stream.fileno()))
        except OSError as error:
            raise LatentsError(f"Cannot read {self.label}: {error.strerror}. Restore it or its permissions.") from error
        if start < stop or now.identity != self.identity:
            raise LatentsError(
                f"{self.label} changed during the run: it had {self.size:,} bytes when the source was opened, and was "
                f"written since (it has {now.size:,}). Start again on the new data."
            )


class CopiedFolder(Folder):
    """A slow mounted folder."""

    is_cached = True

    def __init__(self, origin: LocalFolder, cache: ShardCache) -> None:
        self.label, self._origin, self._cache = origin.label, origin, cache

    def find(self, name: str) -> File | None:
        file = self._origin.find(name)
        return CopiedFile(file, self._cache) if isinstance(file, LocalFile) else None

    def children(self, name: str = "") -> tuple[list[str], list[str]]:
        return self._origin.children(name)
