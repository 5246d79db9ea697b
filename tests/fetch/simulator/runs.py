"""Download a world's list: with the real scheduler, or with a fixed number of requests at a time."""

import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from img2shards.fetch.scheduling.driver import Room, Rules
from img2shards.fetch.scheduling.host import FIRST_LIMIT, MOST_PER_HOST
from img2shards.fetch.scheduling.peers import Note
from img2shards.fetch.scheduling.scheduler import Scheduler
from img2shards.fetch.scheduling.work import KnownUrl
from tests.fetch.simulator.network import TIMEOUT, TOTAL_TIMEOUT, Network

LONGEST_RUN = 20_000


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
    limited_by: Counter = field(default_factory=Counter)
    stranded: bool = False
    sites: dict = field(default_factory=dict)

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

    def record(self, row, failure=None):
        assert row not in self.result.outcomes
        self.result.outcomes[row] = failure.reason if failure else "ok"
        url, attempt = self.world.urls[row], self.last_attempt.get(row)
        if failure is None:
            self.result.saved_at.append(self.network.now)
        elif not (url.hangs or url.missing or url.site.dead) and (attempt is None or attempt.crowded):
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


class _Peers:
    def __init__(self, network, reports, notes, index):
        self._network, self._reports, self._notes, self._index = network, reports, notes, index

    def exchange(self, report):
        self._reports[self._index] = report
        return list(self._reports.values()), self._index == 0

    def put(self, key, value):
        self._notes[key] = value, self._network.now

    def get(self, key):
        if key in self._notes:
            value, when = self._notes[key]
            return Note(value, self._network.now - when, this_run=when >= 0)
        return None


class _Manners:
    """While a host refuses a process for its load, four times in a row or more, it may get no more than before."""

    def __init__(self, complaints):
        self._complaints = complaints
        self._in_flight, self._away_until = Counter(), {}
        self._loads = defaultdict(lambda: deque(maxlen=32))
        self._objections, self._objected_to = Counter(), {}

    def starting(self, site, now):
        self._in_flight[site.name] += 1
        load = self._in_flight[site.name]
        if now < self._away_until.get(site.name, 0) - 1e-6:
            self._complaints.append(f"{site.name} was asked at {now:.1f} s, during its Retry-After")
        if load > MOST_PER_HOST:
            self._complaints.append(f"{site.name} had {load} requests at once")
        if self._objections[site.name] >= 4 and load > self._objected_to[site.name]:
            self._complaints.append(f"{site.name} had {load} requests at {now:.1f} s, more than it was objecting to")
        self._loads[site.name].append(load)

    def ended(self, request, now):
        site = request.url.site
        self._in_flight[site.name] -= 1
        if request.crowded and request.status == site.refusal:
            self._objections[site.name] += 1
            if self._objections[site.name] <= 4:
                self._objected_to[site.name] = max(*self._loads[site.name], FIRST_LIMIT)
        elif request.status:
            self._objections[site.name] = 0
        if request.retry_after and request.status == 429:
            self._away_until[site.name] = now + request.retry_after


