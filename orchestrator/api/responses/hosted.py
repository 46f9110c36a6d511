"""Calls of hosted tools as the Responses API's own items, and those items read back.

Inside, every call that the server runs is one type of item. Beyond the API's fields, these have
`error` if they failed, and each result has its `source`, so a resent history gives the same prompt.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any, Literal, cast

from msgspec import UNSET, Struct, UnsetType, ValidationError, convert, json

from orchestrator.api.body import Json
from orchestrator.api.parts import as_list, as_text
from orchestrator.calls.call import arguments_of
from orchestrator.core import ids
from orchestrator.core.items import CallError, Item, McpCall, ToolSearchCall
from orchestrator.core.sources import Source, read_sources, sources_text
from orchestrator.core.tools import OPEN_PAGE, TOOL_SEARCH, HostedKind

Status = Literal["in_progress", "completed", "incomplete", "failed"]

_SOURCES = "web_search_call.action.sources"
_WEB_RESULTS = "web_search_call.results"
_FILE_RESULTS = "file_search_call.results"
_OUTPUTS = "code_interpreter_call.outputs"
EVERYTHING = (_SOURCES, _WEB_RESULTS, _FILE_RESULTS, _OUTPUTS)
INNER_FIELDS = ("hosted", "container_id")  # of `McpCall`, which an `mcp_call` never shows
CALL_TYPES: dict[str, HostedKind] = {
    "web_search_call": "web_search",
    "file_search_call": "file_search",
    "code_interpreter_call": "code_interpreter",
}


class _Call(Struct, tag_field="type", frozen=True, kw_only=True):
    id: str | None
    status: Status
    error: CallError | str | UnsetType = UNSET
    approval_request_id: str | UnsetType = UNSET
    notice: str | UnsetType = UNSET


class WebSearchCall(_Call, tag="web_search_call", frozen=True, kw_only=True):
    action: Json
    results: list[Json] | UnsetType = UNSET


class FileSearchCall(_Call, tag="file_search_call", frozen=True, kw_only=True):
    queries: list[str]
    results: list[Json] | None = None


class CodeInterpreterCall(_Call, tag="code_interpreter_call", frozen=True, kw_only=True):
    container_id: str
    code: str
    outputs: list[Json] | None = None


class ServerToolSearchCall(_Call, tag="tool_search_call", frozen=True, kw_only=True):
    arguments: Json
    call_id: None = None
    execution: Literal["server"] = "server"


HostedCall = WebSearchCall | FileSearchCall | CodeInterpreterCall
ShownItem = Item | HostedCall


def as_shown(item: Item, include: Container[str]) -> ShownItem:
    if type(item) is not McpCall or not item.hosted:
        return item
    arguments = arguments_of(item.arguments)
    common: dict[str, Any] = {
        "id": item.id,
        "status": "in_progress" if item.status in (None, "calling") else item.status,
        "error": item.error or UNSET,
        "approval_request_id": item.approval_request_id or UNSET,
        "notice": item.notice,
    }
    if item.hosted == TOOL_SEARCH:
        common["status"] = "incomplete" if item.error else common["status"]  # it has no `failed`
        return cast(ToolSearchCall, ServerToolSearchCall(**common, arguments=arguments))
    has_result = item.output is not None
    if item.hosted == "code_interpreter":
        shows = _OUTPUTS in include and item.status in ("completed", "failed")
        return CodeInterpreterCall(
            **common,
            container_id=item.container_id or "",
            code=as_text(arguments.get("code")),
            outputs=_outputs(item) if shows else None,
        )
    query = as_text(arguments.get("query"))
    if item.hosted == "file_search":
        shows = has_result and _FILE_RESULTS in include
        results = list(map(_file_result, read_sources(item.output))) if shows else None
        return FileSearchCall(**common, queries=[query] if query else [], results=results)
    action: Json = {"type": "search", "query": query, "queries": [query] if query else []}
    if item.name == OPEN_PAGE:
        action = _page_action(arguments)
    elif has_result and _SOURCES in include:
        action["sources"] = [{"type": "url", "url": each.url} for each in read_sources(item.output)]
    shows = has_result and _WEB_RESULTS in include
    pages = list(map(_web_result, read_sources(item.output))) if shows else UNSET
    return WebSearchCall(**common, action=action, results=pages)


def opening_events(call: HostedCall) -> Iterator[tuple[str, Json]]:
    """The names and fields of the stream's events that follow the item's announcement."""
    kind = call.__struct_config__.tag
    yield f"{kind}.in_progress", {}
    if isinstance(call, CodeInterpreterCall):
        yield "code_interpreter_call_code.delta", {"delta": call.code}
        yield "code_interpreter_call_code.done", {"code": call.code}
        yield "code_interpreter_call.interpreting", {}
    else:
        yield f"{kind}.searching", {}


def is_our_search(item: Json) -> bool:
    """A `tool_search_call` may also be a client's own, or another vendor's."""
    return item.get("execution") == "server" and ids.origin(as_text(item.get("id"))) is not None


def read_call(item: Json) -> list[Item]:
    """Nothing for another vendor's. One of ours that lacks its result is looked up by its id."""
    item_id = item.get("id")
    if type(item_id) is not str or ids.origin(item_id) is None:
        return []
    kind = CALL_TYPES.get(item["type"], TOOL_SEARCH)
    name, arguments = _asked(kind, item)
    outputs = [each for each in as_list(item.get("outputs")) if type(each) is dict]
    error = _error(item.get("error"))
    output = None
    if error is None and item.get("outputs") is not None:
        output = "\n".join(as_text(each["logs"]) for each in outputs if "logs" in each)
    elif error is None and item.get("results") is not None:
        output = sources_text(filter(None, map(_source, as_list(item["results"]))))
    status = item.get("status")
    if kind == TOOL_SEARCH and status != "in_progress":  # the item after it says what was found
        output = None if error else ""
        status = "failed" if error else status
    call = McpCall(
        id=item_id,
        server_label=kind,
        name=name,
        arguments=json.format(json.encode(arguments), indent=0).decode(),
        output=output,
        error=error,
        approval_request_id=as_text(item.get("approval_request_id")) or None,
        status=status if status in ("completed", "incomplete") else "failed",
        images=[as_text(each["url"]) for each in outputs if "url" in each] or UNSET,
        notice=as_text(item.get("notice")) or UNSET,
        hosted=kind,
        container_id=as_text(item.get("container_id")) or UNSET,
    )
    return [call]


