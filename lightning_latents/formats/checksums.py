"""Checksums of whole shards, as our manifest and an MDS index record them."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Checksum, Table
from lightning_latents.storage.cache.cache import DerivedFile
from lightning_latents.storage.files.base import File

Digest = tuple[str, str]  # the name of a `hashlib` algorithm, and the digest in hexadecimal

_BYTES_AT_ONCE = 2**24


def shard_checksums(table: Table, rows: Ints, digests: Mapping[int, Digest]) -> Iterator[Checksum]:
    """The checksums of the shards that hold these rows, for a table with one file for each shard."""
    shards, _ = table.split(rows)
    for shard in np.unique(shards).tolist():
        if shard in digests:
            file = table.files.files[shard]
            yield Checksum(file.label, table.shard_range(shard), partial(_compare, file, *digests[shard]))


def _compare(file: File, algorithm: str, expected: str) -> None:
    # The digest of a compressed shard is that of its compressed bytes.
    stored = file.origin if isinstance(file, DerivedFile) else file
    digest = hashlib.new(algorithm)
    for offset in range(0, stored.size, _BYTES_AT_ONCE):
        digest.update(stored.read(offset, _BYTES_AT_ONCE))
    found = digest.hexdigest()
    if found != expected.lower():
        raise LatentsError(
            f"{stored.label} has the {algorithm} checksum {found}, but its index says {expected!r}. "
            "Restore it, or write it again."
        )