class _Scheduled(_Process):
    """The scheduler's driver."""

    def __init__(self, run, peers, index):
        super().__init__(run)
        world = run.world
        rules = Rules(TIMEOUT, TOTAL_TIMEOUT, world.retries, world.patience)
        self.scheduler = Scheduler(rules, self, peers, random.Random(world.seed * 100 + index))
        self.scheduler.outage.sample_complete = False
        self._manners = _Manners(run.result.rudeness)
        self._waiting = 0

    def step(self):
        now, scheduler, run = self.network.now, self.scheduler, self.run
        scheduler.tick(now)
        self._start_rows()
        # Like the supervisor, it gives a shard to an idle process first.
        idle_peer = self._waiting and any(not process._waiting for process in run.processes)
        if run.shards and self._waiting < 50_000 and not idle_peer and (not self._waiting or scheduler.wants_rows(now)):
            for row in run.shards.popleft():
                self._waiting += 1
                scheduler.add(self._url(row), row, now)
        if scheduler.outage.wants_sample:
            rows = range(len(self.urls) - 1, -1, -100)
            sample = {self.urls[row].site.name: self._url(row) for row in rows}
            scheduler.outage.add_sample(list(sample.values())[:256], complete=True)
        if not run.shards and all(not p._waiting or p.scheduler.waits_in_vain(now) for p in run.processes):
            run.result.stranded = any(process._waiting for process in run.processes)
        self._start_rows()
        run.result.limited_by[scheduler.limited_by] += 1

    def _url(self, row):
        return f"http://{self.urls[row].site.name}/{row}"

    def _start_rows(self):
        now = self.network.now
        while self.scheduler.start_rows(now):
            pass
        if (when := self.scheduler.next_wakeup(now)) < now + 0.1 and when != getattr(self, "_wakeup", None):
            self._wakeup = when
            self.network.at(when + 1e-9, self._start_rows)

    def _ask(self, url, on_end, **named):
        site_name, _, row = url[7:].partition("/")
        target = self.urls[int(row)] if row else next(each for each in self.urls if each.site.name == site_name)

        def on_head(request):
            self.scheduler.replied(request, site_name, url, self.network.now)

        return self.network.request(target, on_head, on_end, **named)

    def host_of(self, row):
        return self.urls[row.ticket].site.name

    def room(self, in_flight):
        return Room(10**6, "memory")

    def admit(self, host):
        return None

    def start(self, row, host, *, fresh):
        def on_end(request, failure):
            self._manners.ended(request, self.network.now)
            self.scheduler.finished(request, failure, self.network.now, None if failure else KnownUrl(row.url))
            if failure is None:
                self.scheduler.cpu.add(request.url.size)
                self.decode(lambda: self._decoded(row.ticket))
            self._start_rows()

        self._manners.starting(self.urls[row.ticket].site, self.network.now)
        request = self.run.last_attempt[row.ticket] = self._ask(row.url, on_end)
        return request

    def _decoded(self, row):
        self.scheduler.cpu.remove(self.urls[row].size)
        self._waiting -= 1
        self.run.record(row)
        self._start_rows()

    def probe(self, url):
        self._ask(url, lambda *_: self.scheduler.outage.probe_ended(url), head_only=True)

    def recheck(self, host, url):
        def on_end(request, failure):
            self.scheduler.outcomes.rechecked(host, request, failure, self.network.now)

        self._ask(url.url, on_end, head_only=True)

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
                self.urls[row], lambda _: None, lambda _, failure, row=row: self._ended(row, failure)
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


def scheduled(world, notes=None, watch=None):
    """`notes` are what the processes leave for each other, and for a later run."""
    run, reports, notes = _Run(world), {}, {} if notes is None else notes
    peers = [_Peers(run.network, reports, notes, index) for index in range(world.processes)]
    run.processes = [_Scheduled(run, each, index) for index, each in enumerate(peers)]
    return run.finish([*run.processes, *([watch(run)] if watch else [])])


def best_fixed(world):
    """The goodput of the best count, of the powers of two, that loses under 1% of the rows to its own load, or 0."""
    best, longest, too_many = 0.0, LONGEST_RUN - 1, 0.01 * len(world.urls)
    for count in (2**power for power in range(10, -1, -1)):
        run = _Run(world)
        processes = [_Fixed(run, count) for _ in range(world.processes)]
        result = run.finish(processes, lambda result, now, end=longest: now > end or len(result.lost) >= too_many)
        if len(result.lost) >= too_many:
            continue
        if len(result.outcomes) < len(world.urls) or result.goodput < 0.85 * best:
            break
        if result.goodput > best:
            best, longest = result.goodput, 1.2 * result.seconds
    return best
