"""Tiny datasets for what 839d40b can neither write nor read."""

import struct

import h5py
import numpy as np
import torch

from lightning_latents import LatentWriter
from tests.release.datasets import place


def write_newer(folder):
    documents = [np.arange(2 + row % 7, dtype=np.int32) + 10 * row for row in range(40)]
    for rows in (range(30), range(30, 40)):
        with LatentWriter(folder / "chat", append=rows.start > 0) as writer:
            speakers = [f"speaker {row**2 % 11}" for row in rows]
            writer.write({"id": list(rows), "tokens": [documents[row] for row in rows], "speaker": speakers})

    with LatentWriter(folder / "captions") as writer:
        writer.write({"text": [[torch.full((1 + row % 3, 2), row), torch.full((2, 2), -row)] for row in range(12)]})

    np.arange(24, dtype=np.float32).tofile(folder / "rows.f32")
    with h5py.File(folder / "chunked.h5", "w") as file:
        file.create_dataset("latent", data=np.arange(48, dtype=np.float16).reshape(12, 4), chunks=(5, 4))
    write_megatron(place(folder / "megatron/text.bin"), documents)


def write_megatron(path, documents):
    sizes = np.array([len(document) for document in documents], "<i4")
    int32 = 4
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, int32, len(sizes), len(sizes) + 1)
    offsets = 4 * (np.cumsum(sizes, dtype="<i8") - sizes)
    path.with_suffix(".idx").write_bytes(
        header + sizes.tobytes() + offsets.tobytes() + np.arange(len(sizes) + 1).tobytes()
    )
    np.concatenate(documents).tofile(path)
