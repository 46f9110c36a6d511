"""A server's tools, as the model is offered them. What is left out gets a warning."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import msgspec
from mcp import Client, MCPError
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types import METHOD_NOT_FOUND, Tool
from msgspec.structs import replace

from orchestrator.calls.links import READER
from orchestrator.calls.mcp.faults import HttpStatus, NoReply
from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.replies import MAX_LIST_BYTES
from orchestrator.calls.mcp.reply_repair import ONLY_AS_TASK
from orchestrator.calls.mcp.tool_names import needs_approval, permits, strays_of_operator
from orchestrator.config import suggestion
from orchestrator.core.problems import Problem
from orchestrator.core.safe_names import safe_names_for
from orchestrator.core.tools import ListedTool
from orchestrator.settings import McpServerSettings, Settings

_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\u2028\u2029]{1,256}")
_DEEPEST_SCHEMA = 100
_MOST_WARNINGS = 16
_LONGEST_INSTRUCTIONS = 16_000


async def all_tools(client: Client, settings: Settings, server: KnownServer) -> list[ListedTool]:
    """Those that the operator permits. Raises a Problem, with the bare reason, for a bad list."""
    listing = _ToolList(settings, server, client)
    cursor = None
    followed: set[int] = set()
    for _ in range(settings.max_tools + 1):
        try:
            page = await client.list_tools(cursor=cursor)
        except (NoReply, HttpStatus, ConnectionClosedError):
            raise  # these may pass, and a part of the list would be kept for the whole
        except (MCPError, ValueError) as error:
            if listing.names:
                listing.warn("failed to give a page of its list, so some tools may be missing")
            elif isinstance(error, MCPError) and error.code == METHOD_NOT_FOUND:
                listing.warn("offers no tools")
            else:
                raise
            return listing.finished()
        known = len(listing.names)
        for tool in page.tools:
            listing.add(tool)
        cursor = page.next_cursor
        goes_round = hash(cursor) in followed and 0 < known == len(listing.names)
        if not cursor or goes_round:
            return listing.finished()
        followed.add(hash(cursor))
    raise _over(f"its list has more pages than max_tools ({settings.max_tools})")


class _ToolList:
    def __init__(self, settings: Settings, server: KnownServer, client: Client) -> None:
        self.names: dict[str, None] = {}  # also of the tools that are not offered
        self._settings = settings
        self._server = server
        self._has_resources = client.server_capabilities.resources is not None
        self._instructions = (client.instructions or "").strip()
        self._tools: dict[str, ListedTool] = {}
        self._size = 0
        self._warnings: list[str] = []
        self._excess: str | None = None  # a limit that one tool is past

    def warn(self, what: str) -> None:
        warning = self._server.redactor.text(what)
        if warning not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(warning)

    def add(self, tool: Tool) -> None:
        settings = self._settings
        name = tool.name
        too_deep = _is_too_deep(tool.input_schema)
        schema_size = 0 if too_deep else len(msgspec.json.encode(tool.input_schema))
        self._size += schema_size + len(name) + len(tool.description or "")
        if self._size > MAX_LIST_BYTES:
            raise _over(f"its list is larger than {MAX_LIST_BYTES} bytes")
        if not _NAME.fullmatch(name) or name == READER.name:
            return self.warn("lists a tool without a usable name, which is left out")
        self.names[name] = None
        if not permits(self._server.config, name):
            return
        if too_deep or schema_size > settings.max_schema_bytes:
            excess = f"larger than max_schema_bytes ({settings.max_schema_bytes})"
            if too_deep:
                excess = f"nested more than {_DEEPEST_SCHEMA} deep"
            self._excess = f"the schema of {name!r} is {excess}"
            return self.warn(f"has a tool that is left out: {self._excess}")
        if tool.meta and ONLY_AS_TASK in tool.meta:
            self._server.task_tools.add(name)
        else:
            self._server.task_tools.discard(name)
        entry = self._entry(tool)
        if self._tools.setdefault(name, entry) != entry:
            self.warn(f"lists different tools as {name!r}. The first is offered")
        if len(self._tools) > settings.max_tools:
            raise _over(f"it has more tools than max_tools ({settings.max_tools})")

    def finished(self) -> list[ListedTool]:
        server = self._server
        if self._excess and not self._tools:
            raise _over(self._excess)
        if self._has_resources:
            self.names[READER.name] = None
        server.instructions = self._instructions_to_use()
        _check_approval_names(server.config, self.names)
        strays = strays_of_operator(server.target.configured or "", server.config, self.names)
        server.note_warnings(strays.warnings)
        server.note_oddities(self._warnings)
        offered = [tool for tool in self._tools.values() if tool.name not in strays.held_back]
        tools = _with_safe_names(offered, self.names)
        may_read = permits(server.config, READER.name) and READER.name not in strays.held_back
        if self._has_resources and may_read:
            asks = needs_approval(server.config, READER.name)
            tools.append(replace(READER, needs_approval=asks))
        return tools

    def _instructions_to_use(self) -> str | None:
        """Only the operator can give a server a voice in the system prompt."""
        server = self._server
        if not (server.target.configured and server.config.use_instructions):
            return None
        text = server.redactor.text(self._instructions)
        if len(text) > _LONGEST_INSTRUCTIONS:
            self.warn(f"has instructions that are cut to {_LONGEST_INSTRUCTIONS} characters")
        return text[:_LONGEST_INSTRUCTIONS] or None

    def _entry(self, tool: Tool) -> ListedTool:
        config = self._server.config
        redactor = self._server.redactor
        return ListedTool(
            name=tool.name,
            input_schema=redactor.json(tool.input_schema),
            description=tool.description and redactor.text(tool.description),
            read_only=bool(tool.annotations and tool.annotations.read_only_hint),
            needs_approval=needs_approval(config, tool.name),
            repeatable=tool.name in config.repeatable,
        )


def _with_safe_names(tools: list[ListedTool], names: Collection[str]) -> list[ListedTool]:
    safe = safe_names_for([tool.name for tool in tools], names)
    return [replace(t, offered_as=safe[t.name]) if t.name in safe else t for t in tools]


def _is_too_deep(schema: dict[str, Any]) -> bool:
    level: list[Any] = [schema]
    for _ in range(_DEEPEST_SCHEMA):
        level = [
            inner
            for part in level
            for inner in (part.values() if isinstance(part, dict) else part)
            if isinstance(inner, dict | list)
        ]
        if not level:
            return False
    return True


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
