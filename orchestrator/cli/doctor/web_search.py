"""What `doctor` says of web search."""

from __future__ import annotations

from orchestrator.calls.hosted.web.domains import Domains
from orchestrator.calls.hosted.web.mcp_search import arguments_for
from orchestrator.calls.hosted.web.results import SearchFailed
from orchestrator.calls.hosted.web.searxng import Searxng
from orchestrator.cli.doctor.back_ends import tool_schema
from orchestrator.core.problems import Problem
from orchestrator.settings import Settings, WebSearchSettings

_QUERY = "weather"


async def web_search_facts(search: WebSearchSettings, settings: Settings) -> tuple[bool, list[str]]:
    """Whether it works, and what was seen."""
    try:
        if search.searxng:
            pages = await Searxng(search.searxng).search(_QUERY)
            fact = f"SearXNG has {len(pages)} results for {_QUERY!r}."
            if not pages:
                return False, [fact, "Switch on an engine of its category `general`."]
        else:
            fact = await _tool_fact(search.server or "", search.tool or "", settings)
    except (SearchFailed, Problem) as fault:
        return False, [str(fault)]
    return True, [fact, f"opens pages: {'yes' if search.open_pages else 'no'}"]


async def _tool_fact(server: str, tool: str, settings: Settings) -> str:
    schema = await tool_schema("web_search", server, tool, settings)
    if schema is None:
        return f"{server} needs a token, so its tool {tool} was not looked for."
    arguments = arguments_for(_QUERY, Domains(None, ""), schema)
    return f"A search for {_QUERY!r} would call {tool} of {server} with {arguments}."
