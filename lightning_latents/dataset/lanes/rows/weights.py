"""Work out `row_weight` for each selected row of a source. It happens once a node."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.lanes.measures import RowNumbers, row_numbers
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.select.expression import Expression
from lightning_latents.dataset.select.scan import Array, Columns, Reference, Scalars, scan_columns
from lightning_latents.dataset.select.values import hash_scalars
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.views import identity
from lightning_latents.errors import LatentsError
from lightning_latents.order.hashing import Keys

_VERSION = 1  # of the meaning of weights
_KEPT_BITS = 24


class _Tally:
    """How often each value occurs. It holds two numbers for each distinct one."""

    def __init__(self) -> None:
        self._parts: list[tuple[Keys, Ints]] = []
        self._unmerged = 0

    def add(self, scalars: Scalars) -> None:
        keys, counts = np.unique(_keys(scalars)[~scalars.is_blank], return_counts=True)
        self._parts.append((keys, counts))
        self._unmerged += len(keys)
        if self._unmerged > 2 * len(self._parts[0][0]):
            self._merge()

    def counts(self, scalars: Scalars) -> Scalars:
        """For each row, how many share its value. A row without a value has no count."""
        if len(self._parts) > 1:
            self._merge()
        keys, counts = self._parts[0]
        is_blank = scalars.is_blank
        found = np.zeros(len(is_blank), np.int64)
        found[~is_blank] = counts[np.searchsorted(keys, _keys(scalars)[~is_blank])]
        return Scalars(found, is_blank)

    def _merge(self) -> None:
        keys, which = np.unique(np.concatenate([keys for keys, _ in self._parts]), return_inverse=True)
        counts = np.bincount(which, np.concatenate([counts for _, counts in self._parts]), len(keys))
        self._parts = [(keys, counts.astype(np.int64))]
        self._unmerged = 0


def row_weights(source: OpenSource) -> RowNumbers:
    """The weight of each selected row. `count` counts those rows, skipped ones too, so that a skip moves no other."""
    assert source.config.row_weight is not None
    expression = Expression(source.config.row_weight, source.table.fields, "row_weight")
    values = identity(source.table, expression.names) if expression.names else ""
    key = f"{_VERSION} row_weight {expression.text!a} {source.fingerprint} {values}"
    return row_numbers(source, key, partial(_weights, source, expression))


def _weights(source: OpenSource, expression: Expression) -> Iterator[Array]:
    announce_scan(expression.setting, source.config, source.table, expression.names, source.selection)
    tallies = {reference: _Tally() for reference in expression.counted}
    if tallies:
        for columns in _scan(source, list(dict.fromkeys(reference.name for reference in tallies))):
            for reference, tally in tallies.items():
                tally.add(columns.read(reference))
    for columns in _scan(source, expression.names):
        yield _checked_weights(source, expression, columns, tallies)


def _scan(source: OpenSource, names: list[str]) -> Iterator[Columns]:
    return scan_columns(source.table, names, source.selection, source.config.allow_pickle, source.skipped)


def _checked_weights(
    source: OpenSource, expression: Expression, columns: Columns, tallies: Mapping[Reference, _Tally]
) -> Array:
    counts = {reference: tally.counts(columns.read(reference)) for reference, tally in tallies.items()}
    result = expression.numbers(columns, counts)
    weights = np.broadcast_to(result.values, columns.rows.shape).astype(np.float64)
    is_missing = np.broadcast_to(result.missing, weights.shape)
    is_wrong = is_missing | ~np.isfinite(weights) | (weights < 0)
    if is_wrong.any():
        place = int(is_wrong.argmax())
        found = "no weight, since a value is missing" if is_missing[place] else f"the weight {weights[place]:g}"
        raise LatentsError(
            f"{expression.setting} gives {source.describe(int(columns.rows[place]))} {found}. A weight is a finite "
            "number, and 0 or more. Change the expression, or leave such rows out with where= or exclude=."
        )
    # The last bits of a power differ between machines, and all ranks and resumes must get the same weights.
    mantissas, exponents = np.frexp(weights)
    return np.asarray(np.ldexp(np.rint(mantissas * 2**_KEPT_BITS), exponents - _KEPT_BITS))


def _keys(scalars: Scalars) -> Keys:
    """The same for equal values, whatever their dtype."""
    values = scalars.values
    if values.dtype == object:
        return hash_scalars(values)
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    wide = values.astype(np.float64)
    with np.errstate(invalid="ignore"):
        whole = wide.astype(np.int64)
    return np.where(whole == wide, whole, wide.view(np.int64)).astype(np.uint64)
