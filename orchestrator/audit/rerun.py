"""Forking a stored response at a generation, through the ordinary runtime.

The fork is a new response of the same tenant. Its `called_by` names the original, as does the
`recorded_in` of each result that came from the record and not from a tool.
"""

from __future__ import annotations

from difflib import unified_diff
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from orchestrator.audit.generations import Recorded
from orchestrator.audit.replay import outline
from orchestrator.audit.scope import TenantLogs
from orchestrator.core.gate import calls_left
from orchestrator.core.problems import Problem
from orchestrator.core.request import Positive, Request, ToolChoice
from orchestrator.core.state import State
from orchestrator.core.tools import PYTHON, ListedTool, McpTool
from orchestrator.log.reader import Logs
from orchestrator.runtime.admission import Order
from orchestrator.runtime.caller import Caller
from orchestrator.runtime.credentials import REDACTED
from orchestrator.runtime.feed import outcome
from orchestrator.runtime.service import Runtime
from orchestrator.tools.server import CallContext, Returned, ToolServer, not_run


class Fork(Struct, frozen=True, forbid_unknown_fields=True):
    generation: Positive = 1  # the first to be generated again
    model: str | None = None
    instructions: str | None = None
    live_tools: bool = False  # send the calls that the record has no result for


class Rerun(Struct, frozen=True):
    original: str
    fork: str
    generation: int
    before: list[str]  # what each did from that generation on
    after: list[str]
    diff: list[str]  # unified; empty if they did the same


class RecordedServer:
    """Answers a call as the same call was answered in the record."""

    def __init__(self, state: State, label: str, first_item: int, live: ToolServer | None) -> None:
        self._state, self._label, self._live = state, label, live
        calls = [c for c in state.calls.values() if c.ruling.server == label and c.returned]
        # Results from after the fork come first, since those are the ones that it would have got.
        self._calls = sorted(calls, key=lambda call: (call.index or 0) < first_item)

    async def list_tools(self) -> list[ListedTool]:
        recorded = self._state.listed.get(self._label, [])
        if not self._live:
            return recorded
        # The operator may have come to require approval since.
        asking = {tool.name for tool in await self._live.list_tools() if tool.needs_approval}
        return [replace(t, needs_approval=True) if t.name in asking else t for t in recorded]

    async def call(self, name: str, arguments: dict[str, Any], context: CallContext) -> Returned:
        same = [
            call
            for call in self._calls
            if call.text.name == name and json.decode(call.text.arguments) == arguments
        ]
        if same and (returned := same[0].returned):
            if len(same) > 1:  # a call that was made several times gets its results in order
                self._calls.remove(same[0])
            ran_in = returned.recorded_in or self._state.id
            return Returned(returned.outcome, returned.content, returned.size, ran_in)
        if self._live:
            return await self._live.call(name, arguments, context)
        return not_run("this is a re-run, and the record has no result for these arguments")

    def release(self) -> None:
        if self._live:
            self._live.release()


async def rerun(runtime: Runtime, response_id: str, fork: Fork, caller: Caller) -> Rerun:
    """`caller` is of the response's tenant, and may read it."""
    tenant_logs = TenantLogs(runtime.reader, caller.tenant)
    visible = await tenant_logs.sees(response_id)
    # A fork that its tenant can read must not copy what is hidden from that tenant.
    logs: Logs = tenant_logs if visible else runtime.reader
    recorded = await Recorded.read(logs, response_id)
    original, start = recorded.state, recorded.before(fork.generation)
    request = _request(recorded, start, fork, visible)
    servers = {
        spec.server_label: RecordedServer(
            original,
            spec.server_label,
            len(start.output),
            _live_server(runtime, spec, caller) if fork.live_tools else None,
        )
        for spec in request.tools
        if isinstance(spec, McpTool)
    }
    purpose = original.requested.purpose
    order = Order(request, caller, purpose=purpose, called_by=response_id, servers=servers)
    feed = await runtime.start(order)
    try:
        forked = await outcome(feed)
    finally:
        feed.leave()
    before, after = outline(original, len(start.output)), outline(forked)
    diff = unified_diff(before, after, response_id, forked.id, lineterm="")
    return Rerun(response_id, forked.id, fork.generation, before, after, list(diff))


def _live_server(runtime: Runtime, spec: McpTool, caller: Caller) -> ToolServer | None:
    if spec.server_label == PYTHON and not (
        spec.server_url or PYTHON in runtime.settings.mcp_servers
    ):
        return None  # functions of the program that made the record
    if spec.headers or spec.authorization or REDACTED in (spec.server_url or ""):
        why = f"The MCP server {spec.server_label!r} had credentials, which the log does not keep."
        raise Problem(f"{why} Re-run without live tools.", param="live_tools")
    keyless = caller.key_id is None
    return runtime.pool.server(spec, caller.tenant, keyless=keyless, param="live_tools")


def _request(recorded: Recorded, start: State, fork: Fork, visible: bool) -> Request:
    """The original request, with what had happened by then as input and its limits used up."""
    request = start.request
    parent = start.requested.parent if visible else None
    choice, calls, tokens = request.tool_choice, calls_left(start), request.max_output_tokens
    judged = [g.judged for g in start.generations if g.judged and not g.started.summarising]
    if calls <= 0:
        choice = "none"
    elif choice != "none" and any(each.verdict == "passed" for each in judged):
        # A forced choice held for the first generation only.
        restricts = isinstance(choice, ToolChoice) and choice.type == "allowed_tools"
        choice = (
            replace(choice, mode="auto") if restricts and not isinstance(choice, str) else "auto"
        )
    return replace(
        request,
        model=fork.model or start.requested.model,
        instructions=request.instructions if fork.instructions is None else fork.instructions,
        input=start.history() if parent else recorded.past + start.history(),
        previous_response_id=parent,
        conversation=None,  # a fork must not add to it
        store=visible,
        stream=False,
        background=False,
        tool_choice=choice,
        max_tool_calls=int(calls) if request.max_tool_calls and calls > 0 else None,
        max_output_tokens=tokens and tokens - start.usage.output_tokens,
    )
