"""robots.txt by RFC 9309, with its Content-Signal and Content-Usage lines, fetched once for each origin."""

import re
from collections.abc import Awaitable, Callable, Collection
from urllib.parse import quote, unquote_to_bytes

from cachetools import LRUCache

from img2shards.fetch.policy.optout import agent_names, allows_training
from img2shards.fetch.shared_cache import SharedCache
from img2shards.fetch.urls import Target
from img2shards.reasons import UNANSWERED
from img2shards.records import Failure

FORBIDDEN = Failure("robots_txt", "Disallowed by robots.txt")
NO_TRAINING = Failure("robots_txt", "Training is disallowed by robots.txt")

MAX_BYTES = 512 * 1024
CACHE_BYTES, _BYTES_PER_RULE = 16_000_000, 200
_DAY = 86_400.0
_AFTER_ERRORS = (0.5, 2.0, 8.0, 30.0)
"""How long an error stands. Briefly at first, so that a retry can get past a hiccup."""

_LINE = re.compile(r"^[ \t]*([a-z][a-z -]*?)[ \t]*:[ \t]*([^#\n]*)", re.IGNORECASE | re.MULTILINE)
_SIGNAL = re.compile(r"([/*]\S*)?(.*)", re.DOTALL)

Rules = dict[str, bool]
"""Whether each pattern of paths is allowed."""


class RobotsRules:
    """What one file says to an agent that has these names."""

    def __init__(self, text: str, names: Collection[str]) -> None:
        crawling: dict[str, Rules] = {"*": {}}
        training: dict[str, Rules] = {}
        group, in_rules = {"*"}, True
        for field, value in _LINE.findall(text.replace("\r", "\n")):
            field, value = field.lower().replace("-", "").replace(" ", ""), value.strip()  # noqa: PLW2901
            if field == "useragent":
                name = re.split(r"[\s/]", value.lower())[0]
                agent = "*" if name == "*" else "us" if name.strip("*") in names else "other"
                group, in_rules = {agent} if in_rules else group | {agent}, False
                crawling.setdefault(agent, {})
            elif field in ("allow", "disallow"):
                in_rules, path = True, _normalised(value)
                for agent in group if value else ():
                    crawling[agent][path] = field == "allow" or crawling[agent].get(path, False)
            elif field in ("contentsignal", "contentusage"):
                in_rules, (path, preferences) = True, _SIGNAL.findall(value)[0]
                for agent in group if (allowed := allows_training(preferences)) is not None else ():
                    rules, path = training.setdefault(agent, {}), _normalised(path or "/")
                    rules[path] = bool(allowed) and rules.get(path, True)
        self._crawling = crawling.get("us", crawling["*"])
        self._training = training.get("*", {}) | training.get("us", {})
        self.size = _BYTES_PER_RULE + sum(_BYTES_PER_RULE + len(path) for path in (*self._crawling, *self._training))

    def objection(self, path: str) -> Failure | None:
        path = _normalised(path, special=False)
        return (
            FORBIDDEN if not _allows(self._crawling, path) else None if _allows(self._training, path) else NO_TRAINING
        )


def _normalised(path: str, *, special: bool = True) -> str:
    """One spelling for each path. An escaped slash stays apart from a slash, and in a rule so do * and a last $."""
    pieces = re.split(r"(/|\*|\$$)" if special else "(/)", path)
    pieces[::2] = (quote(unquote_to_bytes(piece), safe="?=&") for piece in pieces[::2])
    return "".join(pieces)


def _allows(rules: Rules, path: str) -> bool:
    """The longest pattern that matches decides, and of two such, the one that allows."""
    matching = ((len(pattern), allowed) for pattern, allowed in rules.items() if _matches(pattern, path + "$"))
    return max(matching, default=(0, True))[1]


def _matches(pattern: str, path: str) -> bool:
    """A regular expression could take for ever on a pattern with many stars."""
    first, *rest = pattern.split("*")
    at = len(first) if path.startswith(first) else -1
    for part in rest:
        at = found + len(part) if at >= 0 and (found := path.find(part, at)) >= 0 else -1
    return at >= 0


class Robots:
    def __init__(self, token: str | None) -> None:
        self._names = agent_names(token)
        self._errors: LRUCache[str, int] = LRUCache(1024)
        self._cache = SharedCache[tuple[RobotsRules | Failure, float]](
            CACHE_BYTES,
            lambda entry: entry[1],
            lambda entry: min(CACHE_BYTES, getattr(entry[0], "size", _BYTES_PER_RULE)),
        )

    async def objection(
        self, target: Target, fetch_file: Callable[[Target, int], Awaitable[bytes | Failure]]
    ) -> Failure | None:
        """While the file cannot be had, nothing is allowed. If the host says that there is none, everything is."""

        async def fetch() -> tuple[RobotsRules | Failure, float]:
            data = await fetch_file(Target(target.site, "/robots.txt"), MAX_BYTES)
            errors = self._errors.pop(target.site.origin, 0)
            if isinstance(data, bytes):
                whole_lines = data.rpartition(b"\n")[0] if len(data) >= MAX_BYTES else data
                return RobotsRules(whole_lines.decode("utf-8-sig", "replace"), self._names), _DAY
            if data.reason in UNANSWERED:
                return data, 0  # It is not kept, since the fault may be our own network's.
            if not data.transient and data.reason != "tls":
                return RobotsRules("", ()), _DAY
            self._errors[target.site.origin] = min(errors + 1, len(_AFTER_ERRORS) - 1)
            return Failure(data.reason, f"{data.message} (for robots.txt)"), _AFTER_ERRORS[errors]

        rules, _ = await self._cache.get(target.site.origin, fetch)
        return rules if isinstance(rules, Failure) else rules.objection(target.path)
