"""Take passwords and signatures out of URLs, so that none is stored or shown."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

MAY_HOLD_SECRET = r"(?i)@|%(?:25)*40|sig(?:nature)?(?:=|%(?:25)*3d)"
"""A quick test that lets through all that `redact` would change. It is valid for RE2, and so for pyarrow."""

_MARK = "REDACTED"
_MAY_HOLD_SECRET = re.compile(MAY_HOLD_SECRET)
# In Azure's container@account.dfs.core.windows.net, what looks like a user is the container.
_USER = re.compile(
    r"(?i)(\bhttps?:[/\\]*|^\s*//|^(?=[\w.%+-]+:[^/@\s]+@[\w.:-]+/)|"
    r"(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)(?<!az)://|://(?=[^/@\s]*:))"
    r"(?:[^/\\?#\s]*@|[^/\\?#\s:]*:[^/\\?#\s][^/\\?#\n]*@(?=[\w.:-]+/))"  # A password may hold a space.
)
# So may a parameter. The last one ends where the sentence around the URL goes on.
_QUERY = re.compile(r"(?<=\?)(?:[^?#&\n]*&)*(?:[^\s?#\"<>]*[^\s?#\"<>'.,:)])?")
_MARKED = re.compile(rf"(?:^|[:/\\]|2F){_MARK}(?:@|%(?:25)*40)|(?i:sig|signature)(?:=|%(?:25)*3D){_MARK}")
_ESCAPED_URL = re.compile(r"(?i)(?:https?(?::|%(?:25)*3a)%(?:25)*2f|%(?:25)*3f)[\w%.~+*!()-]*")
"""A URL, or only its query, as image proxies take one in their own path or query."""
_SEPARATOR = re.compile(r"(&(?:amp;)*)")

_SIGNATURES = (
    # Each has the parameter that is the secret, one that tells it from a site's own, and those that go with them.
    ("x-amz-signature", "", r"x-amz-(?:algorithm|credential|date|expires|signedheaders|security-token)"),
    ("x-goog-signature", "", r"x-goog-(?:algorithm|credential|date|expires|signedheaders)"),
    ("signature", r"awsaccesskeyid|googleaccessid|key-pair-id|keyname", r"expires|policy|x-amz-security-token"),
    ("sig", "sv", r"s[eitp]|s[rs]|spr|srt|sip|sk[a-z]+"),
)


def redact(text: str) -> str:
    """The same URL, or message with URLs, with a mark in place of each password and S3, Google or Azure signature.

    The dates and keys that go with a signature are dropped too, so a URL that is signed anew gives the same result.
    """
    if not _MAY_HOLD_SECRET.search(text):
        return text
    return _QUERY.sub(_unsigned, _USER.sub(rf"\1{_MARK}@", _ESCAPED_URL.sub(_redact_escaped, text)))


def _redact_escaped(url: re.Match[str]) -> str:
    plain = unquote(url[0])
    return url[0] if plain == url[0] or (redacted := redact(plain)) == plain else quote(redacted, safe="")


def redact_value(value: Any, clean: Callable[[str], str | None] = redact) -> Any:
    """The same for a cell, which may hold texts at any depth."""
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, dict):
        return {name: redact_value(item, clean) for name, item in value.items()}
    return type(value)(redact_value(item, clean) for item in value) if isinstance(value, list | tuple) else value


def is_redacted(url: str) -> bool:
    """Whether `redact` has taken something from this URL, so that only the list has all of it."""
    return _MARK in url and _MARKED.search(url) is not None


def without_secrets(url: str) -> str:
    """The address of a list or a folder as it is shown. Any query may be a token there, so it goes too."""
    return re.sub(r"\?.*=.*", "", redact(url).replace(f"{_MARK}@", ""))


def _unsigned(query: re.Match[str]) -> str:
    parts = _SEPARATOR.split("&" + query[0])
    fields = [(gap, field, field.partition("=")[0]) for gap, field in zip(parts[1::2], parts[2::2], strict=True)]
    for secret, telltale, others in _SIGNATURES:
        found = [name for _, _, name in fields if name.lower() == secret]
        if found and any(re.fullmatch(telltale or secret, name.lower()) for _, _, name in fields):
            signing = re.compile("|".join(filter(None, (secret, telltale, others))), re.IGNORECASE)
            kept = "".join(gap + field for gap, field, name in fields if not signing.fullmatch(name))
            return _SEPARATOR.sub("", f"{kept}&{found[0]}={_MARK}", count=1)
    return query[0]
