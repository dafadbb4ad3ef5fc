"""Tell a file's format by its first bytes, to explain why it is not what its name says."""

from lightning_latents.formats.arrays.blobs import Blob

NPY = b"\x93NUMPY"
ZIP = b"PK\3\4"
GZIP = b"\x1f\x8b\x08"
OLD_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # after the pickle's protocol, before torch 1.6

COMPRESSIONS = ("gzip", "zstd")

_FORMATS = {NPY: "npy", b"PAR1": "parquet", b"ARROW1": "arrow", GZIP: "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_HEAD_BYTES = 512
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
    if head.startswith(b"\x80") and OLD_TORCH in head[:32]:
        return "pt"
    if head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < blob.size:
        return "safetensors"
    return None
