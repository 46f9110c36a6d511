"""A search on the operator's SearXNG."""

from __future__ import annotations

import json
import re

import anyio
import httpx2
from yarl import URL

from orchestrator.calls.hosted.web.results import SearchFailed, pages_in_json
from orchestrator.concurrency.threads import in_thread
from orchestrator.core.sources import Source
from orchestrator.safety.addresses import is_on_loopback, tls_context, why_unreachable

SEARCH_SECONDS = 30.0
_MOST_BYTES = 4 * 1024 * 1024
# To SearXNG a word that begins so picks an engine, a redirect, a language or a timeout.
_COMMAND = re.compile(r"(?<!\S)[!:<]\S*")
_ADVICE = {
    401: "Put its user and password in the URL of web_search.searxng.",
    403: "JSON may be switched off: add `json` to `search.formats` in its settings.yml.",
    404: "Check the path in web_search.searxng.",
    429: "Its limiter takes this server for a bot: set `server.limiter` to false.",
}


class Searxng:
    def __init__(self, url: str) -> None:
        """Its login is sent as Basic credentials, and its query with every search."""
        given = URL(url)
        path = given.path.rstrip("/").removesuffix("/search")
        self._url = str(given.with_user(None).with_path(f"{path}/search"))
        self._login = (given.user or "", given.password or "") if "@" in given.authority else None
        self._options = dict(given.query)

    async def search(self, query: str) -> list[Source]:
        """Raises `SearchFailed`."""
        form = self._options | {"q": _COMMAND.sub(r'"\g<0>"', query), "format": "json"}
        try:
            with anyio.fail_after(SEARCH_SECONDS):
                answer = json.loads(await self._post(form))
        except TimeoutError:
            raise SearchFailed(f"SearXNG did not answer in {SEARCH_SECONDS:g} s.") from None
        except (httpx2.HTTPError, OSError) as error:
            raise SearchFailed(f"SearXNG cannot be reached: {why_unreachable(error)}.") from None
        except (ValueError, RecursionError):
            answer = None
        if not (isinstance(answer, dict) and isinstance(answer.get("results"), list)):
            raise SearchFailed("The answer is not SearXNG's JSON. Check web_search.searxng.")
        # Wikipedia's article comes only as an infobox.
        parts = ("infoboxes", "results", "unresponsive_engines")
        return pages_in_json({part: answer.get(part) for part in parts})

    async def _post(self, form: dict[str, str]) -> bytearray:
        """In a form, the query stays out of every log of URLs."""
        client = httpx2.AsyncClient(
            auth=self._login,
            verify=await in_thread(tls_context),
            trust_env=not is_on_loopback(self._url),
            timeout=None,
        )
        body = bytearray()
        async with client, client.stream("POST", self._url, data=form) as reply:
            if reply.status_code != 200:
                advice = _ADVICE.get(reply.status_code, "")
                if reply.is_redirect:
                    advice = "Set web_search.searxng to the address that it redirects to."
                raise SearchFailed(f"SearXNG answered HTTP {reply.status_code}. {advice}".strip())
            async for piece in reply.aiter_bytes():
                body += piece
                if len(body) > _MOST_BYTES:
                    raise SearchFailed(f"SearXNG's answer is larger than {_MOST_BYTES} bytes.")
        return body
