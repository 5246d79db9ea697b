"""Read X-Robots-Tag."""

from collections.abc import Iterable

from img2shards.fetch.http.headers import PRODUCT
from img2shards.options.fetch import FetchOptions
from img2shards.records import Failure

OPTED_OUT = Failure("opted_out", "Use of image disallowed by X-Robots-Tag directive")

# Any other word before a colon names the agent that the directives after it are for.
_TAKE_VALUES = frozenset({"max-snippet", "max-image-preview", "max-video-preview", "unavailable_after"})


class OptOut:
    def __init__(self, options: FetchOptions) -> None:
        self._agents = {"*", "robots", PRODUCT, (options.user_agent_token or PRODUCT).lower()}
        self._directives = {directive.strip().lower() for directive in options.disallowed_header_directives}
        if self._directives & {"noindex", "nofollow"}:
            self._directives.add("none")

    def forbids(self, headers: Iterable[str]) -> bool:
        for header in headers:
            for_us = True
            for part in header.lower().replace(";", ",").split(","):
                word, colon, rest = (piece.strip() for piece in part.partition(":"))
                # A word with a space is the rest of a date, as in "unavailable_after: Fri, 25 Jun 2030 15:00:00".
                if colon and word not in _TAKE_VALUES and (word in self._agents or " " not in word):
                    for_us = word in self._agents
                    word, colon, rest = (piece.strip() for piece in rest.partition(":"))
                said = [word, f"{word}:{rest}"] if colon else word.split()
                if for_us and not self._directives.isdisjoint(said):
                    return True
        return False
