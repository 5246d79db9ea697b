"""Download a world's list: with the real scheduler, or with a fixed number of requests at a time."""

import math
import random
import statistics
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from img2shards.fetch.scheduling.constants import FIRST_PER_HOST, MOST_PER_HOST
from img2shards.fetch.scheduling.records import Attempt
from img2shards.fetch.scheduling.scheduler import Scheduler
from img2shards.fetch.scheduling.state import Health, HostState
from img2shards.fetch.shared_state import SHARED_HOSTS
from img2shards.options.fetch import FetchOptions
from tests.fetch.simulator.network import TIMEOUT, TOTAL_TIMEOUT, Network
from tests.fetch.simulator.worlds import CLOSES, Url, random_world

LONGEST_RUN = 40_000


@dataclass
class Result:
    outcomes: dict = field(default_factory=dict)
    """By row: "ok", or the reason."""
    lost: list = field(default_factory=list)
    """Sound rows that failed for our own load."""
    saved_at: list = field(default_factory=list)
    seconds: float = 0.0
    notices: list = field(default_factory=list)
    rudeness: list = field(default_factory=list)
    stranded: bool = False
    sites: dict = field(default_factory=dict)

    @property
    def faults(self):
        """What must hold in every world, and did not."""
        lost = [f"{len(self.lost)} rows were lost to our own load"] if self.lost else []
        return [*lost, *self.rudeness[:1], *["the run did not finish"] * self.stranded]

    @property
    def goodput(self):
        """Images a second, without the last 5%: in a run of a minute, a few slow URLs would decide the rest."""
        count = len(self.saved_at) * 95 // 100
        return count / self.saved_at[count]


class _Run:
    def __init__(self, world):
        self.world, self.network, self.result = world, Network(world), Result()
        rows = range(len(world.urls))
        self.shards = deque(rows[start : start + world.shard] for start in rows[:: world.shard])
        self.last_attempt = {}
        self.roots = {url.site.name: Url(url.site, 1, 1, missing=True) for url in world.urls}

    def record(self, row, failure=None):
        assert row not in self.result.outcomes
        self.result.outcomes[row] = failure.reason if failure else "ok"
        url, attempt = self.world.urls[row], self.last_attempt.get(row)
        if failure is None:
            self.result.saved_at.append(self.network.now)
        elif not (url.hangs or url.missing or url.forbidden or url.site.dead) and (attempt is None or attempt.crowded):
            self.result.lost.append(row)

    def finish(self, processes, give_up=lambda result, now: False):
        network, result = self.network, self.result
        while len(result.outcomes) < len(self.world.urls) and not result.stranded and not give_up(result, network.now):
            assert network.now < LONGEST_RUN, "the run does not end"
            for process in processes:
                process.step()
            network.advance()
        result.seconds, result.sites = network.now, network.sites
        return result


class _Process:
    def __init__(self, run):
        self.run, self.network, self.urls = run, run.network, run.world.urls
        self._cpu_free_at = 0.0

    def decode(self, done):
        self._cpu_free_at = max(self._cpu_free_at, self.network.now) + 1 / self.run.world.cpu
        self.network.at(self._cpu_free_at, done)


class _Machine:
    """What the processes share."""

    def __init__(self, run):
        self.reports, self.notes, self.manners = (
            {},
            {},
            _Manners(run.result.rudeness, run.world.processes),
        )
        self.all_hosts, self.hosts, self.loads = Health(), defaultdict(HostState), defaultdict(dict)


class _Peers:
    def __init__(self, machine, workers):
        self._machine, self.network, self.workers, self.waits = machine, machine.all_hosts, workers, {}
        self.put, self.get = machine.notes.__setitem__, machine.notes.get

    def host_state(self, number):
        return self._machine.hosts[number % SHARED_HOSTS]

    def set_load(self, number, requests):
        self._machine.loads[number % SHARED_HOSTS][self] = requests

    def load(self, number):
        return sum(count for peer, count in self._machine.loads[number % SHARED_HOSTS].items() if peer is not self)

    def add_up(self, rate, transfers):
        self._machine.reports[self] = rate, transfers
        return tuple(map(sum, zip(*self._machine.reports.values(), strict=True)))

    def put_wait(self, host, seconds):
        """There is no later run."""


