"""The settings of S3 that lie in AWS profiles. botocore resolves them, since obstore reads only the environment."""

import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.session import Session

from lightning_latents.storage.remote.connection.failures import Cause, Failure, scrub

_ENDPOINT_OPTIONS = ("endpoint", "endpoint_url")
_AMAZONS_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
_OTHER_VARIABLES = ("AWS_ENDPOINT", "S3_ENDPOINT_URL")  # obstore's, and Mosaic's
_DEFAULT_REGION = "us-east-1"
_KEYS_LAST = timedelta(minutes=10)  # botocore renews temporary keys at least this long before they expire


def complete_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with the region and the endpoint that the environment or the profile gives. No request is sent."""
    session = Session()
    config = {name.lower().removeprefix("aws_"): value for name, value in options.items()}
    region = config.get("region") or os.environ.get("AWS_REGION") or config.get("default_region")
    region = region or session.get_config_variable("region")
    if region:
        config["region"] = region

    given = [config.pop(name) for name in _ENDPOINT_OPTIONS if name in config]
    endpoint = given[0] if given else _configured_endpoint(session, region or _DEFAULT_REGION)
    if endpoint:
        _refuse_overruled(endpoint)
        config["endpoint"] = endpoint
    return config


def _refuse_overruled(endpoint: str) -> None:
    """obstore lets this one variable win over its arguments, so the requests would go to another store."""
    variable = os.environ.get("AWS_ENDPOINT_URL_S3", endpoint)
    if variable.rstrip("/") != endpoint.rstrip("/"):
        reason = scrub(f"its endpoint is {endpoint}, but AWS_ENDPOINT_URL_S3 would send the requests to {variable}")
        raise Failure(reason, Cause.SETTINGS, "Unset that variable. For a default endpoint, set AWS_ENDPOINT_URL.")


def _configured_endpoint(session: Session, region: str) -> str | None:
    """None leaves it to obstore to address Amazon."""
    is_ignored = session.get_config_variable("ignore_configured_endpoint_urls")
    for name in _OTHER_VARIABLES if is_ignored else _AMAZONS_VARIABLES + _OTHER_VARIABLES:
        if os.environ.get(name):
            return os.environ[name]

    def resolve(**settings: bool) -> str:
        # With these two, making a client looks for no credentials and asks no metadata service.
        config = Config(signature_version=UNSIGNED, defaults_mode="legacy", **settings)
        return str(session.create_client("s3", region, config=config).meta.endpoint_url)

    endpoint = resolve()
    if any(name in os.environ for name in _AMAZONS_VARIABLES):
        return endpoint  # or else obstore would read the variable that is to be ignored
    return None if endpoint == resolve(ignore_configured_endpoint_urls=True) else endpoint


def credential_provider() -> Callable[[], Any] | None:
    """None where obstore finds the credentials itself: keys in the environment, or a machine's role."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return None
    session = Session()
    # obstore does not know this variable, and would wait for the service.
    has_no_metadata = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if not (session.available_profiles or session.profile or has_no_metadata):
        return None
    if session.get_credentials() is not None:
        from obstore.auth.boto3 import Boto3CredentialProvider

        return Boto3CredentialProvider(session, ttl=_KEYS_LAST)
    if has_no_metadata:
        raise Failure("no credentials could be had (none are set, and the metadata service is off)", Cause.CREDENTIALS)
    return None
