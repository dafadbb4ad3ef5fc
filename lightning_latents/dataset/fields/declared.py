"""Settle a source's output fields, from `Source.fields` and from what its joins declare."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from lightning_latents.config import Choice, Field, Source
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.base import Table

Fields = dict[str, Field | Choice]

_SETTINGS = ("dtype", "shape", "cast", "pad", "uneven")


def options_of(field: Field | Choice) -> Sequence[Field]:
    return [field] if isinstance(field, Field) else cast(Sequence[Field], field.options)


def all_options(fields: Fields) -> list[Field]:
    return [option for field in fields.values() for option in options_of(field)]


def names_of(field: Field) -> tuple[str, ...]:
    """The stored names of a settled field."""
    return field.name if isinstance(field.name, tuple) else (str(field.name),)


def stored_names(fields: Fields) -> list[str]:
    names = (name for option in all_options(fields) for name in names_of(option))
    return list(dict.fromkeys(names))


def map_options(field: Field | Choice, change: Callable[[Field], Field]) -> Field | Choice:
    if isinstance(field, Field):
        return change(field)
    return replace(field, options=list(map(change, options_of(field))))


def rename_stored(output: str, field: Field | Choice, rename: Callable[[str], str]) -> Field | Choice:
    """The field with each stored name spelt out, and passed through `rename`."""

    def change(option: Field) -> Field:
        if isinstance(option.name, tuple):
            return replace(option, name=list(map(rename, option.name)))
        return replace(option, name=rename(output if option.name is None else str(option.name)))

    return map_options(field, change)


def settle_fields(source: Source, label: str, table: Table, declared: Fields) -> Fields:
    """Each output's `Field` or `Choice`, in the table's own names. Empty if nothing is read by default.

    `declared` holds what the source's joins make of their columns.
    """

    def check(name: str) -> str:
        if name in table.fields or name in declared:
            return name
        # The columns that a join stacks or chooses among have inner names, such as `target[energy]`.
        known = [stored for stored in table.fields if stored.partition("[")[0] not in declared]
        raise LatentsError(f"Source {label!r} has no field {name!r}. {suggest(name, [*known, *declared])}")

    wanted = cast(Fields | None, source.fields)
    if wanted is None:
        wanted = _default_fields(table, declared, source.allow_pickle)
    settled: Fields = {}
    for output, given in wanted.items():
        field = rename_stored(output, given, check)
        if isinstance(field, Field) and field == Field(field.name) and field.name in declared:
            settled[output] = declared[str(field.name)]
        else:
            settled[output] = map_options(field, partial(_on_top_of_join, declared, label))
    return settled


def _default_fields(table: Table, declared: Fields, allow_pickle: bool) -> Fields:
    defaults = [name for name, field in table.fields.items() if field.by_default]
    barred = set() if allow_pickle else {name for name, field in table.fields.items() if field.pickled}
    return {name: Field() for name in [*defaults, *declared] if name not in barred}


def _on_top_of_join(declared: Fields, label: str, field: Field) -> Field:
    """The field that a join declares, if there is one, with the settings that the source gives it besides."""
    below = declared.get(field.name) if isinstance(field.name, str) else None
    if below is None:
        return field
    if isinstance(below, Choice):
        raise LatentsError(f"{field.name!r} is a Choice of a join of {label!r}. Give its settings in Join(fields=).")
    settings = {name: getattr(field, name) for name in _SETTINGS}
    given = {name: value for name, value in settings.items() if value not in (None, False)}
    return replace(below, **given)
