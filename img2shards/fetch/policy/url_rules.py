"""Turn a URL down for its text alone, before any request."""

import re

from img2shards.errors import OptionError
from img2shards.fetch.policy import addresses
from img2shards.fetch.urls import Target, parse
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

_STAND_INS = re.compile(
    r"(?:[^/]+\.)?(?:imgur\.com/removed\.(?:png|jpg|gif)"
    r"|(?:yimg|flickr|staticflickr)\.com/(?:[^?]*/)?photo_unavailable\w*\.(?:png|jpg|gif))(?:\?|$)"
)


def read_domains(path: str) -> frozenset[str]:
    from img2shards.options.side_files import read_values

    domains = set()
    for number, value in read_values("blocked_domains", path, ("domain", "domains", "host", "hosts")):
        text = value.lstrip("*.")
        target = parse(f"http://[{text.strip('[]')}]" if ":" in text else f"http://{text}")
        if target is None or target.path != "/" or target.site.userinfo:
            raise OptionError(
                f"Line {number} of --blocked_domains {path} is not a domain. Write one a line, as in example.com."
            )
        domains.add(target.site.name.rstrip("."))
    return frozenset(domains)


class UrlRules:
    def __init__(self, options: FetchOptions) -> None:
        self._blocked = frozenset() if options.blocked_domains is None else read_domains(options.blocked_domains)

    def objection(self, target: Target, *, public_only: bool | None, redirected: bool = False) -> Failure | None:
        name = target.site.name.rstrip(".")
        if self.blocks(name):
            return Failure("blocked_domain", "The host is in the list of blocked domains")
        if redirected and _STAND_INS.match(name + target.path):
            return Failure("placeholder", "Redirected to a stand-in for a removed image")
        if target.site.is_address:
            return addresses.objection(name, bool(public_only))
        return addresses.NOT_PUBLIC if public_only and name.rpartition(".")[2] == "localhost" else None

    def blocks(self, name: str) -> bool:
        """Whether a host, or a domain above it, is in --blocked_domains."""
        labels = name.rstrip(".").split(".") if self._blocked else []
        return any(".".join(labels[start:]) in self._blocked for start in range(len(labels)))
