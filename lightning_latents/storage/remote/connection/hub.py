"""Single requests to the Hugging Face hub. `huggingface_hub` knows the addresses, and finds the user's token.

A `Request`'s options hold the commit, so every answer is about one version of the repository.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_latents.storage.remote.connection.failures import Cause, Failure, cause_of_status
from lightning_latents.storage.remote.connection.messages import PIECE_BYTES, Request, Stat, cut

_CODE = re.compile(r"\w{1,60}")
_NO_ACCESS = (
    "Check the name, which for a dataset starts with hf://datasets/. For a private or gated repository, accept its "
    "terms on its page, and run `hf auth login` or set HF_TOKEN."
)
_WAYS_OUT = {"RepoNotFound": _NO_ACCESS, "RevisionNotFound": "Correct what follows the @: a branch, a tag or a commit."}


@dataclass(frozen=True)
class _Repository:
    """A repository at one revision, and the way to it."""

    name: str
    kind: str
    revision: str
    endpoint: str | None
    timeout: float

    @classmethod
    def of(cls, root: str, options: str) -> "_Repository":
        *prefix, owner, name = root.removeprefix("hf://").split("/")
        kind = prefix[0].removesuffix("s") if prefix else "model"
        settings = json.loads(options)
        endpoint = settings.get("endpoint", "").rstrip("/") or None
        return cls(f"{owner}/{name}", kind, settings["revision"], endpoint, settings["timeout"])

    @property
    def version(self) -> dict[str, Any]:
        """The arguments that most functions of `huggingface_hub` take."""
        return {"repo_type": self.kind, "revision": self.revision}


def answer(request: Request) -> Iterator[Any]:
    try:
        yield from _answer(_Repository.of(request.root, request.options), request)
    except Exception as error:
        failure = _as_failure(error)
        is_missing_folder = request.verb in ("list", "walk") and "EntryNotFound" in failure.reason
        if not is_missing_folder:
            raise failure from None


def downloaded_path(root: str, options: str, key: str) -> str | None:
    """Where the hub's own cache has this version of a file, if it does."""
    from huggingface_hub import try_to_load_from_cache

    repository = _Repository.of(root, options)
    path = try_to_load_from_cache(repository.name, key, **repository.version)
    return os.path.abspath(path) if isinstance(path, str) else None


def _answer(repository: _Repository, request: Request) -> Iterator[Any]:
    from huggingface_hub import HfApi

    api = HfApi(endpoint=repository.endpoint)
    if request.verb == "commit":
        yield api.repo_info(repository.name, expand=["sha"], timeout=repository.timeout, **repository.version).sha
    elif request.verb == "head":
        entries = api.get_paths_info(repository.name, [request.key], **repository.version)
        yield from filter(None, map(_stat, entries))
    elif request.verb == "get":
        yield from _get(repository, request)
    else:
        tree = api.list_repo_tree(repository.name, request.key, recursive=request.verb == "walk", **repository.version)
        yield [(entry.path, _stat(entry)) for entry in tree]


def _stat(entry: Any) -> Stat | None:
    """None for a folder. A blob's id depends on its content alone, so the cache outlives a new commit."""
    return Stat(entry.size, entry.blob_id, 0) if hasattr(entry, "blob_id") else None


def _get(repository: _Repository, request: Request) -> Iterator[Any]:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    url = hf_hub_url(repository.name, request.key, endpoint=repository.endpoint, **repository.version)
    headers = build_hf_headers(headers={"Accept-Encoding": "identity"})
    if request.span:
        headers["Range"] = f"bytes={request.span[0]}-{request.span[1] - 1}"
    # The hub redirects to another host, and the session does not take the token there.
    with get_session().stream("GET", url, headers=headers, timeout=repository.timeout) as response:
        response.raise_for_status()
        is_part = "Content-Range" in response.headers
        size = int(response.headers["Content-Range" if is_part else "Content-Length"].rpartition("/")[2])
        yield Stat(size, request.etag, 0)  # Within a commit no file changes.
        pieces = response.iter_bytes(PIECE_BYTES)
        yield from cut(pieces, *request.span) if request.span and not is_part else pieces


def _as_failure(error: Exception) -> Failure:
    """Only a status, a code or a class is told. An error's text can quote the token, or a signed address."""
    class_name = type(error).__name__
    response = getattr(error, "response", None)
    if response is not None:
        code = response.headers.get("X-Error-Code", "")
        reason = f"HTTP {response.status_code}" + (f", {code}" if _CODE.fullmatch(code) else "")
        if response.status_code in (401, 403):
            return Failure(reason, Cause.CREDENTIALS, _NO_ACCESS)
        return Failure(reason, cause_of_status(response.status_code), _WAYS_OUT.get(code))
    if isinstance(error, ImportError):
        return Failure("huggingface_hub is missing", Cause.SETTINGS, "Run: pip install 'lightning-latents[hub]'")
    if class_name == "OfflineModeIsEnabled":
        way_out = "Unset it, or give the folder that `hf download` prints as the path."
        return Failure("HF_HUB_OFFLINE is set", Cause.SETTINGS, way_out)
    if isinstance(error, ValueError) or class_name in ("LocalProtocolError", "UnsupportedProtocol"):
        return Failure(class_name, Cause.SETTINGS, "Check the repository's name, the endpoint and the token.")
    return Failure(class_name, Cause.NETWORK)