class _Manners:
    """While a host refuses a machine for its load, four times in a row or more, it may get no more than before."""

    def __init__(self, complaints, processes):
        self._complaints, self._processes = complaints, processes
        self._in_flight, self._away_until = defaultdict(set), {}
        self._loads = defaultdict(lambda: deque(maxlen=32))
        self._objections, self._objected_to = Counter(), {}

    def starting(self, site, attempt, now):
        others = self._in_flight[site.name]
        load = len(others) + 1
        if now < self._away_until.get(site.name, 0) - 1e-6:
            self._complaints.append(f"{site.name} was asked at {now:.1f} s, during its Retry-After")
        if load > MOST_PER_HOST * self._processes:
            self._complaints.append(f"{site.name} had {load} requests at once")
        if self._objections[site.name] >= 4:
            if any(other.status == 200 and now - other.replied < 0.5 for other in others):
                self._objections[site.name] = 0
            elif load > self._objected_to[site.name]:
                self._complaints.append(f"{site.name} had {load} requests at {now:.1f} s, more than it objected to")
        others.add(attempt)
        self._loads[site.name].append(load)

    def ended(self, request, now):
        site, attempt = request.url.site, request.attempt
        self._in_flight[site.name].remove(attempt)
        if request.crowded and attempt.status == site.refusal != CLOSES:
            self._objections[site.name] += 1
            if self._objections[site.name] <= 4:
                self._objected_to[site.name] = max(*self._loads[site.name], FIRST_PER_HOST * self._processes)
        elif attempt.status:
            self._objections[site.name] = 0
        if attempt.retry_after and attempt.status == 429:
            self._away_until[site.name] = now + attempt.retry_after


class _Scheduled(_Process):
    """The scheduler's driver."""

    def __init__(self, run, machine, index):
        super().__init__(run)
        world = run.world
        options = FetchOptions(
            timeout=TIMEOUT, total_timeout=TOTAL_TIMEOUT, retries=world.retries, outage_patience=world.patience
        )
        self.scheduler = Scheduler(
            options, self, _Peers(machine, world.processes), random.Random(world.seed * 100 + index)
        )
        self.scheduler.outage.sample_complete = False
        self._manners = machine.manners
        self._waiting, self._wakeup = 0, None

    def step(self):
        now, scheduler, run = self.network.now, self.scheduler, self.run
        scheduler.tick(now)
        self._start_rows()
        # Like the supervisor, it gives a shard to an idle process first.
        idle_peer = self._waiting and any(not process._waiting for process in run.processes)
        if run.shards and self._waiting < 50_000 and not idle_peer and (not self._waiting or scheduler.wants_rows(now)):
            for row in run.shards.popleft():
                self._waiting += 1
                scheduler.queue.add(self._url(row), row)
        if scheduler.outage.wants_sample:
            rows = range(len(self.urls) - 1, -1, -100)
            sample = {self.urls[row].site.name: self._url(row) for row in rows}
            scheduler.outage.sample, scheduler.outage.sample_complete = list(sample.values())[:256], True
        if not run.shards and all(not p._waiting or p.scheduler.long_wait(now) for p in run.processes):
            run.result.stranded = any(process._waiting for process in run.processes)
        self._start_rows()

    def _url(self, row):
        return f"http://{self.urls[row].site.name}/{row}"

    def _start_rows(self):
        now = self.network.now
        while self.scheduler.start_rows(now):
            pass
        if (when := self.scheduler.next_wakeup(now)) < now + 0.1 and when != self._wakeup:
            self._wakeup = when
            self.network.at(when + 1e-9, self._start_rows)

    def _target(self, url):
        name, _, row = url[7:].partition("/")
        return self.urls[int(row)] if row else self.run.roots[name]

    def route(self, row):
        return row.url[7:].partition("/")[0]

    def room(self, in_flight):
        return 10**6, "memory"

    def start(self, row, host, attempt):
        def on_end(request, failure):
            self._manners.ended(request, self.network.now)
            self.scheduler.finished(attempt, failure, self.network.now)
            if failure is None and row.ticket is not None:
                self.scheduler.link.hold(1, request.url.size)
                self.decode(lambda: self._decoded(row.ticket))
            self._start_rows()

        target = self._target(row.url)
        self._manners.starting(target.site, attempt, self.network.now)
        self.run.last_attempt[row.ticket] = self.network.request(target, attempt, on_end)

    def _decoded(self, row):
        self.scheduler.link.hold(-1, -self.urls[row].size)
        self._waiting -= 1
        self.run.record(row)
        self._start_rows()

    def probe(self, url):
        def on_end(request, _):
            self.scheduler.outage.heard(request.attempt, request.url.site.name, url, self.network.now)

        self.network.request(self._target(url), Attempt(self.network.now, probe=True), on_end)

    def fail(self, row, failure):
        self._waiting -= 1
        self.run.record(row.ticket, failure)

    def forget_connections(self):
        """There are none to keep."""

    def notify(self, text):
        self.run.result.notices.append(text)


