"""Open an Arrow IPC table after checking what it claims to inflate to.

pyarrow does the reading, but it would allocate any size, and does not tell the sizes beforehand. So they are taken from
each message's metadata, which is a FlatBuffer.
"""

import struct
from collections.abc import Iterator
from typing import Any

_FILE_MAGIC = b"ARROW1\0\0"
# Field numbers in Arrow's Message.fbs.
_HEADER = 2
_NODES = 1
_BUFFERS = 2
_COMPRESSION = 3


def checked_batches(buffer: Any, limit: int) -> tuple[Iterator[Any], bool]:
    """The record batches of an IPC file or stream, and whether any is compressed."""
    import pyarrow as pa

    # A file is a stream between a magic and a footer. Reading it as one reads exactly the messages that were checked.
    is_file = buffer[: len(_FILE_MAGIC)].to_pybytes() == _FILE_MAGIC
    stream = buffer[len(_FILE_MAGIC) :] if is_file else buffer
    inflated = 0
    values = 0
    is_compressed = False
    for message in pa.ipc.MessageReader.open_stream(stream):
        if message.type == "schema":
            continue
        if message.type != "record batch":
            raise ValueError(f"it holds a {message.type}")
        metadata = message.metadata.to_pybytes()
        root = _number("<I", metadata, 0)
        batch = _child(metadata, root, _HEADER)
        values += sum(length for length, _ in _pairs(metadata, _child(metadata, batch, _NODES)))
        if _child(metadata, batch, _COMPRESSION):
            is_compressed = True
            buffers = _pairs(metadata, _child(metadata, batch, _BUFFERS))
            # A compressed buffer starts with its inflated size, or with -1 if it is stored as it is.
            inflated += sum(max(_number("<q", message.body, start), 0) for start, size in buffers if size)
    # A column of nulls takes no bytes until it is read, and then 8 for each.
    inflated = max(inflated, 8 * values)
    if inflated > limit:
        raise ValueError(f"it claims to inflate to {inflated:,} bytes, above the limit of {limit:,}")
    return iter(pa.ipc.open_stream(stream)), is_compressed


def _child(data: bytes, table: int, number: int) -> int:
    """Where the table or vector in a field of a FlatBuffers table lies, or 0 if the field is absent."""
    slots = table - _number("<i", data, table)
    slots_size = _number("<H", data, slots)
    slot = 4 + 2 * number
    place = _number("<H", data, slots + slot) if slot < slots_size else 0
    if not place:
        return 0
    return table + place + _number("<I", data, table + place)


def _pairs(data: bytes, vector: int) -> Iterator[tuple[int, int]]:
    """The items of a vector whose items are two 64-bit numbers each."""
    count = _number("<I", data, vector) if vector else 0
    return struct.iter_unpack("<QQ", data[vector + 4 : vector + 4 + 16 * count])


def _number(layout: str, data: Any, offset: int) -> int:
    return int(struct.unpack_from(layout, data, offset)[0])
