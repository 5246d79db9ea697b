"""The headers of a request."""

import base64
from urllib.parse import unquote_to_bytes

from img2shards.fetch.urls import Site
from img2shards.options.fetch import FetchOptions, split_header
from img2shards.version import __version__

PRODUCT = "img2shards"

# Naming WebP or AVIF makes CDNs transcode, which changes the bytes that a list's hashes describe.
_ACCEPT = "image/jpeg,image/png,image/*;q=0.8,*/*;q=0.5"


def common_headers(options: FetchOptions) -> dict[str, str]:
    agent = options.user_agent or f"Mozilla/5.0 (compatible; {PRODUCT}/{__version__})"
    if options.user_agent_token:
        agent += f" {options.user_agent_token}"
    return {"User-Agent": agent, "Accept": _ACCEPT, "Accept-Encoding": "gzip"}


class PrivateHeaders:
    """The headers that may hold secrets: `--header`, and a URL's own password."""

    def __init__(self, options: FetchOptions) -> None:
        # Those for one host come last, and so replace those for all.
        self._rules = sorted(map(split_header, options.header), key=lambda rule: bool(rule[0]))

    def to_send(self, site: Site, first: Site | None) -> dict[str, str] | None:
        """`first` is the site of the list's URL. Without one, only the headers that name this host are sent."""
        if not self._rules and not site.userinfo:
            return None
        headers = {}
        if site.userinfo:
            user, _, password = site.userinfo.partition(":")
            headers["Authorization"] = "Basic " + base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        for host, name, value in self._rules:
            if first is None:
                wanted = host in (site.name, site.host)
            elif first.origin == site.origin:
                wanted = host in ("", site.name, site.host)
            else:
                wanted = host in (site.name, site.host) and host not in (first.name, first.host)
            if wanted:
                headers = {old: text for old, text in headers.items() if old.lower() != name.lower()}
                headers[name] = value
        return headers