class _Fixed(_Process):
    """So many requests at a time, in the list's order, with our retries and our most for one host."""

    def __init__(self, run, count):
        super().__init__(run)
        self._free, self._rows = count, deque()
        self._per_host, self._parked, self._failures = Counter(), defaultdict(deque), Counter()
        self._backlog = 0

    def step(self):
        if len(self._rows) < self._free and self.run.shards and not any(self._parked.values()):
            self._rows.extend(self.run.shards.popleft())
        self._start_rows()

    def _start_rows(self):
        while self._rows and self._free > max(0, self._backlog - 64):
            row = self._rows.popleft()
            name = self.urls[row].site.name
            if self._per_host[name] >= MOST_PER_HOST:
                self._parked[name].append(row)
                continue
            self._free -= 1
            self._per_host[name] += 1
            self.run.last_attempt[row] = self.network.request(
                self.urls[row], Attempt(self.network.now), lambda _, failure, row=row: self._ended(row, failure)
            )

    def _ended(self, row, failure):
        name = self.urls[row].site.name
        self._free += 1
        self._per_host[name] -= 1
        if self._parked.get(name):
            self._rows.appendleft(self._parked[name].popleft())
        if failure is None:
            self._backlog += 1
            self.decode(lambda: self._decoded(row))
        elif failure.transient and self._failures[row] < self.run.world.retries:
            self.network.at(self.network.now + 0.375 * 2 ** self._failures[row], self._rows.appendleft, row)
            self._failures[row] += 1
        else:
            self.run.record(row, failure)
        self._start_rows()

    def _decoded(self, row):
        self._backlog -= 1
        self.run.record(row)
        self._start_rows()


def scheduled(world, watch=None):
    run = _Run(world)
    machine = _Machine(run)
    run.processes = [_Scheduled(run, machine, index) for index in range(world.processes)]
    return run.finish([*run.processes, *([watch(run)] if watch else [])])


def _fixed_goodput(world, count, longest):
    run, too_many = _Run(world), 0.01 * len(world.urls)
    processes = [_Fixed(run, count) for _ in range(world.processes)]
    result = run.finish(processes, lambda result, now: now > longest or len(result.lost) >= too_many)
    return result.goodput if len(result.outcomes) == len(world.urls) and len(result.lost) < too_many else 0.0


def best_fixed(world):
    """Give the goodput of the best count, of the powers of two, that loses under 1% of the rows to its load, or 0.

    The search starts at the count that would just keep the machine busy, and goes each way for as long as it gains.
    """
    size = statistics.fmean(url.size for url in world.urls)
    seconds = statistics.fmean(
        TIMEOUT if url.hangs or url.site.dead == "timeout" else url.site.delay + url.size / url.speed
        for url in world.urls
    )
    busy = min(world.router, seconds * min(world.cpu * world.processes, world.link / size)) / world.processes
    first, best = min(10, max(0, math.ceil(math.log2(busy)) + 1)), 0.0
    for powers in (range(first, -1, -1), range(first + 1, 11)):
        for power in powers:
            longest = min(3 * len(world.urls) / best + 100 if best else math.inf, LONGEST_RUN - 1)
            goodput = _fixed_goodput(world, 2**power, longest)
            gained, best = goodput > 1.01 * best, max(best, goodput)
            if not gained and (best or power > first):
                break
    return best


class Verdict(NamedTuple):
    seed: int
    traits: list[str]
    rows: int
    faults: list[str]
    ratio: float | None
    """Of our goodput to that of the best fixed concurrency. None if each of those lost rows to its own load."""


def judge(seed, seconds=None):
    world = random_world(seed, seconds)
    result, best = scheduled(world), best_fixed(world)
    return Verdict(seed, world.traits, len(world.urls), result.faults, result.goodput / best if best else None)
