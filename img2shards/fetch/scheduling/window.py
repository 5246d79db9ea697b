"""Rule 1: how many requests a host, or our own network, may have at once."""

import ctypes
from typing import Any

from img2shards.fetch.scheduling import constants


def shareable(structure: Any) -> Any:
    """Lay a class's annotated fields out in memory, so that a machine's processes can share them. They start at 0."""
    structure._fields_ = [
        (name, ctypes.c_double if kind is float else kind) for name, kind in structure.__annotations__.items()
    ]
    return structure


@shareable
class Window(ctypes.Structure):
    """It widens with each success and narrows with each refusal, so it settles where the two balance."""

    size: float

    def widen(self, places: float, load: int, most: float) -> None:
        if 2 * load >= self.size:  # Places that are not used prove nothing.
            self.size = min(most, self.size + places * min(1, self.size / constants.SMALL_WINDOW))

    def narrow(self, places: float, least: float) -> None:
        self.size = max(min(least, self.size), self.size - places * min(1, self.size / constants.SMALL_WINDOW))


@shareable
class HostWindow(Window):
    """Under one place it leaves gaps between requests, which is how a low rate limit is met."""

    turn: float
    """How long a request usually lasts."""
    gain: float
    """The places that a success gains, against one that a refusal loses."""
    flaky: float
    """The share of requests that it refuses even singly and far apart, as when one of its two servers is down."""
    round_size: float
    round_loss: float
    """The size when the gain was last set, and the places lost since."""

    @property
    def gap(self) -> float:
        """The least time from the start of one request to that of the next."""
        return (self.turn or constants.FIRST_TURN) / self.size if self.size < 1 else 0

    def time_turn(self, seconds: float) -> None:
        """Keep a running median in one number. It steps towards each value, however far off that is."""
        turn, step = self.turn or seconds, 1 + 2 * constants.SMOOTHING
        self.turn = max(constants.SHORTEST_TURN, min(max(seconds, turn / step), turn * step))

    def note_flakiness(self, *, refused: bool, was_alone: bool) -> None:
        if was_alone and self.turn >= constants.FAR_APART * self.size:
            self.flaky += (refused - self.flaky) * 2 * constants.SMOOTHING

    def back_off(self, places: float, least: float) -> None:
        """Narrow it for a refusal, and set the gain anew after each round of those.

        A window that stands still is at a limit, and a low gain wastes few requests on finding that again. One that
        keeps moving has met none, as when refusals come at random, and its gain rises.
        """
        self.narrow(places, max(least, min(1, (self.turn or constants.FIRST_TURN) / constants.LONGEST_GAP)))
        self.round_loss += places
        if self.round_loss > constants.ROUND + self.size / 2:
            change = (self.size + constants.SMALL_WINDOW) / (self.round_size + constants.SMALL_WINDOW)
            factor = constants.GAIN_DOWN if 1 / constants.STILL < change < constants.STILL else constants.GAIN_UP
            self.gain = min(1, max(constants.LEAST_GAIN, self.gain * factor))
            self.round_size, self.round_loss = self.size, 0
