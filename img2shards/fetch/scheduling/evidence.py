"""Rule 2: tell refusals that are due to our load from those that are due to their URLs."""

import ctypes
import math

from img2shards.fetch.scheduling import constants
from img2shards.fetch.scheduling.window import shareable


@shareable
class Evidence(ctypes.Structure):
    """A second try mends a refusal that was due to load, but not one that was due to its URL."""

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
