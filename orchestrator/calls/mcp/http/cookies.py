"""One owner's cookies at one server. They are state, so they are never shared with a socket."""

from __future__ import annotations

import re
from contextvars import ContextVar
from typing import TYPE_CHECKING

from yarl import URL

if TYPE_CHECKING:
    import httpx2

_MOST_COOKIES = 50  # the least that a browser keeps for a site
_LONGEST_COOKIE = 8192
# The jar is one host's anyway, and it would refuse a domain without a dot, such as localhost.
_DOMAIN = re.compile(r";\s*domain\s*=[^;]*", re.IGNORECASE)


class Cookies:
    """A jar that is made only if the server sets a cookie, as few do."""

    __slots__ = ("_jar",)

    def __init__(self) -> None:
        self._jar: httpx2.Cookies | None = None

    def __bool__(self) -> bool:
        return self._jar is not None

    def added_to(self, headers: dict[str, str], url: URL) -> dict[str, str]:
        if self._jar is None:
            return headers
        import httpx2

        request = httpx2.Request("POST", str(url), cookies=self._jar)
        kept = _pairs(request.headers.get("cookie", ""))
        names = {pair.partition("=")[0] for pair in kept}
        given = _pairs(headers.get("cookie", ""))
        pairs = [pair for pair in given if pair.partition("=")[0] not in names] + kept
        return headers | {"cookie": "; ".join(pairs)} if pairs else headers

    def take(self, set_cookies: list[str], url: URL) -> None:
        if not set_cookies:
            return
        import httpx2  # 2 MB, which few servers need

        if self._jar is None:
            self._jar = httpx2.Cookies()
        fit = (_DOMAIN.sub("", each) for each in set_cookies if len(each) <= _LONGEST_COOKIE)
        headers = [(b"set-cookie", each.encode(errors="surrogateescape")) for each in fit]
        request = httpx2.Request("POST", str(url))
        self._jar.extract_cookies(httpx2.Response(200, headers=headers, request=request))
        newest = list(self._jar.jar)[-_MOST_COOKIES:]
        self._jar.clear()  # or it would remember every path that it has seen
        for cookie in newest:
            self._jar.jar.set_cookie(cookie)


def _pairs(header: str) -> list[str]:
    return [pair.strip() for pair in header.split(";") if pair.strip()]


# During a call on a connection that many owners share: the caller's, in place of the connection's.
callers_cookies: ContextVar[Cookies | None] = ContextVar("callers_cookies", default=None)
