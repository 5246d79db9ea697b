"""Fetch the intermediate certificates that a server leaves out, from where its certificate says they are.

Nothing here grants trust. The next handshake must still verify the chain up to a root that this machine trusts.
"""

import contextlib
import warnings
from collections.abc import Awaitable, Callable, Iterable

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, pkcs7
from cryptography.x509.oid import AuthorityInformationAccessOID

from img2shards.fetch import urls
from img2shards.records import Failure

MOST_MISSING, _MOST_URLS = 3, 2
_UNREADABLE = (ValueError, TypeError, x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType)

# Certificates in use break small rules of the standard, which is for OpenSSL to judge.
warnings.filterwarnings("ignore", module=__name__)


async def find_issuers(
    sent: tuple[bytes, ...], fetched: tuple[bytes, ...], fetch: Callable[[urls.Target], Awaitable[bytes | Failure]]
) -> tuple[bytes, ...] | Failure:
    """The certificates to add to the next handshake, if another can be found. A failure is one that may pass."""
    try:
        chain = _chain([*sent, *fetched])
        wanted, locations, failure = chain[-1].issuer, _issuer_urls(chain[-1]), None
    except _UNREADABLE:
        return ()
    added = tuple(der for each in chain if (der := each.public_bytes(Encoding.DER)) in fetched)
    for target in locations[:_MOST_URLS] if len(added) < MOST_MISSING else ():
        if isinstance(data := await fetch(target), Failure) and data.transient:
            failure = Failure(data.reason, f"{data.message} (for an intermediate certificate)")
        for certificate in _certificates(data) if isinstance(data, bytes) else ():
            with contextlib.suppress(*_UNREADABLE):
                if certificate.subject == wanted != certificate.issuer:
                    return *added, certificate.public_bytes(Encoding.DER)
    return failure or ()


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
    for load in (x509.load_der_x509_certificate, pkcs7.load_der_pkcs7_certificates, x509.load_pem_x509_certificates):
        with contextlib.suppress(*_UNREADABLE, UnsupportedAlgorithm):
            return found if isinstance(found := load(data), list) else [found]
    return []
