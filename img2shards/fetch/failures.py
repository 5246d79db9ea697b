"""The failures that a request can end in."""

import errno
import functools
import http.client
from dataclasses import dataclass

from img2shards.reasons import reason_for_status
from img2shards.records import Failure

INVALID_URL = Failure("invalid_url", "Not a valid http or https URL")
REDIRECT_LOOP = Failure("bad_redirect", "Too many redirects")
TOO_LARGE = Failure("too_large", "The body is larger than max_download_size")
NOT_HTTP = Failure("bad_response", "The reply is not valid HTTP")
NO_REPLY = Failure("disconnected", "The connection ended without a reply")
CUT_SHORT = Failure("disconnected", "The connection ended before the body was whole")
SHORT = Failure("connect", "This machine lacks descriptors or memory")
NO_PROXY = Failure("proxy", "Cannot connect to the proxy")

SHORTAGES = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM})
"""This machine has run out of something."""


@dataclass(eq=False)
class RowError(Exception):
    """Carries a failure up to the request's caller, also through aiohttp."""

    failure: Failure


@functools.cache
def for_status(status: int) -> Failure:
    return Failure(reason_for_status(status), f"HTTP Error {status}: {http.client.responses.get(status, 'Unknown')}")
