"""A folder on a local or mounted disk."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_latents.errors import LatentsError
from lightning_latents.storage.files.atomic import atomic_write
from lightning_latents.writing.targets.base import PROGRESS, Target
from lightning_latents.writing.targets.lock import FolderLock


class DiskTarget(Target):
    """Files are written in the progress folder, and renamed into place."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = local_folder(path)
        self.label = str(self._path)
        self._lock: FolderLock | None = None

    def sizes(self, folder: str = "") -> dict[str, int]:
        sizes = {}
        with reporting(self._path), suppress(FileNotFoundError):
            for path in (self._path / folder).iterdir():
                sizes[path.name] = 0  # a broken link, or a file that has just gone
                with suppress(FileNotFoundError):
                    sizes[path.name] = path.stat().st_size
        return sizes

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes | None:
        with reporting(self._path), suppress(FileNotFoundError), (self._path / name).open("rb") as stream:
            if span is None:
                return stream.read()
            stream.seek(span[0])
            return stream.read(span[1] - span[0])
        return None

    def put(self, name: str, pieces: Iterable[Any], *, sync: bool = True) -> None:
        path = self._path / name
        partial = self._path / PROGRESS / f"{path.name}.partial"
        with reporting(self._path), atomic_write(path, partial, sync=sync) as stream:
            stream.writelines(pieces)

    def remove(self, names: Sequence[str]) -> None:
        with reporting(self._path):
            for name in names:
                (self._path / name).unlink(missing_ok=True)

    def sync(self) -> None:
        with reporting(self._path):
            descriptor = os.open(self._path, os.O_RDONLY)
        with suppress(OSError):  # not every file system can sync a folder
            os.fsync(descriptor)
        os.close(descriptor)

    def lock(self) -> str:
        with reporting(self._path):
            self._path.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(self._path, join=False)
            (self._path / PROGRESS).mkdir(exist_ok=True)
        return ""

    def join(self, key: str) -> None:
        with reporting(self._path):
            self._lock = FolderLock(self._path, join=True)

    def release(self, *, finished: bool = False) -> None:
        if self._lock is None:
            return
        with reporting(self._path):
            if finished:
                shutil.rmtree(self._path / PROGRESS, ignore_errors=True)
            self._lock.release(remove=finished)
        self._lock = None


def local_folder(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise LatentsError(f"Expected the path of a folder to write, not {path!r}.")
    if re.match(r"(s3a?|gs|az|abfss?):/", text):
        raise LatentsError("A Path drops a slash of a URL, and would name a local folder. Give the URL as a string.")
    return Path(os.path.expanduser(text)).absolute()


@contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """Turn a failure of the file system into an error that names the folder."""
    try:
        yield
    except OSError as error:
        raise LatentsError(
            f"Cannot write to {folder}: {error.strerror}. Make room or correct the path, and run it again."
        ) from error
