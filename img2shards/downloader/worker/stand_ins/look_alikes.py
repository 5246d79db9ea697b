"""Tell a stand-in whose stamp changes from the real pictures that look like it.

A real one stays the same for its URL, or keeps a part that no copy of the stand-in has. Whoever is told "unsure" waits,
collects the copies that the host gives meanwhile, and asks again. So a stamp that stands still is known by then too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cachetools import FIFOCache

from img2shards.folder.stand_ins import StandIn
from img2shards.images.decoding.sketch import are_alike, are_same, shares_a_mark

_SIGHTINGS, _SIGHTINGS_IN_DOUBT = 3, 7
"""A URL must give its picture so often. The larger number leaves other URLs the time to show more copies."""
ENOUGH_COPIES = 8
"""With fewer, the place where a moving stamp happens to be on all of them may pass for a mark."""
_MOST_UNRELATED = 2
"""After so many pictures with nothing in common, a URL's next new one is taken for a stand-in."""
_COPIES_KEPT, _PICTURES_KEPT = 64, 4096


@dataclass(frozen=True, slots=True)
class Reply:
    """What a URL gave."""

    url: str
    picture: str = ""
    """Its `picture_id`, which is empty if it gave none."""
    size: int = field(default=0, compare=False)
    sketch: str = field(default="", compare=False)

    def is_like(self, other: "Reply") -> bool:
        """Whether they differ by no more than a stamp might."""
        return self.picture == other.picture or are_alike(self.sketch, other.sketch)


@dataclass
class Tries:
    """What a row's URL has given so far, at a host with a stand-in."""

    look_alikes: list[Reply] = field(default_factory=list)
    format: str = ""
    """That of the latest."""
    was_missing: bool = False


class LookAlikes:
    """What one host has shown."""

    def __init__(self) -> None:
        self._copies: FIFOCache[str, Reply] = FIFOCache(_COPIES_KEPT)
        self._given_by: FIFOCache[str, str] = FIFOCache(_PICTURES_KEPT)
        """The URL that has given each picture, or "" if several have."""
        self._saw_real_one = self._saw_one_replaced = self._is_busy = False

    def add_copies(self, replies: Iterable[Reply]) -> None:
        """Take pictures that are known not to be their URLs' own."""
        self._copies.update((each.picture, each) for each in replies)

    def note_displaced(self, replies: Sequence[Reply]) -> None:
        """Take pictures whose URLs have gone on to give their own. A busy host shows its stand-in in no other way."""
        self._saw_one_replaced |= bool(replies)
        self.add_copies(replies if self._is_busy else ())

    def judge(self, known: StandIn, reply: Reply, tries: Tries) -> Literal["own", "stand-in", "unsure"]:
        """A verdict of "stand-in" is about this reply only. Its row is tried again."""
        earlier, tries.look_alikes = tries.look_alikes, [*tries.look_alikes, reply]
        self._is_busy |= known.busy
        copies = {each.picture: each.sketch for each in self._copies.values() if each.url != reply.url}
        if reply.picture in copies:
            return "stand-in"
        if is_shared := self._given_by.setdefault(reply.picture, reply.url) != reply.url:
            self._given_by[reply.picture] = ""
        # An inquiry has seen few replies, and may have taken a real one for a copy.
        strangers = [*copies.values(), *(known.sketches if len(copies) < ENOUGH_COPIES else ())]
        relatives = [
            each
            for each in earlier
            if each.picture == reply.picture or shares_a_mark(reply.sketch, [each.sketch], strangers)
        ]
        is_steady = tries.look_alikes.count(reply) >= (_SIGHTINGS_IN_DOUBT if is_shared else _SIGHTINGS)
        least_forms = _SIGHTINGS_IN_DOUBT if len(strangers) < ENOUGH_COPIES else _SIGHTINGS
        # A clock may move on without showing in the sketch.
        forms = {each.sketch for each in (reply, *relatives)}
        if is_steady or len(forms) >= least_forms or len({reply, *relatives}) >= _SIGHTINGS_IN_DOUBT:
            own = [each for each in earlier if are_same(each.sketch, reply.sketch)] if is_steady else relatives
            self.note_displaced([each for each in earlier if each not in own])
            tries.was_missing &= own != earlier
            return "own"
        if relatives and (known.busy or 2 * len(relatives) >= len(earlier)):
            self._saw_real_one = True
            return "unsure"
        if len(earlier) >= _MOST_UNRELATED:
            self._saw_one_replaced = True
            return "stand-in"
        if known.busy:  # It must be slowed down at once, but not for each of its real pictures.
            return "stand-in" if self._saw_one_replaced and not self._saw_real_one else "unsure"
        return "unsure" if shares_a_mark(reply.sketch, [reply.sketch], strangers) else "stand-in"
