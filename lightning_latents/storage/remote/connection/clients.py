"""Set up obstore's client for a bucket or a host, from `storage_options` and the environment."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any

from lightning_latents.storage.remote.connection import google
from lightning_latents.storage.remote.connection.failures import Cause, Failure, scrub

Provider = Callable[[], Any]

_NO_RETRIES: Any = {"max_retries": 0}  # `retries.py` says why
_VARIABLE_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "S3_")
_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_HTTP_OPTION = re.compile(
    r"allow_.*|.*_timeout|default_.*(type|headers)|http[12]_.*|pool_.*|proxy_.*|root_.*|user_agent"
)


def is_web(root: str) -> bool:
    return root.startswith("http")


def is_hub(root: str) -> bool:
    return root.lower().startswith("hf://")


def store_variables() -> tuple[tuple[str, str], ...]:
    """The part of the environment that says which store is reached, and as whom."""
    return tuple((name, value) for name, value in os.environ.items() if name.startswith(_VARIABLE_PREFIXES))


def client_for(root: str, options: str) -> Any:
    """`options` are JSON. Clients are reused until the settings change, so corrected credentials take effect."""
    paths = [os.path.expanduser(os.environ.get(name, default)) for name, default in _PROFILE_FILES.items()]
    paths.append(google.credentials_path())
    file_times = tuple(os.path.getmtime(path) for path in paths if os.path.exists(path))
    return _new_client(root, options, store_variables(), file_times)


@lru_cache(maxsize=64)
def _new_client(root: str, options: str, variables: tuple[tuple[str, str], ...], file_times: tuple[float, ...]) -> Any:
    from obstore.store import HTTPStore, from_url

    config = json.loads(options)
    http_options = _take_http_options(config)
    if is_web(root) and config:
        raise Failure(f"a web server takes no {next(iter(config))!r}", Cause.SETTINGS)
    provider = None
    if root.startswith("s3"):
        config, provider = _amazon_settings(config)
    elif root.startswith("gs"):
        provider = _google_provider(config)
    addresses = [root, *config.values(), *dict(variables).values()]
    http_options.setdefault("allow_http", any(str(address).startswith("http://") for address in addresses))

    shared: Any = {"client_options": http_options, "retry_config": _NO_RETRIES}
    try:
        if is_web(root):
            return HTTPStore.from_url(root, **shared)
        return from_url(root, config=config, credential_provider=provider, **shared)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # some wrong options end in a panic, which is no `Exception`
        reason = scrub(str(error))
    raise Failure(f"its settings are refused ({reason})", Cause.SETTINGS)


def _take_http_options(config: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that are for the connection and not for the store, and return them."""
    stall = timedelta(seconds=config.pop("timeout"))
    # obstore's `timeout` bounds a whole download, which may be slow without being stalled.
    options: dict[str, Any] = {"connect_timeout": stall, "read_timeout": stall, "timeout": timedelta(days=1)}
    options.update(config.pop("client_options", {}))
    for name in list(config):
        if _HTTP_OPTION.fullmatch(name):
            options[name] = config.pop(name)
    return options


def _amazon_settings(options: dict[str, Any]) -> tuple[dict[str, Any], Provider | None]:
    from lightning_latents.storage.remote.connection import aws  # botocore is slow to import

    profile = os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE") or "default"
    subject = f"the AWS profile {profile!r}"
    with _naming_only_the_class(subject):
        config = aws.complete_options(options)
    if _is_public(config, "AWS_SKIP_SIGNATURE"):
        return config, None
    return config, _tried_provider(aws.credential_provider, subject)


def _google_provider(config: dict[str, Any]) -> Provider | None:
    if _is_public(config, "GOOGLE_SKIP_SIGNATURE"):
        # It is never called, but keeps obstore from reading a file of credentials that it may not understand.
        return lambda: {"token": "", "expires_at": None}
    return _tried_provider(google.credential_provider, f"the credentials in {google.credentials_path()}")


def _is_public(config: dict[str, Any], variable: str) -> bool:
    return str(config.get("skip_signature", os.environ.get(variable))).lower() in ("true", "1")


def _tried_provider(find: Callable[[], Provider | None], subject: str) -> Provider | None:
    """The provider that `find` gives, once it has worked. So wrong settings fail at once, and are not retried."""
    with _naming_only_the_class(subject):
        provider = find()
    if provider is None:
        return None

    def provide() -> Any:
        with _naming_only_the_class(subject):
            return provider()

    provide()
    return provide


@contextmanager
def _naming_only_the_class(subject: str) -> Iterator[None]:
    """The text of an error can quote the output of a credential process, or the answer of a token service."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        class_name = type(error).__name__
    else:
        return
    way_out = "Correct that, log in again, or set other credentials in the environment."
    raise Failure(f"{subject} cannot be used ({class_name})", Cause.CREDENTIALS, way_out)
