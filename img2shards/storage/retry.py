"""Tell what an error of a storage call means, and repeat the call unless no further attempt can mend it.

No client of an object store is imported, so their errors are known by their shape.
"""

import email.utils
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC
from typing import Any, TypeVar

from img2shards.errors import AccessError, DamageError, Img2ShardsError, StorageError, UsageError
from img2shards.redaction import without_secrets

T = TypeVar("T")

FIRST_WAIT = 0.25
ATTEMPTS = 7
_READ_ATTEMPTS = 4
_LONGEST_BACKOFF = 60
_THROTTLED_ATTEMPTS = 20
"""With these the backoff lasts at least six minutes. The Hub counts requests in windows of five."""
_PATIENCE = 900
"""The seconds that a store may ask one call to wait. Beyond them a person should decide."""

_FINAL = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, MemoryError, Img2ShardsError)
_CREDENTIAL_ERRORS = {
    *("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError"),  # botocore
    *("DefaultCredentialsError", "RefreshError", "ClientAuthenticationError"),  # Google, Azure
}
_SETTING_ERRORS = {"ParamValidationError", "ProfileNotFound", "InvalidRegionError", "NoRegionError"}
# The next attempt may not meet these, since temporary keys are renewed and each request is signed anew.
_PASSING_CODES = {"ExpiredToken", "RequestTimeTooSkewed"}
_REFUSED_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", *_PASSING_CODES}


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


def _headers(error: BaseException) -> Any:
    response = getattr(error, "response", error)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPHeaders")
    return getattr(response, "headers", None)


def asked_wait(headers: Mapping[str, str] | None) -> float:
    """The seconds that a reply asks us to wait: in `Retry-After`, or in the `RateLimit` of a quota that is spent."""
    by_name = {name.lower(): value for name, value in (headers or {}).items()}
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text := by_name.get("retry-after", "").strip()):
        return float(text)
    if then := _timestamp(text):
        # By the server's own clock if it gives it, since ours may differ.
        return max(0.0, then - (_timestamp(by_name.get("date", "")) or time.time()))
    return max(map(float, re.findall(r"\br=0\s*;\s*t=(\d+)", by_name.get("ratelimit", ""))), default=0.0)


def _timestamp(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        moment = email.utils.parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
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
        for each in with_causes(error)
    )


def status_of_object(error: Exception) -> int | None:
    """The status with which a store refused one object. None if our credentials, settings or network are at fault."""
    status = http_status(error) or (error.__cause__ and http_status(error.__cause__))
    if s3_code(error) in _REFUSED_KEYS or status == 401:
        return None
    if is_denied(error):
        # gcsfs keeps only the word of a 403.
        return 403 if status == 403 or str(error).startswith("Forbidden") else None
    return status or (404 if isinstance(error, FileNotFoundError) else None)


def _raise_if_final(error: Exception, action: str, allowed_before: bool) -> None:
    if not isinstance(error, Img2ShardsError) and is_denied(error):
        if not allowed_before:
            raise AccessError(
                f"Not allowed to {action}: {describe(error)}. Check the credentials, in the environment or "
                "--storage_options."
            ) from error
    elif isinstance(error, _FINAL):
        raise error
    elif type(error).__name__ in _SETTING_ERRORS or re.search("keyword argument|^Invalid endpoint", str(error)):
        raise UsageError(f"Cannot {action}: {describe(error)}. Check the URL and --storage_options.") from error


def _backoff(attempt: int) -> float:
    return float(min(FIRST_WAIT * 2 ** (attempt - 1), _LONGEST_BACKOFF) * random.uniform(0.5, 1))


def retrying(call: Callable[[], T], action: str, *, allowed_before: bool = False) -> T:
    """Make a request of an object store. `action` names it and its object: "read s3://bucket/key".

    If the store has allowed such a request before, a refusal means that the credentials lapsed, which may pass.
    """
    attempt, asked_in_all = 0, 0.0
    while True:
        try:
            return call()
        except Exception as error:  # Each store's client has an exception tree of its own.
            _raise_if_final(error, action, allowed_before)
            # A wrapper may hide the reply's own error, since its text holds the URL's signature.
            replies = [*with_causes(error), *with_causes(error.__context__)]
            asked = max(asked_wait(_headers(each)) for each in replies)
            throttled = asked or 429 in map(http_status, replies) or s3_code(error) == "SlowDown"
            attempt, asked_in_all = attempt + 1, asked_in_all + asked
            if asked_in_all > _PATIENCE or attempt >= (_THROTTLED_ATTEMPTS if throttled else ATTEMPTS):
                wait = f" The store asks us to wait {asked:,.0f} s." if asked else ""
                raise StorageError(f"Could not {action}, in {attempt} attempts: {describe(error)}.{wait}") from error
        time.sleep(asked + _backoff(1 if asked else attempt))


def reread(read: Callable[[], T], subject: str) -> T:
    """Read and check a file that should be whole. NFS and object stores may give short or stale bytes just once."""
    try:
        for attempt in range(1, _READ_ATTEMPTS):
            with suppress(DamageError, OSError):
                return read()
            time.sleep(_backoff(attempt))
        return read()
    except (DamageError, FileNotFoundError) as error:
        cause = "the file is missing" if isinstance(error, FileNotFoundError) else str(error).rstrip(".")
        raise DamageError(f"Cannot read {subject}: {cause}. Check the folder with img2shards verify.") from error
    except (StorageError, OSError) as error:
        raise StorageError(f"Cannot read {subject}: {str(error).rstrip('.')}.") from error
