"""Find the folder, files or glob that URLs name."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from lightning_latents.config.secrets import is_url
from lightning_latents.errors import LatentsError, examples
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import Folder
from lightning_latents.storage.remote.connection.clients import is_hub
from lightning_latents.storage.remote.connection.retries import Forbidden
from lightning_latents.storage.remote.folders import RemoteFolder
from lightning_latents.storage.remote.hub_urls import pinned_store, split_hub_url
from lightning_latents.storage.remote.store import SCHEMES, Store


def find_urls(
    urls: Sequence[str], options: Mapping[str, Any] | None, cache: Cache
) -> tuple[Folder, list[list[str]] | None]:
    """A folder, and for each URL the names in it that match, in no order. None stands for the whole folder."""
    roots, keys = zip(*map(split_url, urls), strict=True)
    if len(set(roots)) > 1:
        raise LatentsError(f"The files lie in {examples(dict.fromkeys(roots))}. Give each as a source of its own.")
    store = pinned_store(roots[0], options) if is_hub(roots[0]) else Store.of(roots[0], options)
    whole_folder = _whole_folder(store, keys[0], urls[0], cache) if len(urls) == 1 else None
    if whole_folder:
        return whole_folder, None

    bases = [_fixed_parent(key) for key in keys]
    common = posixpath.commonpath(bases)
    folder = RemoteFolder(store, common, cache, is_dataset=len(urls) == 1)
    patterns = [key[len(common) :].lstrip("/") for key in keys]
    folder.look_up([pattern for pattern in patterns if not _is_glob(pattern)])
    matches = [_matches(folder, store, pattern) for pattern in patterns]

    # As on a disk, the folder is the files' common parent, which may lie below the glob's first wildcard.
    deeper = posixpath.commonpath([posixpath.dirname(name) for names in matches for name in names])
    if deeper:
        folder = RemoteFolder(store, f"{common}/{deeper}".strip("/"), cache)
        matches = [[name[len(deeper) + 1 :] for name in names] for names in matches]
    return folder, matches


def split_url(url: str) -> tuple[str, str]:
    """The store's root, and the key."""
    if not is_url(url):
        raise LatentsError(f"{url} is a local path in a list of URLs. Give each as a source of its own.")
    if is_hub(url):
        root, key = split_hub_url(url)
        return root, _normalised(key)
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    host, _, key = rest.partition("/")
    if scheme not in SCHEMES or not host:
        raise LatentsError(
            f"Cannot read {url}: a URL starts with s3://, gs://, az:// or https://, then the bucket, or with hf://."
        )
    if scheme.startswith("http"):
        key = unquote(key)
    return f"{scheme}://{host}", _normalised(key)


def _normalised(key: str) -> str:
    return posixpath.normpath("/" + key.lstrip("/"))[1:]


def _whole_folder(store: Store, key: str, url: str, cache: Cache) -> RemoteFolder | None:
    """A name with a suffix is first tried as a file, so that reading one needs no right to list."""
    has_suffix = "." in posixpath.basename(key) and not url.endswith("/")
    if "*" in key:
        return None
    folder = RemoteFolder(store, key, cache)
    if has_suffix and not _is_glob(key):
        try:
            if store.stat(key):
                return None
        except Forbidden:
            if folder.can_list() and not any(folder.children()):
                raise
    if not folder.can_list():
        return None if _is_glob(key) else folder
    return folder if any(folder.children()) else None


def _matches(folder: RemoteFolder, store: Store, pattern: str) -> list[str]:
    url = f"{folder.label}/{pattern}".rstrip("/")
    if pattern and "*" not in pattern and folder.find(pattern):
        return [pattern]
    if not _is_glob(pattern):
        if pattern and any(folder.children(pattern)):
            raise LatentsError(
                f"{url} is a folder, but a list or glob in `path` must name files. "
                "Give its parent folder, or give each folder as a source of its own."
            )
        folder.raise_refusal()
        raise LatentsError(f"{url} does not exist. Correct the URL, or the endpoint in storage_options.")
    if store.is_web:
        raise LatentsError(f"{url} is a glob, but a web server cannot be listed. Give a list of the files' URLs.")
    names = list(dict.fromkeys(_glob(folder, "", pattern.split("/"))))
    if not names:
        folder.raise_refusal()
        raise LatentsError(f"No file matches {url}. Correct the pattern.")
    return names


def _glob(folder: Folder, parent: str, parts: Sequence[str]) -> Iterator[str]:
    part, *rest = parts
    if rest and not _is_glob(part):
        yield from _glob(folder, f"{parent}{part}/", rest)
        return
    folders, files = folder.children(parent)
    if part == "**":
        yield from _glob(folder, parent, rest or ["*"])
        for name in folders:
            yield from _glob(folder, f"{parent}{name}/", parts)
    elif rest:
        for name in folders:
            if fnmatchcase(name, part):
                yield from _glob(folder, f"{parent}{name}/", rest)
    else:
        yield from (parent + name for name in files if fnmatchcase(name, part))


def _is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def _fixed_parent(key: str) -> str:
    parent = posixpath.dirname(key)
    return _fixed_parent(parent) if _is_glob(parent) else parent
