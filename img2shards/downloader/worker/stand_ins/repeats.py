"""Notice the pictures that a host gives for several URLs, and say when one is worth an inquiry."""

import math
from dataclasses import dataclass, field
from itertools import islice

from img2shards.downloader.worker.stand_ins.look_alikes import Reply
from img2shards.folder.stand_ins import StandIn, Trace, host_of
from img2shards.images.decoding.sketch import are_alike, distance, outlines
from img2shards.images.identity import picture_id, sketch_of
from img2shards.records import Outcome, Sample

ASKED = 4
"""So many URLs that gave a picture are asked again, and as many that gave others."""
LARGEST_REFUSAL = 2_000_000
"""A host that sheds load hardly sends more. A larger picture is not fetched or decoded again for an inquiry."""
_FREE_INQUIRIES = 4
"""After so many that found nothing, each further one doubles the repeats that start another on that host."""
_MANY_ALIKE = 64
"""Where all of a host's pictures look alike, nothing else can prompt an inquiry."""
_LOOKED_AT = 128
"""The URLs to ask again are chosen among so many."""
_SAMPLES_PER_INQUIRY = 50
"""Where most of a host's pictures repeat, inquiries that find nothing must stay a small part of its requests."""
_UNUSUAL = 3
"""A picture stands out that has so many times the URLs of others."""


@dataclass(eq=False)
class Suspect:
    """A picture that several URLs gave."""

    name: str
    """Its `picture_id`. If they only gave alike pictures, the sketch of the first."""
    is_exact: bool
    replies: list[Reply]
    """A few, from early and late in the list, since neighbouring URLs may have one real picture too."""
    stored_sketch: str = ""
    """That of the image that a sample made of it has."""
    records: dict[str, StandIn] = field(default_factory=dict)
    """By the look of their traces, since one row may take a picture that another's expected hash turns down."""
    count: int = 1
    due_at: int = 2
    is_urgent: bool = False

    def is_in(self, reply: Reply) -> bool:
        return reply.picture == self.name if self.is_exact else are_alike(self.name, reply.sketch)


@dataclass(slots=True)
class Origin:
    """What one scheme, host and port has given."""

    pictures: dict[str, Reply] = field(default_factory=dict)
    """The first reply with each."""
    by_outline: dict[str, Reply] = field(default_factory=dict)
    suspects: dict[str, Suspect] = field(default_factory=dict)
    samples: int = 0
    looks: int = 0
    """Its pictures that were like no earlier one."""
    fruitless: int = 0
    is_asked: bool = False
    nearest: float = math.inf
    """The least distance so far between a sample and a proven stand-in."""

    @property
    def repeats_are_usual(self) -> bool:
        return len(self.suspects) > max(2, len(self.pictures) / 2)

    def note(self, reply: Reply, outcome: Outcome, proven: StandIn | None) -> list[Suspect]:
        """Give the suspects that this may have made due. `proven` is a stand-in that looks like it."""
        self.samples += 1
        first, suspects = self.pictures.setdefault(reply.picture, reply), []
        if not (is_exact := first is not reply):
            first = self._first_alike(reply)
            first = Reply("", sketch=proven.sketches[0]) if proven else first
        if first.url != reply.url and (host := host_of(reply.url)):
            name = first.picture if is_exact else self._name_for(first.sketch)
            suspects = [
                suspect := self.suspects.setdefault(name, Suspect(name, is_exact, [first] if first.url else []))
            ]
            if (trace := Trace.of(outcome)).look not in suspect.records:
                stored = outcome.picture.data if isinstance(outcome, Sample) else b""
                suspect.records[trace.look] = StandIn(host, name, False, trace, picture_id(stored))
                suspect.stored_sketch = (
                    sketch_of(stored) if 0 < len(stored) < LARGEST_REFUSAL else suspect.stored_sketch
                )
            if all(reply.url != each.url for each in suspect.replies):
                kept = suspect.replies if len(suspect.replies) < 2 * ASKED else suspect.replies[::2]
                suspect.replies, suspect.count = [*kept, reply], suspect.count + 1
            # It may be that stand-in with a later stamp, however many real pictures have been like it.
            if proven and (gap := distance(proven.sketches[0], reply.sketch)) < self.nearest:
                self.nearest, suspect.is_urgent = gap, True
        # Until now the host may have had no other picture to compare with.
        is_early = first is reply and reply.sketch and self.looks <= 2 * ASKED
        return list(self.suspects.values()) if is_early or len(self.pictures) == 2 else suspects

    def _first_alike(self, reply: Reply) -> Reply:
        keys = outlines(reply.sketch)
        earlier = dict.fromkeys(self.by_outline[key] for key in keys if key in self.by_outline)
        first = next((each for each in earlier if each.is_like(reply)), reply)
        self.by_outline |= dict.fromkeys(keys, first)
        self.looks += first is reply
        return first

    def _name_for(self, sketch: str) -> str:
        """Pictures of one template may have several outlines, and one inquiry serves them all."""
        return next((name for name in islice(self.suspects, 4 * ASKED) if are_alike(name, sketch)), sketch)

    def is_due(self, suspect: Suspect) -> bool:
        if suspect.is_urgent:
            return True
        is_usual = self.repeats_are_usual and suspect.count < _UNUSUAL * self.samples / len(self.pictures)
        if is_usual and self.samples < _SAMPLES_PER_INQUIRY * self.fruitless:
            return False
        least = max(suspect.due_at, 2 << max(0, self.fruitless - _FREE_INQUIRIES))
        candidates = self.pictures if suspect.is_exact else self.by_outline
        if suspect.count < least:
            return False
        return not all(map(suspect.is_in, candidates.values())) or (
            suspect.count >= _MANY_ALIKE and not suspect.is_exact
        )

    def some_replies(self) -> list[Reply]:
        return spread(list(self.pictures.values()), _LOOKED_AT)

    def is_odd_repeat(self, suspect: Suspect, reply: Reply) -> bool:
        """Whether it repeats at a host where few pictures do, and not far less often than the suspect."""
        repeat = self.suspects.get(reply.picture)
        return bool(repeat and _UNUSUAL * repeat.count >= suspect.count and not self.repeats_are_usual)

    def is_rival(self, suspect: Suspect, reply: Reply) -> bool:
        """Whether it shows another picture that repeats. That may be a stand-in too, and then says nothing of this."""
        if suspect.is_in(reply):
            return False
        alike = (each.is_in(reply) for each in self.suspects.values() if not (each.is_exact or suspect.is_exact))
        return self.is_odd_repeat(suspect, reply) or any(alike)


def spread(replies: list[Reply], count: int) -> list[Reply]:
    return replies[:: max(1, len(replies) // count)][:count]
