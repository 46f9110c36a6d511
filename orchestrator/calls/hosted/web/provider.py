"""The functions `web_search` and `open_page`, as one response has them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import json
from msgspec.structs import replace

from orchestrator.calls.hosted.mcp_back_end import McpBackEnd
from orchestrator.calls.hosted.provider import HostedProvider, SessionSoFar, failed
from orchestrator.calls.hosted.web.domains import Domains, web_url
from orchestrator.calls.hosted.web.mcp_search import search_by_mcp
from orchestrator.calls.hosted.web.pages import as_named, excerpt, read_page
from orchestrator.calls.hosted.web.results import SearchFailed
from orchestrator.calls.hosted.web.searxng import Searxng
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.provider import CallContext, Returned
from orchestrator.calls.questions import with_notice
from orchestrator.core.access import Caller
from orchestrator.core.events import Suspension
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem
from orchestrator.core.sources import HOW_TO_CITE, Source
from orchestrator.core.state import State
from orchestrator.core.tools import OPEN_PAGE, ListedTool, WebSearchTool
from orchestrator.memory.large_work import aside_if_large
from orchestrator.safety.documents import Unreadable
from orchestrator.safety.downloads import NotFetched
from orchestrator.settings import WebSearchSettings

KIND = WebSearchTool.kind
_LONGEST_QUERY = 2000
_LONGEST_TITLE = 300


class _Size(NamedTuple):
    results: int
    snippet: int  # in characters, as is the page
    page: int


_SIZES = {
    "low": _Size(4, 500, 4_000),
    "medium": _Size(8, 1_000, 10_000),
    "high": _Size(16, 2_000, 30_000),
}
_QUERY = {
    "type": "object",
    "properties": {"query": {"type": "string"}},
    "required": ["query"],
}
_OPEN_PAGE = ListedTool(
    OPEN_PAGE,
    {
        "type": "object",
        "properties": {
            "url": {"type": "string"},
            "find": {"type": "string", "description": "Exact words to look for in a long page."},
        },
        "required": ["url"],
    },
    "Read a web page or PDF whose URL a search returned or the user wrote.",
    read_only=True,
)


class WebHost:
    def __init__(self, settings: WebSearchSettings, pool: McpPool) -> None:
        self._settings = settings
        self._pool = pool
        self._searxng = Searxng(settings.searxng) if settings.searxng else None

    def provider(
        self, tool: WebSearchTool, caller: Caller, session: SessionSoFar, param: str
    ) -> WebSearchProvider:
        settings = self._settings
        domains = Domains(tool.filters, param)
        back_end = self._searxng or McpBackEnd(
            self._pool, KIND, settings.server or "", settings.tool or "", caller
        )
        opens_pages = settings.open_pages and tool.external_web_access is not False
        return WebSearchProvider(tool, session, back_end, domains, opens_pages=opens_pages)


class WebSearchProvider(HostedProvider):
    display = KIND

    def __init__(
        self,
        tool: WebSearchTool,
        session: SessionSoFar,
        back_end: Searxng | McpBackEnd,
        domains: Domains,
        *,
        opens_pages: bool,
    ) -> None:
        super().__init__(session)
        self._tool = tool
        self._back_end = back_end
        self._domains = domains
        self._opens_pages = opens_pages
        self._size = _SIZES[tool.search_context_size or "medium"]

    def join_session(self, state: State, past: Sequence[Item]) -> None:
        super().join_session(state, past)
        if isinstance(self._back_end, McpBackEnd):
            self._back_end.join_session(state, past)

    def release(self) -> None:
        if isinstance(self._back_end, McpBackEnd):
            self._back_end.release()

    async def list_tools(self) -> list[ListedTool]:
        search = ListedTool(KIND, _QUERY, self._description(), read_only=True)
        if isinstance(self._back_end, McpBackEnd):
            search = self._back_end.with_rules(search)
        return [search, _OPEN_PAGE] if self._opens_pages else [search]

    async def call(
        self, name: str, arguments: dict[str, Any], context: CallContext
    ) -> Returned | Suspension:
        text = arguments.get("url" if name == OPEN_PAGE else "query")
        find = arguments.get("find") or ""
        if not (isinstance(text, str) and isinstance(find, str) and text.strip()):
            return failed(f"The input is not valid: {name} needs a text that is not empty.")
        if name == OPEN_PAGE:
            return await self._open(text, find[:_LONGEST_QUERY])
        if len(text) > _LONGEST_QUERY:
            return failed(f"The query is too long: it may have {_LONGEST_QUERY} characters.")
        most = self._tool.max_uses
        if most and self._searches_before(context.item_id) >= most:
            return failed(f"No search is left: max_uses is {most}. Answer with what you have.")
        try:
            found = await self._search(text, context)
        except SearchFailed as failure:
            return failed(f"The search failed. {failure}")
        return self.session.found(found) if isinstance(found, list) else found

    def _description(self) -> str:
        sentences = ["Search the web.", HOW_TO_CITE]
        location = self._tool.user_location or {}
        known = {key: location.get(key) for key in ("city", "region", "country", "timezone")}
        if any(known.values()):
            where = json.encode({key: value for key, value in known.items() if value}).decode()
            sentences.append(f"Name the place in a query that depends on it. The user's: {where}")
        return " ".join(sentences)

    def _searches_before(self, item_id: str) -> int:
        """Read from the log, so that it holds in a batch and after a crash."""
        state = self.session.state
        count = 0
        for call in state.calls.values() if state else ():
            if state and call.index is not None and state.output[call.index].id == item_id:
                break
            sent = call.dispatched
            count += sent is not None and (sent.server, sent.tool) == (KIND, KIND)
        return count

    async def _search(
        self, query: str, context: CallContext
    ) -> list[Source] | Returned | Suspension:
        back_end = self._back_end
        if isinstance(back_end, McpBackEnd):
            found = await search_by_mcp(back_end, query, self._domains, context)
            return self._chosen(found) if isinstance(found, list) else found
        narrowed = self._domains.narrowed(query)
        pages = self._chosen(await back_end.search(narrowed))
        if not pages and narrowed != query:  # some engines take the hint for words to find
            pages = self._chosen(await back_end.search(query))
        return pages

    def _chosen(self, pages: list[Source]) -> list[Source]:
        chosen: dict[object, Source] = {}
        for page in pages:
            if len(chosen) < self._size.results and self._domains.permits(page.url):
                chosen.setdefault(web_url(page.url), _shortened(page, self._size.snippet))
        return list(chosen.values())

    async def _open(self, asked: str, find: str) -> Returned:
        state = self.session.state
        history = list(self.session.items())
        url = await aside_if_large(as_named, asked, state, history) if state else None
        if url is None:
            return failed("Only a URL that a search returned or the user wrote can be opened.")
        try:
            page = await read_page(url, self._domains)
        except (NotFetched, Unreadable) as why:
            return failed(f"The page cannot be opened: {why}.")
        except Problem as problem:  # there is no memory for it
            return failed(problem.message)
        text, notice = excerpt(page, find, self._size.page)
        source = _shortened(Source(title=page.title, url=url, text=text), len(text))
        return with_notice(self.session.found([source]), notice)


def _shortened(page: Source, room: int) -> Source:
    text = page.text if len(page.text) <= room else f"{page.text[:room]}…"
    title = (page.title or page.url)[:_LONGEST_TITLE]
    return replace(page, title=title, published=page.published[:40], text=text)
