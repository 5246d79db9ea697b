"""A limit on requests in flight that falls when they fail, unless our load is not the cause.

Requests are counted in rounds of consecutive starts. A round that failed more than usual lowers the limit to about
the load that succeeded. That is also the experiment: if rounds at half the load fail just as often, that share becomes
the usual one and the limit goes back up. No status code has a rule of its own.

Silence is as often a dead URL's doing, so it counts only once its row gets an answer on a later attempt.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

_LEAST_USUAL_SHARE = 0.005
_TELLING_FAILURES = 4
"""Fewer may tell only about their URLs."""
_HEADROOM = 0.9
_ROUNDS_KEPT = 128
_ROUNDS_TO_RECOVER = 16
_FEW_REQUESTS = 12
_CONVINCING = 4.0
"""A log-likelihood ratio: about fifty to one."""


@dataclass(slots=True, eq=False)
class Round:
    load: float = 0.0
    """The most that were in flight at any of its starts."""
    others: float = 0.0
    """The most that another process had at the same server meanwhile."""
    started: float = 0
    succeeded: float = 0
    failed: float = 0
    unanswered: float = 0
    """Not yet known to be failures of ours or of the server's, rather than of their URLs."""
    overloaded: bool = False

    @property
    def counted(self) -> float:
        return self.started - self.unanswered

    @property
    def share(self) -> float:
        """That failed, if those still in flight succeed."""
        return self.failed / max(1, self.counted)


def _pooled(rounds: Iterable[Round]) -> Round:
    total = Round()
    for each in rounds:
        total.load += each.load * each.counted
        total.started += each.counted
        total.succeeded += each.succeeded
        total.failed += each.failed
    total.load /= total.started or 1
    return total


def _evidence_against_load(low: Round, high: Round) -> float:
    """How much better `low` fits the failure share of `high` than the share that an overloaded server would give it."""
    same = (high.failed + 0.5) / (high.succeeded + high.failed + 1)
    relieved = max(same / 8, 1 - (1 - same) * high.load / low.load)
    return low.failed * math.log(same / relieved) + (low.started - low.failed) * math.log((1 - same) / (1 - relieved))


def _in_bursts(rounds: list[Round]) -> bool:
    """Whether failures bunch up more than chance would have it, as when other processes' load comes and goes."""
    rounds = [each for each in rounds if each.counted]
    share = min(0.99, _pooled(rounds).share)
    chi_square = sum(each.counted * (each.share - share) ** 2 for each in rounds) / (share * (1 - share))
    return chi_square > len(rounds) + 2 * math.sqrt(2 * len(rounds))


