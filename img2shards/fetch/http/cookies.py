"""The cookies of one row's redirects. Some hosts set one and redirect to themselves, to see it come back."""

import io
from email.message import Message
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.request import Request
from urllib.response import addinfourl


class Cookies:
    """This uses the standard library's jar, since aiohttp's changes the quotes of a value."""

    def __init__(self) -> None:
        self._jar = CookieJar(DefaultCookiePolicy(strict_ns_domain=DefaultCookiePolicy.DomainStrictNonDomain))

    def store(self, set_cookie_headers: list[str], url: str) -> None:
        headers = Message()
        # aiohttp cannot send bytes that are not UTF-8, which it has read as surrogates.
        for value in filter(str.isprintable, set_cookie_headers):
            headers["Set-Cookie"] = value
        self._jar.extract_cookies(addinfourl(io.BytesIO(), headers, url), Request(url))  # type: ignore[arg-type]

    def add_to(self, headers: dict[str, str], url: str) -> dict[str, str]:
        """They follow any that --header gives."""
        self._jar.add_cookie_header(request := Request(url))
        if not (ours := request.get_header("Cookie")):
            return headers
        given = [value for name, value in headers.items() if name.lower() == "cookie"]
        others = {name: value for name, value in headers.items() if name.lower() != "cookie"}
        return others | {"Cookie": "; ".join([*given, ours])}
