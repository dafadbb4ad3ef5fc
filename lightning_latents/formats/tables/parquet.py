"""Read Parquet files through pyarrow, and compare the checksums that their pages may hold."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_latents.formats.arrays.blobs import Stream, not_valid
from lightning_latents.storage.files.base import File

_BATCH_BYTES = 32 * 2**20
_BATCH_ROWS = 65536
_READ_BYTES = 4 * 2**20

# pyarrow does not tell whether a page has a checksum. Its header starts with three int32 members (the type and two
# sizes), and the checksum is a fourth. Thrift writes each of them as the byte 0x15 and a varint.
_HEADER_WITH_CHECKSUM = re.compile(rb"(?:\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")
_HEADER_START_BYTES = 32


def read_batches(file: File, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """The rows in batches of a bounded size. Every page that is decoded has its checksum compared."""
    reader = pq.ParquetFile(Stream(file), buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True)
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        fitting_rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        batch_rows = min(max(fitting_rows, 1), _BATCH_ROWS)
        yield from reader.iter_batches(batch_rows, [number], columns, use_threads=False)


def check_page_checksums(file: File) -> bool:
    """Compare the checksums of all pages of all columns, and return whether the file has any.

    Most writers store none, and such a file is not read. A page that differs raises a `LatentsError`.
    """
    try:
        if not any(map(_HEADER_WITH_CHECKSUM.match, _first_page_headers(file))):
            return False
        for _ in read_batches(file):
            pass
    except (pa.ArrowException, OSError, ValueError) as error:
        raise not_valid(file, "Parquet", error) from error
    return True


def _first_page_headers(file: File) -> Iterator[bytes]:
    """The start of each column's first data page. A writer gives checksums to all pages of a column or to none."""
    metadata = pq.read_metadata(Stream(file))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    filled = next((group for group in groups if group.num_rows), None)
    if filled is None:
        return
    for number in range(filled.num_columns):
        yield file.read(max(filled.column(number).data_page_offset, 0), _HEADER_START_BYTES)
