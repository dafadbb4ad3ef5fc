"""Open files of tokens, or flat arrays in other formats, as a table of blocks."""

from dataclasses import replace

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.stacking.open import read_shards
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.indexed import indexed_format
from lightning_latents.formats.tokens.blocks import FIELD, TokenTable
from lightning_latents.formats.tokens.padding import warn_of_filler
from lightning_latents.formats.tokens.streams import find_token_arrays, read_token_files


def open_tokens(files: ChosenFiles) -> TokenTable:
    format = files.format
    location = files.location
    source = files.source
    if source.format is None and indexed_format(replace(location, names=(files.names[0],))):
        raise LatentsError(
            f"{location.label} holds LitData chunks, such as {files.names[0]!r}. Give the folder of their index."
        )
    names = files.as_shards()
    declared = [field.dtype for name, field in files.declared() if name == FIELD and field.dtype]
    if format == "tokens":
        streams = read_token_files(location, names, declared)
    else:
        streams = find_token_arrays(read_shards(format, location, names, source.allow_pickle), declared)
    if source.block_size is None:
        raise LatentsError(
            f"{location.label} is read as a stream of tokens, which has no rows of its own. Set block_size: for "
            "next-token training, the context length plus 1."
        )
    table = TokenTable(format, location.label, streams, source.block_size)
    if not table.rows:
        raise LatentsError(f"No file of {location.label} has block_size={source.block_size:,} tokens. Lower it.")
    if format == "tokens" and source.rows is None and source.exclude is None:
        warn_of_filler(streams, source.block_size)
    return table
