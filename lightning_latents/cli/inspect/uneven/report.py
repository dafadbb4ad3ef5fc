"""Measure a config's uneven fields, and keep those alternatives to it that run."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightning_latents.cli.inspect.config import Config
from lightning_latents.cli.inspect.trial import Trial
from lightning_latents.cli.inspect.uneven.configs import alternatives, plain_padding
from lightning_latents.cli.inspect.uneven.spread import Spread, measure, uneven_fields
from lightning_latents.cli.output import held_warnings
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import spread

_RUNS = 512
_RUN_ROWS = 32


@dataclass
class Unevenness:
    spreads: list[Spread] = field(default_factory=list)
    described: dict[str, Any] = field(default_factory=dict)  # by field
    alternatives: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def unevenness(config: Config, opened: OpenSource, has_shards: bool) -> Unevenness:
    if config.data is None or config.outcome is None or not uneven_fields(config.outcome.dataset):
        return Unevenness()
    train = config.data["train"]
    trial = config.outcome.trial
    # Rows that a suggested filter would leave out may not be readable, so only the sampled ones are known to pass.
    if has_shards and train.get("where") == opened.config.where:
        trial = _widened(trial, opened)
    with held_warnings():
        try:
            dataset = trial.open(train)
            spreads = measure(dataset)
        except LatentsError as error:
            return Unevenness(notes=[f"The shapes of the rows could not be measured. {error}"])

        found = Unevenness(spreads)
        for each in spreads:
            found.described[each.name] = each.describe() | {"padding": plain_padding(each, config.data["batch_size"])}
        rows = len(dataset) if trial.rows is None else opened.selection.count
        for other in alternatives(config.data, spreads, rows) if spreads else ():
            with suppress(LatentsError):
                config.outcome.trial.run_section(other.data)
                facts = {"kind": other.kind, "field": other.field, "padding": other.padding}
                found.alternatives.append(facts | {"is_sampled": len(dataset) < rows, "config": {"data": other.data}})
    return found


def _widened(trial: Trial, opened: OpenSource) -> Trial:
    """Runs of rows from all over a large source, where looking at them takes no download and no decoding."""
    if trial.rows is None or not trial.reads_batch or opened.table.locate_is_slow:
        return trial
    count = opened.selection.count
    starts = _RUN_ROWS * np.array(spread(-(-count // _RUN_ROWS), _RUNS))
    indices = (starts[:, None] + np.arange(_RUN_ROWS)).reshape(-1)
    return replace(trial, rows=opened.selection.rows(indices[indices < count]))
