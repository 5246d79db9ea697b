"""From aiohttp's exceptions to failures. No text of a server or a library gets into a message."""

import os
import ssl
import traceback

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from img2shards.fetch.failures import (
    CONNECT_TIMEOUT,
    CUT_SHORT,
    HANDSHAKE_CUT,
    INVALID_URL,
    NO_PROXY,
    NO_REPLY,
    NOT_HTTP,
    SHORT,
    SHORTAGES,
    SILENT,
    TOO_SLOW,
)
from img2shards.fetch.http.hop import Hop
from img2shards.records import Failure

ISSUER_MISSING = (2, 20, 21)
"""OpenSSL's codes for a chain that ends before a root."""
UNKNOWN_AUTHORITY = Failure("tls", "The TLS certificate is from an unknown authority")
OTHER_NAME = Failure("tls", "The TLS certificate is for another host name")

_CERTIFICATE_FAULTS = {
    9: "is not valid yet",
    10: "has expired",
    18: "is self-signed",
    19: "is from an unknown authority",
    **dict.fromkeys(ISSUER_MISSING, "is from an unknown authority, or its chain is incomplete"),
    62: "is for another host name",
    64: "is for another host name",
}
_HANDSHAKE_FAULTS = {
    "WRONG_VERSION_NUMBER": "the server does not speak TLS",
    "RECORD_LAYER_FAILURE": "the server does not speak TLS",
    "UNSUPPORTED_PROTOCOL": "the server's TLS version is too old",
    "TLSV1_ALERT_PROTOCOL_VERSION": "the server's TLS version is too old",
    "TLSV1_UNRECOGNIZED_NAME": "the server does not know the host name",
}

ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError, ValueError)
"""What aiohttp raises for a bad URL, network or server."""


def raise_if_ours(error: Exception) -> None:
    """A ValueError from our own code is a bug or a UsageError. aiohttp takes a lack of memory for a bad reply."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_our_code = frame.f_globals["__name__"].startswith("img2shards.")
    if in_our_code and isinstance(error, ValueError) and not isinstance(error, OSError):
        raise error
    cause: BaseException | None = error
    while cause := cause and cause.__cause__:
        if isinstance(cause, MemoryError):
            raise cause


def for_timeout(hop: Hop) -> Failure:
    if not hop.ready:
        return CONNECT_TIMEOUT
    return TOO_SLOW if hop.attempt.received and hop.clock.now() > hop.attempt.deadline else SILENT


def for_handshake(error: Exception) -> Failure:
    if isinstance(error, ssl.SSLCertVerificationError):
        return Failure("tls", f"The TLS certificate {_CERTIFICATE_FAULTS.get(error.verify_code, 'is not valid')}")
    if isinstance(error, ConnectionError | ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
        return HANDSHAKE_CUT
    why = _HANDSHAKE_FAULTS.get(getattr(error, "reason", ""))
    return Failure("tls", "The TLS handshake failed" + (f": {why}" if why else ""))


def for_error(error: BaseException, hop: Hop) -> Failure:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return for_handshake(error.certificate_error)
        case aiohttp.ClientConnectorError(os_error=ssl.SSLError() | ConnectionResetError() | ConnectionAbortedError()):
            return for_handshake(error.os_error)
        case OSError() if error.errno in SHORTAGES and not hop.attempt.status:
            return SHORT
        case aiohttp.ClientHttpProxyError():
            return Failure("proxy", f"The proxy answered {error.status}")
        case aiohttp.ClientProxyConnectionError():
            return NO_PROXY
        case aiohttp.ClientConnectorError():
            return Failure("connect", "Cannot connect" + (f": {os.strerror(error.errno)}" if error.errno else ""))
        case aiohttp.ClientResponseError() | HttpProcessingError() | ValueError():
            return INVALID_URL if isinstance(error, ValueError) and not hop.ready else NOT_HTTP
        case TimeoutError():
            return for_timeout(hop)
    return CUT_SHORT if hop.attempt.status else NO_REPLY
