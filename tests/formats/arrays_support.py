"""Helpers for the tests of arrays, archives, tokens and Arrow columns."""

import io
import multiprocessing
import tarfile
import warnings
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch

from lightning_latents import LatentDataset, LatentsError, LatentsWarning, Source
from tests.formats.indexed_support import read_all

FORK = multiprocessing.get_context("fork")


def latent(i, shape=(2, 3, 3), dtype="float32"):
    """Its first element is its number."""
    return (i + np.arange(np.prod(shape, dtype=int)).reshape(shape)).astype(dtype)


def latents(numbers, shape=(2, 3, 3), dtype="float32"):
    return np.array([latent(i, shape, dtype) for i in numbers], dtype).reshape(-1, *shape)


def encode(name, content):
    """The bytes that the usual writer for this extension makes of an array, or of a dict of them."""
    if isinstance(content, str | bytes):
        return content.encode() if isinstance(content, str) else content
    stream = io.BytesIO()
    match name.rpartition(".")[2].lower():
        case "npy":
            np.save(stream, content)
        case "npz":
            np.savez(stream, **content)
        case "safetensors":
            stream.write(safetensors.numpy.save(content))
        case "pt":
            torch.save(_as_tensors(content), stream)
        case "bin":
            stream.write(content.tobytes())
        case "zip":
            return zip_of(content)
        case "tar":
            return tar_of(content)
        case "tgz" | "gz":
            return tar_of(content, "w:gz")
        case "parquet":
            pq.write_table(pa.table(content), stream, row_group_size=4)
        case "arrow":
            return arrow_of(content)
    return stream.getvalue()


def _as_tensors(content):
    if isinstance(content, dict):
        return {name: _as_tensors(value) for name, value in content.items()}
    return torch.from_numpy(content) if isinstance(content, np.ndarray) else content


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode(name, content))
    return folder


def write_one(folder, name, content):
    return write(folder, {name: content}) / name


def zip_of(files, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), encode(name, content), compression)
    return stream.getvalue()


def deflated_npz(arrays):
    return zip_of({f"{name}.npy": array for name, array in arrays.items()}, zipfile.ZIP_DEFLATED)


def tar_of(files, mode="w", **options):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode, **options) as archive:
        for name, content in files.items():
            info, data = tarfile.TarInfo(name), encode(name, content)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def arrow_of(columns, new=pa.ipc.new_file, compression=None):
    table, stream = pa.table(columns), io.BytesIO()
    with new(stream, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=4)
    return stream.getvalue()


def column(path, name, **options):
    values = [row[name] for row in read_all(path, fields=[name], **options)]
    return [value.tolist() if isinstance(value, torch.Tensor) else value for value in values]


def numbers(path, **options):
    """The first element of each row's first field."""
    return [int(next(iter(row.values())).flatten()[0]) for row in read_all(path, **options)]


def opened(path, **options):
    """The dataset, and the messages of the warnings that opening it gave."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        dataset = LatentDataset(Source(path, **options))
    return dataset, [str(warning.message) for warning in warned if warning.category is LatentsWarning]


def refused(path, message, **options):
    with pytest.raises(LatentsError, match=message):
        read_all(path, **options)


def exit_codes(function, count=1):
    """Runs a function in several processes at once."""
    processes = [FORK.Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]
