"""Fetch the intermediate certificates that a server leaves out, from where its certificate says they are.

Nothing here grants trust. The next handshake must still verify the chain up to a root that this machine trusts.
"""

import contextlib
import warnings
from collections.abc import Iterable

from cachetools import TTLCache
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, pkcs7
from cryptography.x509.oid import AuthorityInformationAccessOID

from img2shards.fetch import urls
from img2shards.fetch.clock import Clock
from img2shards.fetch.http.attempt import FetchFile, HttpAttempt
from img2shards.fetch.single_flight import SingleFlight
from img2shards.records import Failure

MOST_MISSING = 3
_MOST_URLS = 2
_MAX_BYTES = 64 * 1024
_CACHE_BYTES, _CACHE_SECONDS, _BYTES_PER_URL = 2_000_000, 3600.0, 1000
_UNREADABLE = (ValueError, TypeError, x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType)

# Certificates in use break small rules of the standard, which is for OpenSSL to judge.
warnings.filterwarnings("ignore", module=__name__)


class Issuers:
    def __init__(self, fetch_file: FetchFile, clock: Clock) -> None:
        self._fetch_file = fetch_file
        self._files: TTLCache[tuple[str, bool], bytes] = TTLCache(
            _CACHE_BYTES, _CACHE_SECONDS, clock.now, lambda data: _BYTES_PER_URL + len(data)
        )
        self._fetching = SingleFlight[bytes | Failure]()

    async def extend(self, attempt: HttpAttempt) -> tuple[bytes, ...] | Failure:
        """The certificates to add to the next handshake, if another can be found. A failure is one that may pass."""
        try:
            chain = _chain([*attempt.incomplete_chain, *attempt.added_issuers])
            wanted, locations = chain[-1].issuer, _issuer_urls(chain[-1])
        except _UNREADABLE:
            return ()
        added = tuple(der for each in chain if (der := each.public_bytes(Encoding.DER)) in attempt.added_issuers)
        failure = None
        for target in locations[:_MOST_URLS] if len(added) < MOST_MISSING else ():
            if isinstance(data := await self._file(target, attempt), Failure):
                failure = Failure(data.reason, f"{data.message} (for an intermediate certificate)")
                continue
            for certificate in _certificates(data):
                with contextlib.suppress(*_UNREADABLE):
                    if certificate.subject == wanted != certificate.issuer:
                        return *added, certificate.public_bytes(Encoding.DER)
        return failure or ()

    async def _file(self, target: urls.Target, attempt: HttpAttempt) -> bytes | Failure:
        """Empty if there is none for good."""
        key = target.url, attempt.public or attempt.public_only
        if (data := self._files.get(key)) is not None:
            return data
        with attempt.hold():
            result = await self._fetching.call(key, lambda: self._fetch_file(target, attempt, None, _MAX_BYTES))
        if isinstance(result, Failure) and result.transient:
            return result
        data = self._files[key] = result if isinstance(result, bytes) else b""
        return data


def _chain(certificates: Iterable[bytes]) -> list[x509.Certificate]:
    """From the first one up, as far as the others go. Servers send them in any order."""
    first, *others = map(x509.load_der_x509_certificate, certificates)
    by_subject, chain = {each.subject: each for each in others}, [first]
    while issuer := by_subject.pop(chain[-1].issuer, None):
        chain.append(issuer)
    return chain


def _issuer_urls(certificate: x509.Certificate) -> list[urls.Target]:
    return [
        target
        for extension in certificate.extensions
        if isinstance(extension.value, x509.AuthorityInformationAccess)
        for access in extension.value
        if access.access_method == AuthorityInformationAccessOID.CA_ISSUERS
        and (target := urls.parse(str(access.access_location.value)))
    ]


def _certificates(data: bytes) -> list[x509.Certificate]:
    """RFC 5280 allows DER and PKCS #7, and some authorities serve PEM."""
    with contextlib.suppress(*_UNREADABLE):
        return [x509.load_der_x509_certificate(data)]
    for load in (pkcs7.load_der_pkcs7_certificates, x509.load_pem_x509_certificates):
        with contextlib.suppress(*_UNREADABLE, UnsupportedAlgorithm):
            return list(load(data))
    return []
