"""The values that one file of a row holds, by its extension."""

import codecs
from collections.abc import Callable, Mapping
from functools import partial

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays import npy, safetensors, zips
from lightning_latents.formats.arrays.blobs import Blob, Part, Value, not_valid
from lightning_latents.formats.names import format_of_extension, is_hidden_member, split_name
from lightning_latents.formats.registry import ROW_FORMATS

Parser = Callable[[Blob], Mapping[str, Value]]

_PLAIN_TYPES = {"json": "json", "txt": "text", "text": "text", "pkl": "pickle", "pickle": "pickle", "pyd": "pickle"}
_CLASS_EXTENSIONS = ("cls", "cls2", "class")  # WebDataset's, for a number as text


def is_array_extension(extension: str) -> bool:
    return format_of_extension(extension) in ROW_FORMATS


def parser_for(extension: str, allow_pickle: bool) -> Parser:
    """A file's only value has the name "". An unknown extension gives bytes."""
    match format_of_extension(extension):
        case "npy":
            return lambda blob: {"": npy.read_value(blob)}
        case "npz":
            return read_npz
        case "safetensors":
            return safetensors.read_tensors
        case "pt":
            from lightning_latents.formats.arrays import torch_files

            return partial(torch_files.read_values, allow_pickle=allow_pickle)
    return _read_class if extension in _CLASS_EXTENSIONS else partial(_read_plain, _PLAIN_TYPES.get(extension, "bytes"))


def npz_members(blob: Blob) -> dict[str, zips.Member]:
    """By the names of their arrays."""
    members = {}
    for name, member in zips.read_members(blob).items():
        stem, extension = split_name(name)
        if extension == "npy" and not is_hidden_member(name):
            members[stem] = member
    if not members:
        raise not_valid(blob, ".npz", "it holds no array")
    return members


def read_npz(blob: Blob) -> dict[str, Value]:
    return {name: read_npz_member(blob, member) for name, member in npz_members(blob).items()}


def read_npz_member(blob: Blob, member: zips.Member) -> Value:
    inner = zips.open_member(blob, member)
    return seen_from_outside(npy.read_value(inner), inner)


def seen_from_outside(value: Value, member: Blob) -> Value:
    """A value of an archive's member, as a value of the archive."""
    if value.load:
        return value
    if isinstance(member, Part):
        return Value(value.dtype, value.shape, member.start + value.offset, value.size)
    return Value(value.dtype, value.shape, 0, value.size, partial(member.read, value.offset, value.size))


def field_name(role: str, name: str, lone: str) -> str:
    """`role` is what follows the key in a file's name: "npy" or "latent.npy". `lone` names a bare array."""
    prefix, _, extension = role.rpartition(".")
    if not is_array_extension(extension):
        return role
    return f"{prefix}.{name}" if prefix and name else prefix or name or lone


def same_name(name: str, label: str) -> LatentsError:
    return LatentsError(
        f"{label} gives its row a second value named {name!r}. Rename one, or choose files with a glob."
    )


def _read_plain(dtype: str, blob: Blob) -> dict[str, Value]:
    start = len(codecs.BOM_UTF8) if dtype == "text" and blob.read(0, 3) == codecs.BOM_UTF8 else 0
    return {"": Value(dtype, None, start, blob.size - start)}


def _read_class(blob: Blob) -> dict[str, Value]:
    text = blob.read(0, 64)
    try:
        return {"": Value.of("int64", (), int(text).to_bytes(8, "little", signed=True))}
    except (ValueError, OverflowError) as error:
        raise not_valid(blob, "class", f"it holds {text!r} and no whole number") from error
