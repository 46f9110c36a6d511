"""What a server lists and returns, as the model is shown it."""

from __future__ import annotations

import re
from collections.abc import Collection

import msgspec
from mcp import Client
from mcp_types import (
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    TextContent,
    TextResourceContents,
    Tool,
)

from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.redaction import Redactor
from orchestrator.calls.mcp.replies import FULL_SIZE, MAX_LIST_BYTES
from orchestrator.calls.mcp.tool_names import permits, strays_of_operator
from orchestrator.calls.provider import Returned, cut
from orchestrator.config import suggestion
from orchestrator.core.events import CallResult
from orchestrator.core.items import ExecutionError
from orchestrator.core.problems import Problem
from orchestrator.core.tools import ListedTool
from orchestrator.settings import McpServerSettings, Settings

_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\u2028\u2029]{1,256}")
_IMAGE_TYPE = re.compile(r"image/[\w.+-]{1,64}", re.ASCII)


async def all_tools(client: Client, settings: Settings, server: KnownServer) -> list[ListedTool]:
    """Those that the operator permits. Raises a Problem, with the bare reason, for a bad list."""
    config = server.config
    names: dict[str, None] = {}
    tools: dict[str, ListedTool] = {}
    cursor = None
    size = 0
    for _ in range(settings.max_tools + 1):
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            schema_size = len(msgspec.json.encode(tool.input_schema))
            size += schema_size + len(tool.name) + len(tool.description or "")
            if size > MAX_LIST_BYTES:
                raise _over(f"its list is larger than {MAX_LIST_BYTES} bytes")
            entry = _listed(tool, config, server.redactor)
            if not entry:
                continue
            names[entry.name] = None
            if not permits(config, entry.name):
                continue
            tools.setdefault(entry.name, entry)
            if schema_size > settings.max_schema_bytes:
                raise _over(
                    f"the schema of {entry.name!r} is larger than max_schema_bytes "
                    f"({settings.max_schema_bytes})"
                )
            if len(tools) > settings.max_tools:
                raise _over(f"it has more tools than max_tools ({settings.max_tools})")
        cursor = page.next_cursor
        if not cursor:
            _check_approval_names(config, names)
            strays = strays_of_operator(server.target.configured or "", config, names)
            server.note_warnings(strays.warnings)
            return [tool for tool in tools.values() if tool.name not in strays.held_back]
    raise _over(f"its list has more pages than max_tools ({settings.max_tools})")


def _check_approval_names(config: McpServerSettings, names: Collection[str]) -> None:
    """A misspelt or renamed tool would otherwise run unasked."""
    for name in () if isinstance(config.require_approval, bool) else config.require_approval:
        if name not in names:
            reason = f"it has no tool {name!r}, which is set to need approval."
            reason += suggestion(name, names)
            reason += " Correct the name in require_approval, or in the SDK's needs_approval"
            raise Problem(reason, status=424, code="unknown_approval_tool")


def _over(reason: str) -> Problem:
    return Problem(reason, status=424, code="tool_list_too_large")


def _listed(tool: Tool, config: McpServerSettings, redactor: Redactor) -> ListedTool | None:
    """None for a tool whose name cannot be shown."""
    if not _NAME.fullmatch(tool.name):
        return None
    asks = config.require_approval
    return ListedTool(
        name=tool.name,
        input_schema=redactor.json(tool.input_schema),
        description=tool.description and redactor.text(tool.description),
        read_only=bool(tool.annotations and tool.annotations.read_only_hint),
        needs_approval=asks if isinstance(asks, bool) else tool.name in asks,
        repeatable=tool.name in config.repeatable,
    )


def returned(result: CallToolResult, limit: int, redactor: Redactor) -> Returned:
    """Text has the first claim on `limit` bytes; whole images take what is left."""
    texts = []
    images = []
    for block in result.content:
        if isinstance(block, ImageContent) and _IMAGE_TYPE.fullmatch(block.mime_type):
            images.append(f"data:{block.mime_type};base64,{block.data}")
        else:
            texts.append(_as_text(block))
    texts = list(map(redactor.text, texts))

    text = "\n".join(texts)
    encoded = text.encode()
    size = len(encoded) + sum(map(len, images))
    unread = (result.meta or {}).get(FULL_SIZE)
    cut_from = None
    if size > limit or isinstance(unread, int):
        cut_from = min(max(size, unread if isinstance(unread, int) else 0), 2**53)
        images = _that_fit(images, limit - len(encoded))
        text = cut(encoded, cut_from, limit)
        texts = [text]

    if result.is_error:
        blocks = [{"type": "text", "text": text} for text in texts or ["The tool failed."]]
        return Returned("error", CallResult(error=ExecutionError(blocks), images=images), cut_from)
    return Returned("ok", CallResult(output=text, images=images), cut_from)


def _that_fit(images: list[str], room: int) -> list[str]:
    kept = []
    for image in images:
        if len(image) <= room:
            kept.append(image)
            room -= len(image)
    return kept


def _as_text(block: ContentBlock) -> str:
    match block:
        case TextContent():
            return block.text
        case ResourceLink():
            about = f": {block.description}" if block.description else ""
            return f"[{block.name}]({block.uri}){about}"
        case EmbeddedResource(resource=TextResourceContents() as resource):
            return resource.text
        case EmbeddedResource():
            return f"[Binary resource {block.resource.uri}, not shown.]"
        case _:
            return f"[Content of type {block.mime_type}, not shown.]"
