"""The values that one file of a row holds, by its extension."""

import codecs
from functools import partial

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import Blob
from lightning_latents.formats.arrays.readers import Reader, reader_for
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.names import format_of_extension
from lightning_latents.formats.registry import ARRAY_FORMATS, ZIP_FORMATS

_PLAIN_TYPES = {"json": "json", "txt": "text", "text": "text", "pkl": "pickle", "pickle": "pickle", "pyd": "pickle"}
_CLASS_EXTENSIONS = ("cls", "cls2", "class")  # WebDataset's, for a number as text
_LONGEST_CLASS = 64

DESCRIBING_EXTENSIONS = ("json", "txt", "text", *_CLASS_EXTENSIONS)  # of the captions and labels beside a row's arrays


def extension_of(role: str) -> str:
    """A role is what follows the key in the name of a row's file: "npy" or "latent.npy"."""
    return role.rpartition(".")[2]


def is_array_extension(extension: str) -> bool:
    return format_of_extension(extension) in ARRAY_FORMATS


def is_zipped(role: str) -> bool:
    """Whether a row's file of this role is a zip, and so can hold CRCs."""
    extension = extension_of(role)
    return is_array_extension(extension) and format_of_extension(extension) in ZIP_FORMATS


def has_one_header(role: str) -> bool:
    """Whether two files of this role with one size and one header have their values in the same places."""
    format = format_of_extension(extension_of(role))
    return format in ARRAY_FORMATS and ARRAY_FORMATS[format].has_one_header


def parser_for(extension: str, allow_pickle: bool) -> Reader:
    """A file's only value has the name "". An unknown extension gives bytes."""
    if is_array_extension(extension):
        return reader_for(str(format_of_extension(extension)), allow_pickle)
    if extension in _CLASS_EXTENSIONS:
        return _read_class
    return partial(_read_plain, _PLAIN_TYPES.get(extension, "bytes"))


def field_name(role: str, name: str, lone: str) -> str:
    """The field of the value `name` in a row's file. `lone` names a bare array."""
    prefix, _, extension = role.rpartition(".")
    if not is_array_extension(extension):
        return role
    if prefix and name:
        return f"{prefix}.{name}"
    return prefix or name or lone


def same_name(name: str, label: str) -> LatentsError:
    return LatentsError(
        f"{label} gives its row a second value named {name!r}. "
        "Rename one. Files in a folder can also be left out with a glob."
    )


def _read_plain(dtype: str, blob: Blob) -> dict[str, StoredArray]:
    has_mark = dtype == "text" and blob.read(0, len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    return {"": StoredArray(blob, len(codecs.BOM_UTF8) if has_mark else 0, dtype)}


def _read_class(blob: Blob) -> dict[str, StoredArray]:
    text = blob.read(0, _LONGEST_CLASS)
    try:
        return {"": StoredArray.in_memory(int(text).to_bytes(8, "little", signed=True), "int64")}
    except (ValueError, OverflowError) as error:
        raise LatentsError(
            f"{blob.label} holds {text!r} and no whole number, which its extension stands for. "
            "Store the number of the class, or give a name the extension .txt."
        ) from error
