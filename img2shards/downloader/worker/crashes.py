"""Decide which image, if any, keeps killing workers. Only a repeat, with the row alone, is held against it."""

import signal
from collections import Counter
from collections.abc import Iterable

from img2shards.execution.messages import Crash
from img2shards.records import Failure

_HANG = Failure("decoder_hang", "the image stalled the decoder")
_CRASH = Failure("decoder_crash", "the image crashed the decoder")


def crash_failures(crashes: Iterable[Crash]) -> dict[int, Failure]:
    """The rows of a shard that are not to be decoded again, each with the failure to record."""
    counts, failures = Counter[int](), {}
    for crash in crashes:
        counts.update(crash.rows)
        # A kill may be the kernel's answer to this image's size, but may as well come from anywhere.
        from_outside = not crash.stalled and crash.status in (-signal.SIGKILL, -signal.SIGTERM)
        for row in crash.rows:
            if crash.alone and counts[row] >= (4 if from_outside else 2):
                failures[row] = _HANG if crash.stalled else _CRASH
    return failures
