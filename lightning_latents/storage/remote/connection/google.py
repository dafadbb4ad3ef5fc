"""The credential files of Google that obstore cannot read itself, such as those of workload identity federation."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_latents.storage.remote.connection.failures import Cause, Failure

_TYPES_THAT_OBSTORE_READS = ("service_account", "authorized_user")
_PREFERRED_VARIABLES = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_SERVICE_ACCOUNT_KEY")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def credentials_path() -> str:
    default = "~/.config/gcloud/application_default_credentials.json"
    return os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or os.path.expanduser(default)


def credential_provider() -> Callable[[], Any] | None:
    """None where obstore finds the credentials itself, or says what is wrong with them."""
    if any(os.environ.get(name) for name in _PREFERRED_VARIABLES):
        return None
    path = credentials_path()
    try:
        file_type = json.loads(Path(path).read_bytes())["type"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if file_type in _TYPES_THAT_OBSTORE_READS:
        return None

    try:
        from google.auth import load_credentials_from_file
        from google.auth.credentials import with_scopes_if_required
        from obstore.auth.google import GoogleCredentialProvider
    except ImportError:
        reason = f"{path} holds credentials of the type {file_type!r:.60}, which need the package google-auth"
        raise Failure(reason, Cause.CREDENTIALS, "Run: pip install 'google-auth[requests]'") from None
    # Given the scopes, loading would also look up the project, which takes a request and a right of its own.
    credentials, _ = load_credentials_from_file(path)
    return GoogleCredentialProvider(with_scopes_if_required(credentials, _SCOPES))
