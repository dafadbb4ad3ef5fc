"""Read Arrow IPC through pyarrow, in both of its forms: the file, which is also Feather, and the stream."""

import hashlib
from collections.abc import Iterator

import pyarrow as pa

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import BlobStream
from lightning_latents.formats.base import spread
from lightning_latents.formats.derived import ColumnWriter, derive
from lightning_latents.formats.tables.arrow.arrow_errors import reading
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File
from lightning_latents.storage.memory.maps import Map

_VERSION = 3  # of the cached facts, and of the rules by which rows are counted
_SAMPLES = 4
_SAMPLE_BYTES = 4096
_FILE_MAGIC = b"ARROW1"
_FIRST_FEATHER_MAGIC = b"FEA1"
_END_MARK = b"\xff" * 4 + bytes(4)
_OLD_END_MARK = bytes(4)  # before Arrow 0.15


def describe(file: File, cache: Cache) -> tuple[int, pa.Schema, bytes]:
    """The number of rows, the schema, and a digest of a sample of the content, which saved states hold.

    Counting takes a pass over the file, so the count is cached, and the digest with it.
    """
    magic = file.read(0, len(_FILE_MAGIC))
    if magic.startswith(_FIRST_FEATHER_MAGIC):
        raise LatentsError(
            f"{file.label} is in version 1 of Feather, which is not read. Write it again with pyarrow.feather, whose "
            "default is version 2."
        )

    def fill(writer: ColumnWriter) -> None:
        file_map = file.map()
        with reading("Arrow", file):
            writer.metadata["rows"] = sum(batch.num_rows for batch in read_batches(file_map, file.label))
        writer.metadata["digest"] = _sample_digest(_as_buffer(file_map))
        writer.metadata["notes"] = file.take_notes()

    facts = derive(cache, "indexes", f"{_VERSION} arrow {file.identity}", fill).metadata
    file.add_notes(facts["notes"])
    open_reader = pa.ipc.open_file if magic == _FILE_MAGIC else pa.ipc.open_stream
    with reading("Arrow", file):
        return facts["rows"], open_reader(BlobStream(file)).schema, bytes.fromhex(facts["digest"])


def read_batches(file_map: Map, label: str) -> Iterator[pa.RecordBatch]:
    """The record batches. Unless they are compressed, their buffers lie in the map."""
    buffer = _as_buffer(file_map)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if buffer[: len(_FILE_MAGIC)].to_pybytes() == _FILE_MAGIC:
        reader = pa.ipc.open_file(buffer, options=options)
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return

    source = pa.BufferReader(buffer)
    batches = pa.ipc.open_stream(source, options=options)
    end_of_rows = source.tell()
    try:
        for batch in batches:
            end_of_rows = source.tell()
            yield batch
    except (pa.ArrowInvalid, OSError) as error:
        if source.tell() < buffer.size:
            raise
        raise ValueError("it ends inside a record batch, so it is truncated") from error
    _check_end(buffer[end_of_rows : source.tell()].to_pybytes(), buffer[source.tell() :], label)


def _as_buffer(file_map: Map) -> pa.Buffer:
    return pa.foreign_buffer(file_map.address, file_map.size, base=file_map)


def _sample_digest(content: pa.Buffer) -> str:
    digest = hashlib.sha256(b"%d" % content.size)
    for start in spread(max(content.size - _SAMPLE_BYTES, 0) + 1, _SAMPLES):
        digest.update(content[start : start + _SAMPLE_BYTES])
    return digest.hexdigest()[:16]


def _check_end(after_rows: bytes, unread: pa.Buffer, label: str) -> None:
    """pyarrow stops without a word at the first end mark, and at the end of a file that has none."""
    if not after_rows.endswith(_END_MARK) and after_rows != _OLD_END_MARK:
        raise LatentsError(
            f"{label} lacks the mark that ends an Arrow stream, so it was either truncated or never closed by its "
            "writer. Restore it, or write it again and close the writer."
        )
    if any(memoryview(unread)):
        raise LatentsError(
            f"{label} goes on for {unread.size:,} bytes after the end of its Arrow stream, and any rows in them would "
            "be lost. Keep each stream in a file of its own."
        )
