"""Hosted tools as the Messages API declares them, its blocks for their calls, and those read back.

This API has no place for the text of an error or of a search's result, and the next request must
bring both back. So an error also has `message`, and a result's `encrypted_content` is its source in
base64: it is no secret from the caller.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.api.body import Json, unsupported
from orchestrator.api.messages.body import CountBody, MessagesTool, NamedContainer
from orchestrator.api.parts import as_list, as_text, type_of
from orchestrator.core import ids
from orchestrator.core import items as it
from orchestrator.core import tools as tl
from orchestrator.core.containers import STORED_MINUTES, UNSTORED_MINUTES, written_in
from orchestrator.core.deferred import PROVIDERS
from orchestrator.core.results import NOT_SENT, tool_error
from orchestrator.core.sources import Source, read_sources, sources_text
from orchestrator.core.state import State

# How the names of a tool's type, its use and its result begin.
_KINDS: dict[str, tl.HostedKind] = {
    "web_search": "web_search",
    "code_execution": "code_interpreter",
    "tool_search": "tool_search",
}
_UPLOAD = "container_upload"
_NAMES = {kind: name for name, kind in _KINDS.items()}
_SEARCH_ERRORS = {
    "No search is left": "max_uses_exceeded",
    "The query is too long": "query_too_long",
    "The input is not valid": "invalid_tool_input",
}
RESULT_TYPES = tuple(f"{name}_tool_result" for name in _KINDS)


def kind_of(name: str | None) -> tl.HostedKind | None:
    return next((kind for start, kind in _KINDS.items() if (name or "").startswith(start)), None)


def hosted_tool(tool: MessagesTool, at: str, body: CountBody) -> tl.HostedToolSpec:
    if tool.allowed_callers is not None and "direct" not in tool.allowed_callers:
        raise unsupported(f"{at}.allowed_callers", "Only the model calls tools here.")
    match kind_of(tool.type):
        case "web_search":
            filters = tl.DomainFilters(tool.allowed_domains, tool.blocked_domains)
            return tl.WebSearchTool(
                filters=None if filters == tl.DomainFilters() else filters,
                user_location=tool.user_location,
                max_uses=tool.max_uses,
                # In this API a search opens no page. Claude Code counts on that: it asks its user
                # before it fetches one, and sends the model's query here as a user's message.
                external_web_access=False,
            )
        case "code_interpreter":
            return tl.CodeInterpreterTool(container=_container(body))
    by_pattern = "regex" in (tool.type or "")
    return tl.HostedToolSearch(name=f"tool_search_tool_{'regex' if by_pattern else 'bm25'}")


def _container(body: CountBody) -> tl.AutoContainer:
    """Only the last message's uploads must exist: the client will send the others for ever."""
    named = body.container
    if isinstance(named, NamedContainer) and named.skills:
        raise unsupported("container.skills", "Put their instructions in `system`.")
    uploads = [
        [as_text(b.get("file_id")) for b in as_list(turn.content) if type_of(b) == _UPLOAD]
        for turn in body.messages
    ]
    return tl.AutoContainer(
        id=named.id if isinstance(named, NamedContainer) else named,
        file_ids=uploads[-1] or None,
        earlier_file_ids=[file_id for earlier in uploads[:-1] for file_id in earlier] or None,
    )


def container_used(state: State) -> Json | None:
    calls = (item for item in reversed(state.output) if type(item) is it.McpCall)
    used = next((call.container_id for call in calls if call.container_id), None)
    minutes = STORED_MINUTES if state.request.store else UNSTORED_MINUTES
    expires_at = state.requested.at + minutes * 60_000
    return {"id": used, "expires_at": clock.iso(expires_at)} if used else None


def use_name(call: it.McpCall, tools: Iterable[tl.ToolSpec]) -> str:
    assert call.hosted
    names = (tool.name for tool in tools if isinstance(tool, tl.HostedToolSearch))
    return (call.hosted == "tool_search" and next(names, None)) or _NAMES[call.hosted]


def result_block(call: it.McpCall, state: State) -> Json:
    assert call.hosted
    kind = f"{_NAMES[call.hosted]}_tool_result"
    content: Json | list[Json]
    if call.hosted == "code_interpreter" and not isinstance(call.error, it.ProtocolError):
        content = _run(call)
    elif call.status != "completed":
        why = call.result_text or ""
        content = {"type": f"{kind}_error", "error_code": _error_code(call), "message": why}
    elif call.hosted == "web_search":
        content = list(map(_page, read_sources(call.output)))
    else:
        references = [{"type": "tool_reference", "tool_name": n} for n in _loaded(call, state)]
        content = {"type": "tool_search_tool_search_result", "tool_references": references}
    block = {"type": kind, "tool_use_id": call.id, "content": content}
    extras = {"notice": call.notice, "images": call.images}
    return block | {name: value for name, value in extras.items() if value}


