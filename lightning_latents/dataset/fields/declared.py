"""Settle a source's output fields, from `Source.fields` and from what its joins declare."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from lightning_latents.config import Choice, Field, Source
from lightning_latents.config.values import changed_settings
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.base import Table
from lightning_latents.formats.globs import is_glob, only_match

Fields = dict[str, Field | Choice]


@dataclass(frozen=True, kw_only=True)
class SettledField(Field):
    """A `Field` with what its table has shown about it."""

    is_stored: bool = True  # if not, every row takes the default
    member: str | None = None  # with `load`, the name of the array in each file
    has_found_classes: bool = False  # `classes` lists the stored labels

    @classmethod
    def of(cls, field: Field) -> "SettledField":
        return field if isinstance(field, cls) else cls(**changed_settings(field))


class PresenceField(SettledField):
    """`<field>_present`. It names the stored field that it tells of."""


def presence_of(output: str) -> str:
    return f"{output}_present"


def options_of(field: Field | Choice) -> Sequence[Field]:
    return [field] if isinstance(field, Field) else cast(Sequence[Field], field.options)


def all_options(fields: Fields) -> list[Field]:
    return [option for field in fields.values() for option in options_of(field)]


def names_of(field: Field) -> tuple[str, ...]:
    """The stored names of a settled field."""
    if isinstance(field, SettledField) and not field.is_stored:
        return ()
    if isinstance(field.shape, str):
        return str(field.name), field.shape
    return field.name if isinstance(field.name, tuple) else (str(field.name),)


def known_shape(table: Table, field: Field) -> Sequence[int] | None:
    """The shape that the declaration or the format gives each row of a settled field, if either does."""
    if isinstance(field.shape, tuple):
        return field.shape
    names = names_of(field)
    if field.shape or field.load or field.classes or not names:
        return None
    return table.fields[names[0]].shape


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
        if not names_of(option):
            return option
        if isinstance(option.name, tuple):
            return replace(option, name=list(map(rename, option.name)))
        name = rename(output if option.name is None else str(option.name))
        return replace(option, name=name, shape=rename(option.shape) if isinstance(option.shape, str) else option.shape)

    return map_options(field, change)


def resolve(output: str, field: Field | Choice, known: Collection[str], label: str) -> Field | Choice:
    """The field as it applies to the table `label`, which has the `known` names."""

    def find(name: str) -> str:
        if name in known or not is_glob(name):
            return name
        return only_match(name, known, f"every row of {label}") or name

    def change(option: Field) -> Field:
        if isinstance(option.name, tuple):
            return replace(option, name=list(map(find, option.name)))
        name = output if option.name is None else str(option.name)
        if option.load or option.classes:
            option = SettledField.of(option)
        columns = [column for column in known if name.startswith(f"{column}.")] if option.load else []
        if columns and name not in known:
            column = max(columns, key=len)
            return replace(SettledField.of(option), name=column, member=name.removeprefix(f"{column}."))
        name = find(name)
        if option.default is not None and name not in known:
            return replace(SettledField.of(option), is_stored=False)
        return replace(option, name=name)

    return map_options(field, change)


def settle_fields(source: Source, label: str, table: Table, declared: Fields) -> Fields:
    """Each output's `Field` or `Choice`, in the table's own names. Empty if nothing is read by default.

    `declared` holds what the source's joins make of their columns.
    """

    def check(name: str) -> str:
        if name in table.fields or name in declared:
            return name
        # The columns that a join stacks or chooses among have inner names, such as `target[energy]`.
        shown = [stored for stored in table.fields if stored.partition("[")[0] not in declared]
        matching = f", nor one that matches it in {table.file_of(0)}" if is_glob(name) else ""
        raise LatentsError(f"Source {label!r} has no field {name!r}{matching}. {suggest(name, [*shown, *declared])}")

    known = dict.fromkeys([*table.fields, *declared])
    wanted = cast(Fields | None, source.fields)
    if wanted is None:
        wanted = _default_fields(table, declared, source.allow_pickle)
    settled: Fields = {}
    for output, given in wanted.items():
        field = rename_stored(output, resolve(output, given, known, table.label), check)
        if isinstance(field, Field) and field == Field(field.name) and field.name in declared:
            settled[output] = declared[str(field.name)]
        else:
            settled[output] = map_options(field, partial(_on_top_of_join, declared, label))
    return _with_presence(settled, label)


def _with_presence(fields: Fields, label: str) -> Fields:
    """The fields, and `<field>_present` after each that has a default."""
    result: Fields = {}
    for output, field in fields.items():
        result[output] = field
        if isinstance(field, Choice) or field.default is None:
            continue
        if presence_of(output) in fields:
            raise LatentsError(
                f"The default of {output!r} adds {presence_of(output)!r}, which is already a field of source "
                f"{label!r}. Rename one."
            )
        result[presence_of(output)] = PresenceField(field.name, shape=(), is_stored=bool(names_of(field)))
    return result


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
    given = changed_settings(replace(field, name=None))
    return replace(SettledField.of(below) if isinstance(field, SettledField) else below, **given)
