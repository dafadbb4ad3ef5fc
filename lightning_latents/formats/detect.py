"""Find the format of a source, and open it. The formats are known only through `registry.py`."""

from dataclasses import replace

from lightning_latents.config import Source
from lightning_latents.errors import LatentsError, suggest, warn
from lightning_latents.formats.base import Table
from lightning_latents.formats.chosen import ChosenFiles, choose_files
from lightning_latents.formats.globs import is_glob
from lightning_latents.formats.registry import FILE_FORMATS, FORMATS, GLOB_OPENER, PATH_FORMATS, REOPENERS, load
from lightning_latents.formats.samples.folders.listing import Walk, walk
from lightning_latents.formats.strays import doubt_files
from lightning_latents.storage.files.links import refuse_broken_folder_links
from lightning_latents.storage.files.location import Location, find_location, with_ranges_listed


def open_table(source: Source) -> Table:
    """The source's rows as they are stored, with a warning if the layout or the choice of files is in doubt."""
    table = _open_quietly(with_ranges_listed(source))
    for doubt in filter(None, (table.layout_doubt, table.files_doubt)):
        warn(doubt)
    return table


def open_joined_table(source: Source, main: Table, key: str | None) -> Table:
    """The other side of a join, which has no `layout` to set. It must match the rows of `main`, which settles that."""
    source = with_ranges_listed(source)
    if _open_large_glob(source) is None:  # else the finders need not list it again
        location = find_location(source)
        entry = PATH_FORMATS.get(_ask_finders(location) or "")
        if entry and entry.keyed_opener:
            keyed: Table = load(entry.keyed_opener)(location, key)
            return keyed
    twin = replace(source, layout="stacked" if main.keys() is None else "samples")
    try:
        table = _open_quietly(source)
    except LatentsError as error:
        settled = _open_or_none(twin)
        if settled is None:
            raise _for_join(error) from None
        table = settled
    if key is None and table.layout_doubt and table.layout != twin.layout:
        table = _open_or_none(twin) or table
    if table.files_doubt:
        warn(table.files_doubt)
    return table


def _open_or_none(source: Source) -> Table | None:
    try:
        return _open_quietly(source)
    except LatentsError:
        return None


def _for_join(error: LatentsError) -> LatentsError:
    if "layout=" not in str(error) and "format=" not in str(error):
        return error
    return LatentsError(
        f"{error} A Join has neither layout nor format: give it a glob, or files with the usual extension, in the "
        "layout of its source."
    )


def _open_quietly(source: Source) -> Table:
    if source.format is not None and source.format not in FORMATS:
        raise LatentsError(f"Unknown format {source.format!r}. {suggest(source.format, FORMATS)}")
    table = _open_large_glob(source)
    if table is not None:
        return table
    location = find_location(source)
    return _open_remembered(location, source) or _open_anew(location, source)


def _open_large_glob(source: Source) -> Table | None:
    def choose() -> ChosenFiles | None:
        location = find_location(source)
        format = source.format or _ask_finders(location)
        return None if format in PATH_FORMATS else _choose(location, source, format)

    is_pattern = not isinstance(source.path, tuple) and is_glob(str(source.path))
    table: Table | None = load(GLOB_OPENER)(source, choose, _open_files) if is_pattern else None
    return table


def _open_remembered(location: Location, source: Source) -> Table | None:
    tables = (load(reopener)(location, source) for reopener in REOPENERS)
    return next(filter(None, tables), None)


def _open_anew(location: Location, source: Source) -> Table:
    format = source.format or _ask_finders(location)
    if format in PATH_FORMATS:
        table: Table = load(PATH_FORMATS[format].opener)(location, source)
        return table
    return _open_files(_choose(location, source, format))


def _choose(location: Location, source: Source, format: str | None) -> ChosenFiles:
    found = walk(location) if location.names is None else Walk(list(location.names))
    if not location.folder.is_remote:
        refuse_broken_folder_links(location.folder.label, found.names)
    if format is None and location.names is None:
        for guard in dict.fromkeys(entry.guard for entry in PATH_FORMATS.values() if entry.guard):
            load(guard)(location, found.names)
    return choose_files(location, found, source)


def _ask_finders(location: Location) -> str | None:
    finders = dict.fromkeys(entry.finder for entry in PATH_FORMATS.values())
    answers = (load(finder)(location) for finder in finders)
    return next(filter(None, answers), None)


def _open_files(files: ChosenFiles) -> Table:
    entry = FILE_FORMATS[files.format]
    layout = files.source.layout
    if layout is not None and layout not in entry.layouts:
        raise LatentsError(
            f"{files.location.label} has the format {files.format!r}, which has no layout {layout!r}. Remove layout."
        )
    table: Table = load(entry.opener)(files)
    if not files.are_listed:
        table.files_doubt = doubt_files(files, table)
    table.remember(files)
    return table
