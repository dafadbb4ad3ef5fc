"""Tell a file's format by its first bytes, to explain why it is not what its name says."""

import pickletools
import re
from itertools import islice

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import Blob
from lightning_latents.formats.registry import FILE_FORMATS

NPY = b"\x93NUMPY"
ZIP = b"PK\3\4"
GZIP = b"\x1f\x8b\x08"

_COMPRESSIONS = {
    GZIP: "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    **{b"BZh%d1AY&SY" % level: "bzip2" for level in range(1, 10)},
}
COMPRESSIONS = set(_COMPRESSIONS.values())

_FORMATS = {entry.magic: name for name, entry in FILE_FORMATS.items() if entry.magic} | _COMPRESSIONS
_OLD_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # after the pickle's protocol, before torch 1.6
_OLD_TORCH_AS_TEXT = b"L119547037146038801333356L\n."  # the same number, in protocols 0 and 1
_PICKLE_STARTS = (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")
_PICKLED_CONTAINER = re.compile(rb"\x80[\2-\5][\x95c\]}(B]")  # a protocol, then a frame, class, container or bytes
_PICKLE_HEAD_BYTES = 2**16
_PICKLE_OPCODES = 8
_HEAD_BYTES = 512
_TAR_MAGIC = slice(257, 262)
_ZIP_NAME_SIZE = slice(26, 28)
_ZIP_NAME = 30


def format_by_content(blob: Blob) -> str | None:
    """The name of a format or one of `COMPRESSIONS`. None if the first bytes tell nothing."""
    head = blob.read(0, _HEAD_BYTES)
    for magic, format in _FORMATS.items():
        if head.startswith(magic):
            return format
    if head.startswith(ZIP):
        first_member = head[_ZIP_NAME:][: int.from_bytes(head[_ZIP_NAME_SIZE], "little")]
        if first_member.endswith((b"/data.pkl", b"/version")):
            return "pt"
        return "npz" if first_member.endswith(b".npy") else "zip"
    if is_old_torch_file(head):
        return "pt"
    if head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < blob.size:
        return "safetensors"
    if head[_TAR_MAGIC] == b"ustar":
        return "tar"
    return None


def is_old_torch_file(head: bytes) -> bool:
    return head.startswith(_OLD_TORCH_AS_TEXT) or (head.startswith(b"\x80") and _OLD_TORCH in head[:32])


def is_pickle(blob: Blob) -> bool:
    """Three bytes are too few to tell a pickle from raw tokens, so `format_by_content` leaves this out."""
    if not blob.size or blob.read(blob.size - 1, 1) != b".":
        return False
    if blob.read(0, 2) in _PICKLE_STARTS:
        return True
    # Protocols 0 and 1 have no magic. `genops` parses their first opcodes, and runs nothing.
    try:
        opcodes = list(islice(pickletools.genops(blob.read(0, _PICKLE_HEAD_BYTES)), _PICKLE_OPCODES))
    except ValueError:
        return False
    _, _, last_at = opcodes[-1]
    return len(opcodes) == _PICKLE_OPCODES or last_at == blob.size - 1


def is_surely_pickle(blob: Blob) -> bool:
    """A test that raw tokens do not pass by chance, as bytes of text can pass `is_pickle`."""
    return bool(_PICKLED_CONTAINER.match(blob.read(0, 3))) and is_pickle(blob)


def refuse_other_format(blob: Blob, *expected: str) -> None:
    """Call this before blaming a file that a parser refuses: it may be a sound file under the wrong name."""
    found = format_by_content(blob)
    if found in expected:
        return
    if found in COMPRESSIONS:
        raise LatentsError(f"{blob.label} is compressed with {found}. Decompress it.")
    if found is not None:
        raise LatentsError(
            f"{blob.label} is in the format {found!r}, not {expected[0]!r}. "
            f"Give it the extension .{found}, and set no other format=."
        )
    if is_pickle(blob):
        raise LatentsError(
            f"{blob.label} is a plain pickle, not in the format {expected[0]!r}. Whole pickles are not read, since "
            "they can run code. If you trust it, load it with pickle, and save its arrays with np.save or torch.save."
        )
