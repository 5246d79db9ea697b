"""The hosts and the link of a world. Transfers share bandwidth equally, and stall as TCP does when they starve."""

import heapq
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field

from img2shards.fetch.scheduling.records import Attempt
from img2shards.reasons import reason_for_status
from img2shards.records import Failure
from tests.fetch.simulator.worlds import CLOSES

STEP = 0.1
TIMEOUT, TOTAL_TIMEOUT = 10.0, 60.0
_STARVING = 12_000
_QUICK = 0.02


@dataclass(slots=True, eq=False)
class Request:
    url: object
    attempt: Attempt
    on_end: object
    stalled_until: float = 0.0
    routed: bool = False
    admitted: bool = False
    crowded: bool = False
    """It suffered from our own load."""
    ended: bool = False


@dataclass
class SiteState:
    active: int = 0
    tokens: float = math.inf
    filled_at: float = 0.0
    free_at: list = field(default_factory=list)
    requests: int = 0
    overloads: int = 0
    requests_in_mood: int = 0
    first_served: float = math.inf


class Network:
    def __init__(self, world):
        self.world, self.now = world, 0.0
        self.sites = defaultdict(SiteState)
        self.connections = 0
        self._chance = random.Random(world.seed)
        self._events, self._count = [], 0
        self._transfers = {}
        self._share = math.inf

    def at(self, when, call, *arguments):
        self._count += 1
        heapq.heappush(self._events, (when, self._count, call, arguments))

    def request(self, url, attempt, on_end):
        now, state, request = self.now, self.sites[url.site.name], Request(url, attempt, on_end)
        attempt.heard, attempt.deadline = now, now + TOTAL_TIMEOUT
        state.requests += 1
        state.requests_in_mood += self._in_mood(url.site)
        self._connect(request, 1.0)
        self.at(now + TIMEOUT + 1e-6, self._check_silence, request)
        return request

    def advance(self):
        """By one step."""
        end, events = self.now + STEP, self._events
        while events and events[0][0] <= end:
            when, _, call, arguments = heapq.heappop(events)
            self.now = max(self.now, when)
            call(*arguments)
        self.now = end
        if self._transfers:
            self._move_bytes()

    def _down(self):
        return self.world.outage[0] <= self.now < self.world.outage[1]

    def _in_mood(self, site):
        """A host that forbids every URL from our first request on cannot be told from one that always does."""
        begins, ends = site.mood
        return begins <= self.now < ends and (site.refusal != 403 or self.sites[site.name].first_served <= begins)

    def _connect(self, request, backoff):
        url, now = request.url, self.now
        site, state = url.site, self.sites[url.site.name]
        dead = site.dead if now >= site.dies_at else None
        if request.ended or self._down() or dead == "timeout":
            return
        if dead and dead != "http_403":
            request.attempt.connected = dead in ("tls", "disconnected")
            self.at(now + _QUICK, self._end, request, Failure(dead, dead))
        elif self.connections >= self.world.router:
            request.crowded = True
            self.at(now + backoff, self._connect, request, 2 * backoff)
        else:
            self.connections += 1
            request.routed, request.attempt.connected, request.attempt.heard = True, True, now
            if dead or url.forbidden:
                self.at(now + _QUICK, self._reply, request, 403)
            elif self._in_mood(site):
                request.crowded = True
                self._refuse(request, site.mood[1] - now if site.retry_after else None)
            elif not url.hangs:
                self._serve(request, site, state)

    def _serve(self, request, site, state):
        now = self.now
        state.tokens = min(max(2, site.rate), state.tokens + (now - state.filled_at + 1e-9) * site.rate)
        state.filled_at = now
        if state.active >= site.capacity or state.tokens < 1:
            request.crowded = True
            state.overloads += 1
            self._refuse(request, site.retry_after)
            return
        state.tokens -= 1
        state.active += 1
        request.admitted = True
        ready = now + site.delay * self._chance.uniform(0.7, 1.3)
        if site.workers < math.inf:
            if len(state.free_at) >= site.workers:
                queued = max(0.0, heapq.heappop(state.free_at) - now)
                ready, request.crowded = ready + queued, queued > TIMEOUT / 2
            heapq.heappush(state.free_at, min(ready, now + TIMEOUT))
        if self._share < _STARVING:
            ready, request.crowded = ready + self._stall(), True
        flaky = self._chance.random() < site.flaky
        self.at(ready, self._reply, request, site.refusal if flaky else 404 if request.url.missing else 200)

    def _refuse(self, request, retry_after):
        request.attempt.retry_after = retry_after or 0
        self.at(self.now + _QUICK, self._reply, request, request.url.site.refusal)

    def _stall(self):
        """Each further lost retransmission doubles the wait."""
        seconds, loss = 0.3, 0.7 * (1 - self._share / _STARVING)
        while self._chance.random() < loss:
            seconds *= 2
        return seconds

    def _reply(self, request, status):
        if request.ended or self._down():
            return
        if status == CLOSES:
            self._end(request, Failure("disconnected", "closed"))
            return
        attempt, state = request.attempt, self.sites[request.url.site.name]
        state.first_served = min(state.first_served, self.now if status == 200 else math.inf)
        attempt.status, attempt.heard, attempt.replied, attempt.received = status, self.now, self.now, 200
        attempt.expected = request.url.size if status == 200 else 0
        if status != 200:
            self._end(request, Failure(reason_for_status(status), str(status)))
        elif attempt.probe:
            self._end(request, None)
        elif self.world.link == request.url.site.uplink == math.inf and request.url.size < STEP * request.url.speed:
            request.attempt.received = request.url.size
            self.at(self.now + request.url.size / request.url.speed, self._end, request, None)
        else:
            self._transfers[request] = None

    def _move_bytes(self):
        now = self.now
        flowing = [] if self._down() else [request for request in self._transfers if request.stalled_until <= now]
        per_site = defaultdict(int)
        for request in flowing:
            per_site[request.url.site.name] += 1
        wants = [
            min(url.speed, url.site.uplink / per_site[url.site.name], (url.size - request.attempt.received) / STEP + 1)
            for request in flowing
            for url in (request.url,)
        ]
        level, self._share = math.inf, math.inf
        if sum(wants) > self.world.link:
            self._share = self.world.link / len(self._transfers)
            # Starving connections send much twice.
            left = self.world.link * min(1, 0.6 + 0.4 * self._share / _STARVING)
            for index, want in enumerate(sorted(wants)):
                if want > (level := left / (len(wants) - index)):
                    break
                left -= want
        for request, want in zip(flowing, wants, strict=True):
            speed = min(want, level)
            request.attempt.received += math.ceil(speed * STEP)
            request.attempt.heard = now
            if request.attempt.received >= request.url.size:
                self._end(request, None)
            elif now > request.attempt.deadline:
                request.crowded = True
                self._end(request, Failure("timeout", "too slow"))
            elif self._share < _STARVING and self._chance.random() < STEP:
                request.stalled_until, request.crowded = now + self._stall(), True

    def _check_silence(self, request):
        if request.ended:
            return
        if self.now - request.attempt.heard > TIMEOUT:
            self._end(request, Failure("timeout", "silent"))
        else:
            self.at(request.attempt.heard + TIMEOUT + 1e-6, self._check_silence, request)

    def _end(self, request, failure):
        if not request.ended:
            request.ended = True
            self._transfers.pop(request, None)
            self.connections -= request.routed
            self.sites[request.url.site.name].active -= request.admitted
            request.on_end(request, failure)
