"""Troubles that take minutes on real sockets, in simulated time."""

import dataclasses
import itertools
import random
import zlib
from collections import Counter
from types import SimpleNamespace

import pytest

from img2shards.errors import NetworkError
from img2shards.fetch.scheduling.constants import LONGEST_GAP
from img2shards.fetch.scheduling.link import Link
from img2shards.fetch.scheduling.records import Attempt
from img2shards.fetch.shared_state import SHARED_HOSTS
from img2shards.options.fetch import FetchOptions
from tests.fetch.simulator import network
from tests.fetch.simulator.runs import best_fixed, scheduled
from tests.fetch.simulator.worlds import CLOSES, Site, World, random_world, urls_of


def run(world, **named):
    result = scheduled(world, **named)
    assert result.faults == []
    return result


def outcomes(result):
    return Counter(result.outcomes.values())


def over_hosts(rows, hosts=40, delay=0.1, size=100_000, **traits):
    sites = [Site(f"h{n}.test", delay, **traits) for n in range(hosts)]
    return [url for row in range(rows) for url in urls_of(sites[row % hosts], 1, size)]


def shuffled(urls):
    return random.Random(0).sample(urls, len(urls))


def test_a_slice_of_the_random_worlds():
    assert [scheduled(random_world(seed)).faults for seed in range(1000, 1004)] == [[]] * 4


def test_a_seed_always_gives_the_same_run():
    assert scheduled(random_world(3)) == scheduled(random_world(3))


def test_a_few_slow_bodies_hold_up_no_other():
    quick = urls_of(Site("a.test", 0.3), 3000)
    slow = [url if n % 50 else dataclasses.replace(url, size=3_000_000, speed=150_000) for n, url in enumerate(quick)]
    assert run(World(slow, 2)).goodput > 0.9 * run(World(quick, 2)).goodput


def test_a_body_that_trickles_from_a_quick_host_gets_no_more_than_its_retries():
    urls = urls_of(Site("a.test", 0.3), 3000)
    urls[100] = dataclasses.replace(urls[100], speed=100)
    result = scheduled(World(urls, cpu=10, retries=0))
    assert (result.outcomes[100], result.sites["a.test"].requests) == ("timeout", 3000)


def test_an_old_list_goes_nearly_as_fast_as_one_with_no_delay():
    sites = [Site(f"h{n}.test", 0.8, dead=None if n % 10 else "timeout") for n in range(6000)]
    old = World([url for site in sites for url in urls_of(site, 1)], 2, cpu=150)
    assert run(old).goodput > 0.8 * 300


@pytest.mark.parametrize("retries", [0, 2])
def test_eight_processes_fill_a_thin_link_and_lose_no_row(retries):
    result = run(World(over_hosts(1200, size=200_000), 8, link=2e6, shard=150, retries=retries))
    assert outcomes(result) == {"ok": 1200}
    assert 1200 * 200_000 / result.seconds > 0.85 * 2e6


def test_refusals_that_come_whatever_the_load_do_not_slow_a_host():
    sound, flaky = (World(urls_of(Site("a.test", 0.2, flaky=share, refusal=503), 5000), 2, 250) for share in (0, 0.05))
    assert run(flaky).seconds < 1.5 * run(sound).seconds


def test_a_host_whose_urls_often_hang_goes_as_fast_as_at_the_best_fixed_concurrency():
    world = World(urls_of(Site("a.test", 0.1, hanging=0.3), 2000))
    assert run(world).goodput > 0.9 * best_fixed(world)


def test_a_hanging_url_is_not_asked_for_again_because_a_few_other_replies_were_slow():
    quick, slow, hanging = Site("a.test", 0.3), Site("a.test", 4), Site("a.test", 0.3, hanging=1)
    urls = [*urls_of(quick, 500), *urls_of(slow, 3), *urls_of(hanging, 1), *urls_of(quick, 500)]
    # Beside the rows, there is one probe of our network and one trial of the host.
    assert run(World(urls, retries=0)).sites["a.test"].requests <= len(urls) + 2


