"""Reach an fsspec URL, and read its objects by range. Lists and output folders share this."""

import io
import logging
import os
import re
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, BinaryIO, cast

from img2shards.errors import UsageError, missing_extra
from img2shards.redaction import without_secrets
from img2shards.storage.retry import asked_wait, describe, retrying

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}
CONNECTIONS = 64
"""To one store, from one process. botocore's default of ten would keep most of our threads waiting."""
_S3_REQUEST_ATTEMPTS = 4
_S3_ENDPOINT_VARIABLES = {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"}

# gcsfs logs a traceback for each error that it raises too, which Python prints where logging is not set up.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())

# A forked child must never collect a file system of its parent's, since closing it would disturb their sockets.
_CONNECTED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_INHERITED: list[Any] = []
os.register_at_fork(after_in_child=lambda: _INHERITED.extend(_CONNECTED.values()))


def local_path(location: str) -> str | None:
    """The path on disk that a location names, or None for a remote URL."""
    match = re.match(r"([a-zA-Z][a-zA-Z0-9+.:-]*)://", location)
    if match is None:
        return os.path.expanduser(location)
    return location[match.end() :] if match[1] in ("file", "local") else None


def redact(location: str) -> str:
    """A location without its password or signature, fit for messages, logs and job.json."""
    return without_secrets(location) if local_path(location) is None else location


def connect(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """A file system of this process's own, with no listing cache, and the path within it."""
    import fsspec

    protocol = url.partition("://")[0]
    settings = dict(storage_options or {})
    if protocol in _EXTRAS:
        settings = {"skip_instance_cache": True, "use_listings_cache": False} | settings
    if protocol == "hf":
        # Its files read 5 MB ahead by default, and our readers do their own buffering.
        settings.setdefault("block_size", 1)
    is_s3 = _EXTRAS.get(protocol) == "s3"
    try:
        if is_s3:
            settings = _for_s3(settings)
        filesystem, path = fsspec.core.url_to_fs(url, **settings)
        _CONNECTED[id(filesystem)] = filesystem
    except ImportError as error:
        if protocol in _EXTRAS:
            raise missing_extra(_EXTRAS[protocol], f"{protocol}://") from error
        raise UsageError(f"{protocol}:// needs a package that is not installed: {error}") from error
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot open {redact(url)}: {describe(error)}. Check the URL and --storage_options."
        ) from error
    if is_s3:
        filesystem.retries = 1
    elif protocol == "hf":
        _require_working_hub_client()
    return filesystem, path


def _require_working_hub_client() -> None:
    from huggingface_hub import __version__

    if tuple(map(int, re.findall(r"\d+", __version__)[:2])) < (1, 8):
        raise UsageError(
            f"hf:// needs huggingface_hub 1.8 or later, not {__version__}. Run: pip install -U huggingface_hub"
        )


def _for_s3(settings: dict[str, Any]) -> dict[str, Any]:
    """botocore repeats a request, such as one part of an upload, and `retrying` the whole call.

    With the defaults and s3fs's own two loops, the attempts would multiply, and a dead store take hours to report.
    """
    from aiobotocore.hooks import AioHierarchicalEmitter  # type: ignore[import-not-found, import-untyped, unused-ignore]
    from botocore.config import Config

    config = {"max_pool_connections": CONNECTIONS} | dict(settings.get("config_kwargs") or {})
    if "AWS_MAX_ATTEMPTS" not in os.environ:
        config.setdefault("retries", {"mode": "standard", "total_max_attempts": _S3_REQUEST_ATTEMPTS})
    # Many S3-compatible stores refuse the checksums that botocore sends by default from version 1.36.
    endpoints = (settings, settings.get("client_kwargs") or {})
    if any(each.get("endpoint_url") for each in endpoints) or os.environ.keys() & _S3_ENDPOINT_VARIABLES:
        for name in Config.OPTION_DEFAULTS.keys() & {"request_checksum_calculation", "response_checksum_validation"}:
            if f"AWS_{name.upper()}" not in os.environ:
                config.setdefault(name, "when_required")
    hooks = AioHierarchicalEmitter()
    hooks.register("needs-retry.s3", _leave_waits_to_us)
    # With any more concurrency, s3fs asks for an object's size before every read.
    return {"max_concurrency": 1, "event_hooks": hooks} | settings | {"config_kwargs": config}


def _leave_waits_to_us(response: Any = None, **_: Any) -> bool | None:
    """botocore ignores Retry-After. False keeps it from trying again, and None leaves the choice to it."""
    return False if response and asked_wait(response[0].headers) else None


def whole_range(filesystem: Any, path: str, start: int, end: int) -> bytes:
    data: bytes = filesystem.cat_file(path, start=start, end=end)
    if len(data) != end - start:
        raise OSError(f"got {len(data)} of {end - start} bytes")
    return data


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
        self._has_read = False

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

        read = partial(whole_range, self._filesystem, self._path, start, end)
        data = retrying(read, f"read {self._label}", allowed_before=self._has_read)
        self._has_read = True
        self._position = end
        return data


def open_object(filesystem: Any, path: str, size: int, label: str, buffer_size: int = 8 << 20) -> BinaryIO:
    """A seekable reader of a remote object whose every read is whole or raises StorageError."""
    return cast(BinaryIO, io.BufferedReader(_RangeReader(filesystem, path, size, label), buffer_size))
