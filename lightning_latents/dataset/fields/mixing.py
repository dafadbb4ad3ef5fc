"""What the sources of a mixture take from each other, so that their rows fit into one batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from lightning_latents.config import Field
from lightning_latents.config.values import shortened
from lightning_latents.dataset.fields.declared import Fields, SettledField, options_of, presence_of
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import settle_output
from lightning_latents.errors import LatentsError


def share_defaults(readers: Sequence[SourceReader]) -> list[SourceReader]:
    """If one source has a default for a field, all say whether it is present. One that lacks it takes their type."""
    defaulted = dict.fromkeys(name for reader in readers for name in reader.defaulted)
    shared = []
    for reader in readers:
        changes: Fields = {}
        for name in filter(reader.types.__contains__, defaulted):
            if presence_of(name) not in reader.types:
                changes[presence_of(name)] = SettledField(default=True, is_stored=False)
            storing = [other for other in readers if name in other.types and name not in other.constants]
            if name in reader.constants and storing:
                changes[name] = _like_others(name, cast(Field, reader.source.fields[name]), storing)
        source = replace(reader.source, fields=reader.source.fields | changes)
        shared.append(SourceReader(source) if changes else reader)
    return shared


def check_classes(readers: Sequence[SourceReader]) -> None:
    """Refuse sources in which `classes=True` gives one label different numbers, or one number to different labels."""
    firsts: dict[str, tuple[str, SettledField]] = {}
    for reader in readers:
        for name, declared in reader.source.fields.items():
            field = options_of(declared)[0]
            if not isinstance(field, SettledField) or not isinstance(field.classes, tuple):
                continue
            first_source, first = firsts.setdefault(name, (reader.source.name, field))
            if first.classes != field.classes and (first.has_found_classes or field.has_found_classes):
                raise LatentsError(
                    f"Field {name!r} has the classes {shortened(first.classes)} in source {first_source!r}, but "
                    f"{shortened(field.classes)} in {reader.source.name!r}, so their numbers would differ. Give all "
                    "sources one list in classes=."
                )


def _like_others(name: str, field: Field, storing: Sequence[SourceReader]) -> Field:
    """The field with their dtype, shape and padding, where it declares none."""
    theirs = settle_output(name, storing)
    if theirs.cast is None:
        return field
    if not isinstance(field.shape, tuple) and theirs.shape is not None:
        field = replace(field, shape=[size or 0 for size in theirs.shape])
    return replace(field, cast=field.cast or field.dtype or theirs.cast, pad=field.pad or theirs.pad)