def searches_made(output: Iterable[it.Item]) -> dict[str, int]:
    calls = (item for item in output if type(item) is it.McpCall and item.hosted == "web_search")
    names = [call.name for call in calls if call.status == "completed"]
    pages = names.count(tl.OPEN_PAGE)
    return {"web_search_requests": len(names) - pages, "web_fetch_requests": pages}


def read_use(use: Json) -> it.McpCall | None:
    """None for another vendor's."""
    item_id = as_text(use.get("id"))
    kind = kind_of(as_text(use.get("name")))
    if kind is None or ids.origin(item_id) is None:
        return None
    arguments = use.get("input")
    opens = kind == "web_search" and type(arguments) is dict and "url" in arguments
    return it.McpCall(
        id=item_id,
        server_label=kind,
        name=tl.OPEN_PAGE if opens else kind,
        arguments=as_text(arguments) or "{}",
        status="failed",
        hosted=kind,
    )


def read_result(call: it.McpCall, block: Json) -> tuple[it.McpCall, list[it.Item]]:
    """The call with its result, and the items that follow from that."""
    content: Any = block.get("content")
    call = replace(call, notice=as_text(block.get("notice")) or UNSET)
    if type_of(content).endswith("_error"):
        why = as_text(content.get("message") or content.get("error_code"))
        return replace(call, error=tool_error(why)), []
    if call.hosted == "web_search":
        sources = [_source(page) for page in as_list(content) if type(page) is dict]
        return replace(call, output=sources_text(sources), status="completed"), []
    fields = content if type(content) is dict else {}
    if call.hosted == "code_interpreter":
        call = replace(call, images=list(map(as_text, as_list(block.get("images")))) or UNSET)
        logs = as_text(fields.get("stdout")) + as_text(fields.get("stderr"))
        if fields.get("return_code"):
            return replace(call, error=tool_error(logs)), []
        return replace(call, output=logs, status="completed"), []
    references = [each for each in as_list(fields.get("tool_references")) if type(each) is dict]
    names = filter(None, (as_text(reference.get("tool_name")) for reference in references))
    found = it.ToolSearchOutput(
        id=f"{it.ToolSearchOutput.prefix}_{(call.id or '').partition('_')[2]}",
        tools=[tl.FunctionTool(name=name) for name in names],
        execution="server",
    )
    return replace(call, output="", status="completed"), [found]


def with_definitions(items: list[it.Item], tools: Sequence[tl.ToolSpec]) -> list[it.Item]:
    """A search's result only names tools. Any that the client has not declared are a server's."""
    declared = {tool.name: tool for tool in tools if isinstance(tool, tl.FunctionTool)}

    def defined(found: it.ToolSearchOutput) -> it.ToolSearchOutput:
        named = [tool for tool in found.tools if isinstance(tool, tl.FunctionTool)]
        own = [declared[tool.name] for tool in named if tool.name in declared]
        unknown = [tool for tool in named if tool.name not in declared]
        others = tl.NamespaceTool(name=PROVIDERS, tools=[*unknown])
        return replace(found, tools=[*own, others] if others.tools else [*own])

    return [defined(item) if type(item) is it.ToolSearchOutput else item for item in items]


def _error_code(call: it.McpCall) -> str:
    for start, code in _SEARCH_ERRORS.items() if call.hosted == "web_search" else ():
        if (call.result_text or "").startswith(start):
            return code
    was_refused = isinstance(call.error, it.ProtocolError) and call.error.code == NOT_SENT
    return "invalid_tool_input" if was_refused else "unavailable"


def _run(call: it.McpCall) -> Json:
    failed = call.status != "completed"
    return {
        "type": "code_execution_result",
        "stdout": call.output or "",
        "stderr": (call.result_text or "") if failed else "",
        "return_code": int(failed),
        "content": [
            {"type": "code_execution_output", "file_id": file.file_id}
            for file in written_in(call.result_text)
        ],
    }


def _page(source: Source) -> Json:
    return {
        "type": "web_search_result",
        "url": source.url,
        "title": source.title,
        "page_age": source.published or None,
        "encrypted_content": b64encode(sources_text([source]).encode()).decode(),
    }


def _source(page: Json) -> Source:
    with suppress(ValueError):
        for source in read_sources(b64decode(as_text(page.get("encrypted_content"))).decode()):
            return source
    return Source(title=as_text(page.get("title")), url=as_text(page.get("url")))


def _loaded(call: it.McpCall, state: State) -> Iterator[str]:
    for item in state.output:
        if type(item) is it.ToolSearchOutput and ids.origin(item.id) == ids.origin(call.id):
            for spec in item.tools:
                members = spec.tools if isinstance(spec, tl.NamespaceTool) else [spec]
                yield from (getattr(tool, "name", "") for tool in members)
