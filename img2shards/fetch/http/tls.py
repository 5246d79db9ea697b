"""The TLS settings of a process: whom to trust and what to offer, and how a handshake can fail."""

import contextlib
import functools
import os
import ssl
import struct
from pathlib import Path

from cachetools import LRUCache

from img2shards.errors import UsageError
from img2shards.fetch.failures import SHORTAGES
from img2shards.records import Failure

# Python's default leaves out the CBC and RSA suites, which browsers still offer and old servers need.
_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES:RSA+AES:!aNULL:!AESCCM"
_LEGACY_SERVER_CONNECT = 0x4  # Named in the ssl module from Python 3.12.

_GROUPS, _KEY_SHARE = 10, 51
_X25519, _COSTLY_CURVES = 29, (24, 25)  # P-384 and P-521.
_HOSTS_REMEMBERED, _SESSIONS, _CONTEXTS = 1024, 256, 24
"""Each context has its own copy of the trust store, of about 1 MB."""

_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_HASHED_NAME = "[0-9a-f]" * 8 + ".[0-9]"
"""The only files of a folder that OpenSSL looks at."""

ISSUER_MISSING = (2, 20, 21)
"""OpenSSL's codes for a chain that ends before a root."""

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


class Contexts:
    """Built on first use, since loading the trust store takes 20 ms.

    Where the system's settings put P-384 or P-521 first, a new connection costs 4.4 ms of CPU against 1.8 ms with
    X25519 (`python -m benchmarks.tls`). Python cannot reorder the curves, only offer a single one. So there X25519 is
    tried alone, if the system allows it at all, and the system's whole list is for the hosts that turn it down.
    """

    def __init__(self, *, verify: bool) -> None:
        first, allowed = offered_curves(make_context(verify=False))
        self._prefer_x25519 = first in _COSTLY_CURVES and _X25519 in allowed
        self._make = functools.lru_cache(_CONTEXTS)(functools.partial(make_context, verify))
        self._refused_x25519: LRUCache[str, bool] = LRUCache(_HOSTS_REMEMBERED)
        self.sessions: LRUCache[tuple[str, ssl.SSLContext], ssl.SSLSession | None] = LRUCache(_SESSIONS)
        self.issuers: LRUCache[str, tuple[bytes, ...]] = LRUCache(_HOSTS_REMEMBERED)
        """The intermediate certificates that each host leaves out. They never take part in another's handshake."""

    def for_host(self, host: str, proxy: str | None = None) -> ssl.SSLContext:
        # OpenSSL lets no wildcard stand for a label with an underscore, so `is_for` checks such a name.
        # A proxy that speaks TLS gets the same context, and its name must be checked too.
        check_name = "_" not in host.partition(".")[0] or (proxy or "").startswith("https")
        x25519 = self._prefer_x25519 and not proxy and host not in self._refused_x25519
        return self._make(x25519, check_name, self.issuers.get(host, ()))

    def fall_back(self, host: str, failed: ssl.SSLContext) -> bool:
        """After a failed handshake: whether another, with all curves on offer, is worth trying."""
        self._refused_x25519[host] = True
        return self.for_host(host) is not failed


def make_context(
    verify: bool, x25519: bool = False, check_name: bool = True, issuers: tuple[bytes, ...] = ()
) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_ciphers(_CIPHERS)
    context.set_alpn_protocols(["http/1.1"])
    context.options |= _LEGACY_SERVER_CONNECT
    context.check_hostname = verify and check_name
    context.verify_mode = ssl.CERT_REQUIRED if verify else ssl.CERT_NONE
    if x25519:
        context.set_ecdh_curve("X25519")
    if verify:
        _load_authorities(context)
    if issuers:
        context.load_verify_locations(cadata=b"".join(issuers))
    return context


def is_for(tls: ssl.SSLObject, name: str) -> bool:
    """Whether the certificate is for this name, where the handshake has verified all but that."""
    if tls.context.check_hostname or tls.context.verify_mode == ssl.CERT_NONE:
        return True
    parent = name.partition(".")[2]
    wanted = {("DNS", name), ("DNS", f"*.{parent}" if "." in parent else name)}
    names = (tls.getpeercert() or {}).get("subjectAltName", ())
    return any((each[0], str(each[1]).lower()) in wanted for each in names)


def failure_of_handshake(error: Exception) -> Failure:
    if isinstance(error, ssl.SSLCertVerificationError):
        return Failure("tls", f"The TLS certificate {_CERTIFICATE_FAULTS.get(error.verify_code, 'is not valid')}")
    if isinstance(error, ConnectionError | ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
        return Failure("disconnected", "The connection ended during the handshake")
    why = _HANDSHAKE_FAULTS.get(getattr(error, "reason", ""))
    return Failure("tls", "The TLS handshake failed" + (f": {why}" if why else ""))


def offered_curves(context: ssl.SSLContext) -> tuple[int, tuple[int, ...]]:
    """The curve of the first key share and all that are offered.

    The ssl module has no call for them, so only a ClientHello shows them. Offering X25519 without looking would
    override a system that forbids it, and cost other systems a second handshake with every host that lacks it.
    """
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLError):
        context.wrap_bio(ssl.MemoryBIO(), sent).do_handshake()
    hello, at, extensions = sent.read(), 43, {}  # Past the two headers, the version and the random bytes.
    for width in (1, 2, 1):  # The session, the ciphers and the compression methods.
        at += width + int.from_bytes(hello[at : at + width])
    while at + 6 <= len(hello):
        kind, size = struct.unpack_from(">HH", hello, at + 2)
        extensions[kind] = hello[at + 8 : at + 6 + size]
        at += 4 + size
    allowed = tuple(curve for (curve,) in struct.iter_unpack(">H", extensions.get(_GROUPS, b"")))
    return int.from_bytes(extensions.get(_KEY_SHARE, b"")[:2]), allowed


def check_variables() -> None:
    for path, variable in _named_stores().items():
        _load(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), path, variable)


def _load_authorities(context: ssl.SSLContext) -> None:
    """OpenSSL passes over a missing or empty store in silence, and every https row would then fail for good."""
    paths = ssl.get_default_verify_paths()
    folders = os.environ.get(paths.openssl_capath_env, paths.openssl_capath).split(os.pathsep)
    stores = {Path(path).resolve(): "" for path in (paths.cafile, *folders) if path} | _named_stores()
    for path, variable in stores.items():
        _load(context, path, variable)
    if not context.cert_store_stats()["x509"] and not any(any(path.glob(_HASHED_NAME)) for path in stores):
        raise UsageError(
            "This machine trusts no certificate authority, so no https URL can be fetched. Install the system's "
            "ca-certificates package, or set SSL_CERT_FILE to a PEM bundle, and run the same command again."
        )


def _named_stores() -> dict[Path, str]:
    return {Path(path).resolve(): name for name in reversed(_VARIABLES) if (path := os.environ.get(name))}


def _load(context: ssl.SSLContext, path: Path, variable: str) -> None:
    try:
        context.load_verify_locations(*((None, path) if path.is_dir() else (path, None)))
    except OSError as error:
        if error.errno in SHORTAGES and not isinstance(error, ssl.SSLError):
            raise
        if variable:
            why = "it holds no PEM certificates" if isinstance(error, ssl.SSLError) else error.strerror
            raise UsageError(f"Cannot use {variable}={path}: {why}. Correct or unset the variable.") from None
