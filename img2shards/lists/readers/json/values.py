"""Decode JSON so that every value can be kept as text, with nothing lost."""

import json
import math
import re
from typing import Any


class FloatText(str):
    """A number as the file spells it. As a caption, a float would round 0.1234567890123456789 and respell 1e5."""

    __slots__ = ()


class JsonColumn(list[Any]):
    """A batch's cells as they were decoded."""


DECODER = json.JSONDecoder(
    parse_float=FloatText, parse_constant={"Infinity": math.inf, "-Infinity": -math.inf}.get, strict=False
)
"""NaN is not JSON, but Python writes it for a missing value, so it is read as null."""


def encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, as a caption cut within an emoji has; UTF-8 cannot."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def as_text(value: object) -> str | None:
    """A string as it is, null as None, and any other value as its JSON text."""
    return value if value is None or isinstance(value, str) else _dump(value)


def _dump(value: object) -> str:
    if isinstance(value, FloatText) or type(value) is int:
        return str(value)
    if isinstance(value, list):
        return "[" + ", ".join(map(_dump, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_dump(key)}: {_dump(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False, default=str)
