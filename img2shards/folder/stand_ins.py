"""Pictures that hosts were shown to give in place of the real ones, and the folder's record of them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from img2shards.errors import DamageError
from img2shards.fetch import urls
from img2shards.folder.folder import Folder
from img2shards.folder.locks import job_lock
from img2shards.folder.names import PRIVATE
from img2shards.folder.packing import read_private
from img2shards.folder.shard.marker import Repeat

STAND_INS = f"{PRIVATE}/stand_ins.json"
FILTERED, PLACEHOLDER = "filtered", "placeholder"
"""These reasons also serve as the `picture_id` of a row that failed with them, of which nothing else is recorded."""
_REPEATS_IN_MARKER = 3
_ORIGIN = re.compile(r"(?:\w+:[/\\]*|//)?[^/\\?#]*")


def fingerprint(data: bytes) -> str:
    """It tells the pictures of one host apart, at almost no cost."""
    return f"{len(data)}-{crc32(data):08x}"


def picture_id(saved_hash: str | None, image: bytes) -> str:
    """What a sample's picture is known by: the hash of its download or, in a job with no hashes, its stored bytes."""
    return saved_hash or fingerprint(image)


def host_of(url: str) -> str:
    """Empty for a local file or a data: URL."""
    return _host_at(origin_of(url))


def origin_of(url: str) -> str:
    """As it is written, since parsing every sample's URL once more would cost too much."""
    return match[0] if (match := _ORIGIN.match(url)) else ""


@lru_cache(maxsize=1024)
def _host_at(origin: str) -> str:
    return target.site.host if (target := urls.parse(origin + "/")) else ""


class StandIn(NamedTuple):
    host: str
    picture: str
    """What `picture_id` gives for a sample that was made of it."""
    body: str
    """The fingerprint of the reply."""
    busy: bool
    """It stands for a refusal. Otherwise it stands for a missing image."""


@dataclass
class StandIns:
    found: list[StandIn] = field(default_factory=list)
    corrected: int = 0
    """No committed shard holds any of the first so many."""

    def among(self, samples: Iterable[tuple[str, str]]) -> list[int]:
        """The positions of the stand-ins among some samples, each given as its URL and its `picture_id`."""
        pictures, known = {each.picture for each in self.found}, {each[:2] for each in self.found}
        return [at for at, (url, each) in enumerate(samples) if each in pictures and (host_of(url), each) in known]


def read_stand_ins(folder: Folder) -> StandIns:
    if (data := read_private(folder, STAND_INS)) is None:
        return StandIns()
    try:
        document = json.loads(data)
        return StandIns([StandIn(*each) for each in document["found"]], document["corrected"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamageError(f"{folder.name}/{STAND_INS} is damaged. Delete it, and run the command again.") from error


@contextmanager
def updating_stand_ins(folder: Folder) -> Iterator[StandIns]:
    """Change the record as it stands now, since every worker adds to it."""
    with job_lock(folder):
        yield (record := read_stand_ins(folder))
        folder.write(STAND_INS, json.dumps(asdict(record)).encode())


def commonest_repeats(samples: Sequence[tuple[str, str]], keys: Sequence[str]) -> tuple[Repeat, ...]:
    """The pictures that one host gave for the most URLs, among samples as `StandIns.among` takes them."""
    by_picture: dict[str, dict[str, str]] = defaultdict(dict)
    for (url, picture), key in zip(samples, keys, strict=True):
        by_picture[picture].setdefault(url, key)
    by_host: dict[tuple[str, str], list[str]] = defaultdict(list)
    for picture, keys_by_url in by_picture.items():
        for url, key in keys_by_url.items() if len(keys_by_url) > 1 else ():
            by_host[host_of(url), picture].append(key)
    repeats = (Repeat(*pair, len(each), each[0]) for pair, each in by_host.items() if pair[0] and len(each) > 1)
    return tuple(sorted(repeats, key=lambda repeat: -repeat.urls)[:_REPEATS_IN_MARKER])
