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

from msgspec import json
from msgspec.structs import replace

from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.mcp.provider import McpProvider
from orchestrator.calls.mcp.tool_names import needs_approval
from orchestrator.calls.provider import CallContext, Returned, SignInNeeded
from orchestrator.core import sign_in
from orchestrator.core.access import Caller
from orchestrator.core.events import CallResult, Suspension
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem
from orchestrator.core.results import tool_error
from orchestrator.core.state import State
from orchestrator.core.tools import HostedKind, ListedTool, McpTool, Schema
from orchestrator.settings import McpServerSettings

_SIGNING_IN = "listing:"  # begins what is kept of a call that waits to read its tool's schema


class McpBackEnd:
    """One response's hold on it, with no I/O yet. Pass `join_session` and `release` on to it."""

    def __init__(
        self, pool: McpPool, kind: HostedKind, server: str, tool: str, caller: Caller
    ) -> None:
        self._server = server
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
        resumed = context.resumed
        if resumed and resumed.kept.startswith(_SIGNING_IN):
            if not all(answer.approved for answer in resumed.answers):
                return _not_run(f"The user did not sign in to {self._server}.")
            before = json.decode(resumed.kept.removeprefix(_SIGNING_IN), type=Suspension | None)
            context = replace(context, resumed=before)
        try:
            arguments = arguments_for(await self.schema())
        except SignInNeeded as needed:
            return self._sign_in(needed.url, context)
        except Problem as problem:
            return _not_run(problem.message)
        assert self._provider
        return await self._provider.call(self._tool, arguments, context)

    def _sign_in(self, url: str, context: CallContext) -> Returned | Suspension:
        requested = context.parent.state.requested if context.parent else None
        if not (requested and requested.rules.can_ask and requested.visible):
            return _not_run(f"The user has to sign in to {self._server} first, at this link: {url}")
        kept = _SIGNING_IN + json.encode(context.resumed).decode()
        return Suspension(kept, [sign_in.question(self._server, url)])

    def join_session(self, state: State, past: Sequence[Item]) -> None:
        if self._provider:
            self._provider.join_session(state, past)

    def release(self) -> None:
        if self._provider:
            self._provider.release()


def _not_run(why: str) -> Returned:
    return Returned("not_run", CallResult(error=tool_error(why)))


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
