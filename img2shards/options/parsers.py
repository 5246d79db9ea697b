"""Turn what users write, on a command line or in Python, into typed values.

A parser raises ValueError with the end of a sentence: "a whole number of at least 1".
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kind:
    metavar: str
    parse: Callable[[Any], Any]


BOOLEAN_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
NOTHING = ("None", "null")
"""How a flag or a file says that an option has no value."""
_SIZE_UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


def _boolean(value: object) -> bool:
    try:
        return BOOLEAN_WORDS[str(value).lower()]
    except KeyError:
        raise ValueError("True or False") from None


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("some text")
    return str(value)


def _texts(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        inner = value.strip()
        try:
            decoded = json.loads(inner)
        except ValueError:
            decoded = None
        if isinstance(decoded, list):
            return _texts(decoded)
        if inner[:1] + inner[-1:] in ("[]", "()"):
            inner = inner[1:-1]
        return tuple(item for part in inner.split(",") if (item := part.strip().strip("'\"")))
    if isinstance(value, set | frozenset):
        return _texts(sorted(value))
    if isinstance(value, Iterable):
        return tuple(_text(item) for item in value)
    raise ValueError('a list, such as \'["a","b"]\' or a,b')


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _size(value: object) -> int:
    match = re.fullmatch(r"([\d.]+(?:e\+?\d+)?)\s*((?:[kmgt]i?)?)b?(?:/s)?", str(value).strip().lower())
    amount = _as_float(match[1]) * _SIZE_UNITS[match[2]] if match else math.nan
    if not 1 <= amount < math.inf:
        raise ValueError("a number of bytes, such as 500000, 500kB or 100MB")
    return int(amount)


def _mapping(value: object) -> dict[str, Any]:
    try:
        decoded = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        decoded = None
    if not isinstance(decoded, Mapping):
        raise ValueError("a JSON object, such as '{\"anon\": true}'")
    return dict(decoded)


def integer(least: int, most: float = math.inf) -> Kind:
    def parse(value: object) -> int:
        amount = _as_float(value)
        if not (amount.is_integer() and least <= amount <= most):
            span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"a whole number {span}")
        return int(amount)

    return Kind("N", parse)


def number(least: float, most: float = math.inf, *, metavar: str = "X") -> Kind:
    def parse(value: object) -> float:
        amount = _as_float(value)
        if not least <= amount <= most:
            raise ValueError(f"a number of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}")
        return amount

    return Kind(metavar, parse)


def choice(*names: str) -> Kind:
    def parse(value: object) -> str:
        if (name := str(value).lower()) not in names:
            raise ValueError("one of " + ", ".join(names))
        return name

    return Kind("|".join(names), parse)


BOOLEAN = Kind("BOOL", _boolean)
TEXT = Kind("TEXT", _text)
PATH = Kind("PATH", _text)
TEXTS = Kind("LIST", _texts)
SIZE = Kind("BYTES", _size)
MAPPING = Kind("JSON", _mapping)
SECONDS = number(0.001, 10**8, metavar="SECONDS")
