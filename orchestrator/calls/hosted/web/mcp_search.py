"""A search by a tool of one of the operator's MCP servers."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from msgspec.structs import replace

from orchestrator.calls.hosted.mcp_back_end import McpBackEnd, text_argument
from orchestrator.calls.hosted.web.domains import Domains
from orchestrator.calls.hosted.web.results import SearchFailed, pages_in_text
from orchestrator.calls.provider import CallContext, Returned
from orchestrator.core.events import Suspension
from orchestrator.core.items import ExecutionError, ProtocolError
from orchestrator.core.sources import Source
from orchestrator.core.tools import Schema
from orchestrator.memory.large_work import aside_if_large
from orchestrator.settings import McpServerSettings

_QUERY_NAMES = ("query", "q", "search_query", "searchquery", "search_term", "keywords", "question")
_DOMAIN_NAMES = ("include_domains", "includeDomains", "allowed_domains")
_ADDRESS = re.compile(r"\bhttps?://\S+|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?")
_HOST_IN_URL = re.compile(r"://(?:[^/\s@]*@)?([\w.-]+)")


async def search_by_mcp(
    back_end: McpBackEnd, query: str, domains: Domains, context: CallContext
) -> list[Source] | Returned | Suspension:
    """The pages, or what else became of the call. Raises `SearchFailed`."""
    # The tool's own answer has not been filtered, so it must not stand as the result.
    context = replace(context, keep_meanwhile=None)
    returned = await back_end.call(partial(arguments_for, query, domains), context)
    if isinstance(returned, Suspension):
        return returned
    error = returned.result.error
    try:
        if error is None:
            return await aside_if_large(pages_in_text, returned.result.output or "")
        if returned.outcome == "error" and isinstance(error, ExecutionError | ProtocolError):
            said = error.text if isinstance(error, ExecutionError) else error.message
            raise SearchFailed(f"The search tool says: {said[:500]}")
    except SearchFailed as failure:
        raise SearchFailed(_without_addresses(str(failure), back_end.config)) from None
    return returned


def arguments_for(query: str, domains: Domains, schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties") or {}
    arguments: dict[str, Any] = {}
    takes_domains = next((name for name in _DOMAIN_NAMES if name in properties), None)
    if takes_domains and domains.allowed_hosts:
        arguments[takes_domains] = domains.allowed_hosts
    else:
        query = domains.narrowed(query)
    shape = properties.get("response_format")
    if isinstance(shape, dict) and "json" in shape.get("enum", ()):  # prose may hide an outage
        arguments["response_format"] = "json"
    if "queries" in properties and "query" not in properties:
        return arguments | {"queries": [query]}
    return arguments | {text_argument(schema, _QUERY_NAMES): query}


def _without_addresses(message: str, server: McpServerSettings) -> str:
    """A server's errors tend to say where it searches, which is not a caller's to know."""
    values = [server.url or "", *server.args, *(v.get_secret_value() for v in server.env.values())]
    message = _ADDRESS.sub("[address]", message)
    for host in _HOST_IN_URL.findall(" ".join(values)):
        message = re.sub(rf"(?<![\w.-]){re.escape(host)}(:\d+)?(?![\w-])", "[address]", message)
    return message
