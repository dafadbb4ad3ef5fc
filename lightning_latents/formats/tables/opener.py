"""Open tables: Parquet and Arrow, and text."""

from lightning_latents.config import Source
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Table
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.names import format_of
from lightning_latents.formats.tables.text.text_table import TextTable, text_format
from lightning_latents.storage.files.location import Location


def is_columnar(name: str) -> bool:
    return format_of(name) in ("parquet", "arrow")


def open_columnar(files: ChosenFiles) -> Table:
    # It imports pyarrow, and `find_text` is asked about sources of every format.
    from lightning_latents.formats.tables.arrow.columnar import ColumnarTable

    return ColumnarTable(files.format, files.location, files.as_shards(), files.wanted())


def find_text(location: Location) -> str | None:
    """Text is a table only where the path names it. In a folder it may be notes, or the labels of other files."""
    if location.names and all(map(text_format, location.names)):
        return text_format(location.names[0])
    return None


def open_text(location: Location, source: Source) -> Table:
    return open_keyed_text(location, None)


def open_keyed_text(location: Location, key: str | None) -> Table:
    """The column `key` stays text even where it looks like numbers, so that `1.10` does not become `1.1`."""
    if not location.names or not find_text(location):
        raise LatentsError(f"{location.label} is not a .csv, .tsv or .jsonl file. Give the files of the table.")
    origins = [location.folder.file(name) for name in location.names]
    return TextTable(location.label, origins, location.cache, key)
