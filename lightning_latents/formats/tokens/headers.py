"""The headers that token files carry: llm.c's, and the LITPKDS of lit-llama and early LitGPT."""

import struct
from dataclasses import dataclass

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.storage.files.base import File

# Megatron's, which LITPKDS has taken over. 6 and 7 are floats, and fairseq added 9 and 10.
DTYPE_CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32", 10: "uint64"}

LITPKDS_MAGIC = b"LITPKDS"
_LITPKDS = struct.Struct("<7xQBQ")  # version, dtype code, count

_LLMC = struct.Struct("<iii")  # magic, version, count
_LLMC_SIZE = 1024
_LLMC_DTYPES = {20240520: "uint16", 20240801: "uint32"}
_LLMC_MAGICS = range(20240101, 20250101)  # dates, which its models and benchmarks start with too

_PIECE_BYTES = 2**22


@dataclass(frozen=True)
class TokenHeader:
    """What a header, or an index in another file, says about a file's tokens."""

    witness: str  # where it says so, for messages
    dtype: str
    start: int
    count: int | None  # None if it does not say: the tokens then fill the file


class UnreadableIndex(Exception):
    """An index may belong to a file of tokens, but does not give the dtype. The argument continues a sentence."""


def read_header(file: File, head: bytes) -> TokenHeader | None:
    """`head` is the start of the file. None if it has no header that is known here."""
    if head.startswith(LITPKDS_MAGIC):
        return _read_litpkds(file, head)
    magic, version, count = _LLMC.unpack_from(head.ljust(_LLMC.size, b"\xff"))
    if magic in _LLMC_DTYPES:
        return TokenHeader("its llm.c header", _LLMC_DTYPES[magic], _LLMC_SIZE, count)
    is_padded = not any(head[_LLMC_SIZE // 2 : _LLMC_SIZE])
    if magic in _LLMC_MAGICS and 0 < version < 16 and is_padded:
        raise LatentsError(
            f"{file.label} is an llm.c file of the kind {magic}, which is not tokens. "
            "Choose the files of tokens with a glob."
        )
    # Forks of llm.c choose magic numbers of their own. A count that fits the file's size shows the header all the same.
    if count > 0 and not any(head[_LLMC.size : _LLMC_SIZE]):
        for dtype in _LLMC_DTYPES.values():
            if file.size == _LLMC_SIZE + count * ITEM_SIZES[dtype]:
                return TokenHeader("its header in the layout of llm.c", dtype, _LLMC_SIZE, count)
    return None


def count_tokens(file: File, header: TokenHeader) -> int:
    """The header's count, if the file's size agrees. Zeros after the last token are padding."""
    size = ITEM_SIZES[header.dtype]
    count = (file.size - header.start) // size if header.count is None else header.count
    end = header.start + count * size
    problem = (
        f"{file.label} has {file.size:,} bytes, but by {header.witness} its {count:,} {header.dtype} tokens "
        f"need {end:,}."
    )
    if count < 0 or file.size < end:
        raise LatentsError(f"{problem} It was truncated or replaced: restore it, or copy it again.")
    if any(file.read(at, _PIECE_BYTES).strip(b"\0") for at in range(end, file.size, _PIECE_BYTES)):
        raise LatentsError(
            f"{problem} The rest would be lost. If files were joined or appended to, keep each as it was written. "
            "Otherwise restore it."
        )
    return count


def dtype_of_code(code: int, label: str) -> str:
    if code not in DTYPE_CODES:
        raise LatentsError(
            f"{label} gives the dtype code {code}, which stands for no whole numbers, so the values are not tokens. "
            "Choose the files of tokens with a glob."
        )
    return DTYPE_CODES[code]


def _read_litpkds(file: File, head: bytes) -> TokenHeader:
    if len(head) < _LITPKDS.size:
        raise LatentsError(f"{file.label} ends within its LITPKDS header. It was truncated: restore it.")
    version, code, count = _LITPKDS.unpack_from(head)
    if version != 1:
        raise LatentsError(
            f"{file.label} has a LITPKDS header of version {version}, and only version 1 is read. "
            "Save its tokens with np.save."
        )
    return TokenHeader("its LITPKDS header", dtype_of_code(code, file.label), _LITPKDS.size, count)
