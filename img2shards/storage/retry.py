"""Repeat a storage call that failed, with backoff, unless no further attempt can mend its error."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from img2shards.errors import AccessError, DamageError, Img2ShardsError, StorageError, UsageError
from img2shards.storage.client_errors import describe, is_bad_setting, is_denied

T = TypeVar("T")

FIRST_WAIT = 0.25
ATTEMPTS = 7
_READ_ATTEMPTS = 4
_FINAL = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, MemoryError, Img2ShardsError)


def _repeat(call: Callable[[], T], raise_if_final: Callable[[Exception, int], None]) -> T:
    attempts = 0
    while True:
        try:
            return call()
        except Exception as error:  # Each store's client has an exception tree of its own.
            attempts += 1
            raise_if_final(error, attempts)
        time.sleep(FIRST_WAIT * 2 ** (attempts - 1) * random.uniform(0.5, 1))


def retrying(call: Callable[[], T], action: str, *, allowed_before: bool = False) -> T:
    """Make a request of an object store. `action` names it and its object: "read s3://bucket/key".

    If the store has allowed such a request before, a refusal means that the credentials lapsed, which may pass.
    """

    def raise_if_final(error: Exception, attempts: int) -> None:
        if not isinstance(error, Img2ShardsError) and is_denied(error):
            if not allowed_before:
                raise AccessError(
                    f"Not allowed to {action}: {describe(error)}. Check the credentials, in the environment or "
                    "--storage_options."
                ) from error
        elif isinstance(error, _FINAL):
            raise error
        elif is_bad_setting(error):
            raise UsageError(f"Cannot {action}: {describe(error)}. Check the URL and --storage_options.") from error
        if attempts == ATTEMPTS:
            raise StorageError(f"Could not {action}, in {ATTEMPTS} attempts: {describe(error)}.") from error

    return _repeat(call, raise_if_final)


def reread(read: Callable[[], T], subject: str) -> T:
    """Read and check a file that should be whole. NFS and object stores may give short or stale bytes just once."""

    def raise_if_final(error: Exception, attempts: int) -> None:
        if not isinstance(error, DamageError | StorageError | OSError):
            raise error
        # A StorageError has been through the attempts of `retrying`.
        if attempts < _READ_ATTEMPTS and not isinstance(error, StorageError):
            return
        cause = "the file is missing" if isinstance(error, FileNotFoundError) else str(error).rstrip(".")
        if isinstance(error, DamageError | FileNotFoundError):
            raise DamageError(f"Cannot read {subject}: {cause}. Check the folder with img2shards verify.") from error
        raise StorageError(f"Cannot read {subject}: {cause}.") from error

    return _repeat(read, raise_if_final)
