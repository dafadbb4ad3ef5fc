"""Choose the reader of a settled `Field`."""

from dataclasses import replace
from functools import partial

from lightning_latents.arrays import Ints
from lightning_latents.config import Field
from lightning_latents.dataset.fields.declared import PresenceField, SettledField
from lightning_latents.dataset.fields.field import ColumnStack, FieldReader, Unpacker, bad_row
from lightning_latents.dataset.fields.settings.classes import Numberer
from lightning_latents.dataset.fields.settings.defaults import DefaultReader, PresenceReader
from lightning_latents.dataset.fields.settings.loaded import Loader
from lightning_latents.dataset.fields.settings.shape_column import ShapeColumnReader
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import BadRow

AnyFieldReader = FieldReader | ColumnStack | ShapeColumnReader | DefaultReader | PresenceReader


def field_reader(source: OpenSource, output: str, field: Field, sample: Ints) -> AnyFieldReader:
    if isinstance(field, PresenceField):
        return PresenceReader(source, field)
    if isinstance(field.name, tuple):
        return ColumnStack(source, field.name, field, sample)
    make_reader = partial(_stored_reader, source, output if field.name is None else str(field.name), field)
    if field.default is None:
        return make_reader(sample)
    return DefaultReader(source, output, field, sample, make_reader)


def _stored_reader(source: OpenSource, name: str, field: Field, sample: Ints) -> FieldReader | ShapeColumnReader:
    """The reader of the rows that have a value."""
    unpacker = _unpacker(source, name, field, sample)
    if not isinstance(field.shape, str):
        return FieldReader(source, name, field, sample, unpacker)
    flat = FieldReader(source, name, replace(field, shape=(-1,)), sample, unpacker)
    return ShapeColumnReader(source, field, flat, sample)


def _unpacker(source: OpenSource, name: str, field: Field, sample: Ints) -> Unpacker | None:
    if field.classes:
        return Numberer(source.config, source.table, name, field)
    if field.load is None:
        return None
    try:
        return Loader(source, name, SettledField.of(field), sample)
    except BadRow as error:
        raise bad_row(source, name, int(sample[error.row]), error.problem) from None