@pytest.mark.parametrize("how", ["tls", "disconnected"])
def test_a_broken_host_with_many_rows_does_not_slow_the_others(how):
    urls = shuffled(over_hosts(2100) + urls_of(Site("broken.test", 0.1, dead=how), 900))
    result = run(World(urls))
    assert outcomes(result) == {"ok": 2100, how: 900}
    assert result.goodput > 0.9 * 100


@pytest.mark.parametrize("how", ["connect", "timeout"])
def test_a_sorted_list_outlives_its_second_host(how):
    first, second, third = Site("a.test", 0.1), Site("b.test", 0.1, dead=how, dies_at=5), Site("c.test", 0.1)
    result = run(World(urls_of(first, 200) + urls_of(second, 8000) + urls_of(third, 200), shard=1000))
    assert {result.outcomes[row] for row in (*range(200), *range(8200, 8400))} == {"ok"}
    assert set(outcomes(result)) == {"ok", how}


def test_a_list_that_opens_with_dead_names_is_no_outage():
    urls = over_hosts(3000, hosts=3000, dead="dns_not_found") + urls_of(Site("live.test", 0.1), 200)
    assert outcomes(run(World(urls, 2))) == {"dns_not_found": 3000, "ok": 200}


def test_a_list_on_one_host_that_goes_down_stops_the_run():
    with pytest.raises(NetworkError, match="has been down"):
        scheduled(World(urls_of(Site("a.test", 0.1, dead="connect", dies_at=3), 2000), patience=60))


def test_an_outage_loses_no_row():
    assert outcomes(run(World(over_hosts(2000), 2, cpu=50, outage=(5, 100), retries=0))) == {"ok": 2000}


def test_a_host_that_asks_for_ten_minutes_gets_them_while_the_others_go_on():
    strict = Site("strict.test", 0.1, rate=4, retry_after=600)
    world = World(urls_of(strict, 8) + over_hosts(1000), patience=700)
    result = run(world)
    assert outcomes(result) == {"ok": 1008}
    assert result.saved_at[1000] < 20 < 600 < result.seconds
    impatient = scheduled(dataclasses.replace(world, patience=60))
    assert impatient.stranded
    assert set(outcomes(impatient)) == {"ok"}


@pytest.mark.parametrize("processes", [1, 4])
@pytest.mark.parametrize("capacity", [2, 8, 50])
def test_a_host_that_forbids_whatever_is_beyond_its_capacity_loses_no_row(capacity, processes):
    site = Site("a.test", 0.2, capacity=capacity, refusal=403)
    result = run(World(urls_of(site, 40 * capacity, 1000), processes, cpu=1000, shard=20))
    assert outcomes(result) == {"ok": 40 * capacity}
    assert result.goodput > 0.6 * capacity / 0.2


