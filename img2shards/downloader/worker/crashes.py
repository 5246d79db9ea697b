"""Decide which image, if any, keeps killing workers. Only a repeat, with the row alone, is held against it."""

import signal
from collections import Counter
from collections.abc import Callable, Iterable

from img2shards.errors import TemporaryError
from img2shards.execution.messages import Crash
from img2shards.records import Failure

_MOST_KILLS = 4
_HANG = Failure("decoder_hang", "the image stalled the decoder")
_CRASH = Failure("decoder_crash", "the image crashed the decoder")


def crash_failures(crashes: Iterable[Crash], key_of: Callable[[int], str]) -> dict[int, Failure]:
    """The rows of a shard that are not to be decoded again, each with the failure to record."""
    own, kills, failures = Counter[int](), Counter[int](), {}
    for crash in crashes:
        # A kill comes from a person, or from a kernel that is out of memory. Neither makes the image a bad one.
        killed = not crash.stalled and crash.status in (-signal.SIGKILL, -signal.SIGTERM)
        (kills if killed else own).update(crash.rows)
        for row in crash.rows if crash.alone else ():
            if kills[row] >= _MOST_KILLS:
                raise TemporaryError(
                    f"A worker was killed {kills[row]} times on the image of row {key_of(row)}, most likely for lack "
                    "of memory. Allow more, or lower --processes_count or --max_pixels."
                )
            if not killed and own[row] >= 2:
                failures[row] = _HANG if crash.stalled else _CRASH
    return failures
