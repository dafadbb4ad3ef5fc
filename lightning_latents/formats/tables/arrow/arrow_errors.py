"""Turn what pyarrow raises into errors that name the file and the true cause."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import not_valid
from lightning_latents.storage.files.base import File


@contextmanager
def reading(kind: str, file: File) -> Iterator[None]:
    """Surrounds pyarrow's work on a user's file. `kind` is "Parquet" or "Arrow"."""
    try:
        yield
    except pa.ArrowNotImplementedError as error:
        raise LatentsError(
            f"{file.label} uses a part of {kind} that pyarrow {pa.__version__} does not read ({error!s:.200}). "
            "Upgrade pyarrow, or write the file again."
        ) from error
    except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # It comes from writing the cache. Arrow's own have no number.
        raise not_valid(file, kind, error) from error
