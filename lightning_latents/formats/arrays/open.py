"""Open files of arrays in the stacked layout."""

from collections.abc import Sequence
from functools import partial
from typing import BinaryIO

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays import npy, safetensors, zips
from lightning_latents.formats.arrays.blobs import Buffered
from lightning_latents.formats.arrays.series import arrange
from lightning_latents.formats.arrays.stacked import StoredArray
from lightning_latents.formats.samples.values import npz_members
from lightning_latents.storage.cache.cache import Cache, DerivedFile
from lightning_latents.storage.files.base import File, LocalFile
from lightning_latents.storage.files.location import Location


def read_shards(
    format: str, location: Location, names: Sequence[str], allow_pickle: bool
) -> list[dict[str, StoredArray]]:
    if format in ("npy", "safetensors"):
        location.folder.read_heads(names)
    found = {name: read_arrays(format, location.folder.file(name), location.cache, allow_pickle) for name in names}
    if empty := [name for name, arrays in found.items() if not arrays]:
        raise LatentsError(
            f"{empty[0]!r} in {location.folder.label} holds no array. Remove it, or choose the others with a glob."
        )
    if all(arrays.keys() == {""} for arrays in found.values()):
        return [{field: found[name][""] for field, name in files.items()} for files in arrange(location, names)]
    return list(found.values())


def read_arrays(format: str, file: File, cache: Cache, allow_pickle: bool) -> dict[str, StoredArray]:
    """An array that its file does not name has the name ""."""
    if format == "npy":
        return {"": npy.read_array(file, cache, allow_pickle)}
    if format == "safetensors":
        return safetensors.read_arrays(file)
    if format == "pt":
        from lightning_latents.formats.arrays import torch_files

        if not isinstance(file, LocalFile):
            raise LatentsError(
                f"{file.label} is from torch.save, which is read from a local folder only, without copy_to_cache. "
                "Copy it to a disk, or save safetensors."
            )
        return torch_files.read_arrays(file, cache, allow_pickle)
    blob = Buffered(file)
    return {name: npz_array(file, blob, member, cache, allow_pickle) for name, member in npz_members(blob).items()}


def npz_array(file: File, blob: Buffered, member: zips.Member, cache: Cache, allow_pickle: bool) -> StoredArray:
    header = npy.read_header(zips.open_member(blob, member))
    if not member.is_deflated:
        return npy.stored_array(file, zips.packed_part(blob, member).start, member.size, header, cache, allow_pickle)
    inflated = DerivedFile(file, cache, f"inflate-{member.header}", partial(_inflate, member), member.size)
    return npy.stored_array(inflated, 0, member.size, header, cache, allow_pickle)


def _inflate(member: zips.Member, file: File, stream: BinaryIO) -> None:
    for piece in zips.inflate(zips.packed_part(file, member), member):
        stream.write(piece)
