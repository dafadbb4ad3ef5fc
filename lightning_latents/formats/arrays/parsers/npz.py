"""NumPy's `.npz` files: a zip of `.npy` members."""

from collections.abc import Callable, Mapping
from functools import partial

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import Blob
from lightning_latents.formats.arrays.parsers import npy
from lightning_latents.formats.arrays.parsers.magics import refuse_other_format
from lightning_latents.formats.arrays.parsers.zips import Archive
from lightning_latents.formats.arrays.stored import Comparison, LazyArrays, StoredArray
from lightning_latents.formats.names import is_hidden_member, split_name


def read_arrays(blob: Blob, allow_pickle: bool) -> Mapping[str, StoredArray]:
    archive = Archive(blob)
    members = array_members(archive)

    def describe(name: str) -> StoredArray:
        array = npy.read_array(archive.open(members[name]))
        array.crc = archive.members[members[name]].crc
        return array

    return LazyArrays(members, describe)


def array_checksums(blob: Blob) -> Callable[[str], Comparison]:
    archive = Archive(blob)
    members = array_members(archive)
    return lambda name: (members[name], partial(archive.compare_crc, members[name]))


def array_members(archive: Archive) -> dict[str, str]:
    """The name of each array, with that of its member."""
    members = {}
    others = []
    for member in archive.members:
        stem, extension = split_name(member)
        if extension == "npy" and not is_hidden_member(member):
            members[stem] = member
        else:
            others.append(member)
    if not members:
        refuse_other_format(archive.blob, "npz", "zip")
        problem = f"holds no array, but {examples(archive.members)}" if archive.members else "holds no array"
        raise LatentsError(f"{archive.blob.label} {problem}. Remove it, or choose the other files with a glob.")
    archive.check_unread(others)
    return members
