"""Images that a request names by URL. We fetch them, so that no engine dials a caller's URL."""

from __future__ import annotations

import base64
import re

import aiohttp
import anyio
from yarl import URL

from orchestrator.core.problems import Problem
from orchestrator.memory.budget import reserve
from orchestrator.memory.large_work import aside_if_large
from orchestrator.safety.addresses import Reach, connector, why_unreachable

MAX_IMAGE_BYTES = 20 * 1024 * 1024
FETCH_SECONDS = 20.0
MAX_REDIRECTS = 5
_COPIES = 4  # as it came, and in base64 as bytes and as text

_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "orchestrator"}
# The bytes decide: object stores often label an image application/octet-stream.
_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)


async def fetch_image(url: str) -> str:
    """The image at a public https URL, as a data URL."""
    try:
        async with aiohttp.ClientSession(
            connector=connector(Reach.PUBLIC), headers=_HEADERS, auto_decompress=False
        ) as http:
            with anyio.fail_after(FETCH_SECONDS):
                image = await _download(http, URL(url))
    except TimeoutError:
        raise _refusal(f"it took more than {FETCH_SECONDS:g} s") from None
    except aiohttp.ClientConnectorError as error:
        raise _refusal(why_unreachable(error)) from None
    except ValueError:
        raise _refusal("its URL is not valid") from None
    except (aiohttp.ClientError, OSError):
        raise _refusal("the connection was lost") from None
    signature = _SIGNATURE.match(image)
    if not signature:
        raise _refusal("it is not a PNG, JPEG, GIF or WebP file")
    start = f"data:image/{signature.lastgroup};base64,"
    return await aside_if_large(lambda: start + base64.b64encode(image).decode())


async def _download(http: aiohttp.ClientSession, url: URL) -> bytearray:
    for _ in range(MAX_REDIRECTS + 1):
        if url.scheme != "https":
            raise _refusal("only public https URLs are fetched")
        async with http.get(url, allow_redirects=False) as response:
            if response.status == 200:
                return await _read(response)
            if response.status // 100 != 3 or "Location" not in response.headers:
                raise _refusal(f"its server answered HTTP {response.status}")
            url = url.join(URL(response.headers["Location"]))
    raise _refusal(f"it redirects more than {MAX_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse) -> bytearray:
    image = bytearray()
    async for chunk in response.content.iter_any():
        reserve(len(chunk) * _COPIES)
        image += chunk
        if max(len(image), response.content_length or 0) > MAX_IMAGE_BYTES:
            raise _refusal(f"it is larger than {MAX_IMAGE_BYTES} bytes")
    return image


def _refusal(reason: str) -> Problem:
    # Without the URL: a signed one is a credential.
    message = f"Could not fetch an image: {reason}. You can send it as a data URL instead."
    return Problem(message, code="invalid_image_url", param="input")
