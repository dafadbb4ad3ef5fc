"""The config that `inspect` prints: suggested from a sample of rows, tried, and cut back until it runs."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.cli.inspect.fields import SampledField
from lightning_latents.cli.inspect.paths import Found
from lightning_latents.cli.inspect.suggestion import Suggestion
from lightning_latents.cli.inspect.trial import Outcome, Trial, needed_ranges
from lightning_latents.cli.inspect.wrapped import unwrapped
from lightning_latents.cli.output import held_warnings
from lightning_latents.config import Source, as_sources
from lightning_latents.config.values import changed_settings
from lightning_latents.dataset.fields.schema import FieldSchema
from lightning_latents.dataset.views import main_table
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import origin_of
from lightning_latents.formats.detect import open_table

# A source up to this size is tried just as it is printed, filter and buckets included.
_SMALL_ROWS = 100_000
_SMALL_BYTES = 2**27
_SMALL_FILES = 2_000
_TRIED_VAL_ROWS = 32


@dataclass
class Config:
    """The `data` section of a config, or None if nothing runs; and what the user should know of it."""

    data: dict[str, Any] | None = None
    outcome: Outcome | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def schema(self) -> dict[str, FieldSchema]:
        return self.outcome.schema if self.outcome else {}


def tried_config(
    found: Found, sampled: Mapping[str, SampledField], rows: Ints, first_key: str, size: int | None
) -> Config:
    """`sampled` describes `rows`. `size` is the bytes of the source's files, or None with a file per row."""
    source = found.source
    table = found.opened.table
    train = _plain(replace(source, layout=source.layout or getattr(main_table(table), "layout", None), weight=None))
    if isinstance(train["path"], str) and train["path"].startswith("["):
        # The trainer's parser would take it for a list, in quotes too.
        train["path"] = f"./{train['path']}"
    trial = _cheap_trial(found, rows, size)

    if _declares_fields(source):
        config = _as_declared(source, train, trial)
    else:
        config = _suggested(found, train, trial, unwrapped(found, sampled, rows), first_key)
    if config.data is not None and found.val:
        _add_val(config, config.data, found.val, trial)
    return config


def _cheap_trial(found: Found, rows: Ints, size: int | None) -> Trial:
    table = found.opened.table
    first_files = [origin_of(files.files[0]) for files in table.file_sets() if len(files.files)]
    if any(file.is_remote or file.is_cached for file in first_files):
        return Trial(rows, reads_batch=False)
    has_few_rows = table.rows <= (_SMALL_FILES if size is None else _SMALL_ROWS)
    is_small = has_few_rows and (size or 0) <= _SMALL_BYTES
    return Trial(None if is_small else rows, reads_batch=True)


def _declares_fields(source: Source) -> bool:
    joins: Any = source.join or ()
    return source.fields is not None or source.flatten or any(join.fields for join in joins)


def _as_declared(source: Source, train: dict[str, Any], trial: Trial) -> Config:
    try:
        with held_warnings() as warnings:
            outcome = trial.run(train)
    except LatentsError as error:
        if source.fields is not None:
            raise
        return Config(notes=[str(error)])
    return Config(_data_section(train, outcome, needed_ranges(outcome.dataset), []), outcome, [], warnings)


def _suggested(
    found: Found, train: dict[str, Any], trial: Trial, sampled: Mapping[str, SampledField], first_key: str
) -> Config:
    """Fields that fail are left out, and the rest are tried again."""
    failed: dict[str, str] = {}
    while True:
        suggestion = Suggestion(
            sampled,
            failed,
            first_key=first_key,
            is_token_stream=main_table(found.opened.table).is_token_stream,
            allow_pickle=found.source.allow_pickle,
        )
        if not suggestion.fields:
            return Config(notes=[*suggestion.notes, "No field is left to read."])
        source = _with_suggestion(train, suggestion)
        filtered = trial if trial.rows is None else replace(trial, rows=suggestion.passing(trial.rows))
        try:
            return _run_suggestion(source, filtered, suggestion)
        except LatentsError as error:
            with held_warnings():
                failing = _failing_fields(train, source, trial, filtered, suggestion)
            if not failing.keys() - failed.keys():
                return Config(notes=[*suggestion.notes, str(error)])
            failed |= failing


