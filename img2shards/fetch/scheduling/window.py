"""How many requests a host, or our own network, may have at once."""

import math

from img2shards.fetch.scheduling import constants


class Window:
    """It widens with each success and narrows with each refusal, so it settles where the two balance.

    A window that stands still is at a limit. Its gain then fades, so that few requests are wasted on finding the same
    limit again. One that keeps moving has met no limit, as when refusals come at random, and its gain grows. Refusals
    that repeat on a second try belong to their URLs, so the more of them do, the less a refusal narrows it.
    """

    def __init__(self, size: float, most: float, gains: tuple[float, float] = constants.HOST_GAINS) -> None:
        self.size = self._mark = min(size, most)
        self.crowded_at = -math.inf
        """When many requests last failed together."""
        self._most, self._gains, self.gain = most, gains, constants.FIRST_GAIN
        self._answered = self._prior = 1.0
        self._retried = self._mended = self._lost = self._won = self._busiest = 0.0

    @property
    def blame(self) -> float:
        """The share of refusals that are due to our load. They all are, until second tries show otherwise."""
        return min(1.0, (self._mended + self._prior) / (self._retried * self._answered + self._prior))

    @property
    def mostly_refused(self) -> bool:
        return self._answered < constants.OVERLOADED

    @property
    def risk(self) -> float:
        """The chance that a sound URL is refused, as far as second tries have shown it."""
        mended = self._mended / (self._retried + 1)
        # Refusals come in waves, so a calm moment says little while most of them are mended.
        return max((1 - self._answered) * min(1, mended / self._answered), mended**2 / 2)

    def succeeded(self, load: int, share: float = 1.0) -> None:
        self._answered += (1 - self._answered) * constants.SMOOTHING
        # Places that are not used prove nothing.
        if 2 * load >= self.size < self._most:
            self.size = min(self._most, self.size + share * self.gain * min(1, self.size / constants.SMALL_WINDOW))
            self._won += self.gain
            if self._won > constants.CLEAR_RUN and self.gain < constants.FIRST_GAIN:
                self.gain, self._won = min(constants.FIRST_GAIN, self.gain * constants.FAR), 0.0

    def refused(self, load: int, least: float, now: float, repeats: int = 0) -> float:
        """Narrow, and give the refusal's weight. A repeat weighs little unless most refusals are due to our load."""
        weight = max((1 - self._answered) ** repeats, min(1, self._mended / (self._retried * self._answered + 1)) ** 2)
        if not repeats:
            self._answered -= self._answered * constants.SMOOTHING
        if self._answered < constants.CROWDED:
            self.crowded_at = now
        self.narrow(lost := weight * self.blame, least if weight > constants.MOST_BLAME else max(least, 1))
        self._lost, self._won = self._lost + lost, 0.0
        self._busiest = max(self._busiest, load)
        if self._lost > constants.ROUND_REFUSALS + self.size / 2:
            at_an_end = self.size == least < 1 or self.size > self._most - 2
            self._end_round(at_limit=self._busiest + 1 >= constants.IN_USE * self.size and not at_an_end)
        return weight

    def narrow(self, places: float, least: float) -> None:
        self.size = max(min(least, self.size), self.size - places * min(1, self.size / constants.SMALL_WINDOW))

    def retried(self, *, mended: bool) -> None:
        """Learn from a later try of a URL that was refused."""
        kept = 1 - constants.SMOOTHING / 2
        self._retried, self._mended = self._retried * kept + 1, self._mended * kept + mended
        self._prior *= 1 - constants.SMOOTHING
        if self.blame < constants.LITTLE_BLAME:
            self.gain = max(self.gain, constants.FIRST_GAIN)

    def _end_round(self, *, at_limit: bool) -> None:
        # Processes trade a few places all the time, which is no movement.
        slack = constants.SMALL_WINDOW * (max(self.size, self._mark) >= 1)
        moved = abs(math.log((self.size + slack) / (self._mark + slack))) > math.log(constants.FAR)
        overloaded = self.mostly_refused and self.size > constants.SMALL_WINDOW
        if (moved or not at_limit) and not overloaded:
            most = self._gains[1] if self.size < self._mark else max(self.gain, constants.FIRST_GAIN)
            self.gain = min(most, self.gain / constants.FADING**2)
        else:
            self.gain = max(self._gains[0], self.gain * constants.FADING)
        self._mark, self._lost, self._busiest = self.size, 0.0, 0.0


def towards_median(estimate: float, seconds: float) -> float:
    """Keep a running median in one number. It steps towards each value, however far off that is."""
    step = 1 + 2 * constants.SMOOTHING
    return max(constants.SHORTEST_TURN, min(max(seconds, estimate / step), estimate * step) if estimate else seconds)