def _outputs(call: McpCall) -> list[Json]:
    logs = [{"type": "logs", "logs": call.result_text}] if call.result_text else []
    return [*logs, *({"type": "image", "url": url} for url in call.images or ())]


def _page_action(arguments: Json) -> Json:
    url = as_text(arguments.get("url"))
    pattern = as_text(arguments.get("find"))
    if pattern:
        return {"type": "find_in_page", "url": url, "pattern": pattern}
    return {"type": "open_page", "url": url}


def _web_result(source: Source) -> Json:
    result = {"type": "text_result", "source": source.label, "url": source.url}
    result |= {"title": source.title, "snippet": source.text}
    return result | {"published": source.published} if source.published else result


def _file_result(source: Source) -> Json:
    return {
        "source": source.label,
        "file_id": source.file_id,
        "filename": source.title,
        "score": source.score,
        "attributes": source.attributes,
        "text": source.text,
    }


def _asked(kind: HostedKind, item: Json) -> tuple[str, Json]:
    """The name and the arguments of the function that the model called."""
    if kind == TOOL_SEARCH:
        return kind, item["arguments"] if type(item.get("arguments")) is dict else {}
    if kind == "code_interpreter":
        return kind, {"code": as_text(item.get("code"))}
    action = item["action"] if type(item.get("action")) is dict else item
    if action.get("type") in ("open_page", "find_in_page"):
        find = {"find": as_text(action["pattern"])} if action.get("pattern") else {}
        return OPEN_PAGE, {"url": as_text(action.get("url")), **find}
    query = action.get("query") or " ".join(map(as_text, as_list(action.get("queries"))))
    return kind, {"query": as_text(query)}


def _source(result: Any) -> Source | None:
    if type(result) is not dict:
        return None
    names = {"filename": "title", "snippet": "text"}
    fields = {names.get(name, name): value for name, value in result.items() if value is not None}
    try:
        return convert(fields, Source)
    except ValidationError:
        return None


def _error(given: Any) -> CallError | str | None:
    try:
        return convert(given, CallError | None)  # type: ignore[no-any-return]
    except ValidationError:
        return as_text(given)
