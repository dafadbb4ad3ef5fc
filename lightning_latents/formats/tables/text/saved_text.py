"""Text files as editors, Windows and spreadsheets save them."""

import json

from lightning_latents.errors import LatentsError

_END_OF_DOS_FILE = "\x1a"


def to_utf8(data: bytes, label: str) -> bytes:
    """The content as UTF-8 with no byte-order mark, and with `\\n` at the end of lines."""
    if data.startswith(b"version https://git-lfs"):
        raise LatentsError(f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    try:
        # JSON's rule tells UTF-8, UTF-16 and UTF-32 apart, with or without a mark, and never guesses at a code page.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LatentsError(
            f"{label} is not {error.encoding.upper()} text: line {line:,} has the byte "
            f"0x{error.object[error.start]:02x}. Its encoding cannot be told safely, so save it again as UTF-8."
        ) from error
    if "\0" in text:
        raise LatentsError(f"{label} holds zero bytes, so it is not a text file. Correct the path, or save it as text.")
    text = text.removesuffix(_END_OF_DOS_FILE)
    return text.replace("\r\n", "\n").replace("\r", "\n").encode()
