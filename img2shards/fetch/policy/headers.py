"""Which headers go with a request: ours, those of --header, a URL's password, and the cookies of a row's redirects."""

import base64
import io
import re
from collections.abc import Iterable
from dataclasses import replace
from email.message import Message
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.parse import unquote_to_bytes
from urllib.request import Request
from urllib.response import addinfourl

from img2shards.errors import UsageError
from img2shards.fetch.urls import Site, Target
from img2shards.options.fetch import FetchOptions, split_header
from img2shards.version import __version__

PRODUCT = "img2shards"

# Naming WebP or AVIF makes CDNs transcode, which changes the bytes that a list's hashes describe.
_ACCEPT = "image/jpeg,image/png,image/*;q=0.8,*/*;q=0.5"
_HARMLESS = re.compile(
    r"Accept(?:-Encoding|-Language)?|Cache-Control|Dnt|From|Origin|Pragma|Referer|Sec-Fetch-.*|User-Agent"
)


def bind_headers(options: FetchOptions, sites: list[Site]) -> FetchOptions:
    """Give each header that has no host to the first site that lacks one. Raises UsageError if there is a second."""
    for name, value in Headers(options).unbound.items():
        if lacking := [site for site in sites if not Headers(options).is_given(name, site)][:1]:
            options = replace(options, header=(*options.header, f"{lacking[0].host}={name}: {value}"))
    for site in sites:
        Headers(options).check(site)
    return options


class Headers:
    """A header that has no host, and may be a secret, is sent only by way of the copy that `bind_headers` adds."""

    def __init__(self, options: FetchOptions) -> None:
        agent = options.user_agent or f"Mozilla/5.0 (compatible; {PRODUCT}/{__version__})"
        agent += f" {options.user_agent_token}" if options.user_agent_token else ""
        self._by_host: dict[str, dict[str, str]] = {"": {}, "*": {}}
        for host, name, value in map(split_header, options.header):
            self._by_host.setdefault(host, {})[name.title()] = value
        self.unbound = self._by_host[""]
        self._common = {"User-Agent": agent, "Accept": _ACCEPT, "Accept-Encoding": "gzip"}
        self._common |= {name: self.unbound.pop(name) for name in list(self.unbound) if _HARMLESS.fullmatch(name)}

    def is_given(self, name: str, site: Site) -> bool:
        return any(name in self._by_host.get(host, ()) for host in ("*", site.name, site.host))

    def check(self, site: Site) -> None:
        """Raise UsageError if a URL of the list is on a host that a header was not bound to."""
        for name in self.unbound:
            if not self.is_given(name, site):
                raise UsageError(
                    f"--header '{name}: ...' names no host, so it may go to one host only, and the list also has "
                    f"{site.host}. Write 'host={name}: value' to send it to one host, "
                    f"or '*={name}: value' to send it to every host of the list."
                )

    def to_send(self, target: Target, listed: Site | None, cookies: CookieJar | None = None) -> dict[str, str]:
        """`listed` is the site of the row's URL. Without it, the request is not for a row's sake."""
        if listed:
            self.check(listed)
        site, headers = target.site, self._common.copy()
        if site.userinfo:
            user, _, password = site.userinfo.partition(":")
            headers["Authorization"] = "Basic " + base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        if listed and listed.name == site.name:
            # Another port may be another owner's, and what was meant for https must not go out in the clear.
            same = listed.host == site.host and (listed.scheme, site.scheme) != ("https", "http")
            hosts = ["*", site.name, site.host] if same else [site.host] * (site.host not in (site.name, listed.host))
        else:
            hosts = [site.name, site.host] if listed else []
        for host in hosts:
            headers.update(self._by_host.get(host, ()))
        if cookies:
            cookies.add_cookie_header(request := Request(target.url))
            if sent_back := request.get_header("Cookie"):
                headers["Cookie"] = "; ".join(filter(None, (headers.get("Cookie"), sent_back)))
        return headers


def keep_cookies(jar: CookieJar | None, set_cookie: Iterable[str], url: str) -> CookieJar:
    """Some hosts set a cookie and redirect to themselves, to see it come back. aiohttp's jar would requote it."""
    jar = jar or CookieJar(DefaultCookiePolicy(strict_ns_domain=DefaultCookiePolicy.DomainStrictNonDomain))
    headers = Message()
    # aiohttp cannot send bytes that are not UTF-8, which it has read as surrogates.
    for value in filter(str.isprintable, set_cookie):
        headers["Set-Cookie"] = value
    jar.extract_cookies(addinfourl(io.BytesIO(), headers, url), Request(url))  # type: ignore[arg-type]
    return jar
