"""Read meaning into img2dataset's error messages, which carry no reason."""

import re

from img2shards.reasons import reason_for_status

_PHRASES = {
    "x-robots-tag": "opted_out",
    "hash mismatch": "hash_mismatch",
    "image too small": "filtered",
    "too large": "filtered",
    "decod": "corrupt_image",
    "opencv": "corrupt_image",
    "temporary failure in name resolution": "dns_timeout",
    "name or service not known": "dns_not_found",
    "no address associated": "dns_not_found",
    "nodename nor servname": "dns_not_found",
    "timed out": "timeout",
    "certificate": "tls",
    "ssl": "tls",
    "refused": "connect",
    "unreachable": "connect",
    "no route to host": "connect",
    "reset by peer": "disconnected",
    "closed connection": "disconnected",
    "incompleteread": "disconnected",
    "unknown url type": "invalid_url",
}


def reason_for_message(message: str) -> str:
    if status := re.match(r"HTTP Error (\d{3})", message):
        return "bad_redirect" if status[1].startswith("3") else reason_for_status(int(status[1]))
    lowered = message.lower()
    return next((reason for phrase, reason in _PHRASES.items() if phrase in lowered), "unknown")
