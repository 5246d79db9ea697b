"""Name what holds a worker back, for the progress bar and the summary."""

from typing import Any

from img2shards.fetch.fetcher import Fetcher
from img2shards.fetch.scheduling.constants import DROPPING, SHORT_OF_WORK

_BUSY_LOOP = 0.7
"""An event loop that works, or waits for a core, for this share of the time is limited by the CPU."""


def find_bottleneck(fetcher: Fetcher[Any], *, is_writing: bool, has_bandwidth_cap: bool) -> tuple[str | None, str]:
    """The kind of limit, and its host if it is one. `is_writing` says that the decoders mostly wait for the disk."""
    scheduler = fetcher.scheduler
    link, kind = scheduler.link, scheduler.limited_by
    if fetcher.loop_busy > _BUSY_LOOP or link.backlog >= SHORT_OF_WORK * (1 if kind == "window" else 2):
        kind = "disk" if is_writing else "cpu"
    elif kind in ("window", "host", None) and link.full:
        kind = "max_bandwidth" if has_bandwidth_cap else "link"
    elif kind == "window":
        kind = "router" if link.dropping > DROPPING else None
    elif kind == "host" and scheduler.queue.blocked:
        host = max(scheduler.queue.blocked, key=lambda host: len(host.rows))
        return host.limit, host.key if host.limit == "host" else ""
    elif kind in ("host", None):
        kind = "slow_replies" if scheduler.in_flight else None
    return kind, ""
