"""What a request names by URL. We fetch it, so that no engine dials a caller's URL."""

from __future__ import annotations

import zlib
from base64 import b64encode
from collections.abc import Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, NamedTuple

import anyio

from orchestrator.concurrency.threads import in_thread
from orchestrator.memory.budget import reserve
from orchestrator.safety.addresses import tls_context

if TYPE_CHECKING:
    import httpx2

MAX_REDIRECTS = 5
_COPIES = 4  # as it came, and in base64 as bytes and as text


class NotFetched(Exception):
    """Its message says why, without the URL: a signed one is a credential."""


class Fetched(NamedTuple):
    content: bytearray
    media_type: str


async def download(url: str, accept: str, max_bytes: int, seconds: float) -> bytearray:
    """The content at a public https URL."""
    return (await fetch(url, accept, max_bytes, seconds, _check_https)).content


def _check_https(url: str) -> None:
    if not url.startswith("https:"):
        raise NotFetched("only public https URLs are fetched")


async def fetch(
    url: str, accept: str, max_bytes: int, seconds: float, check: Callable[[str], None]
) -> Fetched:
    """From a public address. `check` sees the URL and each redirect, and may raise `NotFetched`."""
    import httpx2  # slow to import

    from orchestrator.safety.public_http import NotConnected, PublicTransport

    headers = {"Accept": accept, "Accept-Encoding": "identity", "User-Agent": "orchestrator"}
    try:
        # With no client on top, since that would log the URL.
        async with PublicTransport(await in_thread(tls_context)) as transport:
            with anyio.fail_after(seconds):
                return await _follow(transport, httpx2.URL(url), headers, max_bytes, check)
    except TimeoutError:
        raise NotFetched(f"it took more than {seconds:g} s") from None
    except NotConnected as error:
        raise NotFetched(str(error)) from None
    except (ValueError, httpx2.InvalidURL):
        raise NotFetched("its URL is not valid") from None
    except zlib.error:
        raise NotFetched("it is damaged") from None
    except (httpx2.HTTPError, OSError):
        raise NotFetched("the connection was lost") from None


async def _follow(
    transport: httpx2.AsyncBaseTransport,
    url: httpx2.URL,
    headers: dict[str, str],
    max_bytes: int,
    check: Callable[[str], None],
) -> Fetched:
    import httpx2

    cookies = httpx2.Cookies()
    for _ in range(MAX_REDIRECTS + 1):
        check(str(url))
        if not url.host or "%" in url.host or not 0 < (url.port or 1) < 2**16:
            raise ValueError("no host or no port")
        request = httpx2.Request("GET", url, headers=headers | _login(url), cookies=cookies)
        async with aclosing(await transport.handle_async_request(request)) as response:
            if response.status_code == 200:
                media_type = response.headers.get("Content-Type", "")
                return Fetched(await _read(response, max_bytes), media_type)
            if not response.has_redirect_location:
                raise NotFetched(f"its server answered HTTP {response.status_code}")
            cookies.extract_cookies(response)
            url = url.join(response.headers["Location"])
    raise NotFetched(f"it redirects more than {MAX_REDIRECTS} times")


def _login(url: httpx2.URL) -> dict[str, str]:
    login = b64encode(f"{url.username}:{url.password}".encode()).decode()
    return {"Authorization": f"Basic {login}"} if url.userinfo else {}


async def _read(response: httpx2.Response, max_bytes: int) -> bytearray:
    content = bytearray()
    announced = int(response.headers.get("Content-Length", 0))
    # Some hosts keep only a compressed copy, and send it although we ask for none.
    is_packed = response.headers.get("Content-Encoding", "").lower() == "gzip"
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 16)
    async for raw in response.aiter_raw():
        chunk = unpacker.decompress(raw, max_bytes + 1 - len(content)) if is_packed else raw
        reserve(len(chunk) * _COPIES)
        content += chunk
        if max(len(content), announced, response.num_bytes_downloaded) > max_bytes:
            raise NotFetched(f"it is larger than {max_bytes} bytes")
    return content
