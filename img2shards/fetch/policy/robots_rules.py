"""What one robots.txt says to us: its rules by RFC 9309, and its Content-Signal and Content-Usage lines."""

import re
from collections.abc import Collection

from protego import Protego

from img2shards.fetch.http.headers import PRODUCT
from img2shards.fetch.policy.optout import allows_training
from img2shards.records import Failure

FORBIDDEN = Failure("robots_txt", "Disallowed by robots.txt")
NO_TRAINING = Failure("robots_txt", "Training is disallowed by robots.txt")

_AGENT_LINE = re.compile(r"\s*user[- ]?agent[\s:]+([^\s/#]+)", re.IGNORECASE)
_SIGNAL_LINE = re.compile(r"\s*content-(?:signal|usage)\s*:\s*([/*][^\s#]*)?([^#]*)", re.IGNORECASE)
_GROUP_LINE = re.compile(r"\s*(?!sitemap|host)[a-z]", re.IGNORECASE)


class RobotsRules:
    def __init__(self, text: str, names: Collection[str]) -> None:
        lines: list[str] = []
        signals: dict[str, dict[str, bool]] = {PRODUCT: {}, "*": {}, "other": {}}
        group, in_rules = {"*"}, True
        for line in text.splitlines():
            if match := _AGENT_LINE.match(line):
                # The RFC matches whole names. Protego would take a group for "img" as ours, so it is told whose it is.
                agent = "*" if match[1] == "*" else PRODUCT if match[1].lower().strip("*") in names else "other"
                group, in_rules = {agent} if in_rules else group | {agent}, False
                lines.append(f"User-agent: {agent}")
                continue
            lines.append(line)
            in_rules = in_rules or bool(_GROUP_LINE.match(line))
            if (match := _SIGNAL_LINE.match(line)) and (allowed := allows_training(match[2])) is not None:
                path = match[1] or "/"
                for agent in group:
                    signals[agent][path] = allowed and signals[agent].get(path, True)
        self._crawling = Protego.parse("\n".join(lines))
        # A signal's path matches as a rule's does, so each becomes a rule.
        stated = signals["*"] | signals[PRODUCT]
        rules = (f"{'Allow' if allowed else 'Disallow'}: {path}" for path, allowed in stated.items())
        self._training = Protego.parse("\n".join(["User-agent: *", *rules])) if stated else None

    def objection(self, url: str) -> Failure | None:
        if not self._crawling.can_fetch(url, PRODUCT):
            return FORBIDDEN
        return NO_TRAINING if self._training and not self._training.can_fetch(url, PRODUCT) else None
