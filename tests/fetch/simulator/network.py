"""The hosts and the link of a world. Transfers share bandwidth equally, and stall as TCP does when they starve."""

import heapq
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field

from img2shards.fetch.scheduling.work import Attempt
from img2shards.reasons import reason_for_status
from img2shards.records import Failure

STEP = 0.1
TIMEOUT, TOTAL_TIMEOUT = 10.0, 60.0
_STARVING = 12_000
_QUICK = 0.02


@dataclass(slots=True, eq=False, kw_only=True)
class Request(Attempt):
    url: object
    on_head: object
    on_end: object
    head_only: bool = False
    stalled_until: float = 0.0
    connected: bool = False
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

    def request(self, url, on_head, on_end, *, head_only=False):
        now, state = self.now, self.sites[url.site.name]
        times = {"started": now, "deadline": now + TOTAL_TIMEOUT, "heard": now}
        request = Request(url=url, on_head=on_head, on_end=on_end, head_only=head_only, **times)
        state.requests += 1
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

    def _connect(self, request, backoff):
        url, now = request.url, self.now
        site, state = url.site, self.sites[url.site.name]
        dead = site.dead if now >= site.dies_at else None
        if request.ended or self._down() or dead == "timeout":
            return
        if dead and dead != "http_403":
            self.at(now + _QUICK, self._end, request, Failure(dead, dead))
        elif self.connections >= self.world.router:
            request.crowded = True
            self.at(now + backoff, self._connect, request, 2 * backoff)
        else:
            self.connections += 1
            request.connected = True
            if dead:
                self.at(now + _QUICK, self._reply, request, 403)
            elif not url.hangs:
                self._serve(request, site, state)

    def _serve(self, request, site, state):
        now = self.now
        state.tokens = min(max(2, site.rate), state.tokens + (now - state.filled_at + 1e-9) * site.rate)
        state.filled_at = now
        if state.active >= site.capacity or state.tokens < 1:
            request.crowded, request.retry_after = True, site.retry_after
            state.overloads += 1
            self.at(now + _QUICK, self._reply, request, site.refusal)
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

    def _stall(self):
        """Each further lost retransmission doubles the wait."""
        seconds, loss = 0.3, 0.7 * (1 - self._share / _STARVING)
        while self._chance.random() < loss:
            seconds *= 2
        return seconds

    def _reply(self, request, status):
        if request.ended or self._down():
            return
        request.status, request.heard, request.received = status, self.now, 200
        request.expected = request.url.size if status == 200 else 0
        request.on_head(request)
        if status != 200:
            self._end(request, Failure(reason_for_status(status), str(status)))
        elif request.head_only:
            self._end(request, None)
        elif self.world.link == request.url.site.uplink == math.inf and request.url.size < STEP * request.url.speed:
            request.received = request.url.size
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
            min(url.speed, url.site.uplink / per_site[url.site.name], (url.size - request.received) / STEP + 1)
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
            request.received += math.ceil(speed * STEP)
            request.heard = now
            if request.received >= request.url.size:
                self._end(request, None)
            elif now > request.deadline:
                request.crowded = True
                self._end(request, Failure("timeout", "too slow"))
            elif self._share < _STARVING and self._chance.random() < STEP:
                request.stalled_until, request.crowded = now + self._stall(), True

    def _check_silence(self, request):
        if request.ended:
            return
        if self.now - request.heard > TIMEOUT:
            self._end(request, Failure("timeout", "silent"))
        else:
            self.at(request.heard + TIMEOUT + 1e-6, self._check_silence, request)

    def _end(self, request, failure):
        if not request.ended:
            request.ended = True
            self._transfers.pop(request, None)
            self.connections -= request.connected
            self.sites[request.url.site.name].active -= request.admitted
            request.on_end(request, failure)
