"""Single requests to a store, made with obstore. The helper processes import this, so keep its imports light."""

from collections.abc import Iterator
from typing import Any

from lightning_latents.storage.remote.connection import hub
from lightning_latents.storage.remote.connection.clients import client_for, is_hub, is_web
from lightning_latents.storage.remote.connection.failures import Cause, Failure, as_failure
from lightning_latents.storage.remote.connection.messages import PIECE_BYTES, Fetched, Request, Stat, cut

_KEYS_IN_A_PAGE = 1000
# How a server says that it takes no HEAD. A URL that is signed for GET alone, as a redirect can give, is forbidden.
_HEAD_REFUSALS = (Cause.OTHER, Cause.NO_LENGTH, Cause.FORBIDDEN)

_servers_without_head: set[str] = set()


def answer(request: Request) -> Iterator[Any]:
    """Make the request in this process. It raises nothing but `Failure`."""
    try:
        if is_hub(request.root):
            yield from hub.answer(request)
        else:
            yield from _answer(client_for(request.root, request.options), request)
        return
    except Exception as error:
        failure = as_failure(error, request.writes)
    # A new one, raised out here, has no library's exception as its context, so none reaches a traceback.
    raise Failure(*failure.args)


def _answer(client: Any, request: Request) -> Iterator[Any]:
    if request.verb == "head" and is_web(request.root):
        yield _head_on_the_web(client, request)
    elif request.verb == "head":
        yield _stat(client.head(request.key))
    elif request.verb == "get":
        yield from _get(client, request)
    elif request.verb == "fetch":
        result = client.get(request.key, options={"range": request.span} if request.span else {})
        version = {name: result.meta[name] for name in ("e_tag", "version") if result.meta[name]}
        yield Fetched(bytes(result.bytes()), version)
    elif request.verb == "put":
        client.put(request.key, request.content, mode=request.mode)
    elif request.verb == "delete":
        client.delete(request.key)
    elif request.verb == "list":
        listing = client.list_with_delimiter(request.key or None)
        yield [(key, None) for key in listing["common_prefixes"]]
        yield [(meta["path"], _stat(meta)) for meta in listing["objects"]]
    else:
        for page in client.list(request.key or None, chunk_size=_KEYS_IN_A_PAGE):
            yield [(meta["path"], _stat(meta)) for meta in page]


def _head_on_the_web(client: Any, request: Request) -> Stat:
    result = None
    if request.root not in _servers_without_head:
        try:
            result = client.get(request.key, options={"head": True})
        except Exception as error:
            if as_failure(error).cause not in _HEAD_REFUSALS:
                raise
    if result is None:
        result = _get_headers(client, request.key)
        _servers_without_head.add(request.root)
    if result.attributes.get("Content-Type", "").startswith("text/html"):
        raise Failure("it is a web page", Cause.MISSING)
    return _stat(result.meta)


def _get_headers(client: Any, key: str) -> Any:
    """Ask for the first byte or, of an empty file or a server without ranges, for a body that is then not read."""
    try:
        return client.get(key, options={"range": (0, 1)})
    except Exception as error:
        if as_failure(error).cause not in (Cause.CHANGED, Cause.OTHER):
            raise
    return client.get(key)


def _get(client: Any, request: Request) -> Iterator[Any]:
    from obstore.exceptions import NotSupportedError

    whole = {"if_match": request.etag} if request.etag else {}
    options = {**whole, "range": request.span} if request.span else whole
    try:
        result = client.get(request.key, options=options)
    except NotSupportedError:
        # Some web servers, Python's among them, can only send a file from its start.
        result = client.get(request.key, options=whole)
        start, stop = request.span or (0, result.meta["size"])
        yield _stat(result.meta)
        yield from cut(result.stream(PIECE_BYTES), start, stop)
    else:
        yield _stat(result.meta)
        yield from result.stream(PIECE_BYTES)


def _stat(meta: Any) -> Stat:
    return Stat(meta["size"], meta["e_tag"], int(meta["last_modified"].timestamp()))
