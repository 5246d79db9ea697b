"""Ask a host about a picture that it gives for several URLs, since a repeat alone proves nothing.

A few of those URLs are asked for again, a few that gave other pictures, and addresses that cannot exist.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

from img2shards.downloader.worker.stand_ins.evidence import ROUNDS, Evidence, Finding
from img2shards.downloader.worker.stand_ins.impossible_url import impossible_url
from img2shards.downloader.worker.stand_ins.known import KnownStandIns
from img2shards.downloader.worker.stand_ins.look_alikes import Reply
from img2shards.downloader.worker.stand_ins.repeats import ASKED, LARGEST_REFUSAL, Origin, Suspect, spread
from img2shards.images.decoding.sketch import closest_group, distance

STAMP_SECONDS = 1.0
"""Most stamps change within so long."""
_MOST_ROUNDS = 8
"""A busy host may take several to serve."""
_IMPOSSIBLE_PER_ROUND = 6
"""A host may choose among a few pictures by the address. So many addresses hardly all get the same."""

Ask = Callable[[str], Awaitable[Reply]]
"""Requests a URL ahead of the waiting rows."""


async def inquire(origin: Origin, suspect: Suspect, known: KnownStandIns, ask: Ask) -> Finding | None:
    count, example = suspect.count, suspect.replies[0]
    unknown = [each for each in origin.some_replies() if not known.find(each)]
    others = _others(origin, suspect, unknown)
    make_impossible, impossible = await _first_impossible(suspect, others or suspect.replies, ask)
    busy_ones = [each.sketches[0] for each in known.alike(example) if each.busy]
    rows = spread(suspect.replies, ASKED)
    if not suspect.is_exact:
        alike = {each.url: each for each in (*unknown, *suspect.replies) if each.is_like(example)}
        rows = _likeliest_copies(list(alike.values()), [*busy_ones, *(each.sketch for each in impossible)])
    evidence = Evidence(origin, suspect, [*rows, *others], busy_ones)
    urls = dict.fromkeys(each.url for each in (*rows, *others) if each.size < LARGEST_REFUSAL or each in others)

    evidence.add_round(impossible, await ask_all(ask, urls))
    while not evidence.changes_anyway():
        if (finding := evidence.finding()) or (evidence.is_settled() and not evidence.may_have_stamp()):
            return finding
        if evidence.rounds == _MOST_ROUNDS:
            if evidence.has_sign_of_refusals():  # Other URLs, or a calmer host, may show more.
                unasked = [each for each in suspect.replies if suspect.is_exact and each not in rows]
                suspect.replies, suspect.due_at = unasked or suspect.replies, 0 if unasked else count + 1
            break
        await asyncio.sleep(0 if suspect.is_exact and evidence.rounds < ROUNDS else STAMP_SECONDS)
        # Each of these steps comes between two tries of the next, so a stamp that stands still shows as such.
        fresh = [make_impossible() for _ in range(_IMPOSSIBLE_PER_ROUND) if impossible and evidence.rounds > 1]
        replies = await ask_all(ask, fresh) + await ask_all(ask, (each.url for each in impossible))
        evidence.add_round(replies, [] if evidence.is_settled() else await ask_all(ask, urls))
    return None


async def ask_all(ask: Ask, urls: Iterable[str | None]) -> list[Reply]:
    return await asyncio.gather(*map(ask, filter(None, urls)))


def _others(origin: Origin, suspect: Suspect, replies: Iterable[Reply]) -> list[Reply]:
    """A few with other pictures, if possible such as cannot be stand-ins too."""
    others = [each for each in replies if not suspect.is_in(each)]
    plain = [each for each in others if not origin.is_rival(suspect, each)]
    return spread(plain or others, min(len(suspect.replies), ASKED) if suspect.is_exact else ASKED)


def _likeliest_copies(alike: list[Reply], copies: Iterable[str]) -> list[Reply]:
    """Among real pictures of one template, a stand-in's are closest to one another and to the sketches of copies."""
    if len(alike) <= ASKED:
        return alike
    nearest = [min(alike, key=lambda each: distance(each.sketch, sketch)) for sketch in copies]
    return [*nearest, *(alike[at] for at in closest_group([each.sketch for each in alike], ASKED - 1))]


async def _first_impossible(
    suspect: Suspect, others: Sequence[Reply], ask: Ask
) -> tuple[Callable[[], str | None], list[Reply]]:
    """Give a maker of impossible URLs, and its first reply. The list is empty if no such URL gave the suspect.

    The second way changes one word in a URL of another picture. If the host ignores that word, we get that picture.
    """
    own_urls, other_urls = [each.url for each in suspect.replies], [each.url for each in others]
    own_url = random.choice([url for url in own_urls if url not in other_urls] or own_urls)
    for make in (
        partial(impossible_url, own_url, other_urls),
        partial(impossible_url, other_urls[0], [*other_urls, *own_urls], one_word=True),
    ):
        if (url := make()) and (reply := await ask(url)).is_like(suspect.replies[0]):
            return make, [reply]
    return make, []
