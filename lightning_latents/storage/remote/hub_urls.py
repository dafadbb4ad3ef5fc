"""Names on the Hugging Face hub: `hf://[datasets/]owner/repo[@revision]/path`."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from lightning_latents.errors import LatentsError, examples
from lightning_latents.storage.remote.openings import shared_answer
from lightning_latents.storage.remote.store import Store

logger = logging.getLogger("lightning_latents")

_URL = re.compile(
    r"(?i:hf)://(?P<repository>(?:(?:datasets|spaces)/|(?!datasets/|spaces/))[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^/]+))?(?:/(?P<key>.*))?"
)
_OPTIONS = ("endpoint", "retries", "timeout")

# A process keeps to the commit that it first saw, so that its splits, joins and lists of rows all belong together.
_commits: dict[str, str] = {}


def split_hub_url(url: str) -> tuple[str, str]:
    """The repository with its revision, and the path within it."""
    match = _URL.fullmatch(url)
    if match is None:
        raise LatentsError(f"Cannot read {url}. Name a repository as in hf://datasets/owner/name@revision/folder.")
    return f"hf://{match['repository']}@{unquote(match['revision'] or 'main')}", match["key"] or ""


def pinned_store(versioned_root: str, options: Mapping[str, Any] | None) -> Store:
    """The repository at the commit that its revision stands for."""
    unknown = [name for name in options or {} if name not in _OPTIONS]
    if unknown:
        raise LatentsError(f"The hub takes the storage_options {examples(_OPTIONS)}. Remove {examples(unknown)}.")
    root, _, revision = versioned_root.partition("@")
    store = Store.of(root, {**(options or {}), "revision": revision})
    settings = json.loads(store.options)
    question = json.dumps([versioned_root, settings.get("endpoint")])
    commit = shared_answer(question, lambda: _commits.get(question) or _resolve(store, revision))
    _commits[question] = commit
    return replace(store, options=json.dumps(settings | {"revision": commit}))


def _resolve(store: Store, revision: str) -> str:
    commit = store.commit()
    if commit != revision:
        logger.info(f"Reading {store.root}@{commit}. Put that in the path to keep this version of {revision!r}.")
    return commit
