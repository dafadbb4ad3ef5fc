"""A folder in an object store or on a web server."""

import hashlib
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import HEAD_BYTES, File, Folder, LocalFile, is_hidden
from lightning_latents.storage.remote.connection.messages import Stat
from lightning_latents.storage.remote.connection.retries import Forbidden
from lightning_latents.storage.remote.files import DeferredFile, RemoteFile, StoredHead
from lightning_latents.storage.remote.ranges import in_parallel
from lightning_latents.storage.remote.store import Store

# Asking about each file is cheapest for a few, and a listing for many. Likewise for one listing of all sub-folders.
_MOST_QUESTIONS_PER_FOLDER = 4
_MOST_SUB_FOLDERS = 16
_MOST_HEADS_READ_SINGLY = 4
_HEADS_AT_ONCE = 1024


class _Listing(NamedTuple):
    """What lies directly in one folder."""

    folders: set[str]
    files: dict[str, Stat]


class RemoteFolder(Folder):
    """A folder that remembers every answer, so all of a run sees each object as it was when first asked about.

    A web server cannot be listed, nor can a bucket without the right to. Such folders look empty, but `find` works.
    `is_dataset` says that all below the folder is worth one listing, which the parent of a few named files may not be.
    """

    is_remote = True
    is_cached = True

    def __init__(self, store: Store, key: str, cache: Cache, *, is_dataset: bool = True) -> None:
        self.label = store.url(key)
        self._store = store
        self._key = key
        self._cache = cache
        self._is_dataset = is_dataset
        self._listings: dict[str, _Listing] = {}
        self._is_all_listed = False
        self._is_unlistable = store.is_web
        self._refusal: str | None = None  # the message of the first 403 that was taken for "there is nothing"
        self._asked: dict[str, Stat | None] = {}
        self._questions: Counter[str] = Counter()
        self._heads: dict[str, StoredHead] = {}

    def can_list(self) -> bool:
        if not self._listings:
            self._listing("")
        return not self._is_unlistable

    def find(self, name: str) -> File | None:
        name = posixpath.normpath(name)
        stat = self._stat(name)
        if stat is None:
            return None
        path = self._store.downloaded_path(self._key_of(name))
        if path and os.path.getsize(path) == stat.size:
            return LocalFile(path, os.stat(path))
        return RemoteFile(self._store, self._key_of(name), stat, self._cache, self._heads.get(name))

    def defer(self, name: str, find: Callable[[], File], size: int, *, is_exact: bool = True) -> File:
        if self.can_list():
            return find()
        label = self._store.url(self._key_of(posixpath.normpath(name)))
        return DeferredFile(label, self._cache, find, size, is_exact)

    def children(self, name: str = "") -> tuple[list[str], list[str]]:
        listing = self._listing(name.strip("/"))
        folders = [child for child in listing.folders if not is_hidden(child)]
        files = [child for child in listing.files if not is_hidden(child)]
        return folders, files

    def walk(self) -> Iterator[str]:
        if not self.can_list():
            self.raise_refusal()
        return super().walk()

    def raise_refusal(self) -> None:
        if self._refusal:
            raise LatentsError(
                f"{self._refusal} Where listing is not allowed, a missing file gives a 403 too, and `path` must be a "
                "folder with an index (ours, MDS or LitData) or a list of files."
            )

    def look_up(self, names: Sequence[str]) -> None:
        if not self._store.is_web:
            for name in names[: _MOST_QUESTIONS_PER_FOLDER + 1]:  # enough to bring about a listing, or its refusal
                self._stat(name)
        if self._is_unlistable:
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

    def _missing(self, name: str) -> LatentsError:
        error = super()._missing(name)
        return LatentsError(f"{error} If it is there, you may lack the right to read it.") if self._refusal else error

    def _key_of(self, name: str) -> str:
        return f"{self._key}/{name}".strip("/")

    def _stat(self, name: str) -> Stat | None:
        if name in self._asked:
            return self._asked[name]
        parent, _, base = name.rpartition("/")
        self._questions[parent] += 1
        is_many = self._questions[parent] > _MOST_QUESTIONS_PER_FOLDER or self._wants_all()
        if is_many or parent in self._listings:
            listing = self._listing(parent)
            if not self._is_unlistable:
                return listing.files.get(base)
        self._asked[name] = self._ask(name)
        return self._asked[name]

    def _ask(self, name: str) -> Stat | None:
        """A store that may not be listed does not tell a missing object from a forbidden one."""
        try:
            return self._store.stat(self._key_of(name))
        except Forbidden as error:
            if self.can_list():
                raise
            self._refusal = self._refusal or str(error)
            return None

    def _wants_all(self) -> bool:
        return self._is_dataset and max(len(self._questions), len(self._listings)) > _MOST_SUB_FOLDERS

    def _listing(self, name: str) -> _Listing:
        if name not in self._listings and not self._is_all_listed and not self._is_unlistable:
            deep = self._wants_all()
            try:
                self._listings = self._list("" if deep else name, deep) | self._listings
                self._is_all_listed = deep
            except Forbidden as error:
                if self._listings:
                    raise  # one forbidden sub-folder must not pass for an empty one
                self._is_unlistable = True
                self._refusal = str(error)
        return self._listings.get(name) or _Listing(set(), {})

    def _list(self, name: str, deep: bool) -> dict[str, _Listing]:
        listings = {name: _Listing(set(), {})}
        for key, stat in self._store.listing(self._key_of(name), deep=deep):
            path = key[len(self._key) :].strip("/")
            # The object goes into its folder, and each folder on the way into its parent.
            while len(path) > len(name):
                path, _, base = path.rpartition("/")
                listing = listings.setdefault(path, _Listing(set(), {}))
                if stat is None:
                    listing.folders.add(base)
                else:
                    listing.files[base] = stat
                stat = None
        # Consoles make an empty object to stand for a folder.
        for folders, files in listings.values():
            for base in folders & files.keys():
                if files[base].size == 0:
                    del files[base]
        return listings
