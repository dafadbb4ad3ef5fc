"""What MDS and LitData share: an `index.json`, and shards that start with a table of their rows' offsets."""

from collections.abc import Sequence

from lightning_latents.formats.indexed.parts import indexed_format, refuse_deep_parts
from lightning_latents.storage.files.location import Location

__all__ = ["indexed_format", "refuse_parent"]


def refuse_parent(location: Location, names: Sequence[str]) -> None:
    refuse_deep_parts(location.folder, names)
