"""Choose the reader of a settled `Field`."""

from functools import partial

from lightning_latents.arrays import Ints
from lightning_latents.config import Field
from lightning_latents.dataset.fields.declared import PresenceField
from lightning_latents.dataset.fields.defaults import DefaultReader, PresenceReader
from lightning_latents.dataset.fields.field import ColumnStack, FieldReader
from lightning_latents.dataset.source import OpenSource

AnyFieldReader = FieldReader | ColumnStack | DefaultReader | PresenceReader


def field_reader(source: OpenSource, output: str, field: Field, sample: Ints) -> AnyFieldReader:
    if isinstance(field, PresenceField):
        return PresenceReader(source, field)
    if isinstance(field.name, tuple):
        return ColumnStack(source, field.name, field, sample)
    make_reader = partial(FieldReader, source, output if field.name is None else str(field.name), field)
    if field.default is None:
        return make_reader(sample)
    return DefaultReader(source, output, field, sample, make_reader)
