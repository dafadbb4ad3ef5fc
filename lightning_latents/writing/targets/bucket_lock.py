"""Keep a second writer out of a folder in an object store, which cannot see that a process has died.

The lock is an object that its owner rewrites every few seconds, and that changes hands only by conditional writes. A
newcomer watches it, and takes it if it stays the same for as long as it asks for. So no two clocks are compared.
"""

import json
import logging
import threading
import time
import uuid
from contextlib import suppress

from lightning_latents.errors import LatentsError
from lightning_latents.formats.latents.manifest import PARSE_ERRORS
from lightning_latents.storage.remote.connection.messages import Fetched
from lightning_latents.storage.remote.store import Store
from lightning_latents.writing.targets.base import busy

logger = logging.getLogger("lightning_latents")

_BEATS_IN_A_SILENCE = 10


class BucketLock:
    """One process's hold on a folder. The first process of a job takes it, and its other ranks `join`."""

    def __init__(self, store: Store, key: str, label: str) -> None:
        self._store = store
        self._key = key
        self._label = label
        self._owner: str | None = None
        self._heartbeat: tuple[threading.Thread, threading.Event] | None = None

    def take(self) -> str:
        """Returns the owner's name, which is new."""
        found = self._store.fetch(self._key)
        _, seconds = self._parse(found)
        if seconds:
            logger.info(f"{self._label} is locked. Waiting up to {seconds:g} s to see if its writer still runs.")
            for _ in range(_BEATS_IN_A_SILENCE):
                time.sleep(seconds / _BEATS_IN_A_SILENCE)
                if self._store.fetch(self._key) != found:
                    raise busy(self._label)
        self._owner = uuid.uuid4().hex
        self._replace(found, self._store.timeout)
        if not self._is_ours(self._store.fetch(self._key)):
            raise busy(self._label)
        stop = threading.Event()
        thread = threading.Thread(target=self._beat, args=(stop,), name="lightning-latents-lock", daemon=True)
        thread.start()
        self._heartbeat = (thread, stop)
        return self._owner

    def join(self, owner: str) -> None:
        self._owner = owner

    def check(self) -> None:
        if not self._is_ours(self._store.fetch(self._key)):
            raise LatentsError(
                f"Another writer has taken over {self._label}, since this one had stopped or was silent for "
                f"{self._store.timeout:g} s. Let that one finish."
            )

    def release(self, *, remove: bool) -> None:
        """Unless it is removed, the lock keeps its owner's name, so that the other ranks can store their last rows."""
        if self._heartbeat is None:
            return
        thread, stop = self._heartbeat
        self._heartbeat = None
        stop.set()
        thread.join()
        with suppress(LatentsError):  # the next writer then has to wait
            found = self._store.fetch(self._key)
            if self._is_ours(found) and remove:
                self._store.delete(self._key)
            elif self._is_ours(found):
                self._replace(found, 0)

    def _beat(self, stop: threading.Event) -> None:
        while not stop.wait(self._store.timeout / _BEATS_IN_A_SILENCE):
            with suppress(LatentsError):  # the uploads report a store that stays away
                found = self._store.fetch(self._key)
                if not self._is_ours(found):
                    return
                self._replace(found, self._store.timeout)

    def _replace(self, found: Fetched | None, seconds: float) -> None:
        """Write the lock if it still is what was `found`. If not, someone else has written it, or an earlier try."""
        content = json.dumps({"owner": self._owner, "seconds": seconds, "beat": uuid.uuid4().hex})
        try:
            self._store.put(self._key, content.encode(), found.version if found else "create")
        except LatentsError:
            if self._store.fetch(self._key) == found:
                raise

    def _is_ours(self, found: Fetched | None) -> bool:
        return found is not None and self._parse(found)[0] == self._owner

    def _parse(self, found: Fetched | None) -> tuple[str, float]:
        """The owner, and the seconds of silence after which it counts as dead."""
        if found is None:
            return "", 0
        try:
            lock = json.loads(found.content)
            return lock["owner"], float(lock["seconds"])
        except PARSE_ERRORS:  # the empty lock of a folder that was uploaded
            return "", 0
