"""Which of the pictures that fit a stand-in's pattern are real."""

import pytest

from img2shards.downloader.worker import look_alikes
from img2shards.folder.stand_ins import StandIn, Trace
from img2shards.images.decoding.sketch import fits
from tests.images.test_sketch import card

MOVING = "6 " + card(0, top=200)
"""The pattern of a stamp that moves, and is so tall that all these cards fit."""


@pytest.fixture
def judge(monkeypatch):
    judged = look_alikes.LookAlikes()

    def judge(seconds, url, sketch):
        assert fits(MOVING, sketch)
        monkeypatch.setattr(look_alikes, "time", type("Clock", (), {"monotonic": lambda: seconds}))
        return judged.judge(StandIn("h", MOVING, False, Trace("")), url, sketch, sketch)

    return judge


def test_a_picture_is_its_urls_own_once_it_has_outlasted_a_stamp(judge):
    assert [judge(seconds, "a", card(1)) for seconds in (0, 0.5, 1.5)] == ["unsure", "unsure", "own"]


def test_once_a_url_has_given_two_pictures_a_first_one_needs_no_second_look(judge):
    tries = ((0, "a", 100), (2, "a", 130), (2, "b", 160))
    assert [judge(at, url, card(top, top=top)) for at, url, top in tries] == ["unsure", "stand-in", "stand-in"]


def test_a_picture_with_a_clock_is_known_by_the_rest_of_it(judge):
    first, second = (card(stamp, headline="Storm hits town") for stamp in (1, 88888))
    assert first != second
    assert (judge(0, "a", first), judge(2, "a", second)) == ("unsure", "own")


def test_a_picture_that_two_urls_keep_giving_is_a_stand_in_with_a_slow_stamp(judge):
    verdicts = [judge(seconds, url, card(1)) for seconds in (0, 2) for url in "ab"]
    assert verdicts[2:] == ["stand-in"] * 2


def test_pictures_that_are_given_side_by_side_are_no_states_of_a_slow_stamp(judge):
    pictures = {"a": card(1), "b": card(1), "c": card(88888), "d": card(88888)}
    verdicts = [judge(seconds, url, sketch) for seconds in (0, 2, 4) for url, sketch in pictures.items()]
    assert verdicts[-4:] == ["own"] * 4


def test_the_newest_picture_of_two_urls_is_not_condemned_twice_before_older_ones_have_come_again(judge):
    judge(0, "old", card(88888))
    early = [judge(seconds, url, card(1)) for seconds in (0, 1.1) for url in "ab"]
    assert early[1::2] == ["unsure", "stand-in"]
    judge(1.9, "old", card(88888))
    assert [judge(seconds, "b", card(1)) for seconds in (2.2, 3.3)] == ["unsure", "own"]
