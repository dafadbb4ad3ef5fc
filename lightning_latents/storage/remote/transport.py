"""Single requests to an object store. This is the only module that calls obstore.

obstore's runtime does not survive a fork: every request of the child hangs. So a forked process passes its requests to
helper processes, which run this module. Keep its imports light.
"""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

from lightning_latents.storage.remote.aws import s3_settings

_PIECE = 2**20
_NO_RETRIES: Any = {"max_retries": 0}  # `Store` retries, and carries a download on where it broke off
_CLIENT_OPTIONS = re.compile(
    r"allow_.*|.*_timeout|default_.*(type|headers)|http[12]_.*|pool_.*|proxy_.*|root_.*|user_agent"
)
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|SERVICE_ACCOUNT|IDENTITY).*(KEY|SECRET|TOKEN|SAS|STRING|HEADER)")
# We send no PUT or POST ourselves, so those go to a metadata or token service.
_ASKING_FOR_CREDENTIALS = re.compile(
    r"Generic \w+ error: (Error performing list request: )?Error performing (token|PUT|POST)"
)
_TRANSIENT_STATUSES = (408, 429)


class Stat(NamedTuple):
    size: int
    etag: str | None
    modified: int  # in whole seconds, since headers carry no more


class Request(NamedTuple):
    """The answer to "head" is a `Stat`, and to "get" a `Stat` and then bytes.

    "list" (one level) and "walk" (all) give pages of keys, each with its `Stat`, or with None for a folder.
    """

    root: str  # scheme and bucket or host
    options: str  # as JSON
    verb: str
    key: str
    span: tuple[int, int] | None = None
    etag: str | None = None


class Failure(Exception):
    """`reason` holds no credential."""

    def __init__(self, reason: str, status: int | None = None, is_transient: bool = False) -> None:
        super().__init__(reason, status, is_transient)
        self.reason, self.status, self.is_transient = reason, status, is_transient


_needs_helpers = False
_idle_helpers: "list[subprocess.Popen[bytes]]" = []
_inherited: list[object] = []


def _after_fork() -> None:
    global _needs_helpers, _idle_helpers
    _needs_helpers = "obstore" in sys.modules
    _inherited.append(_idle_helpers)  # they answer to the parent
    _idle_helpers = []


os.register_at_fork(after_in_child=_after_fork)


def send(request: Request) -> Iterator[Any]:
    return _through_helper(request) if _needs_helpers else _directly(request)


def _directly(request: Request) -> Iterator[Any]:
    try:
        yield from _answers(request)
        return
    except Exception as error:
        failure = error if isinstance(error, Failure) else _failure(error)
    # Raised out here, so that obstore's own exception is not its context, and reaches no traceback.
    raise failure


def _answers(request: Request) -> Iterator[Any]:
    store = _store(request.root, request.options, tuple(_variables("AWS_", "AZURE_", "GOOGLE_", "S3_").items()))
    if request.verb == "head":
        result = store.get(request.key, options={"head": True})
        if result.attributes.get("Content-Type", "").startswith("text/html") and request.root.startswith("http"):
            raise Failure("it is a web page", 404)
        yield _stat(result.meta)
    elif request.verb == "get":
        yield from _get(store, request)
    elif request.verb == "list":
        listing = store.list_with_delimiter(request.key or None)
        yield [(key, None) for key in listing["common_prefixes"]]
        yield [(meta["path"], _stat(meta)) for meta in listing["objects"]]
    else:
        for page in store.list(request.key or None, chunk_size=1000):
            yield [(meta["path"], _stat(meta)) for meta in page]


def _get(store: Any, request: Request) -> Iterator[Any]:
    from obstore.exceptions import NotSupportedError

    options = {"if_match": request.etag} if request.etag else {}
    with suppress(NotSupportedError):
        result = store.get(request.key, options=options | ({"range": request.span} if request.span else {}))
        yield _stat(result.meta)
        yield from result.stream(_PIECE)
        return
    # Some web servers, Python's among them, can only send a file from its start.
    result = store.get(request.key, options=options)
    yield _stat(result.meta)
    start, stop = request.span or (0, result.meta["size"])
    for piece in result.stream(_PIECE):
        yield bytes(piece[max(start, 0) : stop])
        start, stop = start - len(piece), stop - len(piece)
        if stop <= 0:
            return


