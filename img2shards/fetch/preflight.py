"""Find faults in the network settings before any work starts. This imports no aiohttp."""

from img2shards.fetch.http.proxies import Proxies
from img2shards.fetch.http.trust import check_variables
from img2shards.fetch.policy.url_rules import UrlRules
from img2shards.options.fetch import FetchOptions


def check(options: FetchOptions) -> None:
    UrlRules(options)
    Proxies()
    if not options.ignore_ssl_certificate:
        check_variables()
