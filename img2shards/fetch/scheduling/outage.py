"""Tell dead links from an outage of our own network: hold each unanswered failure until something shows which it is."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from img2shards.errors import NetworkError
from img2shards.fetch.scheduling.peers import Peers
from img2shards.fetch.scheduling.work import Attempt, FailedAttempt

MANY_HOSTS = 20

_TOO_BUSY = (429, 503)
_KNOWN_HOSTS = 6
_PROBES_AT_ONCE = 32
_STAGGER = 0.5
_NO_REPLY_PATIENCE = 30.0
_ADVICE = "Check the connection, DNS and proxy settings, then run the same command again."


class OutageDetector:
    """A reply on a connection that was opened after a failure confirms it. If none comes by itself, probes ask for one.

    They go to URLs that have answered, then to hosts from all over the list. If all are silent, the run pauses.
    """

    def __init__(
        self, patience: float, peers: Peers, probe: Callable[[str], None], notify: Callable[[str], None]
    ) -> None:
        self.paused = False
        self.ended_at = -1.0
        """When the last pause ended."""
        self.resolver_worked_at = float("inf")
        """The driver keeps this current, if its probes need the resolver."""
        self.sample_complete = True
        """No more hosts from the rest of the list are to come."""
        self.wants_sample = False
        self.answered: dict[str, str] = {}
        """A URL of each of the last hosts that answered."""
        self._patience, self._peers, self._probe, self._notify = patience, peers, probe, notify
        self._earlier: list[str] = []
        self._sample: list[str] = []
        self._held: deque[FailedAttempt] = deque()
        self._held_lookups: deque[FailedAttempt] = deque()
        self._failed_hosts: set[str] = set()
        self._worked_at = self._replied_at = self._shared_at = -1.0
        self._paused_at = self._next_probe = 0.0
        self._to_probe: deque[str] | None = None
        self._probed: set[str] = set()
        self._probing: set[str] = set()

    @property
    def has_reply(self) -> bool:
        """Something has answered this machine in this run."""
        return bool(self.answered or self._answered_peers())

    @property
    def holds_any(self) -> bool:
        return bool(self._held or self._held_lookups)

    def add_earlier(self, urls: Iterable[str]) -> None:
        """URLs that gave a sample in an earlier run."""
        self._earlier = list(dict.fromkeys([*urls, *self._earlier]))[: 2 * _KNOWN_HOSTS]

    def add_sample(self, urls: list[str], *, complete: bool) -> None:
        """URLs of hosts from all over the list."""
        self._sample, self.sample_complete = urls, complete

    def note_reply(self, attempt: Attempt, host: str, url: str, now: float) -> None:
        """`url` is one that can be asked for again."""
        self._replied_at = now
        if not attempt.reused:
            self._worked_at = max(self._worked_at, attempt.started)
        if attempt.status in _TOO_BUSY and self.answered.keys() - {host}:
            # Probes would use up what little it has for our rows.
            self.answered.pop(host, None)
        elif host not in self.answered or attempt.status == 200:
            is_new = self.answered.pop(host, None) is None
            self.answered[host] = url
            if len(self.answered) > _KNOWN_HOSTS:
                del self.answered[next(iter(self.answered))]
            if is_new and (now - self._shared_at > 1 or len(self.answered) < _KNOWN_HOSTS):
                self._shared_at = now
                self._peers.put(f"answered {zlib.crc32(host.encode()) % _KNOWN_HOSTS}", url)

    def probe_ended(self, url: str) -> None:
        self._probing.discard(url)
        self._next_probe = min(self._next_probe, 0.0) if self._to_probe else self._next_probe

    def hold(self, failed: FailedAttempt) -> None:
        (self._held_lookups if failed.failure.reason == "dns_timeout" else self._held).append(failed)
        if len(self._failed_hosts) < MANY_HOSTS:
            self._failed_hosts.add(failed.host.key)

    def review(self, now: float, *, idle: bool) -> Iterator[tuple[FailedAttempt, bool]]:
        """The failures that need holding no longer, each with whether our network is known to have been up."""
        proofs = (self._worked_at, min(self._worked_at, self.resolver_worked_at))
        if self.paused and proofs[bool(self._held_lookups)] >= self._paused_at:
            self.paused, self.ended_at = False, now
            self._notify("The network is back. Going on.")
        if not self.paused:
            for held, proof in zip((self._held, self._held_lookups), proofs, strict=True):
                while held and held[0].ended <= proof:
                    self._to_probe, self.wants_sample = None, False
                    yield held.popleft(), True
        if not self.holds_any:
            return
        age = now - min(held[0].ended for held in (self._held, self._held_lookups) if held)
        if self.paused and now - self._paused_at > self._patience:
            raise NetworkError(f"The network has been down for {self._patience:g} s. {_ADVICE}")
        if (idle or age > 2 or min(age, now - self._replied_at) > 0.2) and self._probes_failed(now):
            yield from self._conclude(now, age, idle=idle)

    def _answered_peers(self) -> list[str]:
        notes = (self._peers.get(f"answered {slot}") for slot in range(_KNOWN_HOSTS))
        return [note.value for note in notes if note and note.this_run]

    def _probes_failed(self, now: float) -> bool:
        """Send the probes that are due. True once every URL that has answered before has failed."""
        if self._to_probe is None:
            if now < self._next_probe and self.paused:
                return False
            known = dict.fromkeys([*reversed(self.answered.values()), *self._answered_peers(), *self._earlier])
            # The URL itself may have begun to hang, and any reply from its host will do.
            known |= dict.fromkeys("/".join(url.split("/")[:3]) + "/" for url in list(known)[:2])
            self._to_probe, self._probed, self._next_probe = deque(known), set(), 0.0
        if self._to_probe:
            if now >= self._next_probe:
                self._next_probe = now + _STAGGER
                self._send(self._to_probe.popleft())
            return False
        self.wants_sample = self.wants_sample or not self._probing or now >= self._next_probe + 2
        if self.wants_sample:
            untried = [url for url in self._sample if url not in self._probed]
            for url in untried[: _PROBES_AT_ONCE - len(self._probing)]:
                self._send(url)
        return not self._probing

    def _send(self, url: str) -> None:
        self._probed.add(url)
        if url not in self._probing:
            self._probing.add(url)
            self._probe(url)

    def _conclude(self, now: float, age: float, *, idle: bool) -> Iterator[tuple[FailedAttempt, bool]]:
        if self.has_reply:
            if not self.paused and now - self._replied_at > _STAGGER:
                self.paused, self._paused_at = True, now
                self._notify(
                    f"The network seems to be down. Pausing until it returns, for at most {self._patience:g} s."
                )
            self._to_probe, self._next_probe = None, now + min(2.0, 0.1 + (now - self._paused_at) / 2 * self.paused)
        elif not self.sample_complete and age < self._patience:
            return
        elif self._earlier or len(self._failed_hosts) >= MANY_HOSTS:
            # Another process may be about to get the first reply.
            if (idle and age > 2) or age > _NO_REPLY_PATIENCE:
                asked = "Hosts that answered an earlier run" if self._earlier else f"At least {MANY_HOSTS} hosts"
                raise NetworkError(f"{asked} were asked, and none answered. {_ADVICE}")
        elif idle:
            for held in (self._held, self._held_lookups):
                while held:
                    yield held.popleft(), False
