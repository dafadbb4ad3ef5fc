"""Why a request failed, in words that hold no credential.

obstore raises one class for a rate limit, a server's fault and a lost connection, and gives the status only in its
text. That text also quotes the server's answer, which can repeat a key's ID and the signed headers. So the status and
the error code are taken from it here, and the rest is dropped.
"""

import os
import re
from enum import Enum, auto

_STATUS = re.compile(r"status code: (\d{3})([A-Za-z ]*)")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_NETWORK_CAUSE = re.compile(r'message: "([^"]*)"|\b(TimedOut|IncompleteMessage|IncompleteBody|InvalidCertificate)\b')
# A reader sends no PUT or POST itself, so those go to a metadata or token service.
_ASKING_FOR_CREDENTIALS = re.compile(
    r"Generic \w+ error: (Error performing list request: )?Error performing (token|PUT|POST)"
    r"|The operation lacked valid authentication credentials for path External"
)
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|SERVICE_ACCOUNT|IDENTITY).*(KEY|SECRET|TOKEN|SAS|STRING|HEADER)")

_RATE_LIMIT_CODES = ("SlowDown", "ServerBusy")  # S3 and Azure send these with a 503
_BAD_KEY_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "AuthenticationFailed")
_LASTING_ERRORS = ("NotSupportedError", "InvalidPathError", "ValueError", "TypeError")
_LONGEST_TEXT = 300


class Cause(Enum):
    """The kinds of failure that call for different actions."""

    NETWORK = auto()  # or a fault of the server
    RATE_LIMIT = auto()
    CREDENTIALS = auto()  # there are none, or the store does not know them
    FORBIDDEN = auto()  # what a store that may not be listed also says of a missing object
    MISSING = auto()
    CHANGED = auto()  # the object no longer has the ETag, or the range, that was asked for
    NO_LENGTH = auto()
    REGION = auto()
    SETTINGS = auto()
    OTHER = auto()


_CAUSE_OF_STATUS = {
    401: Cause.CREDENTIALS,
    403: Cause.FORBIDDEN,
    404: Cause.MISSING,
    408: Cause.NETWORK,
    412: Cause.CHANGED,
    416: Cause.CHANGED,
    429: Cause.RATE_LIMIT,
    501: Cause.OTHER,
}


class Failure(Exception):
    """One request has failed. `way_out` replaces the usual advice for its cause."""

    def __init__(self, reason: str, cause: Cause, way_out: str | None = None) -> None:
        super().__init__(reason, cause, way_out)
        self.reason = reason
        self.cause = cause
        self.way_out = way_out

    def __str__(self) -> str:
        return self.reason


def as_failure(error: Exception, writes: bool = False) -> Failure:
    """Translate what obstore raised."""
    if isinstance(error, Failure):
        return error
    summary, _, details = str(error).partition("\n\nDebug source:")
    failure = _refusal_by_server(summary) or _failure_without_answer(type(error).__name__, summary, details)
    if writes or not _ASKING_FOR_CREDENTIALS.match(summary):
        return failure
    may_pass = failure.cause in (Cause.NETWORK, Cause.RATE_LIMIT)
    return Failure(f"no credentials could be had ({failure.reason})", failure.cause if may_pass else Cause.CREDENTIALS)


def cause_of_status(status: int) -> Cause:
    return _CAUSE_OF_STATUS.get(status, Cause.NETWORK if status >= 500 else Cause.OTHER)


def _refusal_by_server(summary: str) -> Failure | None:
    if "redirect without LOCATION" in summary:
        return Failure("the bucket lies in another region", Cause.REGION)
    found = _STATUS.search(summary)
    if found is None:
        return None
    status = int(found[1])
    reason = f"HTTP {status}{found[2].rstrip()}"
    cause = cause_of_status(status)
    code = _CODE.search(summary)
    if code:
        reason += f", {code[1]}"
        if code[1] in _RATE_LIMIT_CODES:
            cause = Cause.RATE_LIMIT
        elif code[1] in _BAD_KEY_CODES:
            cause = Cause.CREDENTIALS
    return Failure(scrub(reason), cause)


def _failure_without_answer(class_name: str, summary: str, details: str) -> Failure:
    if "MissingContentLength" in details:
        return Failure("the server sends no Content-Length", Cause.NO_LENGTH)
    reason = scrub(summary)
    network_causes = _NETWORK_CAUSE.findall(details)
    if network_causes:
        innermost = "".join(network_causes[-1])
        reason += f" ({scrub(innermost)})"
    return Failure(reason, Cause.OTHER if class_name in _LASTING_ERRORS else Cause.NETWORK)


def scrub(text: str) -> str:
    """The start of a library's message, without the environment's secrets or a URL's user and query."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.match(name) and len(value) > 5:
            text = text.replace(value, f"<{name}>")
    text = text.partition("\n")[0]
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    text = re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)
    return "".join(letter if letter.isprintable() else "?" for letter in text[:_LONGEST_TEXT])
