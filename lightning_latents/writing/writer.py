"""`LatentWriter`: one process writes a dataset from start to end."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

from lightning_latents.config.values import byte_count, flag
from lightning_latents.errors import LatentsError
from lightning_latents.writing.columns import to_columns
from lightning_latents.writing.folder import OutputFolder
from lightning_latents.writing.records import Progress
from lightning_latents.writing.shards import DEFAULT_SHARD_SIZE, ShardWriter


class LatentWriter:
    """Write batches of rows as safetensors shards with a manifest. Use it in a `with` block.

    The dataset is finished, and can be opened, only when the block ends without an exception.

    Args:
        path: A new or empty folder or URL, or one that an earlier run with the same provenance left unfinished.
        provenance: What made the rows (encoder, revision, scale), as JSON values. `Source(expect=)` checks it.
        shard_size: The most data in a shard: bytes, or a size such as "1GB". Up to three shards are in memory.
        allow_nonfinite: Store NaN and infinity, which are refused by default.
        resume: Keep the rows that an earlier run stored, finished or not. `rows` then tells where to go on.
        overwrite: Replace the dataset in the folder. Other files are left alone.
        append: Add the rows to the finished dataset in the folder, if there is one. It must have the same fields and
            provenance, and stays readable meanwhile.
        storage_options: For a URL, the object store's settings, as in `Source`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        provenance: Mapping[str, Any] | None = None,
        shard_size: int | str = DEFAULT_SHARD_SIZE,
        allow_nonfinite: bool = False,
        resume: bool = False,
        overwrite: bool = False,
        append: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder = OutputFolder(path, provenance, storage_options, overwrite=overwrite, append=append)
        self._shard_size = byte_count("shard_size", shard_size)
        self._allow_nonfinite = flag("allow_nonfinite", allow_nonfinite)
        self._resume = flag("resume", resume)
        if resume and overwrite:
            raise LatentsError("resume=True keeps the stored rows, and overwrite=True removes them. Choose one.")
        self._shards: ShardWriter | None = None
        self._rows = 0
        self._was_finished = False

    @property
    def rows(self) -> int:
        """The rows written so far, with those that `resume` or `append` kept: the number that the next row gets."""
        return self._rows

    def write(self, batch: Mapping[str, Any]) -> None:
        """Add rows. They are copied, so the tensors may be reused at once.

        A field is a tensor or array with the rows along its first axis, or a list of tensors of uneven shapes, of
        numbers, of strings, of bytes, of lists of tensors, or of dicts or lists of strings, which are stored as JSON.
        The first batch settles the fields. A batch is taken whole or refused whole.
        """
        if self._was_finished:
            raise LatentsError(
                f"{self._folder.label} was finished with {self._rows:,} rows, so it takes no more. "
                "To add rows to it, set append=True."
            )
        if self._shards is None:
            raise LatentsError("The writer is not open. Call write() inside `with LatentWriter(path) as writer:`.")
        columns = to_columns(batch, self._shards.fields, self.rows, self._allow_nonfinite)
        count = max((column.rows for column in columns.values()), default=0)
        rows, skipped = self._number(count)
        self._shards.add(columns, rows, skipped)
        self._rows += count + len(skipped)

    def __enter__(self) -> "LatentWriter":
        if self._shards is not None:
            raise LatentsError(f"This writer of {self._folder.label} is already open. Use one `with` block.")
        finished_rows = self._folder.finished_rows(None) if self._resume else None
        self._was_finished = finished_rows is not None
        if finished_rows is not None:
            self._rows = finished_rows
            return self
        progress = self._begin()
        self._rows = progress.stop
        self._shards = ShardWriter(self._folder, progress.fields, self._shard_size)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        shards = self._shards
        self._shards = None
        if shards is None:
            return
        try:
            if kind is None:
                shards.close()
                self._folder.finish(self._rows)
            else:
                with suppress(LatentsError):  # the caller's own error matters more
                    shards.close()
        finally:
            self._folder.release()

    def _number(self, count: int) -> tuple[Sequence[int], Mapping[int, str]]:
        """The places of the next rows in the input, and the skipped places around them."""
        return range(self._rows, self._rows + count), {}

    def _begin(self) -> Progress:
        return self._folder.begin(None, Progress.before_first_gap if self._resume else None)
