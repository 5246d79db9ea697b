"""Read a URL as a browser does. That leaves its escapes alone, as signed URLs need."""

import functools
import re
from typing import NamedTuple
from urllib.parse import quote_from_bytes

from ada_url import join_url, normalize_url

_NO_SCHEME = re.compile(
    r"//(?:[^/?#]*@)?(?:\[[^]]*\]|[^/?#:]*)(?::(\d+))?"
    r"|(?:(?:[\w-]+\.)+(?:[^\W\d_]{2,}|xn--[\w-]+)|\d+(?:\.\d+){3}|localhost(?=:))(?::(\d+))?/"
)
"""`//host/path`, or `host.example/path`. The groups are the port."""
HTML_AMPERSAND = re.compile(r"&(?:amp;|#0*38;|#x26;)+", re.IGNORECASE)
_DNS_NAME = re.compile(r"(?=.{,254}$)(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?")
_BLANKS = "".join(map(chr, range(33))) + "\ufeff"
_ASCII = bytes(range(128))


class Site(NamedTuple):
    scheme: str
    name: str
    """In lower-case ASCII, or an address in its usual spelling."""
    host: str
    """The name, with the port unless it is the scheme's own. Limits and penalties go by this."""
    origin: str
    is_address: bool
    userinfo: str


class Target(NamedTuple):
    site: Site
    path: str
    """With the query, as it goes on the wire."""

    @property
    def url(self) -> str:
        """Without the user name and password."""
        return self.site.origin + self.path


def parse(url: str) -> Target | None:
    """None unless it is a usable http or https URL. With no scheme it is https, unless it names another port."""
    url = url.strip(_BLANKS)
    if match := _NO_SCHEME.match(url):
        url = ("https:" if (match[1] or match[2] or "443") == "443" else "http:") + url
    try:
        scheme, _, authority, path = normalize_url(url).partition("#")[0].split("/", 3)
        return Target(_site(scheme[:-1], authority), "/" + path)
    except ValueError:
        return None


def lacks_scheme(url: str) -> bool:
    return _NO_SCHEME.match(url.strip(_BLANKS)) is not None


def follow(base: Target, location: bytes) -> Target | None:
    """Where a Location header leads. A password stays with its origin."""
    try:
        target = parse(join_url(base.url, quote_from_bytes(location, _ASCII))) if location else None
    except ValueError:
        return None
    stays = target and target.site.origin == base.site.origin and not target.site.userinfo
    return Target(base.site, target.path) if target and stays else target


@functools.lru_cache(maxsize=1024)
def _site(scheme: str, authority: str) -> Site:
    userinfo, _, host = authority.rpartition("@")
    name = host[1:].partition("]")[0] if host[:1] == "[" else host.partition(":")[0]
    if scheme not in ("http", "https") or host.endswith(":0") or not (":" in name or _DNS_NAME.fullmatch(name)):
        raise ValueError("nothing can be fetched from there")
    # The parser has spelled every address out, and has refused any other name that ends in a number.
    is_address = ":" in name or name.rpartition(".")[2].isdigit()
    return Site(scheme, name, host, f"{scheme}://{host}", is_address, userinfo)
