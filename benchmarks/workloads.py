"""The URL lists that the tools are compared on."""

import math
import random
from dataclasses import dataclass

from benchmarks.site import DOMAIN, Site


@dataclass(frozen=True)
class Workload:
    title: str
    rows: int
    thread_counts: tuple[int, ...]
    """Those of img2dataset's to try."""
    flags: tuple[str, ...] = ()
    many_hosts: bool = False
    faults: bool = False
    with_daft: bool = False
    variant: str | None = None
    """A flag of ours to measure too."""


WORKLOADS = {
    "one-host": Workload("One HTTP host, 256 px border", 6000, (4, 16, 64), with_daft=True, variant="--measure"),
    "https": Workload("HTTPS, 45 hosts per 100 URLs", 2000, (4, 16), many_hosts=True, with_daft=True),
    "web": Workload("The same with delays and faults", 4000, (32, 64, 128), many_hosts=True, faults=True),
    "no-resize": Workload(
        "One host, --resize_mode no", 6000, (4, 16, 64), ("--resize_mode", "no"), variant="--always_reencode"
    ),
    "no-reencode": Workload(
        "One host, --resize_mode no --skip_reencode True",
        6000,
        (4, 16, 64),
        ("--resize_mode", "no", "--skip_reencode", "True"),
    ),
}


def _hosts(rows: int, chance: random.Random) -> list[int]:
    """Each host once, and the other rows by a power law, as in real lists."""
    count = rows * 45 // 100
    hosts = [*range(count), *chance.choices(range(count), [1 / (rank + 1) for rank in range(count)], k=rows - count)]
    chance.shuffle(hosts)
    return hosts


def _with_fault(host: str, image: str, percentile: int, chance: random.Random) -> str:
    seconds = min(chance.lognormvariate(math.log(0.3), 0.7), 5)
    if percentile < 1:
        seconds = 600
    elif percentile < 5:
        host = host.replace(DOMAIN, "unknown.test")
    elif percentile < 13:
        image = "missing.jpg"
    return f"https://{host}/slow/?seconds={seconds:.3f}&file={image}"


def urls(site: Site, workload: Workload) -> list[str]:
    chance = random.Random(0)
    images = [site.images[row % len(site.images)] for row in range(workload.rows)]
    if not workload.many_hosts:
        return [f"http://127.0.0.1/{image}?row={row}" for row, image in enumerate(images)]
    hosts = [f"h{number}.{DOMAIN}" for number in _hosts(workload.rows, chance)]
    if not workload.faults:
        return [f"https://{host}/{images[row]}?row={row}" for row, host in enumerate(hosts)]
    percentiles = [row % 100 for row in range(workload.rows)]
    chance.shuffle(percentiles)
    return [_with_fault(*row, chance) for row in zip(hosts, images, percentiles, strict=True)]
