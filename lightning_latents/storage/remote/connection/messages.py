"""What is asked of a store, and what it answers, whichever library makes the request."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

PIECE_BYTES = 2**20


class Stat(NamedTuple):
    """What tells one version of an object from another."""

    size: int
    etag: str | None
    modified: int  # in whole seconds, since headers carry no more


class Fetched(NamedTuple):
    """The bytes of an object, and its version as a conditional write takes it."""

    content: bytes
    version: dict[str, str]


class Request(NamedTuple):
    """One request. Its answer comes in parts, which depend on the verb.

    - "head": a `Stat`.
    - "get": a `Stat`, and then pieces of bytes.
    - "list" (one level) and "walk" (all levels): pages of keys, each with its `Stat`, or with None for a folder.
    - "fetch": a `Fetched`.
    - "put" and "delete": none.
    - "commit": the commit that a revision on the Hugging Face hub stands for.
    """

    root: str  # the scheme, and the bucket, host or repository
    options: str  # as JSON
    verb: Literal["head", "get", "list", "walk", "fetch", "put", "delete", "commit"]
    key: str
    span: tuple[int, int] | None = None
    etag: str | None = None
    content: bytes | None = None
    mode: Any = None  # obstore's condition for a put: "create", or the version to replace

    @property
    def writes(self) -> bool:
        return self.verb in ("put", "delete")


def cut(pieces: Iterator[bytes], start: int, stop: int) -> Iterator[bytes]:
    """A range of a file, from a server that can only send all of it."""
    offset = 0
    for piece in pieces:
        yield bytes(piece[max(start - offset, 0) : stop - offset])
        offset += len(piece)
        if offset >= stop:
            return
