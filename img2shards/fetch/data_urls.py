"""Rows whose URL holds the image itself (RFC 2397)."""

import base64
import re
from urllib.parse import unquote_to_bytes

from img2shards.fetch.body import Body, BodyStore
from img2shards.fetch.failures import TOO_LARGE
from img2shards.records import Failure, is_short_form

_DATA_URL = re.compile(r"\s*data:", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_MALFORMED = Failure("invalid_url", "Not a valid data: URL")
_NOT_KEPT = Failure("invalid_url", "Only the list has the whole of this data: URL")


def is_data_url(url: str) -> bool:
    return _DATA_URL.match(url) is not None


def read(url: str, cap: int, store: BodyStore) -> Body | Failure:
    if is_short_form(url):
        return _NOT_KEPT
    kind, comma, text = url.partition(",")
    if not comma:
        return _MALFORMED
    try:
        data = unquote_to_bytes(text.partition("#")[0])
        if kind.rpartition(";")[2].strip().lower() == "base64":
            # Browsers allow line breaks, and padding that is left out.
            digits = b"".join(data.split()).rstrip(b"=")
            data = base64.b64decode(digits.translate(_FROM_URL_SAFE) + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        return _MALFORMED
    if len(data) > cap:
        return TOO_LARGE
    body = Body(store)
    body.write(data)
    return body
