"""Hand batches to LitData's own writer, in this process and in order."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch

from lightning_latents.config.secrets import is_url
from lightning_latents.config.values import byte_count, plain
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.latents.manifest import Fields, FieldSpec, is_own_file
from lightning_latents.storage.files.base import is_hidden
from lightning_latents.writing.columns import to_columns
from lightning_latents.writing.targets.disk import local_folder, reporting
from lightning_latents.writing.targets.lock import FolderLock

_INDEX = "index.json"
_STAGING = ".litdata-unfinished"
_CHUNK = re.compile(r"chunk-\d+-\d+(\.zstd(:\d+)?)?\.bin")
_LARGEST_CHUNK = 2**31  # offsets have 32 bits, and a chunk runs over by a row
# The dtypes that LitData cannot write, and those that carry their bits.
_CARRIERS = {
    "bfloat16": torch.int16,
    "uint32": torch.int32,
    "uint64": torch.int64,
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], torch.uint8),
}


class LitDataWriter:
    """Writes batches as a LitData dataset, for `pack --to litdata`. Use it in a `with` block.

    Chunks are made in a hidden folder, and the index moves out of it last. `note` is told of each field that LitData
    cannot store as it is.
    """

    def __init__(
        self, path: str, *, shard_size: int | str, allow_nonfinite: bool, overwrite: bool, note: Callable[[str], None]
    ) -> None:
        if is_url(path):
            raise LatentsError("LitData is written to a folder, not to a URL. Upload the finished folder.")
        self._path = local_folder(path)
        self._shard_size = min(byte_count("shard_size", shard_size), _LARGEST_CHUNK)
        self._allow_nonfinite = allow_nonfinite
        self._overwrite = overwrite
        self._note = note
        self._staging = self._path / _STAGING
        self._fields: Fields | None = None
        self.rows = 0

    def write(self, batch: Mapping[str, Any]) -> None:
        # LitData compares no row with the first, and would misread one of another dtype or rank.
        columns = to_columns(batch, self._fields, self.rows, self._allow_nonfinite)
        if self._fields is None:
            self._fields = {name: column.spec for name, column in columns.items()}
            self._note_changes(self._fields)
        fields = [_writable(batch[name], spec) for name, spec in self._fields.items()]
        with reporting(self._path):
            for values in zip(*fields, strict=True):
                self._cache[self.rows] = dict(zip(self._fields, values, strict=True))
                self.rows += 1

    def __enter__(self) -> "LitDataWriter":
        from litdata.streaming import Cache
        from litdata.streaming.serializers import StringSerializer

        # By default a string that names a file is replaced with the file's content, or pickled.
        strings = StringSerializer()
        strings.can_serialize = lambda data: isinstance(data, str)
        with reporting(self._path), ExitStack() as cleanup:
            self._check_free()  # before the lock too: a folder that is refused stays untouched
            self._path.mkdir(parents=True, exist_ok=True)
            lock = FolderLock(self._path, join=False)
            cleanup.callback(lock.release, remove=True)
            self._check_free()
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging.mkdir()
            cleanup.callback(shutil.rmtree, self._staging, ignore_errors=True)
            self._cache = Cache(str(self._staging), chunk_bytes=self._shard_size, serializers={"str": strings})
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._cleanup, reporting(self._path):
            if kind is not None:
                return
            self._cache.done()
            self._cache.merge()
            (self._path / _INDEX).unlink(missing_ok=True)
            for name in filter(_CHUNK.fullmatch, os.listdir(self._path)):
                (self._path / name).unlink()
            for name in [*filter(_CHUNK.fullmatch, os.listdir(self._staging)), _INDEX]:
                with (self._staging / name).open("rb") as stream:
                    os.fsync(stream.fileno())
                (self._staging / name).replace(self._path / name)

    def _check_free(self) -> None:
        if not self._path.exists():
            return
        names = sorted(name for name in os.listdir(self._path) if not is_hidden(name))
        has_other_index = _INDEX in names and not any(map(_CHUNK.fullmatch, names))
        if has_other_index or any(map(is_own_file, names)):
            raise LatentsError(
                f"{self._path} already holds a dataset of another format. Remove it, or choose another folder."
            )
        if names and not self._overwrite:
            raise LatentsError(
                f"{self._path} already holds {examples(names)}. Choose an empty folder, or set --overwrite, which "
                "removes only the chunks and index of an earlier LitData dataset."
            )

    def _note_changes(self, fields: Fields) -> None:
        for name, spec in fields.items():
            if spec.kind == "arrays":
                raise LatentsError(f"{name!r} holds {spec}, but LitData fixes a list's length. Leave it out.")
            if spec.dtype in _CARRIERS:
                self._note(
                    f"LitData cannot write {spec.dtype}, so {name!r} holds its bits as {_CARRIERS[spec.dtype]}. "
                    f'Read it with Field(dtype="{spec.dtype}"), or .view(torch.{spec.dtype}).'
                )
            elif spec.kind == "json":
                self._note(f"{name!r} is stored as JSON text, since LitData gives all records the keys of the first.")


def _writable(rows: Any, spec: FieldSpec) -> Any:
    if spec.kind == "json":
        return [json.dumps(plain(row)) for row in rows]
    if spec.dtype in _CARRIERS:
        return [row.view(_CARRIERS[spec.dtype]) for row in rows]
    return rows
