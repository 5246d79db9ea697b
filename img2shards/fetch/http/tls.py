"""The TLS settings of a process."""

import contextlib
import functools
import ssl
import struct

from cachetools import LRUCache

from img2shards.fetch.http.trust import load_authorities

# Python's default leaves out the CBC and RSA suites, which browsers still offer and old servers need.
_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES:RSA+AES:!aNULL:!AESCCM"
_LEGACY_SERVER_CONNECT = 0x4  # Named in the ssl module from Python 3.12.

_GROUPS, _KEY_SHARE = 10, 51
_X25519, _COSTLY_CURVES = 29, (24, 25)  # P-384 and P-521.
_REMEMBERED = 1024
_CONTEXTS_WITH_ISSUERS = 24
"""Each has its own copy of the trust store, of about 1 MB."""


class Contexts:
    """Built on first use, since loading the trust store takes 20 ms.

    Where the system's settings put P-384 or P-521 first, a new connection costs 4.4 ms of CPU against 1.8 ms with
    X25519 (`python -m benchmarks.tls`). Python cannot reorder the curves, only offer a single one. So there X25519 is
    tried alone, if the system allows it at all, and the system's whole list is for the hosts that turn it down.
    """

    def __init__(self, *, verify: bool) -> None:
        self._verify = verify
        self._refused_x25519: LRUCache[str, bool] = LRUCache(_REMEMBERED)
        self.issuers: LRUCache[str, tuple[bytes, ...]] = LRUCache(_REMEMBERED)
        """The intermediate certificates that each host leaves out."""
        self._with_issuers: LRUCache[tuple[bytes, ...], ssl.SSLContext] = LRUCache(_CONTEXTS_WITH_ISSUERS)

    def for_host(self, host: str) -> ssl.SSLContext:
        if issuers := self.issuers.get(host):
            # A context of their own keeps what one host has named away from the handshakes of others.
            if issuers not in self._with_issuers:
                self._with_issuers[issuers] = make_context(verify=True)
                self._with_issuers[issuers].load_verify_locations(cadata=b"".join(issuers))
            return self._with_issuers[issuers]
        return self.general if self._refused_x25519.get(host) else self._cheap or self.general

    def fall_back(self, host: str, failed: ssl.SSLContext) -> bool:
        """After a failed handshake: whether another with `general` is worth trying."""
        if failed is not self._cheap:
            return False
        self._refused_x25519[host] = True
        return True

    @functools.cached_property
    def general(self) -> ssl.SSLContext:
        return make_context(verify=self._verify)

    @functools.cached_property
    def _cheap(self) -> ssl.SSLContext | None:
        first, allowed = offered_curves(make_context(verify=False))
        if first not in _COSTLY_CURVES or _X25519 not in allowed:
            return None
        context = make_context(verify=self._verify)
        context.set_ecdh_curve("X25519")
        return context


def offered_curves(context: ssl.SSLContext) -> tuple[int, tuple[int, ...]]:
    """The curve of the first key share and all that are offered.

    The ssl module has no call for them, so only a ClientHello shows them. Offering X25519 without looking would
    override a system that forbids it, and cost other systems a second handshake with every host that lacks it.
    """
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLError):
        context.wrap_bio(ssl.MemoryBIO(), sent).do_handshake()
    hello = sent.read()
    at = 43  # Past the two headers, the version and the random bytes.
    for width in (1, 2, 1):  # The session, the ciphers and the compression methods.
        at += width + int.from_bytes(hello[at : at + width])
    at += 2
    extensions = {}
    while at + 4 <= len(hello):
        kind, size = struct.unpack_from(">HH", hello, at)
        extensions[kind] = hello[at + 6 : at + 4 + size]
        at += 4 + size
    groups = extensions.get(_GROUPS, b"")
    allowed = tuple(int.from_bytes(groups[n : n + 2]) for n in range(0, len(groups), 2))
    return int.from_bytes(extensions.get(_KEY_SHARE, b"")[:2]), allowed


def make_context(*, verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_ciphers(_CIPHERS)
    context.set_alpn_protocols(["http/1.1"])
    # Sessions are never resumed, so a ticket is wasted work on both sides.
    context.options |= ssl.OP_NO_TICKET | _LEGACY_SERVER_CONNECT
    if verify:
        load_authorities(context)
    else:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
