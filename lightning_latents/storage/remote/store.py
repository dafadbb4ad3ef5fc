"""An object store: bounded retries, downloads that carry on where they broke off, and errors that name the URL."""

import json
import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_latents.config.values import number, whole
from lightning_latents.errors import LatentsError
from lightning_latents.storage.remote.transport import Failure, Request, Stat, send

SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "http", "https")

_RETRIES = 10
_STALL_SECONDS = 30
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_jitter = random.SystemRandom()  # the global generator is the user's, and ranks seed it alike


@dataclass(frozen=True)
class Store:
    root: str  # scheme and bucket or host
    options: str
    retries: int

    @classmethod
    def of(cls, root: str, storage_options: Mapping[str, Any] | None) -> "Store":
        options = dict(storage_options or {})
        retries = whole("retries in storage_options", options.pop("retries", _RETRIES), 0)
        options["timeout"] = number("timeout in storage_options", options.get("timeout", _STALL_SECONDS))
        return cls(root, json.dumps(options, sort_keys=True, default=str), retries)

    @property
    def can_list(self) -> bool:
        return not self.root.startswith("http")

    def url(self, key: str) -> str:
        return f"{self.root}/{key}".rstrip("/")

    def stat(self, key: str) -> Stat | None:
        answers = self._ask("head", key)
        return answers[0] if answers else None

    def listing(self, key: str, *, deep: bool) -> list[tuple[str, Stat | None]]:
        return [item for page in self._ask("walk" if deep else "list", key) for item in page]

    def read(self, key: str, stat: Stat, start: int, stop: int) -> Iterator[bytes]:
        """Exactly these bytes of the object as it was when `stat` was taken, in pieces."""
        # A weak tag never matches, and Azure lists its tags without the quotes.
        etag = None if not stat.etag or stat.etag.startswith("W/") else f'"{_bare(stat.etag)}"'
        failures = 0
        while start < stop:
            span = None if (start, stop) == (0, stat.size) else (start, stop)
            try:
                answers = send(Request(self.root, self.options, "get", key, span, etag))
                found = next(answers)
                if _version(found) != _version(stat) or (found.size != stat.size and not stat.etag):
                    raise self._changed(key, stat, found)
                if found.size != stat.size:
                    raise Failure(f"the server offers {found.size:,} of its {stat.size:,} bytes", None, True)
                for piece in answers:
                    if len(piece) > stop - start:
                        raise Failure("the server sends more than was asked for")
                    start, failures = start + len(piece), 0 if piece else failures
                    yield piece
                if start < stop:
                    raise Failure(f"the answer ends {stop - start:,} bytes early", None, True)
            except Failure as failure:
                if failure.status in (404, 412, 416):
                    raise self._changed(key, stat, self.stat(key)) from None
                failures += 1
                self._pause_or_give_up(key, failure, failures)

    def _ask(self, verb: str, key: str) -> list[Any]:
        failures = 0
        while True:
            try:
                return list(send(Request(self.root, self.options, verb, key)))
            except Failure as failure:
                if verb == "head" and failure.status == 404:
                    return []
                failures += 1
                self._pause_or_give_up(key, failure, failures)

    def _pause_or_give_up(self, key: str, failure: Failure, failures: int) -> None:
        if failure.is_transient and failures <= self.retries:
            time.sleep(min(_FIRST_PAUSE * 2 ** min(failures - 1, 20), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1))
            return
        if failure.status in (401, 403):
            way_out = "Check the credentials in the environment. A public bucket needs skip_signature: true."
        elif failure.is_transient:
            way_out = "Check the network, the endpoint and the credentials, or raise retries in storage_options."
        else:
            way_out = "Check the URL, and the endpoint and region in storage_options."
        attempts = f" in {failures} attempts" if failures > 1 else ""
        raise LatentsError(f"Cannot read {self.url(key)}{attempts}: {failure.reason}. {way_out}") from None

    def _changed(self, key: str, then: Stat, now: Stat | None) -> LatentsError:
        return LatentsError(
            f"{self.url(key)} changed during the run: it had {_describe(then)} when the source was opened, and now "
            f"{'is gone' if now is None else 'has ' + _describe(now)}. Restore it, or start again on the new data."
        )


def identity(url: str, stat: Stat) -> str:
    return f"{url}:{stat.size}:{_version(stat)}"


def _version(stat: Stat) -> str:
    return _bare(stat.etag) if stat.etag else str(stat.modified)


def _bare(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def _describe(stat: Stat) -> str:
    return f"{stat.size:,} bytes and the {'ETag' if stat.etag else 'time'} {_version(stat)!r}"
