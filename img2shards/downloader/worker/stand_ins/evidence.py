"""Weigh what a few URLs have given in an inquiry, round after round.

A picture stands for a refusal if it comes and goes in the place of others, and for a missing image if addresses that
cannot exist give it too. It may have a stamp, so any picture like it may be a copy. But real pictures may be like it
too, as on a site that draws all on one template. So a reply counts as a copy only if it cannot be its URL's own.
"""

from collections.abc import Iterable
from typing import NamedTuple

from img2shards.downloader.worker.stand_ins.look_alikes import Reply
from img2shards.downloader.worker.stand_ins.repeats import ASKED, Origin, Suspect
from img2shards.images.decoding.sketch import are_alike, are_same, distance, shares_a_mark

ROUNDS = 3
"""The first is cheap, and ends most inquiries. The others rule out chance."""


class Finding(NamedTuple):
    busy: bool
    """It stands for a refusal. Otherwise it stands for a missing image."""
    copies: list[Reply]


class Evidence:
    """`busy_ones` has the sketches of pictures like the suspect that have been shown to stand for refusals."""

    def __init__(self, origin: Origin, suspect: Suspect, earlier: Iterable[Reply], busy_ones: list[str]) -> None:
        self._origin, self._suspect, self._example = origin, suspect, suspect.replies[0]
        self._busy_ones = busy_ones
        self._least_urls = 1 if busy_ones else 2  # One URL's picture may simply have been updated.
        self._given = {each.url: [each] for each in earlier}
        self._impossible: list[Reply] = []
        self._own: dict[str, set[Reply]] = {}
        self.rounds = 0

    def add_round(self, impossible: Iterable[Reply], replies: Iterable[Reply]) -> None:
        """Take what impossible addresses have given, and then the URLs of rows."""
        self._impossible += impossible
        for reply in replies:
            self._given[reply.url] += [reply] if reply.picture else []
        self._own = {url: self._find_own(url) for url in self._given}
        self.rounds += 1

    def finding(self) -> Finding | None:
        copies = self._copies_for_refusals()
        if len({each.url for each in copies}) >= self._least_urls:
            # A stamp is told from a real picture's marks by its copies, so a few more are worth waiting for.
            pictures = {each.picture for each in copies}
            is_enough = pictures == {self._suspect.name} or len(pictures) >= ASKED or self.rounds > ROUNDS
            return Finding(True, copies) if is_enough else None
        if self.rounds >= ROUNDS and self._may_be_missing() and (copies := self._copies_for_missing()):
            return Finding(False, copies)
        return None

    def is_settled(self) -> bool:
        """Whether each row has kept a picture of its own."""
        return all(map(self._is_steady, self._given))

    def may_have_stamp(self) -> bool:
        """Whether the picture of an impossible address has changed, or has yet to show that it does not."""
        return self._may_be_missing() and (self.rounds == 1 or len(set(self._at_first_address())) > 1)

    def has_sign_of_refusals(self) -> bool:
        sequences = (*self._given.values(), self._impossible)
        comes_and_goes = any(len({each.is_like(self._example) for each in replies}) > 1 for replies in sequences)
        return comes_and_goes or bool(self._copies_for_refusals())

    def changes_anyway(self) -> bool:
        """Whether a URL has given two quite different pictures, neither of which may be a stand-in."""
        plain = ([each for each in replies if not self._may_stand_in(each)] for replies in self._given.values())
        return any(not each.is_like(replies[0]) for replies in plain for each in replies)

    def _copies_for_refusals(self) -> list[Reply]:
        """Those at URLs that have shown another picture to be their own."""
        copies, is_given_for_any = [], {each.is_like(self._example) for each in self._impossible} == {True}
        for url, (first, *later) in self._given.items():
            own = self._own[url]
            if not self._may_stand_in(first):
                own = own | {each for each in (first, *later) if each.is_like(first)}
            elif is_given_for_any and len({first, *later}) > len(later) and all(map(self._example.is_like, own)):
                continue  # A URL that never gives the same twice is likelier to be missing than to have a mark.
            copies += [each for each in (first, *later) if own and self._is_copy(each, own)]
        return copies

    def _is_copy(self, reply: Reply, own: set[Reply]) -> bool:
        """A new state of a known stand-in is nearer to that than to its URL's own picture, which may have a clock."""
        if reply in own or not reply.is_like(self._example):
            return False
        gaps = [distance(reply.sketch, each.sketch) for each in own if are_alike(reply.sketch, each.sketch)]
        return not (gaps and self._busy_ones) or any(
            distance(reply.sketch, each) < min(gaps) for each in self._busy_ones
        )

    def _may_be_missing(self) -> bool:
        return bool(self._impossible) and not self.has_sign_of_refusals()

    def _copies_for_missing(self) -> list[Reply]:
        """Those at impossible addresses and at the URLs that gave the same.

        There are none if the host draws a picture from each address, or has no other pictures.
        """
        first, *again = self._at_first_address()
        elsewhere = _sketches(each for each in self._impossible if each.url != first.url)
        # Among so many others, one may come near its mark by chance, but hardly one in each half.
        has_mark = len({first, *again}) > 1 and any(
            all(shares_a_mark(first.sketch, [each.sketch], half) for each in again)
            for half in (elsewhere[::2], elsewhere[1::2])
        )
        if has_mark or self._is_drawn_from_address() or not any(map(self._is_steady, self._given)):
            return []
        return [*self._impossible, *(each for url in filter(self._is_absent, self._given) for each in self._given[url])]

    def _at_first_address(self) -> list[Reply]:
        return [each for each in self._impossible if each.url == self._impossible[0].url]

    def _is_drawn_from_address(self) -> bool:
        """Whether one impossible address has kept its picture while another gave a different one."""
        return len(set(self._at_first_address())) == 1 < len({each.picture for each in self._impossible})

    def _may_stand_in(self, reply: Reply) -> bool:
        return reply.is_like(self._example) or self._origin.is_rival(self._suspect, reply)

    def _is_absent(self, url: str) -> bool:
        proven = set() if self._is_drawn_from_address() else {each.picture for each in self._impossible}
        return any(each.picture in proven for each in self._given[url])

    def _is_steady(self, url: str) -> bool:
        return not self._is_absent(url) and (len(replies := set(self._given[url])) == 1 or self._own[url] == replies)

    def _find_own(self, url: str) -> set[Reply]:
        """A picture is its URL's own if that URL has given it, or a part of it, in two rounds, and no other URL has."""
        replies, own = self._given[url], []
        strangers = [*self._impossible, *(each for other in self._given if other != url for each in self._given[other])]
        shared = {self._suspect.name, *(each.picture for each in strangers)}

        def has_mark(reply: Reply, relatives: Iterable[Reply]) -> bool:
            return shares_a_mark(reply.sketch, _sketches(relatives), _sketches(strangers))

        for at, reply in enumerate(replies):
            is_kept = replies[1:].count(reply) > 1 or has_mark(reply, replies[:at] + replies[at + 1 :])
            if is_kept and reply.picture not in shared and not self._origin.is_odd_repeat(self._suspect, reply):
                own.append(reply)
        # So is any other form of such a picture, though a second URL of it may have given that too.
        return {
            reply
            for reply in replies
            if reply in own or has_mark(reply, own) or any(are_same(each.sketch, reply.sketch) for each in own)
        }


def _sketches(replies: Iterable[Reply]) -> list[str]:
    return [each.sketch for each in replies]
