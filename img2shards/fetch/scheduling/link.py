"""How many transfers the machine's link can carry, found by trying more and fewer while watching the bytes a second.

All processes on a machine share the link, and what one gains the others lose. So the first of them runs the experiment
on their sum, and each takes a share of the limit.
"""

import math

from img2shards.fetch.scheduling.peers import LinkReport, Peers

_FIRST_LIMIT, _FIRST_PER_PROCESS, _BLIND_PER_PROCESS = 48, 16, 320
_LEAST_LIMIT, _LEAST_PER_PROCESS = 8, 2
_MORE, _SAME, _FEWER = 2.0, 1.0, 0.5
_LONGEST_HOLD = 16
_LONGEST_DRAIN = 15.0
_THINNEST_LINK = 32_000
_AMPLE_BYTES_PER_SECOND = 300_000
_STARVING_BYTES_PER_SECOND, _STARVING_TRANSFERS = 20_000, 16
"""TCP connections that get less than this on a full link begin to stall for seconds."""


class LinkLimit:
    def __init__(self, peers: Peers) -> None:
        self.share: float = _FIRST_LIMIT
        """How much of the load this process may have."""
        self.full = False
        self.others = LinkReport()
        """The sum of the other processes' reports."""
        self._peers = peers
        self._limit: float = _FIRST_LIMIT
        self._plateau = False
        self._trial = _SAME
        """The factor on the limit during this round."""
        self._samples: list[LinkReport] = []
        self._began = self._settled_at = self._peak = 0.0
        self._base = LinkReport()
        """The last round at the limit itself."""
        self._hold = self._rounds_held = self._fruitless_trials = 0

    def tick(self, now: float, own: LinkReport) -> None:
        reports, leading = self._peers.exchange(own._replace(limit=self._limit, share=self.share, full=self.full))
        total = LinkReport(*map(sum, zip(*reports, strict=True)))
        self.others = LinkReport(*(all_ - ours for all_, ours in zip(total, own, strict=True)))
        if not leading:
            self._limit, self.share, self.full = reports[0].limit, reports[0].share, bool(reports[0].full)
            return
        replying = [report.reply_seconds for report in reports if report.reply_seconds]
        if replying:
            self._measure(now, total, sum(replying) / len(replying), len(reports))
        else:
            # Until something answers, a request costs only a socket.
            grown = min(self._limit * (1.3 if total.held_back else 1), _BLIND_PER_PROCESS * len(reports))
            self._limit = max(grown, _FIRST_LIMIT + _FIRST_PER_PROCESS * len(reports))
            self._settled_at = now
        allowed = self._limit * self._trial
        spare = allowed - sum(report.load for report in reports if not report.held_back)
        self.share = math.ceil(max(allowed / len(reports), spare / max(1, total.held_back)))
        self.full = self._plateau or self._starving(total)

    def _measure(self, now: float, total: LinkReport, reply_seconds: float, processes: int) -> None:
        # Transfers under way cannot be called back, and the slowest must not hold the experiment up.
        draining = total.load > 1.2 * self._limit * self._trial + processes and now - self._began < _LONGEST_DRAIN
        if draining and not self._samples:
            self._settled_at = max(self._settled_at, now)
            return
        if now <= self._settled_at:
            return
        self._samples.append(total)
        if now - self._settled_at < max(reply_seconds, 0.6 if self._fruitless_trials else 0.15):
            return
        mean = LinkReport(*(sum(column) / len(self._samples) for column in zip(*self._samples, strict=True)))
        self._samples.clear()
        self._began, self._peak = now, max(mean.bytes_per_second, 0.8 * self._peak)
        trial = self._trial
        self._end_round(mean, _LEAST_LIMIT + _LEAST_PER_PROCESS * processes)
        # A change in the starts shows in the bytes only when the replies come.
        self._settled_at = now + (reply_seconds if trial != _SAME or self._trial != _SAME else 0)

    def _end_round(self, mean: LinkReport, least: int) -> None:
        trial, base, self._trial = self._trial, self._base, _SAME
        binding = mean.held_back > 0.3 and mean.load > 0.7 * self._limit * trial
        more_bytes = mean.bytes_per_second / max(1, base.bytes_per_second)
        more_load = mean.load / max(1, base.load)
        # Long transfers from an earlier trial may still be under way, and then this one had nothing to add.
        overfull = base.load > 1.2 * self._limit
        gained = more_bytes > 1 + 0.2 * (more_load - 1) if more_load >= 1.25 else not overfull
        # Servers send in bursts, which can hide a gain. While each transfer has plenty, more of them do no harm.
        ample = mean.bytes_per_second > _AMPLE_BYTES_PER_SECOND * max(1, mean.receiving) and not self._plateau
        if trial == _SAME:
            self._base, self._rounds_held = mean, self._rounds_held + 1
            if not binding:
                self._plateau = self._plateau and mean.load > self._limit / 2
                self._limit = min(self._limit, max(least, mean.load)) if self._starving(mean) else self._limit
            elif self._rounds_held > self._hold:
                fewer = self._fruitless_trials % 3 == 2 or (self._starving(mean) and not self._fruitless_trials)
                self._trial, self._rounds_held = _FEWER if fewer else _MORE, 0
        elif trial == _MORE and (gained or ample):
            self._limit *= _MORE if more_load >= 1.25 else 1.25
            self._base, self._plateau, self._hold, self._fruitless_trials = mean, False, 0, 0
            self._trial = _MORE if binding and not self._starving(mean) else _SAME
        elif trial == _FEWER and more_bytes > 0.93 and self._limit > least:
            self._limit = max(least, self._limit * (_FEWER if self._starving(mean) else 0.7))
            self._plateau, self._hold, self._fruitless_trials = True, 0, 2
        else:
            self._fruitless_trials += 1
            self._plateau = self._fruitless_trials > 1 and more_bytes > 0.6
            self._hold = min(_LONGEST_HOLD, 2 * self._hold + 1) if self._plateau else 0

    def _starving(self, total: LinkReport) -> bool:
        # Servers that drip are slow too, but they leave the link far below what it has carried.
        busy = total.bytes_per_second > max(_THINNEST_LINK, self._peak / 4)
        slow = total.bytes_per_second < _STARVING_BYTES_PER_SECOND * total.receiving
        return busy and slow and total.receiving >= _STARVING_TRANSFERS
