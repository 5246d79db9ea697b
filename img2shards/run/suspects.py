"""Decide which image, if any, keeps killing workers. Only a repeat, with the row alone, is held against it."""

import signal
from collections import Counter
from collections.abc import Sequence

from img2shards.records import Failure
from img2shards.run.messages import Assignment
from img2shards.run.slots import Decode
from img2shards.store.shard.open_shard import ShardTask

_HANG = Failure("decoder_hang", "the image stalled the decoder")
_CRASH = Failure("decoder_crash", "the image crashed the decoder")


class Suspects:
    def __init__(self) -> None:
        self._strikes: dict[int, Counter[int]] = {}
        self._convicted: dict[int, dict[int, Failure]] = {}

    def __contains__(self, decode: Decode) -> bool:
        return decode.row in self._strikes.get(decode.shard, ())

    def note_death(self, decodes: Sequence[Decode], status: int | None, *, stalled: bool) -> None:
        # A kill may be the kernel's answer to this image's size, but may as well come from anywhere.
        from_outside = not stalled and status in (-signal.SIGKILL, -signal.SIGTERM)
        for decode in decodes:
            strikes = self._strikes.setdefault(decode.shard, Counter())
            strikes[decode.row] += 1
            if len(decodes) == 1 and strikes[decode.row] >= (4 if from_outside else 2):
                self._convicted.setdefault(decode.shard, {})[decode.row] = _HANG if stalled else _CRASH

    def assignment(self, task: ShardTask) -> Assignment:
        return Assignment(task, frozenset(self._strikes.get(task.number, ())), self._convicted.get(task.number, {}))

    def forget(self, shard: int) -> None:
        self._strikes.pop(shard, None)
        self._convicted.pop(shard, None)
