"""Notice a dataset in our own format, so that its shards never open as plain safetensors."""

import posixpath
from collections.abc import Sequence

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.latents.table import ManifestTable, has_manifest, is_own_file
from lightning_latents.storage.files.location import Location


def find(location: Location) -> str | None:
    return ManifestTable.format if has_manifest(location) else None


def refuse_parent(location: Location, names: Sequence[str]) -> None:
    folders = sorted({posixpath.dirname(name) for name in names if is_own_file(name)})
    if folders:
        raise LatentsError(
            f"The files in {location.label} belong to separate datasets ({examples(folders)}). "
            "Give each folder as a source of its own."
        )
