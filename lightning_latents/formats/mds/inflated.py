"""The inflated form of a compressed shard."""

from contextlib import suppress
from functools import partial
from typing import BinaryIO

from lightning_latents.formats.indexed.compression import inflate_file
from lightning_latents.formats.indexed.index import MissingShard
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.files.base import File


class InflatedShard(DerivedFile):
    """It is made from the compressed file or, if that turns out to be missing, from the `copy` that lies inflated.

    Only a folder that cannot be listed gives a `copy`, which may not exist. In others, opening has looked for it.
    """

    def __init__(
        self, packed: File, copy: File | None, cache: Cache, codec: str, size: int, place: tuple[int, int]
    ) -> None:
        convert = partial(_inflate_or_copy, copy=copy, codec=codec, size=size)
        super().__init__(packed, cache, f"{codec}:{size}", convert, size, place)
        self._copy = copy

    @property
    def identity(self) -> str:  # type: ignore[override]
        try:
            return super().identity
        except MissingShard:
            if self._copy is not None:
                with suppress(MissingShard):
                    return f"{self._copy.identity}:copy"
            raise


def _inflate_or_copy(packed: File, stream: BinaryIO, *, copy: File | None, codec: str, size: int) -> None:
    try:
        inflate_file(packed, stream, codec=codec, size=size)
    except MissingShard:
        if copy is not None:
            with suppress(MissingShard):
                stream.write(copy.read(0, size))
                return
        raise
