"""A folder in an object store."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning_latents.config.secrets import refuse_secret_options, refuse_secret_url
from lightning_latents.config.values import plain
from lightning_latents.errors import LatentsError
from lightning_latents.formats.latents.manifest import SHARD_SUFFIX
from lightning_latents.storage.remote.ranges import in_parallel
from lightning_latents.storage.remote.store import Store
from lightning_latents.storage.remote.urls import split_url
from lightning_latents.writing.targets.base import LOCK, Target
from lightning_latents.writing.targets.bucket_lock import BucketLock

_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss")


class BucketTarget(Target):
    """An object appears only when its upload is complete, so files need no other name meanwhile."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        refuse_secret_url(url)
        if not isinstance(storage_options, Mapping | None):
            raise LatentsError(f"storage_options must be a mapping, not a {type(storage_options).__name__}.")
        refuse_secret_options(storage_options or {})
        if url.partition("://")[0].lower() not in _SCHEMES:
            raise LatentsError(
                f"Cannot write to {url}. Give a folder, or a URL that starts with s3://, gs:// or az://."
            )
        root, self._key = split_url(url)
        self._store = Store.of(root, plain(storage_options))
        self.label = self._store.url(self._key)
        self._lock = BucketLock(self._store, self._key_of(LOCK), self.label)

    def sizes(self, folder: str = "") -> dict[str, int]:
        key = self._key_of(folder)
        listed = {name[len(key) :].strip("/"): stat for name, stat in self._store.listing(key, deep=False)}
        # Consoles make an empty object to stand for the folder itself.
        return {name: stat.size if stat else 0 for name, stat in listed.items() if name}

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes | None:
        fetched = self._store.fetch(self._key_of(name), span)
        return fetched.content if fetched else None

    def read_all(self, wanted: Sequence[tuple[str, tuple[int, int] | None]]) -> list[bytes | None]:
        return in_parallel(lambda each: self.read(*each), wanted)

    def put(self, name: str, pieces: Iterable[Any], *, sync: bool = True) -> None:
        self._lock.check()
        self._store.put(self._key_of(name), b"".join(pieces))

    def remove(self, names: Sequence[str]) -> None:
        if names:
            self._lock.check()
            in_parallel(self._store.delete, list(map(self._key_of, names)))

    def shard_name(self, first_row: int, tag: str) -> str:
        """An upload of a dead writer can still arrive. With the tag in its name, it replaces no other rows."""
        return f"{first_row:012d}-{tag}{SHARD_SUFFIX}"

    def lock(self) -> str:
        return self._lock.take()

    def join(self, key: str) -> None:
        self._lock.join(key)

    def release(self, *, finished: bool = False) -> None:
        self._lock.release(remove=finished)

    def _key_of(self, name: str) -> str:
        return f"{self._key}/{name}".strip("/")
