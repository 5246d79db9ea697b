"""The proxy variables, read once."""

import contextlib
import os
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

from img2shards.errors import UsageError
from img2shards.fetch.urls import Site, parse


class Proxies:
    def __init__(self) -> None:
        self._urls = {scheme: url for scheme in ("http", "https") if (url := _proxy_url(f"{scheme}_proxy"))}
        entries = _variable("no_proxy").lower().replace(",", " ").split()
        if "*" in entries:
            self._urls = {}
        self._names = {entry.lstrip("*.").rstrip(".") for entry in entries}
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in entries:
            with contextlib.suppress(ValueError):
                self._networks.append(ip_network(entry.strip("[]"), strict=False))

    def url_for(self, site: Site) -> str | None:
        url = self._urls.get(site.scheme)
        return None if url is None or self._exempt(site) else url

    def _exempt(self, site: Site) -> bool:
        if site.is_address:
            return site.host in self._names or any(ip_address(site.name) in network for network in self._networks)
        name = site.name.rstrip(".")
        port = site.host.partition(":")[2] or ("443" if site.scheme == "https" else "80")
        while name:
            if name in self._names or f"{name}:{port}" in self._names:
                return True
            name = name.partition(".")[2]
        return False


def _variable(name: str) -> str:
    return os.environ.get(name, os.environ.get(name.upper(), "")).strip()


def _proxy_url(variable: str) -> str | None:
    if not (text := _variable(variable)):
        return None
    target = parse(text if "://" in text else f"http://{text}")
    if target is None or target.path != "/":
        # The value may hold a password, so it is not repeated.
        raise UsageError(f"{variable.upper()} must look like http://host:port or http://user:password@host:port.")
    site = target.site
    return f"{site.scheme}://{site.userinfo}@{site.host}" if site.userinfo else site.origin
