"""How many requests a host, or our own network, may have at once, and how far its refusals are due to that number."""

import ctypes

from img2shards.fetch.scheduling import constants


class Window(ctypes.Structure):
    """It widens with each success and narrows with each refusal, so it settles where the two balance.

    It is a structure of plain numbers, so that it can lie in memory that a machine's processes share.
    """

    size: float
    refused: float
    """The share of requests that have been refused of late."""
    retried: float
    mended: float
    """Recent second tries of refused URLs, and those of them that succeeded."""
    presumed: float
    """Counts as that many more of both. It fades as second tries fail."""

    @property
    def blame(self) -> float:
        """The share of refusals that are due to our load. Those are the ones that a second try can mend."""
        return min(1, (self.mended + self.presumed) / (self.retried * max(0.1, 1 - self.refused) + self.presumed))

    def widen(self, places: float, load: int, most: float) -> None:
        self.refused -= self.refused * constants.SMOOTHING
        if 2 * load >= self.size:  # Places that are not used prove nothing.
            self.size = min(most, self.size + places * min(1, self.size / constants.SMALL_WINDOW))

    def narrow(self, places: float, least: float) -> None:
        self.size = max(min(least, self.size), self.size - places * min(1, self.size / constants.SMALL_WINDOW))

    def refuse(self, least: float, *, is_repeat: bool = False) -> None:
        if self.mended or not is_repeat:
            self.refused += (1 - self.refused) * constants.SMOOTHING
        self.narrow(self.blame, least)

    def learn(self, *, mended: bool) -> None:
        """Take note of a second try."""
        self.retried += 1 - self.retried * constants.SMOOTHING / 2
        self.mended += mended - self.mended * constants.SMOOTHING / 2
        self.presumed = self.presumed * constants.PRESUMPTION_LEFT + 1e-9


Window._fields_ = [(name, ctypes.c_double) for name in Window.__annotations__]


class HostState(Window):
    """What is known of a host. A time is 0 if that has never happened."""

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
    """The refusals since then. Those of a host that is known for bad URLs count for less."""
    failing_since: float
    rested_at: float
    """When a trial was last refused."""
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

    def narrow(self, places: float, least: float) -> None:
        """A window that stands still is at a limit, and a low gain wastes few requests on finding that again.

        One that keeps moving has met none, as when refusals come at random, and its gain rises.
        """
        super().narrow(places, least)
        self.round_loss += places
        if self.round_loss > constants.ROUND + self.size / 2:
            change = (self.size + constants.SMALL_WINDOW) / (self.round_size + constants.SMALL_WINDOW)
            factor = constants.GAIN_DOWN if 1 / constants.STILL < change < constants.STILL else constants.GAIN_UP
            self.gain = min(1, max(constants.LEAST_GAIN, self.gain * factor))
            self.round_size, self.round_loss = self.size, 0


HostState._fields_ = [(name, ctypes.c_double) for name in HostState.__annotations__]


def towards_median(estimate: float, seconds: float) -> float:
    """Keep a running median in one number. It steps towards each value, however far off that is."""
    step = 1 + 2 * constants.SMOOTHING
    return max(constants.SHORTEST_TURN, min(max(seconds, estimate / step), estimate * step) if estimate else seconds)
