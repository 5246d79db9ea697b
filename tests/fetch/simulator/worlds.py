"""Random worlds: a machine, a link, hosts with faults, and a list."""

import math
import random
from dataclasses import dataclass, field

CLOSES = 0
"""In place of a status: the host closes the connection."""


@dataclass
class Site:
    name: str
    delay: float
    """Seconds before a reply."""
    speed: float = 5e6
    """Bytes a second on one connection."""
    capacity: float = math.inf
    """It refuses requests past this many at once."""
    rate: float = math.inf
    """It refuses requests past this many a second."""
    workers: float = math.inf
    """It queues requests past this many at once."""
    uplink: float = math.inf
    refusal: int = 429
    retry_after: float | None = None
    flaky: float = 0.0
    """The share of requests that it refuses whatever the load."""
    hanging: float = 0.0
    """The share of its URLs that never answer."""
    forbidden: float = 0.0
    """The share of its URLs that get 403 whatever the load."""
    mood: tuple[float, float] = (0, 0)
    """From when to when it refuses everything. With `retry_after`, it says when that ends."""
    dead: str | None = None
    """How it fails: connect, timeout, disconnected, tls, dns_not_found or http_403."""
    dies_at: float = 0.0


@dataclass(frozen=True)
class Url:
    site: Site
    size: int
    speed: float
    hangs: bool = False
    missing: bool = False
    forbidden: bool = False


@dataclass
class World:
    urls: list[Url]
    processes: int = 1
    cpu: float = 100.0
    """Images a second, in each process."""
    link: float = math.inf
    """Bytes a second."""
    router: float = math.inf
    """Connections past this many are dropped."""
    shard: int = 200
    outage: tuple[float, float] = (0, 0)
    retries: int = 2
    patience: float = 600.0
    seed: int = 0
    traits: list[str] = field(default_factory=list)


def urls_of(site, count, size=100_000, chance=None):
    chance = chance or random.Random(0)
    return [
        Url(site, size, site.speed, hangs=chance.random() < site.hanging, forbidden=chance.random() < site.forbidden)
        for _ in range(count)
    ]


def _between(chance, low, high):
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def _give_fault(site, chance, rows_per_second, size, may_die):
    """Limits are set near the host's share of the traffic, where they matter."""
    rate = rows_per_second * _between(chance, 0.3, 1.5)
    at_once = max(1, round(rate * (site.delay + size / site.speed)))
    site.refusal = chance.choice([429, 503])
    kinds = ["capacity", "rate", "queue", "uplink", "flaky", "hanging", "one connection", "forbidden", "mood"]
    kind = chance.choice([*kinds, *["dead"] * may_die])
    match kind:
        case "capacity":
            site.capacity, site.refusal = at_once, chance.choice([429, 503, 403, CLOSES])
        case "one connection":
            site.capacity, site.refusal = 1, CLOSES
            # It must not take so long over its share that nothing else matters.
            site.delay, site.speed = min(site.delay, 0.5 / rate), max(site.speed, 2 * size * rate)
        case "forbidden":
            site.forbidden = _between(chance, 0.05, 0.6)
        case "mood":
            begins = chance.uniform(15, 30)
            site.mood, site.refusal = (begins, begins + _between(chance, 3, 90)), chance.choice([429, 503, 403])
            site.retry_after = chance.choice([None, 1.0]) if site.refusal != 403 else None
        case "rate":
            site.rate, site.retry_after = rate, chance.choice([None, None, 1.0])
        case "queue":
            site.workers = max(1, round(rate * site.delay))
        case "uplink":
            site.uplink = max(rate * size, 100_000)
        case "flaky":
            site.flaky = _between(chance, 0.01, 0.3)
        case "hanging":
            site.hanging = _between(chance, 0.01, 0.3)
        case "dead":
            site.dead = chance.choice(["connect", "timeout", "disconnected", "tls", "dns_not_found"])
            site.dies_at = chance.choice([0, 0, 10]) if site.dead in ("connect", "timeout") else 0
    if kind in ("capacity", "rate") and chance.random() < 0.4:
        site.forbidden = _between(chance, 0.02, 0.3)
    return kind


def random_world(seed, seconds=None):
    """Make a world with about a minute of work, or with as many seconds as are given."""
    chance = random.Random(seed)
    processes = chance.choice([1, 1, 2, 2, 4, 8])
    size, delay, speed = _between(chance, 20e3, 3e6), _between(chance, 0.03, 1.5), _between(chance, 2e5, 2e7)
    rows_per_second = _between(chance, 8, 50)
    world = World([], processes, rows_per_second / processes, seed=seed)
    limit = chance.choice(["cpu", "cpu", "link", "link", "router"])
    if limit != "cpu":
        world.cpu *= _between(chance, 1.5, 20)
    if limit == "link":
        world.link = rows_per_second * size
    elif limit == "router":
        world.router = max(40, rows_per_second * (delay + size / speed))
    # It has time for a few dozen requests one after another.
    rows = round(rows_per_second * (seconds or min(120, max(50, 25 * (delay + size / speed)))))
    world.shard = min(10_000, max(10, rows // (processes * chance.choice([4, 8, 16]))))
    shape = chance.choice(["one host", "few hosts", "web", "web", "old list"])
    hosts = {"one host": 1, "few hosts": chance.randint(2, 12), "web": rows * 45 // 100, "old list": rows}[shape]
    sites = [
        Site(f"h{n}.test", delay * _between(chance, 0.5, 2), speed * _between(chance, 0.5, 2)) for n in range(hosts)
    ]
    weights = [1 / (rank + 1) for rank in range(hosts)]
    chosen = sites + chance.choices(sites, weights, k=rows - hosts)
    world.traits = [limit, shape]
    for site in sites[:3]:
        if hosts < rows and chance.random() < 0.5:
            share = sum(each is site for each in chosen) / rows
            world.traits.append(_give_fault(site, chance, max(1, rows_per_second * share), size, site is not sites[0]))
    rot = chance.choice([0, 0.05, 0.2, 0.4])
    for site in sites[12:]:
        if chance.random() < rot:
            site.dead = chance.choice(["connect", "timeout", "dns_not_found", "tls"])
    in_order = chance.random() < 0.3
    chosen.sort(key=lambda site: site.name) if in_order else chance.shuffle(chosen)
    world.traits += ["sorted"] * in_order
    spread, slow_share = chance.choice([0.1, 0.6, 1.0]), chance.choice([0, 0, 0.02])
    for site in chosen:
        length = min(size * chance.lognormvariate(-spread * spread / 2, spread), 20 * site.speed)
        pace = length / 15 if chance.random() < slow_share else site.speed
        faults = (chance.random() < share for share in (site.hanging, rot / 2, site.forbidden))
        world.urls.append(Url(site, int(length) + 1, pace, *faults))
    return world
