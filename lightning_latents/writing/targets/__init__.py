"""Where a writer puts its files: a folder on a disk, or in an object store."""

import os
from collections.abc import Mapping
from typing import Any

from lightning_latents.config.secrets import is_url
from lightning_latents.errors import LatentsError
from lightning_latents.writing.targets.base import Target
from lightning_latents.writing.targets.bucket import BucketTarget
from lightning_latents.writing.targets.disk import DiskTarget


def open_target(path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> Target:
    """Nothing is touched yet."""
    if isinstance(path, str) and is_url(path):
        return BucketTarget(path, storage_options)
    target = DiskTarget(path)
    if storage_options:
        raise LatentsError(f"storage_options is for a URL, but {target.label} is a folder. Give a URL, or remove it.")
    return target
