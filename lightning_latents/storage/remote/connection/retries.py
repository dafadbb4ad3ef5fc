"""When a failed request is made again, and what the user is told when it is not.

obstore can retry by itself, but that is turned off, because it
- counts all failures of a download and not those in a row, so a large shard on a poor link never arrives;
- cannot carry a download on without an ETag;
- pauses for a rate limit no longer than for a lost connection, and neither heeds nor shows `Retry-After`;
- holds back Ctrl-C until its last attempt has failed, which with a stalled server takes minutes.
"""

import logging
import random
import threading
from contextvars import ContextVar
from typing import NamedTuple

from lightning_latents.errors import LatentsError, Unavailable
from lightning_latents.storage.remote.connection.clients import is_web
from lightning_latents.storage.remote.connection.failures import Cause, Failure

logger = logging.getLogger("lightning_latents")

# Whoever waits for requests in other threads sets this event when it stops waiting, which ends their pauses.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class _Backoff(NamedTuple):
    """Pauses that double. Each is cut by chance, down to `least_share`, so that ranks do not come back together."""

    first: float
    longest: float
    least_share: float


_BACKOFFS = {
    Cause.NETWORK: _Backoff(0.1, 10, 0.5),  # ten pauses take about 30 s
    Cause.RATE_LIMIT: _Backoff(1, 120, 0.75),  # ten take 6 to 8 minutes, and the Hugging Face hub counts over 5
}
_ANNOUNCED_ATTEMPT = 5  # of a rate limit: from here on the pauses could be taken for a hang
_jitter = random.SystemRandom()  # the global generator is the user's, and ranks seed it alike


class Forbidden(LatentsError):
    """The store answered with a 403, and did not blame the credentials themselves."""


_ERROR_CLASSES: dict[Cause, type[LatentsError]] = {
    Cause.FORBIDDEN: Forbidden,
    Cause.NETWORK: Unavailable,
    Cause.RATE_LIMIT: Unavailable,
    Cause.CREDENTIALS: Unavailable,
}


class Attempts:
    """Counts the failures in a row of the requests for one URL."""

    def __init__(self, url: str, retries: int, action: str = "read") -> None:
        self._action = action
        self._url = url
        self._retries = retries
        self._failures = 0

    def note_progress(self) -> None:
        self._failures = 0

    def pause_or_give_up(self, failure: Failure) -> None:
        """Return when it is time for the next attempt, or raise a `LatentsError`."""
        self._failures += 1
        backoff = _BACKOFFS.get(failure.cause)
        if backoff is None or self._failures > self._retries:
            raise self._error(failure) from None
        if failure.cause is Cause.RATE_LIMIT and self._failures == _ANNOUNCED_ATTEMPT:
            logger.warning(f"Waiting for a rate limit to pass: {self._url} gives {failure.reason}.")
        doublings = min(self._failures - 1, 20)
        seconds = min(backoff.first * 2**doublings, backoff.longest)
        is_abandoned = pause(seconds * _jitter.uniform(backoff.least_share, 1))
        if is_abandoned:
            raise self._error(failure) from None

    def _error(self, failure: Failure) -> LatentsError:
        attempts = f" in {self._failures} attempts" if self._failures > 1 else ""
        way_out = failure.way_out or _way_out(failure.cause, self._url)
        error_class = _ERROR_CLASSES.get(failure.cause, LatentsError)
        return error_class(f"Cannot {self._action} {self._url}{attempts}: {failure.reason}. {way_out}")


def pause(seconds: float) -> bool:
    """Sleep, and say whether that was cut short because the request is abandoned."""
    event = abandoned.get() or threading.Event()
    return event.wait(seconds)


def check_the_address(url: str) -> str:
    """Advice that names only the options that this kind of store has."""
    if is_web(url):
        return "Check the URL."
    option = "base_url" if url.startswith("gs") else "endpoint"
    return f"Check the URL, and the {option} in storage_options."


def _way_out(cause: Cause, url: str) -> str:
    if cause in (Cause.CREDENTIALS, Cause.FORBIDDEN) and is_web(url):
        return "Check the URL. A web server gets no credentials, so download files that are not public."
    ways_out = {
        Cause.NETWORK: f"{check_the_address(url)} For a poor network, raise retries or timeout in storage_options.",
        Cause.RATE_LIMIT: "Raise retries in storage_options: from the eighth on, each waits up to two minutes.",
        Cause.NO_LENGTH: "Files cannot be read in parts without it. Download them, or put them on another server.",
        Cause.SETTINGS: "Correct storage_options, or the store's variables in the environment.",
    }
    if url.startswith("s3"):
        ways_out[Cause.REGION] = "Give the bucket's region in storage_options."
    if cause in (Cause.CREDENTIALS, Cause.FORBIDDEN):
        return (
            "Check the credentials in the environment. A public bucket needs skip_signature: true in storage_options."
        )
    return ways_out.get(cause) or check_the_address(url)