def _stat(meta: Any) -> Stat:
    return Stat(meta["size"], meta["e_tag"], int(meta["last_modified"].timestamp()))


@lru_cache(maxsize=64)
def _store(root: str, options: str, variables: tuple[tuple[str, str], ...]) -> Any:
    """A client reads the environment once. `variables` makes a new one when credentials are corrected or renewed."""
    from obstore.store import HTTPStore, from_url

    config = json.loads(options)
    stall = timedelta(seconds=config.pop("timeout"))
    credentials: Any = None
    if root.startswith("s3"):
        try:
            defaults, credentials = s3_settings(config)
        except LookupError as error:
            raise Failure(scrub(str(error)), 401) from None
        config |= defaults
    addresses = [root, *config.values(), *dict(variables).values()]
    client: Any = {
        "allow_http": any(str(address).startswith("http://") for address in addresses),
        "connect_timeout": stall,
        "read_timeout": stall,
        "timeout": timedelta(days=1),  # of a whole download, which may be slow without being stalled
        **config.pop("client_options", {}),
        **{name: config.pop(name) for name in list(config) if _CLIENT_OPTIONS.fullmatch(name)},
    }
    try:
        if not root.startswith("http"):
            return from_url(
                root, config=config, client_options=client, retry_config=_NO_RETRIES, credential_provider=credentials
            )
        if config:
            raise ValueError(f"a web server takes no {next(iter(config))!r}")
        return HTTPStore.from_url(root, client_options=client, retry_config=_NO_RETRIES)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # some wrong options end in a panic, which is no `Exception`
        reason = scrub(str(error).partition("\n")[0])
    raise Failure(f"its settings are refused ({reason})")


def _variables(*prefixes: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def _failure(error: Exception) -> Failure:
    """Keep the status and its code alone. A server's answer can repeat the key's ID and the signed headers."""
    text = str(error)
    summary, _, details = text.partition("\n\nDebug source:")
    is_about_credentials = bool(_ASKING_FOR_CREDENTIALS.match(summary))
    if "redirect without LOCATION" in summary:
        return Failure("the bucket lies in another region", 301)
    if found := re.search(r"status code: (\d{3})([A-Za-z ]*)", summary):
        status, code = int(found[1]), re.search(r"<Code>(\w{1,60})</Code>", summary)
        reason = f"HTTP {status}{found[2].rstrip()}" + (f", {code[1]}" if code else "")
        if is_about_credentials:
            return Failure(f"no credentials could be had ({scrub(reason)})", 401, status >= 500)
        return Failure(scrub(reason), status, status >= 500 or status in _TRANSIENT_STATUSES)
    causes = re.findall(
        r'message: "([^"]*)"|\b(TimedOut|IncompleteMessage|IncompleteBody|InvalidCertificate)\b', details
    )
    reason = scrub(summary.partition("\n")[0]) + (f" ({scrub(''.join(causes[-1]))})" if causes else "")
    if is_about_credentials:
        return Failure(f"no credentials could be had ({reason})", 401, True)
    is_lasting = type(error).__name__ in ("NotSupportedError", "InvalidPathError", "ValueError", "TypeError")
    return Failure(reason, None, not is_lasting)


def scrub(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.match(name) and len(value) > 5:
            text = text.replace(value, f"<{name}>")
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    text = re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)
    return "".join(letter if letter.isprintable() else "?" for letter in text[:300])


def _through_helper(request: Request) -> Iterator[Any]:
    try:
        helper = _idle_helpers.pop()
    except IndexError:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
        helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert helper.stdin
    assert helper.stdout
    is_idle = False
    try:
        pickle.dump(request, helper.stdin)
        helper.stdin.flush()
        while not isinstance(answer := pickle.load(helper.stdout), Failure | None):
            yield answer
        is_idle = True
    except (OSError, EOFError, pickle.UnpicklingError):
        answer = Failure("the process that makes the requests has ended", None, True)
    finally:
        if is_idle:
            _idle_helpers.append(helper)
        else:
            with suppress(OSError), helper:
                helper.kill()
    if answer is not None:
        raise answer


def _serve() -> None:
    """Answer the parent's requests until it closes the pipe or ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError):
        while True:
            last = None
            try:
                for answer in _directly(pickle.load(sys.stdin.buffer)):
                    pickle.dump(answer, sys.stdout.buffer)
            except Failure as failure:
                last = failure
            pickle.dump(last, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)
