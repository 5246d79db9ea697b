"""Read the reply headers by which a site opts an image out."""

import re
from collections.abc import Iterable

from img2shards.fetch.policy.headers import PRODUCT
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

_AI_DIRECTIVES = frozenset({"noai", "noimageai"})
# Any other word before a colon names the agent that the directives after it are for.
_TAKE_VALUES = frozenset({"max-snippet", "max-image-preview", "max-video-preview", "unavailable_after"})
_PREFERENCE = re.compile(r"([a-z-]+)\s*=\s*\"?(y|n)(?:es|o)?\b")
_TRAINING_USES = (("train-ai", "ai-train"), ("ai",), ("bots", "all", "tdm"))
"""The names that Content-Signal and the drafts of Content-Usage have for training, then for ever wider uses."""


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
                case "content-usage" | "content-signal" if self._directives & _AI_DIRECTIVES:
                    if allows_training(value) is False:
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
