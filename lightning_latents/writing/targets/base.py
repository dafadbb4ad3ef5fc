"""What a writer needs of the place that it writes to."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_latents.errors import LatentsError
from lightning_latents.formats.latents.manifest import SHARD_SUFFIX

LOCK = ".latents-lock"
PROGRESS = ".latents-progress"


class Target(ABC):
    """A folder in which files appear whole or not at all. Names are relative, and failures are `LatentsError`s."""

    label: str

    @abstractmethod
    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of all that lies directly in a sub-folder, which need not exist. That of a folder means nothing."""

    @abstractmethod
    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes | None:
        """A file, or its bytes from one offset to another. None if there is no such file."""

    def read_all(self, wanted: Sequence[tuple[str, tuple[int, int] | None]]) -> list[bytes | None]:
        return [self.read(name, span) for name, span in wanted]

    @abstractmethod
    def put(self, name: str, pieces: Iterable[Any], *, sync: bool = True) -> None:
        """Without `sync`, a power cut may damage the file."""

    @abstractmethod
    def remove(self, names: Sequence[str]) -> None: ...

    def sync(self) -> None:  # noqa: B027
        """Make durable which files there are."""

    def shard_name(self, first_row: int, tag: str) -> str:
        return f"{first_row:012d}{SHARD_SUFFIX}"

    @abstractmethod
    def lock(self) -> str:
        """Keep other writers out. Returns the key with which the job's other ranks `join`."""

    @abstractmethod
    def join(self, key: str) -> None: ...

    @abstractmethod
    def release(self, *, finished: bool = False) -> None:
        """Give up the lock, if it is held. In a `finished` folder no trace of it stays."""


def busy(label: object) -> LatentsError:
    return LatentsError(f"Another writer is at work in {label}. Wait for it, end it, or choose another folder.")
