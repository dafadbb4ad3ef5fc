"""Objects in a store, as files."""

from collections.abc import Callable, Iterator
from functools import partial

from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.cache.fetched import FetchedFile
from lightning_latents.storage.files.base import HEAD_BYTES, File, LocalFile
from lightning_latents.storage.remote.connection.messages import Stat
from lightning_latents.storage.remote.openings import shared_bytes
from lightning_latents.storage.remote.store import Store, identity

StoredHead = tuple[LocalFile, int]  # a file of the cache, and where an object's first `HEAD_BYTES` lie in it


class RemoteFile(FetchedFile):
    """One version of an object."""

    is_remote = True

    def __init__(self, store: Store, key: str, stat: Stat, cache: Cache, head: StoredHead | None) -> None:
        super().__init__(store.url(key), cache)
        self.identity = identity(self.label, stat)
        self.has_rate_limit = store.is_hub
        self._store = store
        self._key = key
        self._stat = stat
        self._head = head

    @property
    def size(self) -> int:
        return self._stat.size

    def read(self, offset: int, size: int) -> bytes:
        return self._read(offset, size, is_index=False)

    def read_index(self) -> bytes:
        return self._read(0, self.size, is_index=True)

    def _read(self, offset: int, size: int, *, is_index: bool) -> bytes:
        size = min(size, self.size - offset)
        if self._head and offset + size <= HEAD_BYTES:
            heads, start = self._head
            return heads.read(start + offset, size)
        read = partial(super().read, offset, size)
        return shared_bytes(f"read {self.identity} {offset} {size}", size, read, is_index=is_index)

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        return self._store.read(self._key, self._stat, start, stop)


class DeferredFile(FetchedFile):
    """A shard that an index names, in a folder that cannot be listed. The store is asked about it only at need.

    If the index gives its size and checksum, those name its content, and only reading it takes a request.
    """

    is_remote = True

    def __init__(self, label: str, cache: Cache, find: Callable[[], File], size: int, is_exact: bool) -> None:
        super().__init__(label, cache)
        self._find = find
        self._size = size
        self._is_exact = is_exact
        self._found: RemoteFile | None = None

    @property
    def identity(self) -> str:  # type: ignore[override]
        if self._checksum is None:
            return self._file().identity
        return f"{self.label}:{self.size}:{self._checksum}"

    @property
    def size(self) -> int:
        return self._size if self._is_exact else self._file().size

    @property
    def rough_size(self) -> int:
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        read = partial(super().read, offset, size)
        return shared_bytes(f"read {self.identity} {offset} {size}", size, read, is_index=False)

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        return self._file()._pieces(start, stop)

    def _file(self) -> RemoteFile:
        if self._found is None:
            found = self._find()
            assert isinstance(found, RemoteFile)
            self._found = found
        return self._found
