"""A shard's commit marker, NNNNN_stats.json: img2dataset's statistics, and what proves the shard whole."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from img2shards.errors import UsageError
from img2shards.folder.folder import Folder
from img2shards.folder.names import ADOPTED, MARKER_SUFFIX
from img2shards.folder.packing import read_private
from img2shards.reasons import REASONS, reason_for_status
from img2shards.records import Failure
from img2shards.storage.interface import Listing
from img2shards.version import __version__

FORMAT_VERSION = 1
_NOTABLE_URLS, _NOTABLE_SHARE = 5, 0.001
"""A picture is worth a notice if it came from this many URLs, and is this share of the samples."""
_MOST_REPEATS = 10_000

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
    """img2dataset records no reason, only a message."""
    if status := re.match(r"HTTP Error (\d{3})", message):
        return reason_for_status(int(status[1]))
    lowered = message.lower()
    return next((reason for phrase, reason in _PHRASES.items() if phrase in lowered), "unknown")


def needs_upgrade(name: str, finding: str) -> UsageError:
    return UsageError(
        f"{name} needs a newer img2shards than this one, {__version__}: {finding}. Nothing was changed. Upgrade "
        "img2shards, and run the command again."
    )


def require_known_version(version: object, name: str) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise needs_upgrade(name, f"it has format version {version}, and this release knows up to {FORMAT_VERSION}")


def require_known(names: Iterable[str], known: Container[str], kind: str, name: str) -> None:
    for unknown in (each for each in names if each not in known):
        raise needs_upgrade(name, f'it has the unknown {kind} "{unknown}"')


@dataclass(frozen=True, slots=True)
class FileRecord:
    """What a marker records of one of the shard's files."""

    size: int
    sha256: str

    def size_fault(self, name: str, size: int | None) -> str | None:
        return None if size in (None, self.size) else f"{name} has {size:,} bytes, not {self.size:,}"


class Repeat(NamedTuple):
    """A picture that one host gave for several of a shard's URLs."""

    host: str
    picture: str
    """The size and checksum of its stored image."""
    urls: int
    key: str
    """Of one such sample."""


@dataclass(frozen=True, slots=True)
class Marker:
    """The counts of a finished shard and, if we wrote the marker, the sizes and hashes of its files."""

    count: int
    successes: int
    reasons: dict[str, int]
    files: dict[str, FileRecord] = field(default_factory=dict)
    digest: str | None = None
    """Of the input rows. None in a marker of img2dataset's that we have not adopted."""
    list_stamp: str | None = None
    """While the list's file keeps this stamp, the digest need not be computed again."""
    unanswered: bool = False
    """No row got a reply, so the next run fetches the shard again."""
    identity: str = ""
    """Differs between any two commits."""
    adopted: bool = False
    repeats: tuple[Repeat, ...] = ()
    """The commonest few."""
    redirected: int | None = None
    """How many samples came through a redirect, if that is on record. The parquet file names their hosts."""
    arrivals: tuple[tuple[float, int], ...] = field(default=(), compare=False)
    """When the shard was first fetched, and when each retry was, with a bit for each row that came then."""

    @property
    def foreign(self) -> bool:
        return self.digest is None

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())

    def faults(self, listing: Listing, names: Iterable[str] | None = None) -> tuple[str, ...]:
        """What a listing of the folder shows to be wrong with these files, or with those that the marker records."""
        faults = []
        for name in self.files if names is None else names:
            if name not in listing:
                faults.append(f"{name} is missing")
            elif name in self.files and (fault := self.files[name].size_fault(name, listing[name])):
                faults.append(fault)
        return tuple(faults)