class AdaptiveLimit:
    # Most hosts have a row or two and no failure, so they never set these.
    slowed = False
    usual: Round | None = None
    """Requests whose failures were not our doing."""
    _regain = 0.0
    """After a cut, the limit doubles each round up to this, and creeps from there."""
    _calm_rounds = 0

    def __init__(self, first: float, least: float, most: float, most_usual: float) -> None:
        """A failure share above `most_usual` is never taken for the usual one."""
        self.value, self.least, self._most, self._most_usual = first, least, most, most_usual
        self._rounds = [Round()]

    def start(self, in_flight: float, others: float = 0.0) -> Round:
        current = self._rounds[-1]
        if current.started >= max(2, min(self.value, in_flight)) or current.overloaded:
            self._rounds.append(current := Round())
            del self._rounds[:-_ROUNDS_KEPT]
        current.started += 1
        current.load = max(current.load, in_flight if self.value >= 1 else self.value)
        current.others = max(current.others, others)
        return current

    def withdraw(self, round: Round) -> None:
        """The request says nothing about the load."""
        round.started -= 1
        self._close_if_calm(round)

    def succeeded(self, round: Round | None, *, wanted: bool) -> None:
        """`wanted` says whether a higher limit would be used."""
        if wanted and not self.slowed and not self._failing_more():
            self.value = min(self._most, self.value + 1)
        if round:
            round.succeeded += 1
            self._close_if_calm(round)

    def unanswered(self, round: Round) -> None:
        round.unanswered += 1
        self._close_if_calm(round)

    def failed_again(self, round: Round) -> None:
        """A row that was unanswered in this round has not had an answer since either."""
        count = min(1, round.unanswered)
        round.unanswered, round.started = round.unanswered - count, round.started - count

    def recovered(self, round: Round) -> None:
        """A row that was unanswered in this round has had an answer since."""
        # Under the same load a retry gets through no more often than a first attempt, so it stands for several.
        count = min(round.unanswered, (round.started + 1) / (round.succeeded + 1), math.inf if self.slowed else 1.5)
        round.unanswered -= count
        self.failed(round, count)

    def failed(self, round: Round, count: float = 1, most_usual: float = 1.0) -> None:
        """`most_usual` is the highest share of such failures that could be the server's own."""
        round.failed += count
        if round in self._rounds and (self._unusual(round, 2) if self.slowed else self._trouble_begins(round)):
            if not self._acquit(min(self._most_usual, most_usual)):
                self._cut(round)
        else:
            self._close_if_calm(round)

    @property
    def recent_share(self) -> float:
        return _pooled(self._rounds[-16:]).share

    def ease(self, amount: float, floor: float) -> None:
        self.value = max(min(self.value, floor), self.value - amount)

    def restart_from(self, value: float) -> None:
        """Begin low, as after a pause, and regain the present limit a round at a time."""
        self._regain = max(self._regain if self.slowed else 0, self.value)
        self.value, self.slowed, self._calm_rounds = min(self.value, value), True, 0

    def _unusual(self, round: Round, deviations: float) -> bool:
        usual, count = self.usual, round.counted
        share = max(_LEAST_USUAL_SHARE, usual.share if usual else 0)
        spread = count * share * (1 - share) * (1 + count / usual.started if usual else 1)
        return round.failed > count * share + deviations * math.sqrt(max(0, spread))

    def _failing_more(self) -> bool:
        last = self._rounds[-2:]
        return any(each.failed for each in last) and self._unusual(_pooled(last), 0.5)

    def _trouble_begins(self, round: Round) -> bool:
        index = self._rounds.index(round)
        begins = next((n for n in range(max(0, index - 8), index) if self._unusual(self._rounds[n], 0)), index)
        recent = _pooled(self._rounds[begins : index + 8])
        if recent.failed < _TELLING_FAILURES or not self._unusual(recent, 3) or not self._unusual(round, 0):
            return False
        # Calm rounds from before the trouble began say nothing about its cause.
        del self._rounds[:begins]
        self._regain = min(self.value, round.load)
        if self.usual and self.usual.share > 0.15 and recent.load > 1.5 * self.usual.load:
            # The share did rise with the load, so the experiment has misled us.
            self.usual, self._most_usual = None, max(0.1, self._most_usual / 2)
        return True

    def _cut(self, round: Round) -> None:
        taken = min(1, (1 - round.share) / (1 - self.usual.share if self.usual else 1))
        target = max(
            self.least, round.load * _HEADROOM * max(taken, 0.75 if round.load < 1 else 0.5 if round.load < 16 else 0.1)
        )
        target = max(target, 1) if round.load > 1.5 else target
        if round.share < 1:
            # A round that failed whole may have met an outage or a spent quota, and so shows no capacity.
            self._regain = min(self._regain, target) if self.value <= self._regain else target
        self.value = min(self.value, target)
        self.slowed, round.overloaded, self._calm_rounds = True, True, 0

    def _acquit(self, most_usual: float) -> bool:
        """Go back up if failures are as common at the lowest loads as at about twice those."""
        by_load = defaultdict(list)
        for each in self._rounds:
            if each.counted and not each.unanswered:
                # The server felt no relief while another process took what this one gave up.
                load = max(each.load, each.others)
                by_load[math.floor(3 * math.log2(load))].append(replace(each, load=load))
        levels = {level: _pooled(by_load[level]) for level in sorted(by_load)}
        for top in levels:
            low = _pooled(levels[level] for level in levels if level <= top)
            high = _pooled(levels[level] for level in levels if top < level <= top + 9)
            enough = low.failed >= _TELLING_FAILURES and high.succeeded >= _TELLING_FAILURES
            usual = _pooled([low, high])
            # A few requests tell little of a server's load, and a mistake costs it more the more we would let fail.
            convincing = _CONVINCING * (1 + 5 * usual.share if high.load < _FEW_REQUESTS else 1)
            if not enough or high.load < max(3, 1.8 * low.load) or _evidence_against_load(low, high) < convincing:
                continue
            if usual.share <= most_usual and (usual.share < 0.1 or not _in_bursts(self._rounds)):
                self.usual, self.value = usual, min(self._most, max(self.value, high.load, 1))
                self._open()
                return True
        return False

    def _open(self) -> None:
        self.slowed, self._rounds = False, [Round()]

    def _close_if_calm(self, round: Round) -> None:
        if round.succeeded + round.failed < round.counted or round.overloaded or round not in self._rounds:
            return
        if (usual := self.usual) and (usual.share <= 0.15 or round.load <= 1.5 * usual.load):
            kept = min(1, 1000 / usual.started)
            usual.started, usual.failed = usual.started * kept + round.counted, usual.failed * kept + round.failed
            self.usual = usual if usual.share <= self._most_usual else None
        if not self.slowed or not round.succeeded or round.unanswered > round.succeeded:
            return
        self._calm_rounds += 1
        if round.load + 0.5 >= self.value * _HEADROOM:
            # Slowly at first, since each step too far costs failures; then faster, in case the server has recovered.
            step = 0.02 + (self._calm_rounds / _ROUNDS_TO_RECOVER) ** 2 * (1 if self.value >= 1 else 4)
            self.value = min(self._most, max(self.value * (1 + step), min(self._regain, 2 * self.value)))
        if self._calm_rounds >= _ROUNDS_TO_RECOVER and self.value >= 1:
            self._open()
