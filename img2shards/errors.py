"""The exception tree. An exception is a fault of the run; a row's failure is a value (`records.Failure`)."""

import importlib
from types import ModuleType


class Img2ShardsError(Exception):
    """The base of every error raised here. Its text says what happened, where, and what to do."""

    exit_code = 1


class UsageError(Img2ShardsError, ValueError):
    """The request cannot work as given. No existing shard was changed."""

    exit_code = 2


class OptionError(UsageError):
    """An option has a value that it cannot take."""


class ListError(UsageError):
    """The URL list is missing, unreadable or ambiguous."""


class MismatchError(UsageError):
    """The output folder was made from another list or with other settings."""


class AccessError(UsageError):
    """A folder or a store refuses us: no permission, read-only, or wrong credentials."""


class DamageError(Img2ShardsError):
    """Stored data is not what its marker or checksum says."""


class TemporaryError(Img2ShardsError):
    """The run stopped for now. The same call resumes it."""

    exit_code = 75


class StorageError(TemporaryError):
    """A disk is full, or a read or write keeps failing."""


class NetworkError(TemporaryError):
    """Our own network is down."""


class BusyError(TemporaryError):
    """Another run is writing to the folder."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, purpose) from error


def missing_extra(extra: str, purpose: str) -> UsageError:
    return UsageError(f'{purpose} needs the "{extra}" extra. In a clone of img2shards, run: pip install ".[{extra}]"')
