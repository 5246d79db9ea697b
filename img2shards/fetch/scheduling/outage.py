"""Tell dead links from an outage of our own network."""

import math
import zlib
from collections.abc import Iterable

from img2shards.errors import NetworkError
from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.records import Attempt, Driver, Peers

_ADVICE = "Check the connection, DNS and proxy settings."


class Outage:
    """Silence is the host's only if a connection that was opened afterwards gets a reply, from any host.

    If none does by itself, probes go to URLs that have answered, and then to hosts from all over the list. If all
    are silent, the run pauses.
    """

    def __init__(self, patience: float, driver: Driver, peers: Peers) -> None:
        self.paused = False
        self.unknowable = False
        """Nothing has ever answered, and too few hosts have failed to tell whose fault that is."""
        self.wants_sample = False
        self.sample_complete = True
        """No more hosts from the rest of the list are to come."""
        self._patience, self._driver, self._peers = patience, driver, peers
        self._answered: dict[str, str] = {}
        self._looked_up: list[str] = []
        self._earlier: list[str] = []
        self._sample: list[str] = []
        self._failed_hosts: set[str] = set()
        self._suspect: tuple[float, str, str] | None = None
        """The time, reason and host of the failure that the probes are to explain."""
        self._connected_at = self._resolved_at = self._replied_at = self._shared_at = -math.inf
        self._paused_at = self._next_probe = 0.0
        self._probed: set[str] = set()
        self._probing = 0

    @property
    def has_reply(self) -> bool:
        """Whether anything has answered this machine in this run."""
        return bool(self._answered or self._answered_peers())

    def add_earlier(self, urls: Iterable[str]) -> None:
        """Take URLs that gave a sample in an earlier run."""
        self._earlier = list(dict.fromkeys([*urls, *self._earlier]))[: 2 * constants.KNOWN_HOSTS]

    def add_sample(self, urls: list[str], *, complete: bool) -> None:
        """Take URLs of hosts from all over the list."""
        self._sample, self.sample_complete = urls, complete

    def heard(self, attempt: Attempt, host: str, url: str, now: float) -> None:
        """Learn from a request that has got a reply, or has ended."""
        if attempt.looked_up:
            self._resolved_at = max(self._resolved_at, attempt.started)
        if not attempt.status:
            return
        self._replied_at, self.unknowable = now, False
        if attempt.reused:
            return
        self._connected_at = max(self._connected_at, attempt.started)
        # A URL that failed is not asked for again. Any reply from its host will do.
        url = url if attempt.status == 200 else self._answered.get(host) or _root(url)
        self._looked_up = [url] if attempt.looked_up else self._looked_up
        self._answered.pop(host, None)
        self._answered[host] = url
        if len(self._answered) > constants.KNOWN_HOSTS:
            del self._answered[next(iter(self._answered))]
        if now - self._shared_at > constants.SHARE_EVERY:
            self._shared_at = now
            self._peers.put(f"answered {zlib.crc32(host.encode()) % constants.KNOWN_HOSTS}", url)

    def probed(self, attempt: Attempt, host: str, url: str, now: float) -> None:
        self._probing -= 1
        self.heard(attempt, host, url, now)

    def was_up(self, failed_at: float, reason: str) -> bool:
        # The resolver alone may be down, but that can be told only if it has worked.
        resolver_in_doubt = reason == "dns_timeout" and self._looked_up and self._resolved_at < failed_at
        return self._connected_at >= failed_at and not resolver_in_doubt

    def suspect(self, failed_at: float, reason: str, host: str) -> None:
        """Find out whether our network was up after this failure."""
        self._suspect = self._suspect or (failed_at, reason, host)
        if len(self._failed_hosts) < constants.MANY_HOSTS:
            self._failed_hosts.add(host)

    def tick(self, now: float, *, idle: bool) -> None:
        """Raises NetworkError if our network stays down."""
        if not self._suspect:
            return
        failed_at, reason, host = self._suspect
        served = self._peers.get(f"served {host}")
        if self.was_up(failed_at, reason) or (served and now - served[1] > failed_at):
            if self.paused:
                self._driver.notify("The network is back. Going on.")
            self._suspect, self._probed, self.paused, self.wants_sample = None, set(), False, False
        elif self.paused and now - self._paused_at > self._patience:
            raise NetworkError(f"The network has been down for {self._patience:g} s. {_ADVICE}")
        elif self._probes_failed(now):
            self._conclude(now, now - failed_at, idle=idle)

    def _answered_peers(self) -> list[str]:
        return [note[0] for slot in range(constants.KNOWN_HOSTS) if (note := self._peers.get(f"answered {slot}"))]

    def _probes_failed(self, now: float) -> bool:
        """Send the probes that are due, and say whether every one has failed."""
        if now < self._next_probe and (self._probing or self.paused):
            return False
        known = [*reversed(self._answered.values()), *self._looked_up, *self._answered_peers(), *self._earlier]
        # The URL itself may have begun to hang.
        untried = [url for url in (*known, *map(_root, known[:2])) if url not in self._probed][:1]
        if not untried:
            self.wants_sample = True
            untried = [url for url in self._sample if url not in self._probed]
        for url in untried[: max(0, constants.PROBES_AT_ONCE - self._probing)]:
            self._probed.add(url)
            self._probing, self._next_probe = self._probing + 1, now + constants.PROBE_GAP
            self._driver.probe(url)
        return not self._probing

    def _conclude(self, now: float, age: float, *, idle: bool) -> None:
        if self.has_reply:
            if not self.paused and now - self._replied_at > constants.PROBE_GAP:
                self.paused, self._paused_at = True, now
                self._driver.forget_connections()
                self._driver.notify(
                    f"The network seems to be down. Pausing until it returns, for at most {self._patience:g} s."
                )
            self._probed, self._next_probe = set(), now + min(constants.LONGEST_POLL, age * constants.WAIT_GROWTH)
        elif not self.sample_complete and age < self._patience:
            return
        elif self._earlier or len(self._failed_hosts) >= constants.MANY_HOSTS:
            self.unknowable = False
            if age > (constants.FIRST_REPLY_WAIT if idle else constants.LONGEST_FIRST_REPLY_WAIT):
                asked = (
                    "Hosts that answered an earlier run" if self._earlier else f"{constants.MANY_HOSTS} hosts or more"
                )
                raise NetworkError(f"{asked} were asked, and none answered. {_ADVICE}")
        elif idle:
            self.unknowable = True


def _root(url: str) -> str:
    return "/".join(url.split("/")[:3]) + "/"
