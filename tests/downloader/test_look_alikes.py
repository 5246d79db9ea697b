"""Which of the pictures that look like a stand-in with a stamp are real."""

from collections import defaultdict

from img2shards.downloader.worker.stand_ins.look_alikes import LookAlikes, Reply, Tries
from img2shards.folder.stand_ins import StandIn, Trace
from tests.images.test_sketch import card

HEADLINE = "Storm hits town"
COPIES = tuple(card(7919 * turn) for turn in range(8))


class Host:
    def __init__(self, *, busy=False, copies=COPIES):
        self.known = StandIn("h", copies[0], busy, Trace(""), sketches=copies)
        self.look_alikes, self.tries = LookAlikes(), defaultdict(Tries)

    def gives(self, url, *sketches):
        return [self.look_alikes.judge(self.known, Reply(url, each, 0, each), self.tries[url]) for each in sketches]


def test_a_picture_is_its_urls_own_once_it_has_come_three_times():
    assert Host().gives("a", *[card(1, headline=HEADLINE)] * 3) == ["unsure", "unsure", "own"]


def test_a_picture_with_a_clock_is_known_by_the_rest_of_it():
    assert Host().gives("a", *(card(stamp, headline=HEADLINE) for stamp in (1, 888, 88888)))[-1] == "own"


def test_a_picture_that_differs_only_under_the_stamp_is_kept_though_each_reply_is_encoded_anew():
    assert Host().gives("a", *(card("x" * 30, quality=quality) for quality in (70, 80, 89)))[-1] == "own"


def test_an_address_in_the_line_of_the_stamp_is_no_mark():
    verdicts = Host().gives("a", *(card(f"/photos/12345678.jpg 12:00:{second}") for second in (11, 28, 40, 57)))
    assert verdicts[2:] == ["stand-in"] * 2


def test_a_picture_with_nothing_that_the_copies_lack_needs_no_second_look():
    assert Host().gives("a", card(7919)) == ["stand-in"]


def test_a_stamp_that_stands_still_is_known_once_an_impossible_address_has_had_it():
    host, state = Host(), card(10**15)
    assert host.gives("a", state) == ["unsure"]
    host.look_alikes.add_copies([Reply("impossible", state, 0, state)])
    assert host.gives("a", state, state) == ["stand-in"] * 2


def test_a_busy_hosts_stamp_that_stands_still_is_known_once_another_url_has_gone_on_to_its_own():
    host, state = Host(busy=True), card(10**15)
    host.gives("a", state)
    assert "own" not in host.gives("b", *[state] * 4)
    host.gives("a", *[card(1, headline=HEADLINE)] * 3)
    assert host.gives("b", state) == ["stand-in"]


def test_a_picture_that_two_urls_keep_giving_is_their_own_in_the_end():
    host, shared = Host(), card(1, headline=HEADLINE)
    verdicts = [host.gives(url, shared)[0] for _ in range(7) for url in "ab"]
    assert set(verdicts[:-2]) == {"unsure"}
    assert verdicts[-2:] == ["own"] * 2


def test_a_moving_stamp_does_not_pass_for_a_mark_while_few_copies_are_known():
    host = Host(copies=(card(10**15, top=185),))
    assert "own" not in host.gives("a", *(card(top, top=top) for top in (100, 120, 140, 160)))


def test_a_busy_host_is_slowed_at_the_first_sight_of_a_look_alike_unless_it_has_real_ones():
    host = Host(busy=True)
    assert host.gives("a", card(7919), card(2 * 7919), card(3 * 7919)) == ["unsure", "unsure", "stand-in"]
    assert host.gives("b", *[card(1, headline=HEADLINE)] * 2) == ["stand-in", "unsure"]
    assert host.gives("c", card(1, headline="Mayor wins")) == ["unsure"]
