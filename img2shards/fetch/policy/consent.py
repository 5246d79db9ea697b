"""The wishes of a site's owner: the headers that opt an image out, and robots.txt by RFC 9309."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterable
from urllib.parse import quote, unquote_to_bytes

from img2shards.fetch.policy.headers import PRODUCT
from img2shards.fetch.shared_cache import SharedCache
from img2shards.fetch.urls import Target
from img2shards.options.fetch import FetchOptions
from img2shards.reasons import UNANSWERED
from img2shards.records import Failure

FORBIDDEN = Failure("robots_txt", "Disallowed by robots.txt")
NO_TRAINING = Failure("robots_txt", "Training is disallowed by robots.txt")

MAX_BYTES = 512 * 1024
CACHE_BYTES, _BYTES_PER_RULE = 16_000_000, 200
_DAY, _AFTER_ERROR = 86_400.0, 0.5
"""An error stands briefly, so that a retry can get past a hiccup. If errors last, the host gets a rest."""

_LINE = re.compile(r"^[ \t]*([a-z][a-z -]*?)[ \t]*:[ \t]*([^#\n]*)", re.IGNORECASE | re.MULTILINE)
_SIGNAL = re.compile(r"([/*]\S*)?(.*)", re.DOTALL)

_AI_DIRECTIVES = frozenset({"noai", "noimageai"})
# Any other word before a colon names the agent that the directives after it are for.
_TAKE_VALUES = frozenset({"max-snippet", "max-image-preview", "max-video-preview", "unavailable_after"})
_PREFERENCE = re.compile(r"([a-z-]+)\s*=\s*\"?(y|n)(?:es|o)?\b")
_TRAINING_USES = (("train-ai", "ai-train"), ("ai",), ("bots", "all", "tdm"))
"""The names that Content-Signal and the drafts of Content-Usage have for training, then for ever wider uses."""

Rules = dict[str, bool]
"""Whether each pattern of paths is allowed."""


def agent_names(token: str | None) -> frozenset[str]:
    """The names by which a site may address us. Rules for img2dataset were written for this very job."""
    given = (token or PRODUCT).lower()
    return frozenset({PRODUCT, "img2dataset", given, given.partition("/")[0]})


def allows_training(preferences: str) -> bool | None:
    """What a value of Content-Usage or Content-Signal says. The narrowest use that it names decides."""
    said = _PREFERENCE.findall(preferences.lower())
    # Nothing tells us what kind of model the images are for.
    if ("train-genai", "n") in said:
        return False
    for names in _TRAINING_USES:
        if answers := {answer for name, answer in said if name in names}:
            return "n" not in answers
    return None


class OptOut:
    def __init__(self, options: FetchOptions) -> None:
        self._agents = {"*", "robots", *agent_names(options.user_agent_token)}
        self._directives = {directive.strip().lower() for directive in options.disallowed_header_directives}
        if self._directives & {"noindex", "nofollow"}:
            self._directives.add("none")

    def objection(self, headers: Iterable[tuple[str, str]]) -> Failure | None:
        """The headers that speak of training count as `noai`."""
        for name, value in headers:
            match name.lower():
                case "x-robots-tag" if self.forbids(value):
                    return Failure("opted_out", "Use of image disallowed by X-Robots-Tag directive")
                case "tdm-reservation" if self._directives & _AI_DIRECTIVES and "1" in re.findall(r"\w+", value):
                    return Failure("opted_out", "Use of image disallowed by tdm-reservation header")
                case "content-usage" | "content-signal" if (
                    self._directives & _AI_DIRECTIVES and allows_training(value) is False
                ):
                    return Failure("opted_out", f"Use of image disallowed by {name.title()} header")
        return None

    def forbids(self, robots_tag: str) -> bool:
        for_us = True
        for part in robots_tag.lower().replace(";", ",").split(","):
            word, colon, rest = (piece.strip() for piece in part.partition(":"))
            # A word with a space is the rest of a date, as in "unavailable_after: Fri, 25 Jun 2030 15:00:00".
            if colon and word not in _TAKE_VALUES and (word in self._agents or " " not in word):
                for_us = word in self._agents
                word, colon, rest = (piece.strip() for piece in rest.partition(":"))
            said = [word, f"{word}:{rest}"] if colon else word.split()
            if for_us and not self._directives.isdisjoint(said):
                return True
        return False


class RobotsRules:
    """What one file says to an agent that has these names."""

    def __init__(self, text: str, names: Collection[str]) -> None:
        crawling: dict[str, Rules] = {"*": {}}
        training: dict[str, Rules] = {}
        group, in_rules = set[str](), True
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
                for agent in group or {"*"} if (allowed := allows_training(preferences)) is not None else ():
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
    """One spelling for each path. Before the query, %2F stays apart from a slash. In a rule, so do * and a last $."""
    path = re.sub(r"\?.*", lambda query: query[0].replace("/", "%2F"), path)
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
            if isinstance(data, bytes):
                whole_lines = data.rpartition(b"\n")[0] if len(data) >= MAX_BYTES else data
                return RobotsRules(whole_lines.decode("utf-8-sig", "replace"), self._names), _DAY
            if data.reason in UNANSWERED:
                return data, 0  # It is not kept, since the fault may be our own network's.
            if not data.transient and data.reason != "tls":
                return RobotsRules("", ()), _DAY
            return Failure(data.reason, f"{data.message} (for robots.txt)"), _AFTER_ERROR

        rules, _ = await self._cache.get(target.site.origin, fetch)
        return rules if isinstance(rules, Failure) else rules.objection(target.path)