class Repeats:
    """Adds up the repeats of a folder's markers. Nothing has shown these pictures to be stand-ins, but they may be."""

    def __init__(self) -> None:
        self._samples = 0
        self._found: dict[tuple[str, str], Repeat] = {}

    def add(self, marker: Marker, times: int = 1) -> None:
        self._samples += times * marker.successes
        for repeat in marker.repeats:
            first = self._found.get(repeat[:2], repeat._replace(urls=0))
            self._found[repeat[:2]] = first._replace(urls=first.urls + times * repeat.urls)
        if len(self._found) > _MOST_REPEATS:
            self._found = {repeat[:2]: repeat for repeat in self._commonest(_MOST_REPEATS // 2)}

    def notices(self) -> list[str]:
        return [
            f"{host} gave the same picture for {urls:,} URLs. Look at sample {key}: if it is a stand-in, name it to "
            "reshard --drop, which leaves it out under every URL."
            for host, _, urls, key in self._commonest(3)
            if urls >= max(_NOTABLE_URLS, _NOTABLE_SHARE * self._samples)
        ]

    def _commonest(self, count: int) -> list[Repeat]:
        return sorted(self._found.values(), key=lambda repeat: -repeat.urls)[:count]


def encode_marker(marker: Marker, failures: Iterable[Failure], start_time: float, end_time: float) -> bytes:
    messages = Counter(failure.message for failure in failures)
    statuses = Counter[str]()
    for reason, count in marker.reasons.items():
        statuses[REASONS[reason].status] += count
    document = {
        "count": marker.count,
        "successes": marker.successes,
        "failed_to_download": statuses["failed_to_download"],
        "failed_to_resize": statuses["failed_to_resize"],
        "duration": end_time - start_time,
        "start_time": start_time,
        "end_time": end_time,
        "status_dict": ({"success": marker.successes} if marker.successes else {}) | dict(messages.most_common()),
        "format_version": FORMAT_VERSION,
        "reasons": marker.reasons,
        "unanswered": marker.unanswered,
        "rows_digest": marker.digest,
        "list_stamp": marker.list_stamp,
        "repeats": [repeat._asdict() for repeat in marker.repeats],
        "redirected": marker.redirected,
        "files": {name: {"size": record.size, "sha256": record.sha256} for name, record in marker.files.items()},
    }
    if marker.arrivals:
        document["arrivals"] = [(when, f"{rows:x}") for when, rows in marker.arrivals if rows]
    return json.dumps(document, indent=4).encode()


def decode_marker(data: bytes, name: str, *, adopted: bool = False) -> Marker | None:
    """None for bytes that are no whole marker, as img2dataset leaves when it is killed."""
    identity = hashlib.sha256(data).hexdigest()[:16]
    try:
        document: dict[str, Any] = json.loads(data)
        count, successes = int(document["count"]), int(document["successes"])
        listed = document.get("arrivals") or [(document.get("start_time", 0), "-1")]
        arrivals = tuple((float(when), int(rows, 16)) for when, rows in listed)
        if "format_version" not in document:
            reasons = Counter[str]()
            for message, rows in document["status_dict"].items():
                if message != "success":
                    reasons[reason_for_message(message)] += rows
            return Marker(count, successes, dict(reasons), identity=identity, arrivals=arrivals)
        require_known_version(document["format_version"], name)
        files = {name: FileRecord(int(entry["size"]), entry["sha256"]) for name, entry in document["files"].items()}
        reasons, digest, stamp = document["reasons"], document["rows_digest"], document["list_stamp"]
        if successes + sum(reasons.values()) != count:
            return None
        require_known(reasons, REASONS, "reason", name)
        repeats = tuple(Repeat(**each) for each in document.get("repeats", ()))
        marker = Marker(count, successes, reasons, files, digest, stamp, document["unanswered"], identity, adopted)
        return replace(marker, repeats=repeats, redirected=document.get("redirected"), arrivals=arrivals)
    except UsageError:  # It is a ValueError too.
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def read_marker(folder: Folder, stem: str) -> Marker | None:
    name = stem + MARKER_SUFFIX
    data = folder.storage.read(name)
    marker = None if data is None else decode_marker(data, f"{folder.name}/{name}")
    if marker is not None and marker.foreign and (ours := read_private(folder, f"{ADOPTED}/{name}")) is not None:
        return decode_marker(ours, f"{folder.name}/{ADOPTED}/{name}", adopted=True) or marker
    return marker
