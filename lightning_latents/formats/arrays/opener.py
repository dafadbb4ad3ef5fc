"""Open files of arrays in the layout that the source gives, or else in the one that `layout.py` chooses."""

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.layouts.layout import choose_layout
from lightning_latents.formats.arrays.layouts.readings import HOW_NAMES_COMBINE, Readings
from lightning_latents.formats.arrays.layouts.records import refuse_records
from lightning_latents.formats.arrays.readers import array_format
from lightning_latents.formats.arrays.stacking.axes import doubt_ranks, refuse_lost_axis
from lightning_latents.formats.arrays.stacking.open import read_shards
from lightning_latents.formats.arrays.stacking.shards import first_array
from lightning_latents.formats.arrays.stacking.stacked import StackedTable
from lightning_latents.formats.base import FileLayout, Table
from lightning_latents.formats.chosen import ChosenFiles, holds_streams
from lightning_latents.formats.globs import with_globs
from lightning_latents.formats.registry import FILE_FORMATS, load
from lightning_latents.formats.samples.index import LABEL
from lightning_latents.formats.samples.opener import open_archives, open_file_per_row
from lightning_latents.formats.tokens.open import open_tokens


def open_arrays(files: ChosenFiles) -> Table:
    layout, doubt = _find_layout(files)
    if layout == "stacked":
        return _open_stacked(files)
    if len(files.names) == 1 and not array_format(files.format).has_one_array:
        return _open_members(files)
    table = open_file_per_row(files)
    # A label for each file proves that files are rows.
    if LABEL not in table.listing.columns:
        table.layout_doubt = doubt
    return table


def are_rows(files: ChosenFiles) -> bool:
    """Whether these are several files of arrays, with a row in each."""
    is_ours = load(FILE_FORMATS[files.format].opener) is open_arrays
    return is_ours and len(files.names) > 1 and _find_layout(files)[0] == "samples"


def open_zips(files: ChosenFiles) -> Table:
    """A zip holds the files of rows, unless it is a `.npz` under another name."""
    are_archives = files.source.layout is None and len(files.names) > 1
    if are_archives or _find_layout(files)[0] == "samples":
        return _open_members(files)
    return _open_stacked(files)


def _find_layout(files: ChosenFiles) -> tuple[FileLayout, str | None]:
    if files.source.layout is not None:
        return files.source.layout, None
    if holds_streams(files.source):
        return "stacked", None
    return choose_layout(files)


def _open_members(files: ChosenFiles) -> Table:
    table = open_archives(files)
    table.layout = "samples"
    return table


def _open_stacked(files: ChosenFiles) -> Table:
    if holds_streams(files.source):
        return open_tokens(files)
    try:
        return _open_shards(files)
    except LatentsError as error:
        # Series of bare arrays that do not fit together may be neither fields nor a row each.
        if 'layout="samples"' in str(error) and len(set(files.patterns)) > 1:
            raise LatentsError(f"{error} {HOW_NAMES_COMBINE}") from None
        raise


def _open_shards(files: ChosenFiles) -> Table:
    is_guess = files.source.layout is None
    wanted = files.wanted()
    shards = read_shards(files.format, files.location, files.as_shards(), files.source.allow_pickle)
    if is_guess:
        refuse_records(shards[0])
    shards = with_globs(shards, wanted, [first_array(shard).file.label for shard in shards])
    refuse_lost_axis(shards, wanted)
    table = StackedTable(files.format, files.location.label, shards, wanted)
    table.layout = "stacked"
    if is_guess:
        table.layout_doubt = doubt_ranks(shards, wanted) or Readings(files, shards, len(shards)).doubt("stacked")
    return table
