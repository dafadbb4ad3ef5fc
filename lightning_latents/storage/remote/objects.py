"""Folders and files in an object store or on a web server."""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.cache.fetched import FetchedFile
from lightning_latents.storage.files.base import HEAD_BYTES, File, Folder, LocalFile, is_hidden
from lightning_latents.storage.remote.ranges import in_parallel
from lightning_latents.storage.remote.store import Store, identity
from lightning_latents.storage.remote.transport import Stat

# Asking about each file is cheapest for a few, and a listing for many. Likewise for one listing of all sub-folders.
_MOST_QUESTIONS_PER_FOLDER = 4
_MOST_SUB_FOLDERS = 16
_MOST_HEADS_READ_SINGLY = 4
_HEADS_AT_ONCE = 1024

Listing = tuple[set[str], dict[str, Stat]]  # a folder's folders and files


class RemoteFile(FetchedFile):
    is_remote = True

    def __init__(self, store: Store, key: str, stat: Stat, cache: Cache, head: tuple[LocalFile, int] | None) -> None:
        super().__init__(store.url(key), identity(store.url(key), stat), stat.size, cache)
        self._store, self._key, self._stat, self._head = store, key, stat, head

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.size)
        if self._head and stop <= HEAD_BYTES:
            return self._head[0].read(self._head[1] + offset, stop - offset)
        return super().read(offset, size)

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        return self._store.read(self._key, self._stat, start, stop)


class RemoteFolder(Folder):
    """It remembers every answer, so all of a run sees each object as it was when the source was opened.

    A web server cannot be listed: its folders look empty, but `find` works. `is_dataset` says that all below the
    folder is worth one listing, which the common parent of a few named files may not be.
    """

    is_remote = is_cached = True

    def __init__(self, store: Store, key: str, cache: Cache, *, is_dataset: bool = True) -> None:
        self.label = store.url(key)
        self._store, self._key, self._cache, self._is_dataset = store, key, cache, is_dataset
        self._listings: dict[str, Listing] = {}
        self._is_all_listed = False
        self._asked: dict[str, Stat | None] = {}
        self._questions: Counter[str] = Counter()
        self._heads: dict[str, tuple[LocalFile, int]] = {}

    def find(self, name: str) -> File | None:
        name = posixpath.normpath(name)
        if (stat := self._stat(name)) is None:
            return None
        return RemoteFile(self._store, self._key_of(name), stat, self._cache, self._heads.get(name))

    def children(self, name: str = "") -> tuple[list[str], list[str]]:
        folders, files = self._listing(name.strip("/")) if not self._store.is_web else (set(), {})
        return [name for name in folders if not is_hidden(name)], [name for name in files if not is_hidden(name)]

    def look_up(self, names: Sequence[str]) -> None:
        if self._store.is_web:
            in_parallel(self._stat, names)

    def read_heads(self, names: Sequence[str]) -> None:
        if len(names) <= _MOST_HEADS_READ_SINGLY:
            return
        self.look_up(names)
        files = [self.file(name) for name in names]

        def write(stream: BinaryIO) -> None:
            for first in range(0, len(files), _HEADS_AT_ONCE):
                heads = in_parallel(lambda file: file.read(0, HEAD_BYTES), files[first : first + _HEADS_AT_ONCE])
                stream.writelines(head.ljust(HEAD_BYTES, b"\0") for head in heads)

        digest = hashlib.sha256(ascii([HEAD_BYTES, *(file.identity for file in files)]).encode())
        heads = self._cache.entry("heads", digest.hexdigest(), write)
        self._heads |= {name: (heads, number * HEAD_BYTES) for number, name in enumerate(names)}

    def _key_of(self, name: str) -> str:
        return f"{self._key}/{name}".strip("/")

    def _stat(self, name: str) -> Stat | None:
        if name in self._asked:
            return self._asked[name]
        parent, _, base = name.rpartition("/")
        self._questions[parent] += 1
        is_many = self._questions[parent] > _MOST_QUESTIONS_PER_FOLDER or self._wants_all()
        if not self._store.is_web and (is_many or parent in self._listings):
            return self._listing(parent)[1].get(base)
        stat = self._asked[name] = self._store.stat(self._key_of(name))
        return stat

    def _wants_all(self) -> bool:
        return self._is_dataset and max(len(self._questions), len(self._listings)) > _MOST_SUB_FOLDERS

    def _listing(self, name: str) -> Listing:
        if name not in self._listings and not self._is_all_listed:
            deep = self._wants_all()
            self._listings = self._list("" if deep else name, deep) | self._listings
            self._is_all_listed = deep
        return self._listings.get(name) or (set(), {})

    def _list(self, name: str, deep: bool) -> dict[str, Listing]:
        listings: dict[str, Listing] = {name: (set(), {})}
        for key, stat in self._store.listing(self._key_of(name), deep=deep):
            path = key[len(self._key) :].strip("/")
            # Consoles make an empty object to stand for a folder.
            while len(path) > len(name):
                path, _, base = path.rpartition("/")
                folders, files = listings.setdefault(path, (set(), {}))
                if stat is None:
                    folders.add(base)
                else:
                    files[base], stat = stat, None
        for folders, files in listings.values():
            for marker in [base for base in folders & files.keys() if not files[base].size]:
                del files[marker]
        return listings
