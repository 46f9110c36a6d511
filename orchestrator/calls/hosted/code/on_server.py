"""The code interpreter on a tool of the operator's MCP server, which keeps the state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import anyio

from orchestrator import clock
from orchestrator.calls.hosted.code.options import NAME, SCHEMA
from orchestrator.calls.hosted.mcp_back_end import McpBackEnd, text_argument
from orchestrator.calls.hosted.provider import HostedProvider, SessionSoFar
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.provider import CallContext, Returned
from orchestrator.core.access import Caller
from orchestrator.core.events import Suspension
from orchestrator.core.items import Item, McpCall
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.core.tools import AutoContainer, CodeInterpreterTool, ListedTool

USUAL_NAMES = ("code", "python_code", "source", "script", "input")


class ServerCodeHost:
    def __init__(self, pool: McpPool, server: str, tool: str) -> None:
        self._pool = pool
        self._server = server
        self._tool = tool

    def provider(
        self, tool: CodeInterpreterTool, caller: Caller, session: SessionSoFar, param: str
    ) -> ServerCodeProvider:
        options = tool.container
        options = AutoContainer(id=options) if isinstance(options, str) else options
        for name in ("file_ids", "memory_limit", "network_policy"):
            if getattr(options, name):
                raise _refusal(name, f"{param}.container.{name}")
        back_end = McpBackEnd(self._pool, NAME, self._server, self._tool, caller)
        return ServerCodeProvider(back_end, session, options.id, f"{param}.container")


class ServerCodeProvider(HostedProvider):
    display = NAME

    def __init__(
        self, back_end: McpBackEnd, session: SessionSoFar, named: str | None, param: str
    ) -> None:
        super().__init__(session)
        self._back_end = back_end
        self._named = named
        self._param = param
        self._turn = anyio.Lock()

    def join_session(self, state: State, past: Sequence[Item]) -> None:
        super().join_session(state, past)
        self._back_end.join_session(state, past)

    def release(self) -> None:
        self._back_end.release()

    async def list_tools(self) -> list[ListedTool]:
        """The container's id is only a label here: no state is found by it."""
        calls = [i for i in self.session.items() if type(i) is McpCall and i.hosted == NAME]
        if self._named and self.session.state and not calls:
            raise _refusal("a container's id", self._param)
        known = self._named or (calls and calls[-1].container_id)
        container_id = known or clock.new_id("cntr", clock.now())
        description = "Run Python, and get what it prints."
        offered = ListedTool(NAME, SCHEMA, description, container_id=container_id)
        return [self._back_end.with_rules(offered)]

    async def call(
        self, name: str, arguments: dict[str, Any], context: CallContext
    ) -> Returned | Suspension:
        async with self._turn:
            return await self._back_end.call(
                lambda schema: {text_argument(schema, USUAL_NAMES): arguments["code"]}, context
            )


def _refusal(what: str, param: str) -> Problem:
    why = f"Code runs on an MCP server here, which cannot be given {what}. Leave it out."
    return Problem(why, code="unsupported_parameter", param=param)
