"""Decide which arrays of stacked files are fields, and check that the shards agree."""

from collections.abc import Collection, Mapping, Sequence

from lightning_latents.errors import LatentsError, examples, suggest
from lightning_latents.formats.arrays.blobs import MOST_FIELDS, check_end
from lightning_latents.formats.arrays.stored import ENCODED, StoredArray

Shard = Mapping[str, StoredArray]

_MOST_ROWS = 2**44  # no file size vouches for rows of no bytes
_OR_SAMPLES = 'set layout="samples" if each file, or each array of a lone file, is one row'


def settle_shards(shards: Sequence[Shard], wanted: Collection[str]) -> Sequence[Shard]:
    """The shards that have rows, with the arrays that are fields.

    Arrays that do not fit the others are an error, unless `wanted` names the fields to read and leaves them out.
    """
    fields = _choose_fields(shards, wanted)
    if not all(map(fields.issuperset, shards)):
        shards = [{name: array for name, array in shard.items() if name in fields} or shard for shard in shards]
    # The dtypes and shapes of an empty shard are often arbitrary.
    shards = [shard for shard in shards if not _is_empty(shard)] or shards[:1]
    for shard in shards:
        _check_names(shard, shards[0])
        for name in shard:
            _check_array(name, shard, shards[0])
    return shards


def first_array(shard: Shard) -> StoredArray:
    return next(iter(shard.values()))


def _is_empty(shard: Shard) -> bool:
    return {array.shape[:1] for array in shard.values()} <= {(0,)}


def _choose_fields(shards: Sequence[Shard], wanted: Collection[str]) -> set[str]:
    """The wanted arrays, and all that are as long as the first of them.

    If none is wanted, all but single values, such as a scale.
    """
    first = shards[0]
    leader = next((name for name in wanted if name in first), None)
    lengths = {array.shape[0] for array in first.values() if array.shape}
    if wanted and leader is None and len(lengths) > 1:
        name = next(iter(wanted))
        raise LatentsError(f"{first_array(first).file.label} has no {name!r}. {suggest(name, first)}")

    def fits(name: str, shard: Shard) -> bool:
        if leader is None:
            return name not in shard or bool(shard[name].shape)
        return name in shard and leader in shard and shard[name].shape[:1] == shard[leader].shape[:1]

    names = {name for shard in shards for name in shard}
    return {name for name in names if name in wanted or all(fits(name, shard) for shard in shards)}


def _check_names(shard: Shard, first: Shard) -> None:
    label = first_array(shard).file.label
    if shard.keys() != first.keys():
        raise LatentsError(
            f"{label} has the fields {examples(shard)}, but {first_array(first).file.label} has {examples(first)}. "
            "Shards must agree: choose the files with a glob, or common ones with fields=."
        )
    if len(shard) > MOST_FIELDS:
        raise LatentsError(
            f"{label} has {len(shard):,} arrays, and the limit on fields is {MOST_FIELDS:,}. "
            'If each is a row, give this file alone as the path, and set layout="samples".'
        )


def _check_array(name: str, shard: Shard, first: Shard) -> None:
    array = shard[name]
    leader = first_array(shard)
    subject = f"{name!r} in {array.file.label}"
    if not array.shape and array.dtype == "pickle":
        raise LatentsError(
            f"{subject} is one pickled object, as np.save makes of a dict, so it has no rows. Save its arrays with "
            "np.savez, or leave it out with fields=. If each file is one row, "
            'set layout="samples" and allow_pickle=True.'
        )
    if not array.shape:
        raise LatentsError(
            f"{subject} is a single value, so it has no rows. Leave it out with fields=, or {_OR_SAMPLES}."
        )
    if array.shape[0] != leader.shape[0]:
        raise LatentsError(
            f"{subject} has {array.shape[0]:,} rows, but {next(iter(shard))!r} in {leader.file.label} has "
            f"{leader.shape[0]:,}. The fields of a source must have one length: choose some with fields=, or "
            f"{_OR_SAMPLES}."
        )
    if array.dtype != first[name].dtype:
        raise LatentsError(
            f"{name!r} is {array.dtype} in {array.file.label}, but {first[name].dtype} in {first[name].file.label}. "
            "Open them as separate sources with Field(cast=), or write them again."
        )
    if array.shape[0] > _MOST_ROWS:
        raise LatentsError(f"{subject} claims {array.shape[0]:,} rows. Restore the file.")
    if array.dtype not in ENCODED:
        check_end(array.file.label, array.file.size, array.offset + array.size)
