"""Refuse a file of saved samples, which the stacked layout would take for the fields of other rows."""

import re

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.layouts.hints import FEW, Arrays, common_length

_LIST_ITEM = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_DICT_ITEM = re.compile(r"^.+\.")


def refuse_records(arrays: Arrays) -> None:
    """Saved samples, such as `[{"latent": x, "label": 3}, ...]`, would be cut along each sample's first axis."""
    length = common_length(arrays)
    arrays = {name: array for name, array in arrays.items() if array.shape}
    # Where the lengths differ, the stacked reading says so itself.
    count = _count_records(arrays) if length else 0
    if count:
        raise LatentsError(
            f"{next(iter(arrays.values())).file.label} holds {examples(arrays, 4)}, which look like {count:,} separate "
            f"samples. Along the first axis they would be {length:,} rows of {len(arrays):,} fields: set "
            'layout="stacked" if that is meant. Otherwise save one stacked tensor for each field, or write the samples '
            'with LatentWriter. A lone file with one array for each sample also opens with layout="samples".'
        )


def _count_records(arrays: Arrays) -> int:
    """How many like items of a list or a dict hold all the arrays, or 0. A few bare items are a tuple of fields."""
    is_nested = any("." in name for name in arrays)
    for item_pattern, fewest in ((_LIST_ITEM, 3 if is_nested else FEW), (_DICT_ITEM, FEW)):
        records: dict[str | None, set[tuple[str, str, int]]] = {}
        for name, array in arrays.items():
            item = item_pattern.search(name)
            member = (item_pattern.sub("", name, count=1), array.dtype, len(array.shape))
            records.setdefault(item[0] if item else None, set()).add(member)
        kinds = set(map(frozenset, records.values()))
        if None not in records and len(records) >= fewest and len(kinds) == 1:
            return len(records)
    return 0
