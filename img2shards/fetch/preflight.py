"""Check the network's settings, and decide those that depend on the list. This imports no aiohttp."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from img2shards.fetch import local, urls
from img2shards.fetch.http import dns
from img2shards.fetch.http.proxies import Proxies
from img2shards.fetch.http.tls import check_variables
from img2shards.fetch.policy import addresses
from img2shards.fetch.policy.headers import bind_headers
from img2shards.fetch.policy.url_rules import UrlRules
from img2shards.options.fetch import FetchOptions

_FIRST_HOSTS = 21


def check(options: FetchOptions) -> None:
    UrlRules(options)
    Proxies()
    if not options.ignore_ssl_certificate:
        check_variables()


def settle(options: FetchOptions, first_urls: Iterable[str | None]) -> FetchOptions:
    """The options for the workers: `public_only` is decided if the first URLs can tell, and headers have their host."""
    rules = UrlRules(options)
    texts = (url for url in first_urls if url and not (options.allow_local_files and local.local_path(url)))
    targets = (target for url in texts if (target := urls.parse(url)) and not rules.blocks(target.site.name))
    sites = list({target.site.host: target.site for target in targets}.values())
    if options.public_only is None and sites:
        # The caller may be running an event loop of its own, as a notebook does.
        with ThreadPoolExecutor(1) as thread:
            lead = thread.submit(asyncio.run, _lead_of_private(options, sites[:_FIRST_HOSTS])).result()
        options = replace(options, public_only=None if lead is None else lead <= 0)
    return bind_headers(options, sites)


async def _lead_of_private(options: FetchOptions, sites: list[urls.Site]) -> float | None:
    """By how many the private hosts outnumber the public ones. None if no host has shown what it is."""
    resolver, proxies = dns.Resolver(options.dns_servers, options.timeout), Proxies()

    async def vote(site: urls.Site) -> float:
        found = (site.name,) if site.is_address else await resolver.addresses(site.name)
        if isinstance(found, tuple):
            return {None: -1, addresses.NOT_PUBLIC: 1}.get(addresses.objection(found[0], public_only=True), 0)
        # Without this, one private address would decide for a public list whose names we cannot look up.
        return -1 if proxies.url_for(site) else 0 if found is dns.NOT_FOUND else -0.5

    votes: list[float] = []
    for next_vote in asyncio.as_completed([vote(site) for site in sites]):
        votes.append(await next_vote)
        if abs(sum(votes)) > len(sites) - len(votes):
            break
    await resolver.close()
    return sum(votes) if 1 in map(abs, votes) else None
