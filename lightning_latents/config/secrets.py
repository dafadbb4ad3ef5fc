"""Refuse credentials in settings, because configs get saved and logged. No message here repeats a value."""

import re
from collections.abc import Mapping

from lightning_latents.errors import LatentsError

_SECRET_OPTION = re.compile(
    r"secret|token|password|credential|authorization|cookie|headers|sas|connection_string|service_account$|(^|[_-])key"
)
# A password can hold slashes, so "host:" followed by no port counts too. A glob's "?" is followed by no "name=".
_USER = re.compile(r"[^/]*@|[^/:\[]*:(?!\d+(/|$)).*@")
_QUERY = re.compile(r"\?[\w.-]+=")
_WAY_OUT = "Configs get saved, so credentials come from the environment (AWS_ACCESS_KEY_ID and the like)."


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


def refuse_secret_url(text: str) -> None:
    if not is_url(text):
        return
    scheme, _, rest = text.partition("://")
    kind = scheme.lower()
    if kind.startswith("abfs"):  # Azure writes a container's name where other schemes write a user's
        rest = re.sub(r"^[\w$-]+@", "", rest)
    has_query = "?" in rest if kind.startswith("http") else _QUERY.search(rest)
    if _USER.match(rest) or has_query:
        raise LatentsError(f"A {scheme}:// URL has a user name or a query, which can be a secret. {_WAY_OUT}")


def refuse_secret_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if _SECRET_OPTION.search(str(name).lower()):
            raise LatentsError(f"storage_options must not hold {name!r}. {_WAY_OUT}")
        if isinstance(value, Mapping):
            refuse_secret_options(value)
        elif isinstance(value, str):
            is_address = re.search("url|endpoint", str(name).lower()) and not is_url(value)
            refuse_secret_url(f"http://{value}" if is_address else value)
