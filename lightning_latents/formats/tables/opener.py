"""Open tables: Parquet and Arrow, and text."""

from lightning_latents.config import Source
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Table
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.tables.text_table import is_text_table, open_text_table, text_format
from lightning_latents.storage.files.location import Location


def open_columnar(files: ChosenFiles) -> Table:
    # It imports pyarrow, and `find_text` is asked about sources of every format.
    from lightning_latents.formats.tables.columnar import ColumnarTable

    return ColumnarTable(files.format, files.location, files.as_shards(), files.wanted())


def find_text(location: Location) -> str | None:
    """Text is a table only where the path names it. In a folder it may be notes, or the labels of other files."""
    if location.names and is_text_table(location):
        return text_format(location.names[0])
    return None


def open_text(location: Location, source: Source) -> Table:
    if not is_text_table(location):
        raise LatentsError(f"{location.label} is not a .csv, .tsv or .jsonl file. Give the files of the table.")
    return open_text_table(location)
