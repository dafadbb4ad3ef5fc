"""A bucket or a web server: requests that are retried, and downloads that carry on where they broke off."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_latents.config.values import number, whole
from lightning_latents.errors import LatentsError
from lightning_latents.storage.remote.connection import hub
from lightning_latents.storage.remote.connection.clients import is_hub, is_web
from lightning_latents.storage.remote.connection.failures import Cause, Failure
from lightning_latents.storage.remote.connection.helpers import send
from lightning_latents.storage.remote.connection.messages import Fetched, Request, Stat
from lightning_latents.storage.remote.connection.retries import Attempts
from lightning_latents.storage.remote.openings import shared_answer

SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "http", "https")

_RETRIES = 10
_STALL_SECONDS = 30


@dataclass(frozen=True)
class Store:
    """A bucket, a host or a repository on the hub, and how to reach it. It is picklable, and holds no credential."""

    root: str  # the scheme, and the bucket or host
    options: str  # as JSON
    retries: int

    @classmethod
    def of(cls, root: str, storage_options: Mapping[str, Any] | None) -> "Store":
        options = dict(storage_options or {})
        retries = whole("retries in storage_options", options.pop("retries", _RETRIES), 0)
        options["timeout"] = number("timeout in storage_options", options.get("timeout", _STALL_SECONDS))
        return cls(root, json.dumps(options, sort_keys=True, default=str), retries)

    @property
    def is_web(self) -> bool:
        return is_web(self.root)

    @property
    def timeout(self) -> float:
        """The seconds of silence after which a request has failed."""
        return float(json.loads(self.options)["timeout"])

    @property
    def is_hub(self) -> bool:
        return is_hub(self.root)

    def commit(self) -> str:
        """On the hub, the commit that the revision in `options` stands for."""
        return str(self._ask(Request(self.root, self.options, "commit", ""))[0])

    def downloaded_path(self, key: str) -> str | None:
        """Where the hub's own tools have left a copy of the object."""
        return hub.downloaded_path(self.root, self.options, key) if self.is_hub else None

    def url(self, key: str) -> str:
        return f"{self.root}/{key}".rstrip("/")

    def stat(self, key: str) -> Stat | None:
        """None if there is no such object."""
        parts = self._ask_once_a_node(Request(self.root, self.options, "head", key))
        return Stat(*parts[0]) if parts else None

    def listing(self, key: str, *, deep: bool) -> list[tuple[str, Stat | None]]:
        """The keys below `key`, each with its `Stat`, or with None for a folder. A deep one may leave folders out."""
        pages = self._ask_once_a_node(Request(self.root, self.options, "walk" if deep else "list", key))
        return [(name, Stat(*stat) if stat else None) for page in pages for name, stat in page]

    def read(self, key: str, stat: Stat, start: int, stop: int) -> Iterator[bytes]:
        """Exactly these bytes of the object as it was when `stat` was taken, in pieces."""
        attempts = Attempts(self.url(key), self.retries)
        while start < stop:
            try:
                for piece in self._read_once(key, stat, start, stop):
                    start += len(piece)
                    attempts.note_progress()
                    yield piece
            except Failure as failure:
                if failure.cause in (Cause.MISSING, Cause.CHANGED):
                    now = self._ask(Request(self.root, self.options, "head", key))
                    raise self._changed(key, stat, now[0] if now else None) from None
                attempts.pause_or_give_up(failure)

    def fetch(self, key: str, span: tuple[int, int] | None = None) -> Fetched | None:
        """An object as it is now, or some of its bytes, in one piece. None if there is no such object."""
        parts = self._ask(Request(self.root, self.options, "fetch", key, span))
        return parts[0] if parts else None

    def put(self, key: str, content: bytes, mode: Any = None) -> None:
        """The object appears whole or not at all. `mode` is "create", or the `Fetched.version` that it must replace."""
        self._ask(Request(self.root, self.options, "put", key, content=content, mode=mode))

    def delete(self, key: str) -> None:
        self._ask(Request(self.root, self.options, "delete", key))

    def _read_once(self, key: str, stat: Stat, start: int, stop: int) -> Iterator[bytes]:
        span = None if (start, stop) == (0, stat.size) else (start, stop)
        parts = send(Request(self.root, self.options, "get", key, span, _tag_to_match(stat)))
        found = next(parts)
        # Not every server heeds If-Match. With the same ETag, another size is the fault of something on the way.
        is_resized = found.size != stat.size
        if _version(found) != _version(stat) or (is_resized and not stat.etag):
            raise self._changed(key, stat, found)
        if is_resized:
            raise Failure(f"the server offers {found.size:,} of its {stat.size:,} bytes", Cause.NETWORK)

        remaining = stop - start
        for piece in filter(None, parts):
            if len(piece) > remaining:
                raise Failure("the server sends more than was asked for", Cause.OTHER)
            remaining -= len(piece)
            yield piece
        if remaining:
            raise Failure(f"the answer ends {remaining:,} bytes early", Cause.NETWORK)

    def _ask_once_a_node(self, request: Request) -> Any:
        return shared_answer(json.dumps(request), lambda: self._ask(request))

    def _ask(self, request: Request) -> list[Any]:
        attempts = Attempts(self.url(request.key), self.retries, "write" if request.writes else "read")
        while True:
            try:
                return list(send(request))
            except Failure as failure:
                if request.verb in ("head", "fetch", "delete") and failure.cause is Cause.MISSING:
                    return []
                attempts.pause_or_give_up(failure)

    def _changed(self, key: str, then: Stat, now: Stat | None) -> LatentsError:
        state = "is gone" if now is None else f"has {_describe(now)}"
        return LatentsError(
            f"{self.url(key)} changed during the run: it had {_describe(then)}, and now {state}. "
            "Restore it and resume from a checkpoint, or start a new run on the new data."
        )


def identity(url: str, stat: Stat) -> str:
    """Names one version of an object."""
    return f"{url}:{stat.size}:{_version(stat)}"


def _tag_to_match(stat: Stat) -> str | None:
    """A weak tag never matches, and Azure lists its tags without the quotes."""
    if not stat.etag or stat.etag.startswith("W/"):
        return None
    return f'"{_version(stat)}"'


def _version(stat: Stat) -> str:
    if not stat.etag:
        return str(stat.modified)
    return stat.etag.removeprefix("W/").strip('"')


def _describe(stat: Stat) -> str:
    kind = "ETag" if stat.etag else "time"
    return f"{stat.size:,} bytes and the {kind} {_version(stat)!r}"
