"""Options of annotate, and the limits of the search for near-duplicates."""

NEAR_DISTANCE = 4
"""By default, two pHashes that differ in at most so many bits are of the same picture."""
MOST_DISTANCE = 12
"""Beyond this, unrelated pictures match, and the search comes close to comparing all pairs."""
