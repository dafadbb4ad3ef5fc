"""Notice a dataset in our own format, so that its shards never open as plain safetensors."""

import posixpath
from collections.abc import Sequence

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.latents.manifest import MANIFEST, UNFINISHED, is_own_file
from lightning_latents.formats.latents.table import ManifestTable
from lightning_latents.formats.names import format_of
from lightning_latents.formats.registry import FILE_FORMATS
from lightning_latents.storage.files.base import Folder
from lightning_latents.storage.files.location import Location, natural_key


def find(location: Location) -> str | None:
    """Also where the manifest is yet to come or was lost."""
    folder = location.folder
    if location.names is not None:
        is_ours = any(map(is_own_file, location.names))
    else:
        is_ours = bool(folder.find(MANIFEST) or datasets_in(folder) or any(map(is_own_file, folder.children()[1])))
    return ManifestTable.format if is_ours else None


def datasets_in(folder: Folder) -> list[str]:
    """The sub-folders in natural order, if each is a dataset or empty, and no other data lies beside them."""
    folders, files = folder.children()
    datasets = []
    for name in folders:
        if folder.find(f"{name}/{MANIFEST}") or folder.find(f"{name}/{UNFINISHED}"):
            datasets.append(name)
        elif any(folder.children(name)):  # it is empty until a writer has the lock
            return []
    if not datasets or any(is_own_file(name) or format_of(name) in FILE_FORMATS for name in files):
        return []
    return sorted(datasets, key=natural_key)


def refuse_parent(location: Location, names: Sequence[str]) -> None:
    folders = sorted({posixpath.dirname(name) for name in names if is_own_file(name)})
    if folders:
        raise LatentsError(
            f"The files in {location.label} belong to separate datasets ({examples(folders)}). "
            "Give each folder as a source of its own, or put the datasets in a folder that holds no other data."
        )
