"""Make up an address that a host cannot have, to see what it gives for a missing image."""

import random
import re
from collections.abc import Sequence

from img2shards.folder.stand_ins import origin_of

_UNGUESSABLE = 12
"""A hash or number of this length cannot be hit by chance."""
_WORD = re.compile(rf"([0-9a-fA-F]{{{_UNGUESSABLE},}}|\d+|[^\W\d_]+)")


def impossible_url(url: str, others: Sequence[str], *, one_word: bool = False) -> str | None:
    """A URL of the same shape that cannot exist: each word in which it differs from any of the others is random.

    A host may accept only a few values of some, such as a size. With `one_word`, only the likeliest id among them is.
    """

    def words(text: str) -> list[str]:
        return _WORD.split(text.removeprefix(origin_of(text)).partition("#")[0])

    own, theirs = words(url), list(map(words, others))
    values = {at: {own[at], *("".join(other[at : at + 1]) for other in theirs)} for at in range(1, len(own), 2)}
    extensions = {at for at in values if own[at - 1].endswith(".") and own[at].isalpha() and len(own[at]) <= 4}
    varying = [at for at in values if len(values[at]) > 1 and at not in extensions]
    if len(varying) <= one_word:
        return None
    likeliest = max(varying, key=lambda at: (len(own[at]) >= _UNGUESSABLE, len(values[at]), at))
    for at in [likeliest] if one_word else varying:
        length = len(own[at]) if len(own[at]) >= _UNGUESSABLE else 17
        own[at] = "".join(random.choices("123456789" if own[at].isdigit() else "abcdef", k=length))
    return origin_of(url) + "".join(own)
