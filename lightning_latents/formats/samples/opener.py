"""Open files in the layout "samples", where a row is a file or the members of an archive that share a key."""

from lightning_latents.errors import LatentsError
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.names import format_of
from lightning_latents.formats.samples.archives import ArchiveTable
from lightning_latents.formats.samples.folders.listing import make_listing
from lightning_latents.formats.samples.folders.table import FolderTable
from lightning_latents.storage.files.base import LocalFolder


def open_archives(files: ChosenFiles) -> ArchiveTable:
    return ArchiveTable(files.format, files.location, files.as_shards(), files.source)


def open_file_per_row(files: ChosenFiles) -> FolderTable:
    location = files.location
    if not isinstance(location.folder, LocalFolder):
        raise LatentsError(
            f"{location.label} has a file per row, which is read from a local folder only, without copy_to_cache: "
            "each row would cost a request. Copy it to a disk, or turn it into shards with `lightning-latents pack`."
        )
    first = files.names[0]
    if format_of(first) != files.format:
        raise LatentsError(
            f"A file per row is known by its extension, and {first!r} lacks .{files.format}. Rename them."
        )
    return FolderTable(location.folder.label, make_listing(files), files.source)
