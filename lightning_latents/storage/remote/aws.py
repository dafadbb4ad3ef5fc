"""Where users of boto3, LitData and Mosaic keep their S3 settings, and obstore does not look."""

import os
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone
from typing import Any

Credentials = Callable[[], dict[str, Any]]

_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
# botocore renews temporary keys at least ten minutes before they expire.
_KEYS_LAST = timedelta(minutes=10)


def s3_settings(options: Mapping[str, Any]) -> tuple[dict[str, str], Credentials | None]:
    """The endpoint and region that `options` and obstore's variables leave open, and the keys of an AWS profile.

    Raises `LookupError` for a profile that cannot be used.
    """
    given = {name.lower(): value for name, value in os.environ.items() if name.startswith("AWS_") and value}
    given = {name.lower().removeprefix("aws_"): value for name, value in (given | dict(options)).items()}
    has_profile = "profile" in given or any(
        os.path.exists(os.path.expanduser(os.environ.get(name, default))) for name, default in _PROFILE_FILES.items()
    )
    is_public = str(given.get("skip_signature")).lower() in ("true", "1")
    profile, credentials = _profile(not is_public and "access_key_id" not in given) if has_profile else ({}, None)

    defaults = {}
    if not any(name.startswith("endpoint") for name in given):
        defaults["endpoint"] = os.environ.get("S3_ENDPOINT_URL") or profile.get("endpoint_url")
    if not any(name.endswith("region") for name in given):
        defaults["region"] = profile.get("region")
    return {name: value for name, value in defaults.items() if value}, credentials


def _profile(needs_keys: bool) -> tuple[dict[str, Any], Credentials | None]:
    from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped]
    from botocore.session import Session  # type: ignore[import-untyped]

    session = Session()
    try:
        profile, keys = session.get_scoped_config(), session.get_credentials() if needs_keys else None
        if keys is None:
            return profile, None
        keys.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        # Its text can quote the output of a credential process.
        problem = f"the AWS profile {session.profile or 'default'!r} cannot be used ({type(error).__name__})"
        raise LookupError(problem) from None

    def renew() -> dict[str, Any]:
        access_key, secret_key, token = keys.get_frozen_credentials()[:3]
        expires_at = datetime.now(timezone.utc) + _KEYS_LAST
        return {"access_key_id": access_key, "secret_access_key": secret_key, "token": token, "expires_at": expires_at}

    return profile, renew
