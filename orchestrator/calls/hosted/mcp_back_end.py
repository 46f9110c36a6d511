"""A tool of a configured MCP server, doing the work of a hosted tool.

It is called through the one MCP provider, under the hosted tool's label. So the server's state
follows the session, and its `tenants`, `require_approval`, `repeatable` and OAuth hold as usual.
The server is first asked at the first call: its outage fails that call, and not every request that
merely declares the tool.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.mcp.provider import McpProvider
from orchestrator.calls.mcp.tool_names import needs_approval
from orchestrator.calls.provider import CallContext, Returned
from orchestrator.core.access import Caller
from orchestrator.core.events import CallResult, Suspension
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem
from orchestrator.core.results import tool_error
from orchestrator.core.state import State
from orchestrator.core.tools import HostedKind, ListedTool, McpTool, Schema
from orchestrator.settings import McpServerSettings


class McpBackEnd:
    """One response's hold on it, with no I/O yet. Pass `join_session` and `release` on to it."""

    def __init__(
        self, pool: McpPool, kind: HostedKind, server: str, tool: str, caller: Caller
    ) -> None:
        self._tool = tool
        self._named = f"The MCP server {server!r} of [{kind}]"
        self._provider: McpProvider | None = None
        spec = McpTool(server_label=kind, require_approval="never")
        keyless = caller.key_id is None
        with suppress(Problem):  # the server is for other tenants, which a call will say
            self._provider = pool.server(
                spec, caller.tenant, keyless=keyless, param="tools", key=server, caller=caller
            )

    @property
    def config(self) -> McpServerSettings:
        return self._provider.config if self._provider else McpServerSettings()

    def with_rules(self, offered: ListedTool) -> ListedTool:
        """The hosted tool's function, with what the operator has said about the server's tool."""
        config = self.config
        return replace(
            offered,
            needs_approval=needs_approval(config, self._tool),
            repeatable=self._tool in config.repeatable,
        )

    async def schema(self) -> Schema:
        """Of the tool's arguments. Raises a Problem that says why it cannot be called."""
        if self._provider is None:
            raise Problem(f"{self._named} is not configured, or not for this tenant.")
        tools = {tool.name: tool for tool in await self._provider.list_tools()}
        if self._tool not in tools:
            offers = ", ".join(tools)[:300] or "none"
            raise Problem(f"{self._named} offers no tool {self._tool!r}. It has: {offers}.")
        return tools[self._tool].input_schema

    async def call(
        self, arguments_for: Callable[[Schema], dict[str, Any]], context: CallContext
    ) -> Returned | Suspension:
        """`arguments_for` is given the tool's schema, and may raise a Problem."""
        try:
            arguments = arguments_for(await self.schema())
        except Problem as problem:
            return Returned("not_run", CallResult(error=tool_error(problem.message)))
        assert self._provider
        return await self._provider.call(self._tool, arguments, context)

    def join_session(self, state: State, past: Sequence[Item]) -> None:
        if self._provider:
            self._provider.join_session(state, past)

    def release(self) -> None:
        if self._provider:
            self._provider.release()


def text_argument(schema: Schema, usual_names: Sequence[str]) -> str:
    """Which argument takes the query or the code: a usual name, or else the only candidate."""
    properties = schema.get("properties") or {}
    required = schema.get("required") or []
    texts = [name for name, each in properties.items() if _may_be_text(each)]
    needed = [name for name in texts if name in required]
    for names in (needed, texts):
        usual = [name for wanted in usual_names for name in names if name.lower() == wanted]
        if usual or len(names) == 1:
            return str((usual or names)[0])
    raise Problem(
        f"It is not clear which argument of the MCP tool takes the {usual_names[0]}. "
        f"It has: {', '.join(properties)[:300] or 'none'}."
    )


def _may_be_text(schema: Any) -> bool:
    kind = schema.get("type", "string") if isinstance(schema, dict) else "string"
    return "string" in kind
