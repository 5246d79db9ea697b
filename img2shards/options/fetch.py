"""Options for the network."""

import ipaddress
import json
import re
from dataclasses import dataclass

from img2shards.errors import OptionError
from img2shards.options.declare import Group, option
from img2shards.options.parsers import BOOLEAN, PATH, SECONDS, SIZE, TEXT, TEXTS, Kind, integer, number

_HEADER = re.compile(r"(?:(\*|(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d+)?)=)?([\w!#$%&'*+.^`|~-]+):(.*)", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_FRAMING = ("content-length", "transfer-encoding")


def split_header(text: str) -> tuple[str, str, str]:
    """The host, which is * for all hosts and empty if none is given, the name and the value."""
    match = _HEADER.fullmatch(text.strip())
    if not match or _CONTROL.search(match[3]):
        raise ValueError("'Name: value' or 'host=Name: value', on one line")
    if match[2].lower() in _FRAMING:
        raise ValueError("a header other than Content-Length and Transfer-Encoding")
    return (match[1] or "").lower(), match[2], match[3].strip()


def _headers(value: object) -> tuple[str, ...]:
    """Unlike other lists it is not split at commas, which a header's value may hold."""
    if isinstance(value, dict):
        value = [f"{name}: {text}" for name, text in value.items()]
    headers: list[str] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        try:
            decoded = json.loads(item) if isinstance(item, str) else None
        except ValueError:
            decoded = None
        if isinstance(decoded, list | dict):
            headers += _headers(decoded)
        else:
            split_header(str(item))
            headers.append(str(item))
    return tuple(headers)


def _dns_servers(value: object) -> tuple[str, ...]:
    bracketed = isinstance(value, str) and re.match(r"\[[\da-fA-F:.]+\]", value) and "::" in value
    servers: tuple[str, ...] = TEXTS.parse(f"[{value}]" if bracketed else value)
    for server in servers:
        match = re.fullmatch(r"\[(.+)\](?::(\d+))?", server) or re.fullmatch(r"([^:]+):(\d+)", server)
        try:
            ipaddress.ip_address(match[1] if match else server)
            if match and not 0 < int(match[2] or 53) < 65536:
                raise ValueError
        except ValueError:
            raise ValueError("a list of addresses, each as IP or IP:PORT") from None
    return servers


def _count_or_auto(value: object) -> int | None:
    try:
        return None if str(value).lower() == "auto" else int(integer(1).parse(value))
    except ValueError as error:
        raise ValueError(f"auto, or {error}") from None


@dataclass(frozen=True)
class FetchOptions(Group):
    title = "The network"

    thread_count: int | None = option(
        None,
        Kind("N|auto", _count_or_auto),
        "The most requests in flight per process. By default auto: as many as help.",
    )
    timeout: float = option(10.0, SECONDS, "Give up an attempt after this much silence.")
    total_timeout: float | None = option(None, SECONDS, "Give up an attempt after this long. 6 x timeout by default.")
    retries: int = option(2, integer(0), "Further attempts after a transient failure.")
    max_download_size: int = option(100_000_000, SIZE, "Cut off a body at this size, counted after decompression.")
    outage_patience: float = option(
        600.0,
        SECONDS,
        "Wait this long for our own network, for a host that has stopped serving, or for its Retry-After.",
    )
    dns_servers: tuple[str, ...] = option(
        (), Kind("LIST", _dns_servers), "Resolvers to ask, as IP or IP:PORT. The system's by default."
    )
    max_per_host: int | None = option(None, integer(1), "Requests in flight to one host, over the whole machine.")
    max_requests_per_second: float | None = option(None, number(0.001), "A cap for the whole machine.")
    max_bandwidth: int | None = option(None, SIZE, "Bytes a second, for the whole machine.")
    max_memory: int | None = option(
        None, SIZE, "What the workers of one machine may hold. By default 3/4 of its memory, or of its container's."
    )
    blocked_domains: str | None = option(
        None, PATH, "A file of domains, one a line, never to ask, subdomains too.", once=True
    )
    public_only: bool | None = option(
        None,
        BOOLEAN,
        "Refuse addresses on private networks. By default they are refused, "
        "unless most of the list's first hosts are private, which makes the list your own.",
    )
    allow_local_files: bool = option(False, BOOLEAN, "Read file:// URLs and paths from disk.")
    allow_bucket_urls: bool = option(False, BOOLEAN, "Read s3:// and gs:// image URLs, with your own credentials.")
    user_agent: str | None = option(None, TEXT, "Replaces the User-Agent.")
    user_agent_token: str | None = option(None, TEXT, "Added to the User-Agent, and matched in X-Robots-Tag.")
    disallowed_header_directives: tuple[str, ...] = option(
        ("noai", "noimageai", "noindex", "noimageindex"),
        TEXTS,
        "X-Robots-Tag directives that opt an image out. Other opt-out headers count as noai. '[]' turns the check off.",
    )
    respect_robots_txt: bool = option(False, BOOLEAN, "Fetch and obey each origin's robots.txt.")
    header: tuple[str, ...] = option(
        (),
        Kind("HEADER", _headers),
        "A request header: 'host=Name: value' for one host, '*=Name: value' for every host of the list, "
        "or 'Name: value' if the list has one host or the header is harmless, as Referer is. May be repeated.",
        secret=True,
        repeatable=True,
    )
    ignore_ssl_certificate: bool = option(False, BOOLEAN, "Accept any TLS certificate.")

    def check(self) -> None:
        for name in ("user_agent", "user_agent_token"):
            if _CONTROL.search(getattr(self, name) or ""):
                raise OptionError(f"--{name} must be one line of text with no control characters.")

    @property
    def attempt_seconds(self) -> float:
        return self.total_timeout or 6 * self.timeout
