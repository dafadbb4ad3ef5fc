"""The manual names everything that users can choose."""

import dataclasses
import inspect
import re

import pytest

import lightning_latents
from lightning_latents import Buckets, Choice, Crop, Field, Join, Pack, Pad, Source, transforms
from lightning_latents.formats.registry import FORMATS
from tests.docs.runner import read


def first_cells(text):
    """The names in the first column of the tables."""
    cells = re.findall(r"^\|([^|]*)", text, re.MULTILINE)
    return re.findall(r"`(\w+)`", " ".join(cells))


def test_the_first_table_of_formats_names_every_format():
    introduction = read("docs/formats.md").partition("\n## ")[0]
    assert set(first_cells(introduction)) - {"format"} == set(FORMATS)


@pytest.mark.parametrize("kind", [Source, Field, Pad, Crop, Choice, Join])
def test_the_page_of_sources_names_every_argument(kind):
    text = read("docs/sources.md")
    names = [field.name for field in dataclasses.fields(kind)]
    assert [name for name in names if not re.search(rf"`{name}`|[ (]{name}[=,]", text)] == []


def test_the_table_of_buckets_names_every_argument():
    section = read("docs/uneven.md").split("\n## The arguments of `Buckets`\n")[1].split("\n## ")[0]
    assert first_cells(section) == [field.name for field in dataclasses.fields(Buckets)]


@pytest.mark.parametrize("name", [name for name in transforms.__all__ if name[0].isupper()])
def test_each_transforms_table_names_every_argument(name):
    section = read("docs/transforms.md").split(f"\n## {name}\n")[1].split("\n## ")[0]
    arguments = inspect.signature(getattr(transforms, name)).parameters
    assert first_cells(section) == [argument for argument in arguments if argument != "stream"]


def test_the_page_of_packing_names_every_argument():
    assert {field.name for field in dataclasses.fields(Pack)} <= set(first_cells(read("docs/packing.md")))


def test_the_api_reference_lists_every_public_name():
    public = [*lightning_latents.__all__, *(f"transforms.{name}" for name in transforms.__all__)]
    assert sorted(re.findall(r"^::: lightning_latents\.(.*)", read("docs/api.md"), re.MULTILINE)) == sorted(public)
