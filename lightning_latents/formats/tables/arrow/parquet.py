"""Read Parquet files through pyarrow, and compare the checksums that their pages may hold."""

import hashlib
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import BlobStream
from lightning_latents.formats.tables.arrow.arrow_errors import reading
from lightning_latents.storage.files.base import File

_BATCH_BYTES = 32 * 2**20
_BATCH_ROWS = 65536
_READ_BYTES = 4 * 2**20
_REMOTE_TAIL_BYTES = 64 * 1024  # most footers fit, and so take one request
_LOCAL_TAIL_BYTES = 4096  # a second read costs less than the checksum of a longer one
_MAGIC = b"PAR1"
_ENCRYPTED = b"PARE"

# pyarrow does not tell whether a page has a checksum. Its header starts with three int32 members (the type and two
# sizes), and the checksum is a fourth. Thrift writes each of them as the byte 0x15 and a varint.
_HEADER_WITH_CHECKSUM = re.compile(rb"(?:\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")
_HEADER_START_BYTES = 32


def describe(file: File) -> tuple[int, pa.Schema, bytes]:
    """The number of rows, the schema, and a digest of the footer, which saved states hold."""
    footer = _read_footer(file)
    if footer.endswith(_ENCRYPTED):
        raise LatentsError(f"{file.label} is an encrypted Parquet file, which is not read. Save a plain copy of it.")
    with reading("Parquet", file):
        reader = pq.ParquetFile(pa.BufferReader(_MAGIC + footer))
        return _count_rows(reader.metadata), reader.schema_arrow, hashlib.sha256(footer).digest()[:8]


def read_batches(file: File, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """The rows in batches of a bounded size. Every page that is decoded has its checksum compared."""
    options = {"buffer_size": _READ_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    reader = pq.ParquetFile(BlobStream(file), **options)
    # Each row group takes a request for each column, and a file on the hub can have thousands.
    if file.has_rate_limit and reader.metadata.num_row_groups * _READ_BYTES > file.size:
        file_map = file.map()
        reader = pq.ParquetFile(
            pa.BufferReader(pa.foreign_buffer(file_map.address, file_map.size, file_map)), **options
        )
    for number, group in enumerate(_row_groups(reader.metadata)):
        fitting_rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        batch_rows = min(max(fitting_rows, 1), _BATCH_ROWS)
        yield from reader.iter_batches(batch_rows, [number], columns, use_threads=False)


def has_page_checksums(file: File) -> bool:
    """Whether the first page of any column has one. A writer gives them to all pages or, like most, to none."""
    with reading("Parquet", file):
        groups = _row_groups(pq.read_metadata(BlobStream(file)))
        first = next((group for group in groups if group.num_rows), None)
        if first is None:
            return False
        starts = [max(first.column(number).data_page_offset, 0) for number in range(first.num_columns)]
    return any(_HEADER_WITH_CHECKSUM.match(file.read(start, _HEADER_START_BYTES)) for start in starts)


def compare_page_checksums(file: File) -> None:
    """Read all pages of all columns. One that differs from its checksum raises a `LatentsError`."""
    with reading("Parquet", file):
        for _ in read_batches(file):
            pass


def _read_footer(file: File) -> bytes:
    """The end of a file: the metadata, four bytes that give its length, and four of magic."""
    tail_size = min(_REMOTE_TAIL_BYTES if file.is_remote else _LOCAL_TAIL_BYTES, file.size)
    tail = file.read(file.size - tail_size, tail_size)
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if len(tail) < size <= file.size and tail.endswith(_MAGIC):
        return file.read(file.size - size, size)
    return tail[-size:]


def _row_groups(metadata: pq.FileMetaData) -> Iterator[pq.RowGroupMetaData]:
    return map(metadata.row_group, range(metadata.num_row_groups))


def _count_rows(metadata: pq.FileMetaData) -> int:
    """Some writers get the footer's total wrong. Like pyarrow we go by the row groups, if their columns agree."""
    count = sum(group.num_rows for group in _row_groups(metadata))
    if count == metadata.num_rows:
        return int(count)
    for group in _row_groups(metadata):
        for number in range(group.num_columns):
            values = group.column(number).num_values
            is_list = metadata.schema.column(number).max_repetition_level > 0
            if values < group.num_rows or (values > group.num_rows and not is_list):
                raise ValueError(f"a row group claims {group.num_rows:,} rows, but has a column of {values:,} values")
    return int(count)