@pytest.mark.parametrize(("rate", "status", "processes"), [(5, 403, 1), (5, CLOSES, 2), (5, 503, 2), (0.3, 429, 1)])
def test_a_quick_host_with_a_low_rate_limit_is_served_at_that_rate_whatever_its_status(rate, status, processes):
    rows = round(30 * rate) + 20
    world = World(urls_of(Site("a.test", 0.02, rate=rate, refusal=status), rows, 1000), processes, shard=rows // 2)
    result = run(world)
    assert outcomes(result) == {"ok": rows}
    assert result.seconds < 1.3 * rows / rate


@pytest.mark.parametrize("processes", [1, 2, 4])
@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize("rate", [0.6, 1, 2])
def test_a_short_list_loses_no_row_to_a_rate_limit_that_refuses_most_requests(rate, status, processes):
    world = World(urls_of(Site("a.test", 0.05, rate=rate, refusal=status), 40), processes, shard=10)
    assert outcomes(run(world)) == {"ok": 40}


@pytest.mark.parametrize(("delay", "capacity"), [(1.5, 80), (3, 80), (2, 200)])
def test_a_slow_host_that_forbids_at_once_loses_no_row_before_its_second_tries_are_answered(delay, capacity):
    site = Site("a.test", delay, speed=500_000, capacity=capacity, refusal=403)
    assert outcomes(run(World(urls_of(site, 1700), 2, shard=50))) == {"ok": 1700}


@pytest.mark.parametrize("narrow", [{"workers": 1}, {"uplink": 1e6}])
def test_in_a_sorted_list_the_hosts_behind_a_narrow_one_do_not_wait_for_it(narrow):
    urls = urls_of(Site("a.test", 0.1, **narrow), 400) + over_hosts(4000)
    # The narrow host and the CPU each need 40 seconds.
    assert run(World(urls)).seconds < 60


def test_a_host_that_forbids_most_urls_at_any_load_gives_each_row_its_own_answer():
    world = World(urls_of(Site("a.test", 0.1, forbidden=0.9), 1000), 2, shard=250)
    result, forbidden = run(world), sum(url.forbidden for url in world.urls)
    assert outcomes(result) == {"ok": 1000 - forbidden, "http_403": forbidden}
    assert result.sites["a.test"].requests < 1000 + 2 * forbidden


@pytest.mark.parametrize("share", [0.1, 1 / 3, 0.6])
def test_a_host_that_forbids_some_urls_at_any_load_is_not_slowed_and_is_asked_for_each_about_twice(share):
    sound, picky = (World(urls_of(Site("a.test", 0.1, forbidden=each), 2000), 2, shard=500) for each in (0, share))
    result, forbidden = run(picky), sum(url.forbidden for url in picky.urls)
    assert outcomes(result) == {"ok": 2000 - forbidden, "http_403": forbidden}
    assert result.seconds < 1.1 * run(sound).seconds
    assert result.sites["a.test"].requests < 2000 + 1.2 * forbidden


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("delay", [0.05, 0.5])
def test_a_host_that_forbids_a_third_does_not_slow_the_start_even_if_each_403_takes_as_long_as_an_image(
    delay, processes, monkeypatch
):
    monkeypatch.setattr(network, "_QUICK", delay)
    sites = (Site("a.test", delay, forbidden=share) for share in (0, 1 / 3))
    sound, picky = (run(World(urls_of(site, 1000, 1000), processes, cpu=1000, shard=500)) for site in sites)
    # Second tries add a third to the requests, which is less than one round trip while the window doubles.
    assert picky.saved_at[-1] < sound.saved_at[-1] + 3 * delay


@pytest.mark.parametrize("rows", [400, 4000])
@pytest.mark.parametrize("delay", [0.05, 0.5])
def test_the_last_verdicts_at_a_host_that_forbids_a_third_add_no_more_to_a_long_job_than_to_a_short_one(delay, rows):
    sites = (Site("a.test", delay, forbidden=share) for share in (0, 1 / 3))
    sound, picky = (run(World(urls_of(site, rows, 1000), cpu=1000, shard=rows)) for site in sites)
    # A trial, a second try and another trial, with their backoffs.
    assert picky.seconds < sound.seconds + 3 * delay + 1


@pytest.mark.parametrize("limit", [{"capacity": 8}, {"rate": 20}], ids=str)
@pytest.mark.parametrize("processes", [1, 2])
def test_a_host_that_forbids_some_urls_and_also_too_many_requests_keeps_its_pace_and_loses_no_row(limit, processes):
    site = Site("a.test", 0.05, forbidden=1 / 3, refusal=403, **limit)
    world = World(urls_of(site, 300, 1000, random.Random(0)), processes, cpu=1000, shard=300 // processes)
    result = run(world)
    assert outcomes(result)["ok"] == sum(not url.forbidden for url in world.urls)
    assert result.seconds < 0.1 * 300 * LONGEST_GAP


def forbidding(urls):
    return [dataclasses.replace(url, forbidden=True) for url in urls]


@pytest.mark.parametrize("limit", [{"capacity": 8}, {"rate": 40}], ids=str)
def test_the_forbidden_urls_of_a_host_that_says_429_when_it_is_busy_are_asked_for_about_twice(limit):
    sound, picky = (World(urls_of(Site("a.test", 0.2, forbidden=each, **limit), 1000), cpu=1000) for each in (0, 1 / 3))
    result, forbidden = run(picky), sum(url.forbidden for url in picky.urls)
    assert outcomes(result) == {"ok": 1000 - forbidden, "http_403": forbidden}
    assert result.seconds < run(sound).seconds
    assert result.sites["a.test"].requests - result.sites["a.test"].overloads < 1000 + 1.3 * forbidden


@pytest.mark.parametrize("status", [403, 429])
@pytest.mark.parametrize("before", [20, 200])
def test_a_run_of_bad_urls_does_not_bring_a_host_that_limits_its_load_to_the_slowest_pace(status, before):
    urls = urls_of(Site("a.test", 0.05, capacity=8, refusal=status), 290, 1000)
    result = run(World(urls[:before] + forbidding(urls[:90]) + urls[before:200], cpu=1000, shard=300))
    assert outcomes(result) == {"ok": 200, "http_403": 90}
    assert result.seconds < 0.2 * 90 * LONGEST_GAP


@pytest.mark.parametrize("seed", range(12))
def test_a_trial_does_not_wait_behind_the_bad_urls_of_a_resting_host(seed):
    urls = urls_of(Site("a.test", 0.05, capacity=40, refusal=403), 300, 1000)
    assert run(World(urls[:210] + forbidding(urls[210:]), 2, cpu=1000, shard=150, seed=seed)).seconds < 120


@pytest.mark.parametrize("limit", [("rate", 10), ("capacity", 30)], ids=str)
def test_a_host_whose_403_has_only_meant_bad_urls_may_begin_to_mean_that_it_is_busy(limit):
    site = Site("a.test", 2, forbidden=0.2, refusal=403)
    world = World(urls_of(site, 1300, 1000), cpu=1000, shard=650)

    def begin_to_limit(run):
        return SimpleNamespace(step=lambda: run.network.sites[site.name].requests > 700 and setattr(site, *limit))

    assert outcomes(scheduled(world, begin_to_limit))["ok"] == sum(not url.forbidden for url in world.urls)


@pytest.mark.parametrize("processes", [1, 4])
def test_a_slow_host_that_forbids_all_but_our_first_request_is_not_judged_before_it_answers_that(processes):
    site = Site("a.test", 3, capacity=1, refusal=403)
    assert outcomes(run(World(urls_of(site, 30, 1000), processes, shard=8))) == {"ok": 30}


@pytest.mark.parametrize("seed", range(4))
def test_our_own_trials_do_not_keep_the_last_rows_from_a_host_that_takes_one_connection(seed):
    site = Site("a.test", 0.2, speed=500_000, capacity=1, refusal=CLOSES)
    assert outcomes(run(World(urls_of(site, 40, 600_000), 2, shard=10, seed=seed))) == {"ok": 40}


@pytest.mark.parametrize(("delay", "rows", "processes"), [(2, 8, 1), (2, 8, 2), (5, 4, 1), (0.3, 4, 2)])
@pytest.mark.parametrize("refusal", [403, CLOSES])
def test_the_trials_for_a_bad_url_do_not_keep_a_hosts_one_place_from_the_last_rows(refusal, delay, rows, processes):
    site = Site("a.test", delay, capacity=1, refusal=refusal, forbidden=0.15)
    lists = (urls_of(site, rows, 1000, random.Random(seed)) for seed in range(20))
    worlds = (World(urls, processes, shard=rows // processes, seed=seed) for seed, urls in enumerate(lists))
    assert [row for world in worlds for row in scheduled(world).lost] == []


@pytest.mark.parametrize(("rate", "delay"), [(0.6, 0.5), (0.75, 0.25)])
def test_the_trials_do_not_keep_taking_the_request_that_a_slow_rate_limit_leaves_for_the_last_row(rate, delay):
    urls = urls_of(Site("a.test", delay, rate=rate, refusal=503), 40, 1000)
    assert [row for seed in range(30) for row in scheduled(World(urls, shard=40, seed=seed)).lost] == []


def test_an_overloaded_hosts_503_is_in_doubt_even_with_no_retries():
    site = Site("a.test", 0.5, capacity=3, refusal=503)
    assert outcomes(run(World(urls_of(site, 100, 1000), retries=0))) == {"ok": 100}


@pytest.mark.parametrize(("delay", "processes"), [(0.05, 1), (0.05, 4), (0.05, 16), (2, 1), (2, 4)])
def test_a_host_that_takes_one_connection_is_served_near_its_own_pace(delay, processes):
    site = Site("a.test", delay, capacity=1, refusal=CLOSES)
    result = run(World(urls_of(site, 160, 1000), processes, shard=10))
    assert outcomes(result) == {"ok": 160}
    assert result.seconds < 1.3 * 160 * delay + 3
    assert not any("network" in notice for notice in result.notices)


@pytest.mark.parametrize("processes", [1, 4])
@pytest.mark.parametrize(("status", "seconds"), [(503, 30), (403, 60), (429, 400), (CLOSES, 5)])
def test_a_host_that_stops_serving_for_a_while_gets_single_trials_and_loses_no_row(status, seconds, processes):
    moody = Site("moody.test", 0.1, refusal=status, mood=(5, 5 + seconds))
    result = run(World(shuffled(urls_of(moody, 1000) + over_hosts(1000)), processes, cpu=100 / processes))
    assert outcomes(result) == {"ok": 2000}
    assert result.sites["moody.test"].requests_in_mood < processes * (40 + seconds / 8)
    assert result.saved_at[1200] < 20
    assert result.seconds < 5 + seconds + 25


@pytest.mark.parametrize(("rows", "patience"), [(1000, 200), (3, 120)], ids=["major", "minor"])
def test_a_host_that_stays_gone_lets_the_job_finish_within_the_patience(rows, patience):
    gone = Site("gone.test", 0.1, refusal=503, mood=(1, 1e9))
    result = scheduled(World(urls_of(gone, 1) + over_hosts(2000) + urls_of(gone, rows), patience=200))
    assert outcomes(result) == {"ok": 2001, "http_503": rows}
    assert patience < result.seconds - 15 < patience + 10


@pytest.mark.parametrize("status", [429, 503])
def test_a_retry_after_is_obeyed_in_full(status):
    site = Site("a.test", 0.1, refusal=status, retry_after=1, mood=(3, 300))
    result = run(World(urls_of(site, 1000), 2, cpu=50))
    assert outcomes(result) == {"ok": 1000}
    assert result.sites["a.test"].requests_in_mood <= 12


def test_a_503_with_a_wait_beyond_the_patience_is_followed_by_one_request():
    class Watch:
        def __init__(self, run):
            self.run = run

        def step(self):
            asked[self.run.network.now < 3.9] = self.run.network.sites["a.test"].requests

    asked, site = {}, Site("a.test", 0.1, refusal=503, retry_after=1, mood=(3, 3600))
    assert scheduled(World(urls_of(site, 3000)), Watch).stranded
    assert asked[False] - asked[True] <= 1


def test_the_wait_before_a_retry_doubles_up_to_a_cap():
    site = Site("a.test", 0.01, flaky=1, refusal=500)
    seconds = [scheduled(World(urls_of(site, 1), retries=retries)).seconds for retries in (0, 1, 2, 3, 4, 5, 9)]
    waits = [later - earlier for earlier, later in itertools.pairwise(seconds)]
    assert all(0.2 * 2**n <= wait <= 0.8 * 2**n for n, wait in enumerate(waits[:5]))
    assert 4 * 4 <= waits[5] <= 4 * 8.3


def test_long_bodies_do_not_slow_the_start():
    result = run(World(over_hosts(600, delay=0.01, size=3_000_000, speed=500_000), 2, cpu=300, shard=300))
    assert result.seconds < 1.5 * 6


def test_a_host_that_turns_to_403_leaves_no_permanent_failure():
    result = run(World(urls_of(Site("a.test", 0.1, dead="http_403", dies_at=3), 3000), 2))
    assert set(outcomes(result)) == {"ok", "blocked_by_host"}


@pytest.mark.parametrize("traits", [{"capacity": 10}, {"rate": 20}, {"workers": 2}, {"uplink": 500_000}], ids=str)
def test_an_overloaded_host_gets_less_and_loses_no_row(traits):
    result = run(World(urls_of(Site("a.test", 0.2, **traits), 1000), 4))
    assert outcomes(result) == {"ok": 1000}
    assert result.sites["a.test"].requests < 1300


@pytest.mark.parametrize("seed", [4, 8, 10])
def test_a_host_that_our_other_processes_keep_full_is_not_taken_for_a_flaky_one(seed):
    world = World(urls_of(Site("a.test", 0.2, capacity=4), 400, 1000), 4, cpu=1000, shard=100, seed=seed)
    assert run(world).sites["a.test"].overloads < 150


@pytest.mark.parametrize("retries", [0, 2])
def test_a_router_that_drops_connections_costs_no_row(retries):
    world = World(over_hosts(3000, hosts=3000, delay=1), 2, router=60, retries=retries)
    assert outcomes(run(world)) == {"ok": 3000}


def test_the_narrowest_window_of_the_link_opens_again():
    link = Link(FetchOptions(), SimpleNamespace(workers=8))
    link.window.size, link.load = 2.5, 1
    link.answered(Attempt(0), 1, slow=False, loss=1)
    assert link.window.size > 2.5


def test_a_host_gets_no_more_after_its_retry_after_than_it_objected_to():
    site = Site("a.test", 0.16, speed=350_000, rate=15, retry_after=1)
    assert outcomes(run(World(urls_of(site, 200, 60_000), 4, link=750_000, shard=10))) == {"ok": 200}


def test_the_largest_files_get_through_a_link_that_is_always_full():
    chance = random.Random(0)
    sizes = [30_000_000 if row % 300 == 50 else int(600_000 * chance.lognormvariate(0, 1)) for row in range(6000)]
    urls = [dataclasses.replace(url, size=size) for url, size in zip(over_hosts(6000), sizes, strict=True)]
    result = run(World(urls, 2, link=4e6, shard=1000, retries=0))
    assert sum(site.requests for site in result.sites.values()) < len(urls) + 10


@pytest.mark.parametrize("seed", range(4))
def test_no_small_host_is_given_up_because_the_router_dropped_its_trials_and_few_requests_are_wasted(seed):
    urls = over_hosts(2000, hosts=400, delay=0.4, size=2_000_000, speed=400_000)
    result = run(World(urls, 2, router=60, seed=seed, patience=180))
    assert outcomes(result) == {"ok": 2000}
    assert sum(site.requests for site in result.sites.values()) < 2 * 2000


def test_a_host_with_a_thin_link_of_its_own_loses_no_row_among_quick_hosts():
    thin = Site("thin.test", 0.05, speed=2e6, uplink=1.5e6)
    urls = shuffled(urls_of(thin, 200, 2_000_000) + over_hosts(1500, hosts=500, size=2_000_000, speed=300_000))
    assert outcomes(run(World(urls, 2, cpu=20))) == {"ok": 1700}


def test_the_large_files_of_a_thin_link_need_no_retry():
    chance, thin = random.Random(0), Site("thin.test", 0.02, speed=200_000, uplink=700_000)
    urls = [dataclasses.replace(url, size=int(300_000 * chance.lognormvariate(0, 0.6))) for url in urls_of(thin, 250)]
    world = World(urls + over_hosts(1000, hosts=500, size=400_000, speed=200_000), 4, cpu=5, shard=32, retries=0)
    assert outcomes(run(world)) == {"ok": 1250}


def test_a_retry_after_holds_for_every_process_although_another_host_has_its_place_in_the_shared_memory():
    flaky, strict = Site("h81.test", 0.05, flaky=0.3, refusal=503), Site("h2.test", 0.3, rate=1, retry_after=5)
    assert len({zlib.crc32(site.name.encode()) % SHARED_HOSTS for site in (flaky, strict)}) == 1
    urls = [url for _ in range(40) for url in urls_of(flaky, 60) + urls_of(strict, 1)]
    assert outcomes(run(World(urls_of(flaky, 200) + urls, 4, cpu=10, shard=50, retries=20))) == {"ok": 2640}


@pytest.mark.parametrize("processes", [1, 4])
@pytest.mark.parametrize("status", [429, 503])
def test_a_host_that_is_busy_from_the_first_request_is_waited_for_while_others_go_on(status, processes):
    busy = Site("busy.test", 0.1, refusal=status, mood=(0, 30))
    result = run(World(shuffled(urls_of(busy, 1000) + over_hosts(6000)), processes, cpu=100 / processes))
    assert outcomes(result) == {"ok": 7000}


@pytest.mark.parametrize("processes", [4, 64])
@pytest.mark.parametrize(("begins", "longest"), [(0, 45), (3, 115)], ids=["never served", "served"])
def test_a_host_that_is_gone_holds_many_processes_no_longer_than_one(begins, longest, processes):
    gone = Site("gone.test", 0.1, refusal=503, mood=(begins, 1e9))
    urls = shuffled(urls_of(gone, 3000) + over_hosts(3000))
    result = scheduled(World(urls, processes, cpu=100 / processes, shard=40, patience=100))
    assert {result.outcomes[row] for row, url in enumerate(urls) if url.site is not gone} == {"ok"}
    assert set(outcomes(result)) == {"ok", "http_503"}
    assert result.seconds < longest


@pytest.mark.parametrize("status", [429, 503])
def test_a_host_that_refuses_half_at_any_load_does_not_stay_at_the_slowest_pace(status):
    result = run(World(urls_of(Site("a.test", 0.05, flaky=0.5, refusal=status), 1000, 1000), cpu=1000, shard=1000))
    assert outcomes(result) == {"ok": 1000}
    assert result.seconds < 0.1 * 2 * 1000 * LONGEST_GAP


@pytest.mark.parametrize("status", [403, 429])
def test_the_forbidden_urls_that_are_left_at_the_end_do_not_bring_a_narrow_host_to_the_slowest_pace(status):
    world = World(urls_of(Site("a.test", 0.05, forbidden=0.1, capacity=8, refusal=status), 300, 1000), cpu=1000)
    assert run(world).seconds < 30


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("status", [403, 503, CLOSES])
@pytest.mark.parametrize(("rate", "rows"), [(0.3, 150), (0.6, 12), (1.5, 12)])
def test_a_host_that_takes_about_one_request_a_second_is_not_taken_for_a_flaky_one(rate, rows, status, processes):
    world = World(urls_of(Site("a.test", 0.5, rate=rate, refusal=status), rows, 1000), processes, shard=rows // 4)
    assert outcomes(run(world)) == {"ok": rows}


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize(("rows", "others"), [(4, 200), (8, 0), (8, 200), (20, 200)])
def test_a_host_that_allows_one_request_after_each_retry_after_loses_no_row(rows, others, retries):
    site = Site("a.test", 0.1, rate=0.85, refusal=503, retry_after=1)
    world = World(shuffled(urls_of(site, rows) + over_hosts(others)), cpu=10, retries=retries)
    assert outcomes(run(world)) == {"ok": rows + others}
