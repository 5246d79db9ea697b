import contextlib
import datetime
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, pkcs7

from img2shards.fetch.policy import addresses
from img2shards.records import Failure
from tests.fetch.driver import BODY, fetch, reasons
from tests.servers.web import WebServer

INCOMPLETE = Failure("tls", "The TLS certificate is from an unknown authority, or its chain is incomplete")


class Certificate:
    def __init__(self, name, issuer=None, issuer_url=None, *, key=None, signed_as=None):
        """A name that ends in .test is a server's. `signed_as` replaces the issuer's name."""
        self.key, self.name = key or ec.generate_private_key(ec.SECP256R1()), name
        issuer, server = issuer or self, name.endswith(".test")
        names = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (signed_as or issuer.name, name))
        dates = datetime.datetime(2001, 1, 1), datetime.datetime(2099, 1, 1)
        builder = x509.CertificateBuilder(*names, self.key.public_key(), x509.random_serial_number(), *dates)
        builder = builder.add_extension(x509.BasicConstraints(not server, None), critical=True)
        if server:
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        if issuer_url:
            location = x509.UniformResourceIdentifier(issuer_url)
            access = x509.AccessDescription(x509.AuthorityInformationAccessOID.CA_ISSUERS, location)
            builder = builder.add_extension(x509.AuthorityInformationAccess([access]), critical=False)
        self.signed = builder.sign(issuer.key, hashes.SHA256())
        self.der, self.pem = map(self.signed.public_bytes, (Encoding.DER, Encoding.PEM))


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = Certificate("Root")
    (tmp_path / "root.pem").write_bytes(root.pem)
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: ssl.DefaultVerifyPaths(None, None, "", "", "", ""))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "root.pem"))
    return root


@pytest.fixture
def serve(tmp_path):
    """Gives the URL of an image on a server that sends just these certificates."""

    def start(own, *others):
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        path = tmp_path / f"{own.name}.pem"
        path.write_bytes(own.key.private_bytes(Encoding.PEM, *plain) + b"".join(each.pem for each in (own, *others)))
        server = servers.enter_context(WebServer(tls=True))
        server.context.load_cert_chain(path)
        server.add("/a", BODY, headers={"Connection": "close"})
        return server.url("/a", own.name)

    with contextlib.ExitStack() as servers:
        yield start


@pytest.mark.parametrize("form", ["der", "pem", "pkcs7"])
def test_a_missing_intermediate_is_fetched_once_for_all_its_hosts(root, serve, web, dns, form):
    middle = Certificate("Middle", root)
    bundle = pkcs7.serialize_certificates([root.signed, middle.signed], Encoding.DER)
    web.add("/middle", {"der": middle.der, "pem": middle.pem, "pkcs7": bundle}[form])
    moved = web.add("/moved", b"", 301, {"Location": "/middle"})
    urls = [serve(Certificate(name, middle, moved)) for name in ("a.test", "b.test")]
    assert fetch(urls * 8, dns_servers=dns.address, retries=0, header="*=X-Key: secret") == [BODY] * 16
    assert [(request.path, request.headers["X-Key"]) for request in web.requests] == [
        ("/moved", None),
        ("/middle", None),
    ]


def test_several_can_be_missing_and_robots_txt_gets_them_too(root, serve, web, dns):
    upper = Certificate("Upper", root)
    lower = Certificate("Lower", upper, web.add("/upper", upper.der))
    urls = [
        serve(Certificate("a.test", lower, web.add("/lower", lower.der))),
        serve(Certificate("b.test", lower), lower),
    ]
    assert fetch(urls, dns_servers=dns.address, retries=0, respect_robots_txt=True) == [BODY] * 2


def test_a_fetched_certificate_is_never_a_root(root, serve, web, dns):
    own = Certificate("Own")
    # To OpenSSL, which ignores case in names, this one is self-signed too.
    disguised = Certificate("Disguised", signed_as="DISGUISED")
    below = Certificate("Below", own, web.add("/own", own.der))
    forged = Certificate("Forged", signed_as="Root")
    issuers = {"a.test": own, "b.test": disguised, "c.test": below, "d.test": forged}
    urls = [serve(Certificate(name, each, web.add(f"/{name}", each.der))) for name, each in issuers.items()]
    assert reasons(fetch(urls * 2, dns_servers=dns.address)) == ["tls"] * 8


def test_the_name_is_still_checked(root, serve, web, dns):
    middle = Certificate("Middle", root)
    url = serve(Certificate("a.test", middle, web.add("/middle", middle.der))).replace("a.test", "b.test")
    assert fetch([url], dns_servers=dns.address) == [Failure("tls", "The TLS certificate is for another host name")]


def test_an_issuer_that_cannot_be_had_fails_for_good_and_one_that_may_come_does_not(root, serve, web, dns):
    middle = Certificate("Middle", root)
    places = [None, "ldap://x.test/a", web.url("/gone"), web.add("/page", b"<html>"), web.add("/other", root.der)]
    places.append(web.add("/busy", b"", 500))
    urls = [serve(Certificate(f"h{n}.test", middle, place)) for n, place in enumerate(places)]
    busy = Failure("http_500", "HTTP Error 500: Internal Server Error (for an intermediate certificate)")
    assert fetch(urls, dns_servers=dns.address, retries=0) == [INCOMPLETE] * 5 + [busy]


def test_the_issuer_is_fetched_under_the_guards_of_a_redirect(root, serve, web, dns, tmp_path, monkeypatch):
    middle = Certificate("Middle", root)
    web.add("/middle", middle.der)
    url = serve(Certificate("a.test", middle, web.url("/middle", "ca.test")))
    (tmp_path / "blocked").write_text("ca.test")
    assert fetch([url], dns_servers=dns.address, blocked_domains=str(tmp_path / "blocked")) == [INCOMPLETE]
    # The image's host now passes for a public one, and the issuer's address does not.
    monkeypatch.setattr(addresses, "is_public", lambda address: True)
    assert fetch([url], dns_servers=dns.address) == [INCOMPLETE]
    assert web.connections == 0
