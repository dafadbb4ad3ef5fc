"""What the live loaders of this process want in each cache. Training and validation may fit alone but not together."""

import weakref
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_latents.arrays import Ints


@dataclass(frozen=True)
class Claim:
    """One loader's use of one table."""

    cache: Path
    ends: tuple[str, str]  # the identities of its first and last file
    sizes: Ints  # of each shard, or 0 if the loader reads none of its rows

    def register(self) -> None:
        """It counts for as long as it lives."""
        _claims[id(self)] = self


_claims: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()


def claimed_bytes(caches: Collection[Path]) -> int:
    """A shard that several loaders read, such as the splits of one source, counts once."""
    tables: dict[tuple[object, ...], Ints] = {}
    for reference in _claims.valuerefs():
        if (claim := reference()) and claim.cache in caches:
            table = claim.cache, claim.ends, len(claim.sizes)
            tables[table] = np.maximum(tables.get(table, 0), claim.sizes)
    return sum(int(sizes.sum()) for sizes in tables.values())
