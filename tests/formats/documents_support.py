"""Writers of documents in the layouts of Megatron, datatrove and Dolma, and what their blocks should hold."""

import csv
import gzip
import io
import struct
from itertools import pairwise

import numpy as np

END = 0  # the id that ends a document, and lies nowhere else


def documents_of(lengths, seed=0, largest=30_000):
    rng = np.random.default_rng(seed)
    return [[*rng.integers(1, largest, length - 1).tolist(), END] if length else [] for length in lengths]


def stream_of(documents):
    return [token for document in documents for token in document]


def ends_of(documents):
    return np.cumsum([len(document) for document in documents], dtype="<i8")


def megatron_files(documents, stem="a", dtype="uint16", sentence=None):
    """With `sentence`, a document is cut into sequences of that length."""
    lengths, firsts = [], [0]
    for document in documents:
        step = sentence or max(len(document), 1)
        lengths += [len(document[at : at + step]) for at in range(0, len(document), step)]
        firsts.append(len(lengths))
    offsets = np.cumsum([0, *lengths], dtype="<i8")[:-1] * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"uint16": 8, "int32": 4}[dtype], len(lengths), len(firsts))
    tables = np.array(lengths, "<i4").tobytes() + offsets.tobytes() + np.array(firsts, "<i8").tobytes()
    return {f"{stem}.bin": np.array(stream_of(documents), dtype).tobytes(), f"{stem}.idx": header + tables}


def datatrove_files(documents, stem="a", dtype="uint32"):
    return {
        f"{stem}.ds": np.array(stream_of(documents), dtype).tobytes(),
        f"{stem}.ds.index": ends_of(documents).tobytes(),
        f"{stem}.ds.metadata": b"gpt2|4\n",
    }


def dolma_files(documents, stem="a", dtype="uint16"):
    text = io.StringIO()
    for number, (start, end) in enumerate(pairwise([0, *ends_of(documents)])):
        csv.writer(text).writerow([start, end, f'an id, with "#{number}"\n7,8', "s3://bucket/é.json.gz", number])
    return {
        f"{stem}.npy": np.array(stream_of(documents), dtype).tobytes(),
        f"{stem}.csv.gz": gzip.compress(text.getvalue().encode(), mtime=0),
    }


def blocks_of(shards, size, stride=None):
    """The tokens and the positions of each block, worked out token by token."""
    blocks = []
    for documents in shards:
        stream = stream_of(documents)
        owners = [number for number, document in enumerate(documents) for _ in document]
        for start in range(0, len(stream) - size + 1, stride or size):
            own = owners[start : start + size]
            blocks.append((stream[start : start + size], [at - own.index(owner) for at, owner in enumerate(own)]))
    return blocks


def blocks_in(batch, name="tokens"):
    return list(zip(batch[name].tolist(), batch["position_ids"].tolist(), strict=True))
