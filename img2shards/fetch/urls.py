"""Split a URL without rewriting it: signed URLs break when a single escape changes."""

import functools
import ipaddress
import re
import socket
from typing import NamedTuple
from urllib.parse import quote, unquote, urljoin

_URL = re.compile(r"(?:(https?):)?//([^/?#\\]*)([^#]*)", re.IGNORECASE)
_AUTHORITY = re.compile(r"(\[[^]]*\]|[^:]*)(?::([0-9]{0,5}))?")
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?")
_ENDS_IN_NUMBER = re.compile(r"(?:^|\.)(?:[0-9]+|0x[0-9a-f]*)\.?$")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:", re.IGNORECASE)
_ILLEGAL = re.compile(r"[^!#-;=?-~]+")
_BLANKS = "".join(map(chr, range(33))) + "\ufeff"
_PORTS = {"http": 80, "https": 443}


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
    """None unless it is a usable http or https URL."""
    match = _URL.match(url.strip(_BLANKS))
    if not match:
        return None
    scheme, authority, path = match.groups()
    try:
        site = _site(scheme, authority)
        path = _ILLEGAL.sub(_escape, path)
    except ValueError:
        return None
    return Target(site, path if path[:1] == "/" else "/" + path.removeprefix("\\"))


def follow(base: Target, location: bytes) -> Target | None:
    """Where a Location header leads."""
    text = location.decode("utf-8", "surrogateescape").strip(_BLANKS)
    if _SCHEME.match(text):
        return parse(text)
    if text.startswith("//"):
        return parse(f"{base.site.scheme}:{text}")
    path, mark, query = _ILLEGAL.sub(_escape, text.partition("#")[0]).partition("?")
    if not path.startswith("/") or "/." in path:
        root = "http://host"
        path = urljoin(root + base.path.partition("?")[0], path and (path if path[0] == "/" else "./" + path))
        path = path.removeprefix(root)
    return Target(base.site, path + mark + query) if text else None


def canonical_name(name: str) -> tuple[str, bool]:
    """The one spelling of a host, and whether it is an address. Raises ValueError."""
    if name.startswith("["):
        if "%" in name:
            raise ValueError("an address with a zone")
        return str(ipaddress.IPv6Address(name[1:-1])), True
    name = unquote(name).lower()
    if not name.isascii():
        from yarl import URL

        name = URL.build(scheme="http", host=name).raw_host or ""
    if len(name) > 254 or not _NAME.fullmatch(name):
        raise ValueError("not a host name")
    if _ENDS_IN_NUMBER.search(name):
        # Browsers take 2130706433, 0x7f.1 and 0177.0.0.1 for addresses.
        try:
            return socket.inet_ntoa(socket.inet_aton(name.rstrip("."))), True
        except OSError:
            raise ValueError("not an address") from None
    return name, False


@functools.lru_cache(maxsize=1024)
def _site(scheme: str | None, authority: str) -> Site:
    userinfo, _, rest = authority.rpartition("@")
    match = _AUTHORITY.fullmatch(rest)
    if not match:
        raise ValueError("not a host and port")
    name, is_address = canonical_name(match[1])
    scheme = scheme.lower() if scheme else "https" if match[2] in (None, "", "443") else "http"
    port = int(match[2] or _PORTS[scheme])
    if not 0 < port < 65536:
        raise ValueError("not a port")
    host = (f"[{name}]" if ":" in name else name) + ("" if port == _PORTS[scheme] else f":{port}")
    return Site(scheme, name, host, f"{scheme}://{host}", is_address, _ILLEGAL.sub(_escape, userinfo))


def _escape(match: re.Match[str]) -> str:
    return quote(match[0], safe="", errors="surrogateescape")
