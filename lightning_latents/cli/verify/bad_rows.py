"""The file in which `verify` lists the bad rows."""

import os
from pathlib import Path

from lightning_latents.arrays import Ints
from lightning_latents.dataset.select.listed import INDEX_HEADER
from lightning_latents.errors import LatentsError
from lightning_latents.storage.files.atomic import atomic_write

_LINES_AT_ONCE = 65536


def check_writable(path: Path) -> None:
    """Refuse a bad `--bad-rows` before the pass, which may take hours."""
    if path.suffix.lower() in (".json", ".npy"):
        raise LatentsError(f"--bad-rows writes text, but {path} would be read as {path.suffix}. Use .txt.")
    if not os.access(path.parent, os.W_OK | os.X_OK) or (path.exists() and not path.is_file()):
        raise LatentsError(f"Cannot write {path}. Give --bad-rows a file in a folder that exists and is writable.")
    if not path.exists():
        return
    with path.open("rb") as stream:
        first_line = stream.readline(64).strip()
    if first_line not in (b"", INDEX_HEADER.encode()):
        raise LatentsError(f"{path} exists, and is not a list that verify wrote. Give --bad-rows a new file.")


def free_name() -> Path:
    """A name that no file has. An earlier list may be in use, for other data."""
    name = "bad-rows.txt"
    number = 1
    while os.path.lexists(name):
        number += 1
        name = f"bad-rows-{number}.txt"
    return Path(name)


def write_rows(path: Path, rows: Ints) -> None:
    # A list that was cut short would pass for a whole one.
    try:
        with atomic_write(path) as stream:
            stream.write(f"{INDEX_HEADER}\n".encode())
            for start in range(0, len(rows), _LINES_AT_ONCE):
                stream.writelines(b"%d\n" % row for row in rows[start : start + _LINES_AT_ONCE].tolist())
    except OSError as error:
        raise LatentsError(f"Cannot write {path}: {error.strerror}. Choose another file with --bad-rows.") from error
