"""Images in rows. Pillow is imported when the first one is decoded."""

import io
import struct
from collections.abc import Callable
from typing import Any

# A column named `jpeg` holds whatever was downloaded. Formats that Pillow reads by running a program are left out.
_FILE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_PIXELS_HEADER = struct.Struct("<III")


def open_image_file(data: bytes) -> Any:
    """Reads only the header, and refuses more pixels than Pillow's limit."""
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=_FILE_FORMATS)


def decode_image_file(data: bytes) -> Any:
    image = open_image_file(data)
    image.load()
    return image


def decode_pixels(data: bytes) -> Any:
    from PIL import Image

    width, height, mode_size = pixels_header(data)
    pixels_start = _PIXELS_HEADER.size + mode_size
    mode = data[_PIXELS_HEADER.size : pixels_start].decode()
    return Image.frombytes(mode, (width, height), data[pixels_start:])


def pixels_header(data: bytes) -> tuple[int, int, int]:
    """Width, height and the length of the mode. Pillow would allocate the image before it looks at the pixels."""
    width, height, mode_size = _PIXELS_HEADER.unpack_from(data)
    if max(width, 1) * max(height, 1) > 8 * len(data):
        raise ValueError(f"{len(data):,} bytes cannot hold {width:,} by {height:,} pixels")
    return width, height, mode_size


def decode_list(data: bytes, *, start: int, decode: Callable[[bytes], Any]) -> list[Any]:
    """From `start` on: a `u32` count, `u32` sizes, and the elements."""
    (count,) = struct.unpack_from("<I", data, start)
    sizes = struct.unpack_from(f"<{count}I", data, start + 4)
    at = start + 4 + 4 * count
    if at + sum(sizes) != len(data):
        raise ValueError(f"the list has {len(data):,} bytes, but its elements need {at + sum(sizes):,}")
    elements = []
    for size in sizes:
        elements.append(decode(data[at : at + size]))
        at += size
    return elements
