"""The registry is the only way to a format."""

import pytest

from lightning_latents.formats import registry

RELEASED = "latents mds litdata npy npz safetensors pt zip tar parquet arrow tokens csv jsonl"


def test_the_released_formats_keep_their_names():
    assert set(RELEASED.split()) <= set(registry.FORMATS)


@pytest.mark.parametrize("name", registry.FORMATS)
def test_every_function_that_an_entry_names_exists(name):
    functions = [value for value in vars(registry.FORMATS[name]).values() if isinstance(value, str)]
    read_as = getattr(registry.FORMATS[name], "as_arrays", None)  # it names a format, not a function
    if read_as:
        assert read_as in registry.ARRAY_FORMATS
        functions.remove(read_as)
    assert functions and all(callable(registry.load(function)) for function in functions)


def test_an_extension_has_one_format():
    extensions = [extension for entry in registry.FILE_FORMATS.values() for extension in entry.extensions]
    assert len(extensions) == len(set(extensions))
