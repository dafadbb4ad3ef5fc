"""Text files as editors, Windows and spreadsheets save them."""

import codecs

from lightning_latents.errors import LatentsError

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def to_utf8(data: bytes, label: str) -> bytes:
    """Valid UTF-8 with no byte-order mark, and with `\\n` at the end of lines."""
    if data.startswith(b"version https://git-lfs"):
        raise LatentsError(f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data[:2].count(0) == 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        if encoding != "utf-8":
            data = data.decode(encoding).encode()
        elif not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LatentsError(
            f"{label} is not {encoding.upper()} text: line {line:,} has the byte 0x{data[error.start]:02x}. "
            "Its encoding cannot be told safely, so save it again as UTF-8."
        ) from error
    if b"\0" in data:
        raise LatentsError(f"{label} holds zero bytes, so it is not a text file. Restore it, or save it as UTF-8.")
    # DOS programs end a file with Ctrl-Z.
    return data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
