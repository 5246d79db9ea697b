"""Find the certificate authorities to trust.

OpenSSL passes over a missing or empty store in silence, and every https row would then fail for good.
"""

import os
import ssl
from pathlib import Path

from img2shards.errors import UsageError
from img2shards.fetch.failures import SHORTAGES

_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_HASHED_NAME = "[0-9a-f]" * 8 + ".[0-9]"
"""The only files of a folder that OpenSSL looks at."""


def check_variables() -> None:
    for path, variable in _named().items():
        _load(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), path, variable)


def load_authorities(context: ssl.SSLContext) -> None:
    """The system's, and those that the variables name. It raises OSError if the machine is short of descriptors."""
    stores = _system() | _named()
    for path, variable in stores.items():
        _load(context, path, variable)
    if not context.cert_store_stats()["x509"] and not any(any(path.glob(_HASHED_NAME)) for path in stores):
        raise UsageError(
            "This machine trusts no certificate authority, so no https URL can be fetched. Install the system's "
            "ca-certificates package, or set SSL_CERT_FILE to a PEM bundle, and run the same command again."
        )


def _system() -> dict[Path, str | None]:
    paths = ssl.get_default_verify_paths()
    folders = os.environ.get(paths.openssl_capath_env, paths.openssl_capath).split(os.pathsep)
    return {Path(path).resolve(): None for path in (paths.cafile, *folders) if path}


def _named() -> dict[Path, str]:
    return {Path(path).resolve(): name for name in reversed(_VARIABLES) if (path := os.environ.get(name))}


def _load(context: ssl.SSLContext, path: Path, variable: str | None) -> None:
    try:
        context.load_verify_locations(*((None, path) if path.is_dir() else (path, None)))
    except OSError as error:
        if error.errno in SHORTAGES and not isinstance(error, ssl.SSLError):
            raise
        if variable:
            why = "it holds no PEM certificates" if isinstance(error, ssl.SSLError) else error.strerror
            raise UsageError(f"Cannot use {variable}={path}: {why}. Correct or unset the variable.") from None
