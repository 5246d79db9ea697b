"""Tell what an error of an object store's client means, without importing any client."""

import re
from collections.abc import Iterator

from img2shards.redaction import without_secrets

_CREDENTIAL_ERRORS = {
    *("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError"),  # botocore
    *("DefaultCredentialsError", "RefreshError", "ClientAuthenticationError"),  # Google, Azure
}
_SETTING_ERRORS = {"ParamValidationError", "ProfileNotFound", "InvalidRegionError", "NoRegionError"}
# The next attempt may not meet these, since temporary keys are renewed and each request is signed anew.
_PASSING_CODES = {"ExpiredToken", "RequestTimeTooSkewed"}


def describe(error: BaseException) -> str:
    """An error's text on one line, with no password or signature."""
    text = re.sub(r"\w+://[^\s\"']+", lambda found: without_secrets(found[0]), str(error))
    return " ".join(text.split()).rstrip(".") or type(error).__name__


def s3_code(error: BaseException) -> str | None:
    """S3's own name for an error, which s3fs folds into a few kinds of OSError."""
    response = getattr(error.__cause__ or error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    found = (getattr(holder, name, None) for holder in (error, response) for name in ("status_code", "status", "code"))
    return next((status for status in found if isinstance(status, int)), None)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def is_denied(error: Exception) -> bool:
    """Whether the credentials are missing or refused. Some clients wrap a 401 in a FileNotFoundError."""
    return s3_code(error) not in _PASSING_CODES and any(
        isinstance(each, PermissionError)
        or type(each).__name__ in _CREDENTIAL_ERRORS
        or http_status(each) in (401, 403)
        or str(each).startswith("Forbidden: ")  # gcsfs keeps nothing else of a 403.
        for each in _with_causes(error)
    )


def is_bad_setting(error: Exception) -> bool:
    text = str(error)
    return type(error).__name__ in _SETTING_ERRORS or "keyword argument" in text or text.startswith("Invalid endpoint")
