"""The proxy variables, read once."""

import contextlib
from ipaddress import ip_address, ip_network
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from img2shards.errors import UsageError
from img2shards.fetch.urls import Site, parse


class Proxies:
    def __init__(self) -> None:
        given = getproxies_environment()
        self._urls = {
            scheme: _url(scheme, text) for scheme in ("http", "https") if (text := given.get(scheme, "").strip())
        }
        self._exempt = given.get("no", "").replace("*.", "").replace(",", " ").split()

    def url_for(self, site: Site) -> str | None:
        return (
            None
            if site.scheme not in self._urls or any(_covers(entry, site) for entry in self._exempt)
            else self._urls[site.scheme]
        )


def _covers(entry: str, site: Site) -> bool:
    """An entry of NO_PROXY is a network, a domain, a host with its port, or * for all."""
    with contextlib.suppress(ValueError):
        if site.is_address:
            return ip_address(site.name) in ip_network(entry.strip("[]"), strict=False)
    with_port = site.host if site.host != site.name else f"{site.name}:{443 if site.scheme == 'https' else 80}"
    return bool(proxy_bypass_environment(with_port, {"no": entry.rstrip(".")}))


def _url(scheme: str, text: str) -> str:
    target = parse(text if "://" in text else f"http://{text}")
    if target is None or target.path != "/":
        # The value may hold a password, so it is not repeated.
        raise UsageError(f"{scheme.upper()}_PROXY must look like http://host:port or http://user:password@host:port.")
    site = target.site
    return f"{site.scheme}://{site.userinfo}@{site.host}" if site.userinfo else site.origin
