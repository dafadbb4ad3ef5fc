"""Open files of arrays in the stacked layout."""

from collections.abc import Sequence

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.readers import array_format
from lightning_latents.formats.arrays.stacking.mappable import read_arrays
from lightning_latents.formats.arrays.stacking.series import arrange
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.storage.files.location import Location


def read_shards(
    format: str, location: Location, names: Sequence[str], allow_pickle: bool
) -> list[dict[str, StoredArray]]:
    if array_format(format).has_one_header:
        location.folder.read_heads(names)
    found = {
        name: dict(read_arrays(format, location.folder.file(name), location.cache, allow_pickle)) for name in names
    }
    empty = [name for name, arrays in found.items() if not arrays]
    if empty:
        raise LatentsError(
            f"{empty[0]!r} in {location.folder.label} holds no array. Remove it, or choose the others with a glob."
        )
    if set().union(*found.values()) == {""}:
        return [{field: found[name][""] for field, name in files.items()} for files in arrange(location, names)]
    return list(found.values())
