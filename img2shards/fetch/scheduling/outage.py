"""Rule 4: tell dead links from an outage of our own network."""

import zlib

from cachetools import LRUCache

from img2shards.errors import NetworkError
from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.hosts import Host
from img2shards.fetch.scheduling.records import Attempt, Driver
from img2shards.fetch.shared_state import SharedState

_ADVICE = "Check the connection, DNS and proxy settings."


class Outage:
    """Silence is the host's only if a connection that was opened afterwards gets a reply, from any host.

    If none does by itself, probes go to URLs that have answered, and then to hosts from all over the list. If all
    are silent, the run pauses.
    """

    def __init__(self, patience: float, driver: Driver, peers: SharedState) -> None:
        self.paused_at = 0.0
        """When the pause began, or 0."""
        self.ended_at = 0.0
        """The end of the last outage, or of the last time that our own process stood still."""
        self.unknowable = False
        """Nothing has ever answered, and too few hosts have failed to tell whose fault that is."""
        self.wants_sample = False
        self.sample: list[str] = []
        self.sample_complete = True
        """URLs of hosts from all over the list, and whether no more are to come."""
        self._patience, self._driver, self._peers, self._network = patience, driver, peers, peers.network
        self._earlier = LRUCache[str, str](2 * constants.KNOWN_HOSTS)
        self._looked_up: list[str] = []
        self._failed_hosts: set[str] = set()
        self._suspect: tuple[float, str, Host] | None = None
        """The time, reason and host of the failure that the probes are to explain."""
        self._resolved_at = self._next_probe = 0.0
        self._probed: set[str] = set()
        self._probing = 0

    @property
    def has_reply(self) -> bool:
        """Whether anything has answered this machine in this run."""
        return bool(self._network.replied_at)

    def add_earlier(self, host: str, url: str) -> None:
        """Take a URL that gave a sample in an earlier run. It can also show that its host has blocked us."""
        self._peers.put(host, url)
        self._earlier[host] = url

    def heard(self, attempt: Attempt, host: str, url: str, now: float) -> None:
        """Learn from a request or a probe that has got a reply, or has ended."""
        self._probing -= attempt.probe
        if attempt.looked_up:
            self._resolved_at = max(self._resolved_at, attempt.started)
        if attempt.status:
            self._network.replied_at, self.unknowable = now, False
        if attempt.status and not attempt.reused:
            self._network.last_success_began = max(self._network.last_success_began, attempt.started)
            # A URL that failed is not asked for again. Any reply from its host will do.
            note = f"answered {zlib.crc32(host.encode()) % constants.KNOWN_HOSTS}"
            self._peers.put(note, url := url if attempt.status == 200 else self._peers.get(note) or _root(url))
            self._looked_up = [url] if attempt.looked_up and attempt.status == 200 else self._looked_up

    def was_up(self, failed_at: float, reason: str, host: Host) -> bool:
        """Whether our network is known to have worked after this failure. If not, probes will find out."""
        # The resolver alone may be down, but that can be told only if it has worked.
        resolver_in_doubt = reason == "dns_timeout" and self._looked_up and self._resolved_at < failed_at
        if host.health.served_at > failed_at or (
            self._network.last_success_began >= failed_at and not resolver_in_doubt
        ):
            return True
        self._suspect = self._suspect or (failed_at, reason, host)
        if len(self._failed_hosts) < constants.MANY_HOSTS:
            self._failed_hosts.add(host.key)
        return False

    def tick(self, now: float, *, idle: bool) -> None:
        """Raises NetworkError if our network stays down."""
        if not self._suspect:
            return
        if self.was_up(*self._suspect):
            if self.paused_at:
                self._driver.notify("The network is back. Going on.")
                self._driver.forget_connections()
                self.ended_at = now
            self._suspect, self._probed, self.paused_at, self.wants_sample = None, set(), 0, False
        elif self.paused_at and now - self.paused_at > self._patience:
            raise NetworkError(f"The network has been down for {self._patience:g} s. {_ADVICE}")
        elif (now >= self._next_probe or not (self._probing or self.paused_at)) and not self._probe(now):
            self._conclude(now, now - self._suspect[0], self._suspect[1], idle=idle)

    def _probe(self, now: float) -> int:
        """Send the probes that are due, and give the number that are out."""
        notes = (self._peers.get(f"answered {slot}") for slot in range(constants.KNOWN_HOSTS))
        known = [*filter(None, notes), *self._looked_up, *self._earlier.values()]
        # The URL itself may have begun to hang.
        untried = [url for url in (*known, *map(_root, known[:2])) if url not in self._probed][:1]
        if not untried:
            self.wants_sample, untried = True, [url for url in self.sample if url not in self._probed]
        for url in untried[: max(0, constants.PROBES_AT_ONCE - self._probing)]:
            self._probed.add(url)
            self._probing, self._next_probe = self._probing + 1, now + constants.PROBE_GAP
            self._driver.probe(url)
        return self._probing

    def _conclude(self, now: float, age: float, reason: str, *, idle: bool) -> None:
        """Every probe has failed."""
        if self.has_reply:
            if not self.paused_at and (reason == "dns_timeout" or now - self._network.replied_at > constants.PROBE_GAP):
                self.paused_at = now
                self._driver.forget_connections()
                self._driver.notify(
                    f"The network seems to be down. Pausing until it returns, for at most {self._patience:g} s."
                )
            self._probed, self._next_probe = set(), now + min(constants.LONGEST_POLL, age * constants.WAIT_GROWTH)
        elif self.sample_complete or age > self._patience:
            is_ours = bool(self._earlier) or len(self._failed_hosts) >= constants.MANY_HOSTS
            self.unknowable = not is_ours and (idle or self.unknowable)
            if is_ours and age > (constants.FIRST_REPLY_WAIT if idle else constants.LONGEST_FIRST_REPLY_WAIT):
                asked = (
                    "Hosts that answered an earlier run" if self._earlier else f"{constants.MANY_HOSTS} hosts or more"
                )
                raise NetworkError(f"{asked} were asked, and none answered. {_ADVICE}")


def _root(url: str) -> str:
    return "/".join(url.split("/")[:3]) + "/"
