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
    SILENT,
    TOO_SLOW,
)
from img2shards.fetch.http.attempt import HttpAttempt
from img2shards.records import Failure

ISSUER_MISSING = (2, 20, 21)
"""OpenSSL's codes for a chain that ends before a root."""
UNKNOWN_AUTHORITY = Failure("tls", "The TLS certificate is from an unknown authority")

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


def is_our_fault(error: Exception) -> bool:
    """A ValueError is about the URL or the reply only if a library raised it. Ours is a bug, or a UsageError."""
    if isinstance(error, aiohttp.ClientError | OSError) or not isinstance(error, ValueError):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return bool(frame.f_globals["__name__"].startswith("img2shards."))


def for_timeout(attempt: HttpAttempt) -> Failure:
    if not attempt.connected:
        return CONNECT_TIMEOUT
    return TOO_SLOW if attempt.received and attempt.clock.now() > attempt.deadline else SILENT


def _for_handshake(error: Exception) -> Failure:
    if isinstance(error, ssl.SSLCertVerificationError):
        return Failure("tls", f"The TLS certificate {_CERTIFICATE_FAULTS.get(error.verify_code, 'is not valid')}")
    if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
        return HANDSHAKE_CUT
    why = _HANDSHAKE_FAULTS.get(getattr(error, "reason", ""))
    return Failure("tls", "The TLS handshake failed" + (f": {why}" if why else ""))


def for_error(error: Exception, attempt: HttpAttempt) -> Failure:
    if isinstance(error, OSError):
        attempt.errno = attempt.errno or error.errno
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return _for_handshake(error.certificate_error)
        case aiohttp.ClientConnectorError(os_error=ssl.SSLError()):
            return _for_handshake(error.os_error)
        case aiohttp.ClientHttpProxyError():
            return Failure("proxy", f"The proxy answered {error.status}")
        case aiohttp.ClientProxyConnectionError():
            return NO_PROXY
        case aiohttp.ClientConnectorError(os_error=ConnectionResetError() | ConnectionAbortedError()):
            return HANDSHAKE_CUT
        case aiohttp.ClientConnectorError():
            why = f": {os.strerror(error.errno)}" if error.errno else ""
            return attempt.objection or Failure("connect", f"Cannot connect{why}")
        case aiohttp.ClientResponseError() | HttpProcessingError():
            return NOT_HTTP
        case ValueError():
            return NOT_HTTP if attempt.received else INVALID_URL
        case TimeoutError():
            return for_timeout(attempt)
    return CUT_SHORT if attempt.status else NO_REPLY
