"""How many requests a host, or our own network, may have at once, and how far its refusals are due to that number.

These are structures of plain numbers, so that they can lie in memory that a machine's processes share.
"""

import ctypes
import math
from typing import Any

from img2shards.fetch.scheduling import constants


def _shareable(structure: Any) -> Any:
    """Lay a class's annotated fields out in memory. They start at 0."""
    structure._fields_ = [
        (name, ctypes.c_double if kind is float else kind) for name, kind in structure.__annotations__.items()
    ]
    return structure


@_shareable
class Evidence(ctypes.Structure):
    """Tells refusals that are due to our load from those that are due to their URLs: a second try mends the first."""

    refused: float
    """The share of requests that have been refused of late."""
    expected: float
    mended: float
    """The recent second tries that would have succeeded if all their URLs were sound, and those that did."""
    tested: float
    """All second tries so far, counted like `expected`."""
    too_wide: float
    """The window's size when a sound URL was last refused. Bad URLs cannot bring it under half of this."""

    @property
    def blame(self) -> float:
        """The share of refusals that are due to our load. Until second tries have shown it, all are presumed to be."""
        presumed = math.pow(constants.PRESUMPTION_LEFT, self.tested) + 1e-9
        return min(1, (self.mended + presumed) / (self.expected + presumed))

    def soundness(self, earlier_refusals: int) -> float:
        """The chance that a URL which has just been refused is sound. Bad ones must not wear a window down."""
        # Until a second try has succeeded, those that fail are only what bad URLs would do, even many in a row.
        sound = self.blame * (self.refused if self.mended else 0) ** earlier_refusals
        return sound / (sound + (1 - self.blame) + constants.SUSPICION * earlier_refusals)

    def count(self, *, refused: bool) -> None:
        self.refused += (refused - self.refused) * constants.SMOOTHING

    def learn(self, *, mended: bool, window: float = 0) -> None:
        """Take note of a second try. At a host with a limit, one that fails while most requests do shows little."""
        weight, self.too_wide = 1 - self.refused if self.mended else 1, window or self.too_wide
        self.expected += weight * (1 - self.expected * constants.SMOOTHING)
        self.mended += mended - weight * self.mended * constants.SMOOTHING
        self.tested += weight


@_shareable
class Window(ctypes.Structure):
    """It widens with each success and narrows with each refusal, so it settles where the two balance."""

    size: float

    def widen(self, places: float, load: int, most: float) -> None:
        if 2 * load >= self.size:  # Places that are not used prove nothing.
            self.size = min(most, self.size + places * min(1, self.size / constants.SMALL_WINDOW))

    def narrow(self, places: float, least: float) -> None:
        self.size = max(min(least, self.size), self.size - places * min(1, self.size / constants.SMALL_WINDOW))


@_shareable
class HostState(Window):
    """What is known of a host. A time is 0 if that has never happened."""

    of_transient: Evidence
    of_others: Evidence
    """Apart, since a host that says 429 when it is busy may well say 403 only of its bad URLs."""
    owner: float
    leased_until: float
    """A number for the host's name, and until when no other host may have this place in the shared memory."""
    answered: float
    """When the latest request began that got an answer other than a refusal."""
    served_at: float
    busy_at: float
    """When such an answer last came, and when a request was last seen waiting for one."""
    success_at: float
    """For all hosts taken as one, whose `served_at` counts refusals too: when the last other answer came."""
    streak: float
    """The refusals since `served_at`. Those that surely belong to their URLs count for less."""
    dry_spell: float
    """The refusals since it last served a row, as against a trial."""
    failing_since: float
    rested_at: float
    """When a trial was last refused."""
    in_trial: float
    """True while the latest request to begin, in any process, is a trial that has not ended."""
    costs_no_wait: float
    """True if it says that it is busy while other hosts go on serving."""
    not_before: float
    told_until: float
    """The end of its Retry-After."""
    turn: float
    """How long a request usually lasts."""
    gain: float
    """The places that a success gains, against one that a refusal loses."""
    flaky: float
    """The share of requests that it refuses even singly and far apart, as when one of its two servers is down."""
    round_size: float
    round_loss: float
    """The size when the gain was last set, and the places lost since."""

    def time_turn(self, seconds: float) -> None:
        """Keep a running median in one number. It steps towards each value, however far off that is."""
        turn, step = self.turn or seconds, 1 + 2 * constants.SMOOTHING
        self.turn = max(constants.SHORTEST_TURN, min(max(seconds, turn / step), turn * step))

    def adapt_gain(self, lost_places: float) -> None:
        """A window that stands still is at a limit, and a low gain wastes few requests on finding that again.

        One that keeps moving has met none, as when refusals come at random, and its gain rises.
        """
        self.round_loss += lost_places
        if self.round_loss > constants.ROUND + self.size / 2:
            change = (self.size + constants.SMALL_WINDOW) / (self.round_size + constants.SMALL_WINDOW)
            factor = constants.GAIN_DOWN if 1 / constants.STILL < change < constants.STILL else constants.GAIN_UP
            self.gain = min(1, max(constants.LEAST_GAIN, self.gain * factor))
            self.round_size, self.round_loss = self.size, 0
