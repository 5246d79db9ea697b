"""Pictures that hosts were shown to give in place of the real ones, and the folder's record of them."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import NamedTuple

from img2shards.errors import DamageError
from img2shards.fetch import urls
from img2shards.folder.folder import Folder
from img2shards.folder.locks import job_lock
from img2shards.folder.names import PRIVATE
from img2shards.folder.packing import read_private
from img2shards.folder.shard.marker import Repeat
from img2shards.records import Failure, Outcome

STAND_INS = f"{PRIVATE}/stand_ins.json"
_REPEATS_IN_MARKER = 3
_ORIGIN = re.compile(r"(?:\w+:[/\\]*|//)?[^/\\?#]*")


def host_of(url: str) -> str:
    """Empty for a local file or a data: URL."""
    return _host_at(origin_of(url))


def origin_of(url: str) -> str:
    """As it is written, since parsing every sample's URL once more would cost too much."""
    return match[0] if (match := _ORIGIN.match(url)) else ""


@lru_cache(maxsize=1024)
def _host_at(origin: str) -> str:
    return target.site.host if (target := urls.parse(origin + "/")) else ""


class Trace(NamedTuple):
    """What a shard keeps of the picture that a row got, apart from the stored image."""

    look: str
    """A sample's original size, or the reason of a failure."""
    hash: str | None = None
    picture: str | None = None
    """The `picture_id` of the reply, in a job that blurs boxes."""

    @classmethod
    def of(cls, outcome: Outcome) -> "Trace":
        if isinstance(outcome, Failure):
            return cls(outcome.reason)
        picture = outcome.picture
        return cls.of_sample(picture.original_width, picture.original_height, outcome.hash, outcome.download_id)

    @classmethod
    def of_sample(cls, width: int | None, height: int | None, hash: str | None, picture: str | None) -> "Trace":
        return cls(f"{width}x{height}", hash, picture)


class StandIn(NamedTuple):
    host: str
    picture: str
    """The `picture_id` of the reply. If it has a stamp that changes, a name that is no such id."""
    busy: bool
    """It stands for a refusal. Otherwise it stands for a missing image."""
    trace: Trace
    stored: str = ""
    """The `picture_id`, or else the sketch, of the image that a sample made of it has. A failure has none."""
    stamped_size: int = 0
    """The bytes of one reply, if it has such a stamp."""
    sketches: tuple[str, ...] = ("",)
    """Those of a few replies."""

    def is_in(self, alike: Trace) -> bool:
        """Whether a trace with the same look shows it for sure."""
        return not self.stored or alike.picture == self.picture or bool(alike.hash and alike.hash == self.trace.hash)


def _may_show(image: bytes, stand_ins: Sequence[StandIn]) -> bool:
    # Few runs need the decoders in the parent process.
    from img2shards.images.decoding.sketch import are_alike
    from img2shards.images.identity import picture_id, sketch_of

    stamped = [each.stored for each in stand_ins if each.stamped_size]
    sketch = sketch_of(image) if stamped else ""
    return picture_id(image) in {each.stored for each in stand_ins} or any(are_alike(each, sketch) for each in stamped)


@dataclass
class StandIns:
    found: list[StandIn] = field(default_factory=list)
    corrected: int = 0
    """No committed shard holds any of the first so many."""

    def among(
        self, rows: Iterable[tuple[str, Trace]], read_images: Callable[[list[int]], Iterable[bytes | None]]
    ) -> list[int]:
        """The positions of the rows, each given with its URL, that got a stand-in.

        A time stamp changes a download's hash, so where the trace has no picture, the stored image is compared too.
        """
        if not self.found:
            return []
        known: dict[str, dict[str, list[StandIn]]] = defaultdict(lambda: defaultdict(list))
        for each in self.found:
            known[each.trace.look][each.host].append(each)
        sure, unsure = [], {}
        for at, (url, trace) in enumerate(rows):
            alike = known[trace.look].get(host_of(url), []) if trace.look in known else []
            if any(each.is_in(trace) for each in alike):
                sure.append(at)
            elif alike := [each for each in alike if each.stamped_size or not trace.picture]:
                unsure[at] = alike
        images = zip(unsure, read_images(list(unsure)) if unsure else (), strict=True)
        return sure + [at for at, image in images if image and _may_show(image, unsure[at])]


def read_stand_ins(folder: Folder) -> StandIns:
    if (data := read_private(folder, STAND_INS)) is None:
        return StandIns()
    try:
        document = json.loads(data)
        stored = (StandIn(*each) for each in document["found"])
        found = [each._replace(trace=Trace(*each.trace), sketches=tuple(each.sketches)) for each in stored]
        return StandIns(found, document["corrected"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamageError(f"{folder.name}/{STAND_INS} is damaged. Delete it, and run the command again.") from error


@contextmanager
def updating_stand_ins(folder: Folder) -> Iterator[StandIns]:
    """Change the record as it stands now, since every worker adds to it."""
    with job_lock(folder):
        yield (record := read_stand_ins(folder))
        folder.write(STAND_INS, json.dumps(asdict(record)).encode())


def commonest_repeats(samples: Sequence[tuple[str, str]], keys: Sequence[str]) -> tuple[Repeat, ...]:
    """The pictures that one host gave for the most URLs, among samples given by URL and stored image."""
    by_picture: dict[str, dict[str, str]] = defaultdict(dict)
    for (url, picture), key in zip(samples, keys, strict=True):
        by_picture[picture].setdefault(url, key)
    by_host: dict[tuple[str, str], list[str]] = defaultdict(list)
    for picture, keys_by_url in by_picture.items():
        for url, key in keys_by_url.items() if len(keys_by_url) > 1 else ():
            by_host[host_of(url), picture].append(key)
    repeats = (Repeat(*pair, len(each), each[0]) for pair, each in by_host.items() if pair[0] and len(each) > 1)
    return tuple(sorted(repeats, key=lambda repeat: -repeat.urls)[:_REPEATS_IN_MARKER])
