"""Find faults in the network settings before any work starts. This imports no aiohttp."""

import os

from img2shards.fetch.http.proxies import Proxies
from img2shards.fetch.policy.url_rules import UrlRules
from img2shards.options.fetch import FetchOptions


def check(options: FetchOptions) -> None:
    UrlRules(options)
    Proxies()
    if os.environ.get("SSL_CERT_FILE") and not options.ignore_ssl_certificate:
        from img2shards.fetch.http.tls import check_authorities

        check_authorities()