def _failing_fields(
    train: dict[str, Any], source: dict[str, Any], trial: Trial, filtered: Trial, suggestion: Suggestion
) -> dict[str, str]:
    failing = filtered.failing_fields(source, suggestion.fields)
    if suggestion.where and failing.keys() == suggestion.fields.keys():
        # The filter itself may be what fails. Without it, the fields that needed it fail.
        return trial.failing_fields(train, suggestion.fields) or failing
    return failing


def _with_suggestion(train: dict[str, Any], suggestion: Suggestion) -> dict[str, Any]:
    source = dict(train)
    if suggestion.fields_argument:
        source["fields"] = suggestion.fields_argument
    if suggestion.where and "where" in train:
        source["where"] = f"({train['where']}) and {suggestion.where}"
    elif suggestion.where:
        source["where"] = suggestion.where
    return source


def _run_suggestion(source: dict[str, Any], trial: Trial, suggestion: Suggestion) -> Config:
    notes = list(suggestion.notes)
    posteriors = suggestion.posteriors
    with held_warnings() as warnings:
        try:
            outcome = trial.run(source, suggestion.bucket_by, posteriors)
        except LatentsError as error:
            if not posteriors:
                raise
            posteriors = []
            outcome = trial.run(source, suggestion.bucket_by)
            notes.append(f"A field is named like a mean and a spread, but SamplePosterior fails on it: {error}")
    for arguments in posteriors:
        notes.append(
            f"{arguments['field']!r} looks like a mean and a {arguments['spread']}, joined on the channels. "
            "Add a Normalize after SamplePosterior for your encoder's scale."
        )
    return Config(_data_section(source, outcome, suggestion.bucket_by, posteriors), outcome, notes, warnings)


def _data_section(
    source: dict[str, Any], outcome: Outcome, bucket_by: dict[str, Any] | str | None, posteriors: list[dict[str, str]]
) -> dict[str, Any]:
    data: dict[str, Any] = {"train": source, "batch_size": outcome.batch_size}
    if bucket_by:
        data["bucket_by"] = bucket_by
    if posteriors:
        class_path = "lightning_latents.transforms.SamplePosterior"
        data["device_transforms"] = [{"class_path": class_path, "init_args": arguments} for arguments in posteriors]
    return data


def _add_val(config: Config, data: dict[str, Any], path: str, trial: Trial) -> None:
    """Add the validation split that lies beside the training split, if it gives the same fields."""
    # Lists of rows belong to the training split.
    val = {name: value for name, value in data["train"].items() if name not in ("rows", "exclude")} | {"path": path}
    try:
        with held_warnings():
            table = open_table(as_sources(val | {"fields": None})[0])
            if len(table.fields) == len(config.schema) == 1:
                _rename_only_field(val, *config.schema, *table.fields)
            if trial.rows is not None:
                trial = Trial(np.arange(min(table.rows, _TRIED_VAL_ROWS)), reads_batch=False)
            outcome = trial.run(val)
        if outcome.schema.keys() != config.schema.keys():
            raise LatentsError(f"It has the fields {list(outcome.schema)}, and not {list(config.schema)}.")
    except LatentsError as error:
        config.notes.append(f"{path!r} is left out as `val`, since the same settings do not read it. {error}")
    else:
        config.data = {"train": data["train"], "val": val} | data


def _rename_only_field(val: dict[str, Any], name: str, stored_name: str) -> None:
    """A lone array is named after its file, as `train` and `val`. Both splits must give the model one name."""
    if name != stored_name:
        fields = val.get("fields")
        settings = fields[name] if isinstance(fields, dict) else None
        val["fields"] = {name: {"name": stored_name, **settings} if settings else stored_name}


def _plain(value: Any) -> Any:
    """Config objects as dicts and lists, without the settings that are at their defaults."""
    if dataclasses.is_dataclass(value):
        return _plain(changed_settings(value)) or None
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value
