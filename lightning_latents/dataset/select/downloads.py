"""Say so before a filter, a bucket or a key column makes a node download a whole remote source."""

from collections.abc import Iterable, Sequence

import numpy as np

from lightning_latents.config import Source
from lightning_latents.dataset.views import is_joined, main_table
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.formats.base import Table, origin_of
from lightning_latents.order.selection import Selection
from lightning_latents.storage.files.fileset import FileSet


def stored_bytes(file_sets: Iterable[FileSet]) -> int:
    """The size of the user's own files. Asking a derived file for its size could inflate it."""
    origins = (origin_of(file) for files in file_sets for file in files.files)
    return sum({file.label: file.rough_size for file in origins}.values())


def announce_scan(
    setting: str, source: Source, table: Table, names: Sequence[str], selection: Selection, *, is_avoidable: bool = True
) -> None:
    """A warning if the shards can stay in the cache for training. If they would be fetched twice, an error.

    A scan is not avoidable if it needs the bulk of the data itself. That one gets only the warning.
    """
    remote = [files for files in main_table(table).file_sets() if _is_fetched(files)]
    in_shards = [name for name in names if not is_joined(table, name)]
    if not remote or not in_shards:
        return
    selected_in_each = np.diff(selection.count_below(table.shard_ends), prepend=0)
    count = int(np.count_nonzero(selected_in_each))
    if count < 2:
        return
    total = int(np.count_nonzero(table.shard_rows))
    size = stored_bytes(remote) * count // total
    which = f"every shard ({total:,})" if count == total else f"{count:,} of the {total:,} shards"
    problem = (
        f"{setting} reads {examples(in_shards)}, so each node has to download {which} of {table.label}, about "
        f"{size:,} bytes, before the first batch."
    )
    if not is_avoidable:
        warn(f"{problem} What it finds stays in cache_dir, so keep that folder between runs.")
        return
    way_out = (
        "Keep such columns in a small joined table, Join(table, fields={new_name: column}), and use the new name here. "
        "`lightning-latents pack PATH TABLE --fields COLUMN` writes such a table."
    )
    if source.cache_limit is not None and size > int(source.cache_limit):
        raise LatentsError(f"{problem} That is over cache_limit, {source.cache_limit:,} bytes. {way_out}")
    warn(f"{problem} {way_out}")


def _is_fetched(files: FileSet) -> bool:
    """From an object store, or from a slow mounted folder with `copy_to_cache`."""
    return files.is_remote or (len(files.files) > 0 and origin_of(files.files[0]).is_cached)
