"""Each row gets its right outcome in whatever order replies come, and whenever a stamp moves on."""

import itertools
import random

import pytest

from tests.downloader.stand_in_world import Site, World

STAMPS = "request", "round", "second", "minute", "never"
REAL = "photos", "cards", "stamped", "with a clock", "under the stamp", "encoded anew"


@pytest.mark.parametrize(
    ("seed", "kind"), list(enumerate(itertools.product(("missing", "busy"), STAMPS, REAL))), ids=str
)
def test_a_stand_in_is_told_from_every_kind_of_real_picture(tmp_path, seed, kind):
    chance = random.Random(seed)
    site = Site(
        *kind, moves=chance.random() < 0.5, urls_per_picture=chance.choice((1, 2)), has_photos=chance.random() < 0.5
    )
    assert (world := World(site, seed, tmp_path)).run() == world.right_results()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("stamp", ["round", "second", "minute"])
def test_a_stamp_that_stands_still_for_a_while_is_never_saved(tmp_path, stamp, seed):
    assert (world := World(Site("missing", stamp, "photos"), seed, tmp_path)).run() == world.right_results()


@pytest.mark.parametrize("seed", range(10))
def test_a_stamp_that_moves_is_found_among_a_few_rows(tmp_path, seed):
    site = Site("missing", "request", "photos", moves=True, rows=20)
    assert (world := World(site, seed, tmp_path)).run() == world.right_results()


@pytest.mark.parametrize("stands_for", ["missing", "busy"])
def test_a_stand_in_without_a_stamp_costs_the_real_pictures_of_its_template_no_second_request(tmp_path, stands_for):
    world = World(Site(stands_for, "never", "cards", rows=600), 0, tmp_path)
    assert world.run() == world.right_results()
    assert sum(count > 1 for count in world.shown.values()) < 30


def test_a_real_picture_with_a_clock_is_not_taken_for_a_new_state_of_a_known_stand_in(tmp_path):
    site = Site("busy", "minute", "with a clock", urls_per_picture=2, has_photos=False)
    assert (world := World(site, 300, tmp_path)).run() == world.right_results()
