"""Which IP addresses may be connected to."""

import functools
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from img2shards.records import Failure

LINK_LOCAL = Failure("blocked_address", "The address is link-local or a cloud metadata service")
NOT_PUBLIC = Failure("blocked_address", "The address is not public")

# The metadata services of AWS, Google, Alibaba and Azure that lie outside the link-local ranges.
_METADATA = frozenset(map(ip_address, ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16")))
_ENDS_IN_IPV4 = tuple(map(ip_network, ("::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96", "64:ff9b:1::/48", "::/96")))


def objection(address: str, public_only: bool) -> Failure | None:
    return found if (found := _classify(address)) is LINK_LOCAL or public_only else None


def is_public(address: str) -> bool:
    return _classify(address) is None


def most_public(found: Iterable[str]) -> tuple[str, ...]:
    """Of a name's addresses, the public ones, or else the private ones, so that one verdict holds for all."""
    kinds = {address: _classify(address) for address in found}
    best = min(kinds.values(), key=(None, NOT_PUBLIC, LINK_LOCAL).index, default=None)
    return tuple(address for address, kind in kinds.items() if kind is best)


@functools.lru_cache(maxsize=1024)
def _classify(text: str) -> Failure | None:
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address):
        if address.is_site_local:
            return NOT_PUBLIC
        ends_in_ipv4 = any(address in network for network in _ENDS_IN_IPV4)
        address = IPv4Address(address.packed[-4:]) if ends_in_ipv4 else address.sixtofour or address
    if address.is_link_local or address in _METADATA:
        return LINK_LOCAL
    return None if address.is_global and not address.is_multicast else NOT_PUBLIC
