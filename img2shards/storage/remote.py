"""Reach an fsspec URL, and retry the errors that pass. Lists and output folders share this."""

import io
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, TypeVar, cast

from img2shards.errors import Img2ShardsError, StorageError, UsageError, missing_extra

T = TypeVar("T")

ATTEMPTS = 7
FIRST_WAIT = 0.25
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}
_FINAL = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, Img2ShardsError)
_CREDENTIAL_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError", "GatedRepoError"}
_SETTING_ERRORS = {"ParamValidationError", "ProfileNotFound", "InvalidRegionError", "NoRegionError"}
# Refusals that the next attempt, or the next run, may not meet: temporary keys are renewed, and requests signed anew.
_PASSING_CODES = {"ExpiredToken", "RequestTimeTooSkewed"}
_S3_REQUEST_ATTEMPTS = 4


def local_path(location: str) -> str | None:
    """The path on disk that a location names, or None for a remote URL."""
    match = re.match(r"([a-zA-Z][a-zA-Z0-9+.:-]*)://", location)
    if match is None:
        return os.path.expanduser(location)
    return location[match.end() :] if match[1] in ("file", "local") else None


def redact(location: str) -> str:
    """A location without its password or signature, fit for messages, logs and job.json."""
    if local_path(location) is not None:
        return location
    return re.sub(r"\?.*=.*", "", re.sub(r"(?<=://)[^/@]*@", "", location))


def connect(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """A file system of this process's own, with no listing cache, and the path within it."""
    import fsspec

    protocol = url.partition("://")[0]
    settings = dict(storage_options or {})
    if protocol in _EXTRAS:
        settings = {"skip_instance_cache": True, "use_listings_cache": False} | settings
    is_s3 = _EXTRAS.get(protocol) == "s3"
    try:
        if is_s3:
            settings = _for_s3(settings)
        filesystem, path = fsspec.core.url_to_fs(url, **settings)
    except ImportError as error:
        if protocol in _EXTRAS:
            raise missing_extra(_EXTRAS[protocol], f"{protocol}://") from error
        raise UsageError(f"{protocol}:// needs a package that is not installed: {error}") from error
    except (ValueError, TypeError) as error:
        raise UsageError(f"Cannot open {redact(url)}: {_cause(error)}. Check the URL and --storage_options.") from error
    if is_s3:
        filesystem.retries = 1
    return filesystem, path


def _for_s3(settings: dict[str, Any]) -> dict[str, Any]:
    """botocore repeats a request, such as one part of an upload, and `retrying` the whole call.

    With the defaults and s3fs's own two loops, the attempts would multiply, and a dead store take hours to report.
    """
    config = dict(settings.get("config_kwargs") or {})
    if "AWS_MAX_ATTEMPTS" not in os.environ:
        config.setdefault("retries", {"mode": "standard", "total_max_attempts": _S3_REQUEST_ATTEMPTS})
    # With any more concurrency, s3fs asks for an object's size before every read.
    return {"max_concurrency": 1} | settings | {"config_kwargs": config}


def error_code(error: BaseException) -> str | None:
    """S3's own name for an error, which s3fs folds into a few kinds of OSError."""
    response = getattr(error.__cause__ or error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _cause(error: Exception) -> str:
    text = re.sub(r"\w+://[^\s\"']+", lambda found: redact(found[0]), str(error))
    return " ".join(text.split()).rstrip(".") or type(error).__name__


def _refusal(error: Exception, action: str) -> UsageError | None:
    """What to tell the user of an error that no further attempt can mend."""
    kind, text = type(error).__name__, _cause(error)
    if (isinstance(error, PermissionError) or kind in _CREDENTIAL_ERRORS) and error_code(error) not in _PASSING_CODES:
        return UsageError(
            f"Not allowed to {action}: {text}. Check the credentials, in the environment or --storage_options."
        )
    if kind in _SETTING_ERRORS or "keyword argument" in text or text.startswith("Invalid endpoint"):
        return UsageError(f"Cannot {action}: {text}. Check the URL and --storage_options.")
    return None


def retrying(call: Callable[[], T], action: str, sleep: Callable[[float], None] = time.sleep) -> T:
    """Run a storage call, with backoff. `action` names it and its object: "read s3://bucket/key"."""
    attempt = 0
    while True:
        try:
            return call()
        except _FINAL:
            raise
        except Exception as error:  # Each back end has a tree of its own.
            if refusal := _refusal(error, action):
                raise refusal from error
            attempt += 1
            if attempt == ATTEMPTS:
                raise StorageError(f"Could not {action}, in {ATTEMPTS} attempts: {_cause(error)}.") from error
        sleep(FIRST_WAIT * 2 ** (attempt - 1) * random.uniform(0.5, 1))


class Cursor(io.RawIOBase):
    """The position of a reader that fetches its bytes by offset."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position


class _RangeReader(Cursor):
    """Reads an object by ranges, so a read that fails or comes up short is simply asked for again."""

    def __init__(self, filesystem: Any, path: str, size: int, label: str) -> None:
        super().__init__(size)
        self._filesystem, self._path, self._label = filesystem, path, label

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        start, end = self._position, min(self._position + count, self._size)
        if start >= end:
            return b""

        def read() -> bytes:
            data: bytes = self._filesystem.cat_file(self._path, start=start, end=end)
            if len(data) != end - start:
                raise OSError(f"got {len(data)} of {end - start} bytes")
            return data

        data = retrying(read, f"read {self._label}")
        self._position = end
        return data


def open_object(filesystem: Any, path: str, size: int, label: str, buffer_size: int = 8 << 20) -> BinaryIO:
    """A seekable reader of a remote object whose every read is whole or raises StorageError."""
    return cast(BinaryIO, io.BufferedReader(_RangeReader(filesystem, path, size, label), buffer_size))
