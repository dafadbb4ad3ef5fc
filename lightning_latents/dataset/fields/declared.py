"""Settle a source's output fields, from `Source.fields` and from what its joins declare."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from lightning_latents.config import Choice, Field, Source
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.base import Table

Fields = dict[str, Field | Choice]

_SETTINGS = ("dtype", "shape", "cast", "pad", "uneven")


def options_of(field: Field | Choice) -> Sequence[Field]:
    return [field] if isinstance(field, Field) else cast(Sequence[Field], field.options)


def names_of(field: Field) -> tuple[str, ...]:
    """The stored names of a settled field."""
    return field.name if isinstance(field.name, tuple) else (str(field.name),)


def stored_names(fields: Fields) -> list[str]:
    names = (name for field in fields.values() for option in options_of(field) for name in names_of(option))
    return list(dict.fromkeys(names))


def map_options(field: Field | Choice, change: Callable[[Field], Field]) -> Field | Choice:
    return change(field) if isinstance(field, Field) else replace(field, options=list(map(change, options_of(field))))


def rename_stored(output: str, field: Field | Choice, rename: Callable[[str], str]) -> Field | Choice:
    """The field with each stored name spelt out, and passed through `rename`."""

    def change(option: Field) -> Field:
        if isinstance(option.name, tuple):
            return replace(option, name=list(map(rename, option.name)))
        return replace(option, name=rename(output if option.name is None else str(option.name)))

    return map_options(field, change)


def settle_fields(source: Source, label: str, table: Table, declared: Mapping[str, Field | Choice]) -> Fields:
    """Output name -> `Field` or `Choice`, in the table's own names. Empty if nothing can be read safely."""
    wanted = cast(Fields | None, source.fields)
    if wanted is None:
        defaults = [name for name, field in table.fields.items() if field.by_default]
        wanted = {
            name: Field()
            for name in [*defaults, *declared]
            if source.allow_pickle or name not in table.fields or not table.fields[name].pickled
        }

    def check(name: str) -> str:
        if name not in table.fields and name not in declared:
            known = [*(name for name in table.fields if name.partition("[")[0] not in declared), *declared]
            raise LatentsError(f"Source {label!r} has no field {name!r}. {suggest(name, known)}")
        return name

    def on_top_of_join(field: Field) -> Field:
        below = declared.get(field.name) if isinstance(field.name, str) else None
        if isinstance(below, Choice):
            raise LatentsError(
                f"{field.name!r} is a Choice of a join of {label!r}. Give its settings in Join(fields=)."
            )
        given = {name: value for name in _SETTINGS if (value := getattr(field, name)) not in (None, False)}
        return field if below is None else replace(below, **given)

    settled: Fields = {}
    for output, field in wanted.items():
        field = rename_stored(output, field, check)
        is_plain = isinstance(field, Field) and field == Field(field.name) and field.name in declared
        settled[output] = declared[str(options_of(field)[0].name)] if is_plain else map_options(field, on_top_of_join)
    return settled
