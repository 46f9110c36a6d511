"""One response's use of one MCP server.

It holds two slots. The *common* one is the target's: its connection fetches the tool list and, if
the server keeps no state, takes everybody's calls. Its *own* one holds the state, and is the
session's, the user's or the common one itself, as `scope` says.

A server that keeps state gets calls only on the own slot's connection. That is opened at the first
call, unless the common one has served no call and can be handed over.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from msgspec.structs import replace

from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.lineage import Descent, Lineage, call_approved_by
from orchestrator.calls.mcp.outcomes import (
    approved_for_lost_state,
    lost_state_notice,
    not_run,
    way_in,
)
from orchestrator.calls.mcp.paused_calls import PausedCalls
from orchestrator.calls.mcp.rounds import NextRequest, Rounds, Unfinished
from orchestrator.calls.mcp.slots import Mark, Slot, Slots
from orchestrator.calls.mcp.tool_names import strays_of_request, with_shared_name
from orchestrator.calls.provider import CallContext, Rejected, Returned
from orchestrator.core.events import DEFAULT_DISPLAY, Suspension
from orchestrator.core.items import Item, McpApprovalRequest, McpCall
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.core.tools import ListedTool, McpTool
from orchestrator.settings import McpServerSettings

if TYPE_CHECKING:
    from orchestrator.calls.mcp.connection import McpConnection

_UNTOLD = -1  # the life of a mark whose call has yet to tell the model of a loss
_T = TypeVar("_T")


class McpProvider:
    display = DEFAULT_DISPLAY

    def __init__(
        self,
        spec: McpTool,
        server: KnownServer,
        tenant: str,
        slots: Slots,
        connect: Callable[[Slot], Awaitable[McpConnection]],
        paused: PausedCalls,
        *,
        approval_seconds: float,
        is_operator: bool,
    ) -> None:
        self.warnings: list[str] = []  # for the caller, once the tools are listed
        self._is_operator = is_operator
        self._spec = spec
        self._label = spec.server_label
        self._as_owner = object()  # of its calls, where no user is named
        self._server = server
        self._tenant = tenant
        self._slots = slots
        self._connect = connect
        self._paused = paused
        self._approval_seconds = approval_seconds
        self._lineage: Lineage | None = None
        self._descent = Descent()
        self._own: Slot | None = None
        self._common: Slot | None = None

    @property
    def config(self) -> McpServerSettings:
        return self._server.config

    def join_session(self, state: State, past: Sequence[Item]) -> None:
        """Take up the state that the response's history has left. Without this, it has its own."""
        lineage = Lineage(state, past, self._label, self._server, self._slots)
        own = self._slot_of(lineage.user)
        self._lineage = lineage
        self._descent = lineage.descent(own)
        if self._descent.mark:
            own = self._descent.mark.slot
        for approval_id in lineage.answered:
            own.approvals.pop(approval_id, None)
        self._take(own)

    async def list_tools(self) -> list[ListedTool]:
        try:
            tools = await self._tools()
        except Problem as problem:
            raise self._listing_failed(problem) from None
        strays = strays_of_request(self._spec, {tool.name: tool for tool in tools})
        # The operator's own slips would tell a tenant of tools that are hidden from it.
        self.warnings = (self._server.warnings if self._is_operator else []) + strays.warnings
        self.warnings += [f"MCP server {self._label!r} {odd}." for odd in self._server.oddities]
        tools = [with_shared_name(tool, self._label) for tool in tools]
        tools = [
            replace(tool, needs_approval=True) if self._spec.needs_approval(tool) else tool
            for tool in tools
            if self._spec.allows(tool) and tool.name not in strays.held_back
        ]
        if tools and self._server.instructions:
            tools[0] = replace(tools[0], server_instructions=self._server.instructions)
        return tools

    async def call(
        self, name: str, arguments: dict[str, Any], context: CallContext
    ) -> Returned | Suspension:
        resumed = context.resumed
        if resumed and resumed.kept:
            return await self._rounds(name, arguments, context).resume(resumed)
        returned = await self._send(name, arguments, context, None)
        if isinstance(returned, Unfinished):
            return await self._rounds(name, arguments, context).go_on(returned)
        return returned

    async def cancel_task(self, task: str) -> None:
        request = NextRequest("tasks/cancel", task=task)
        await self._send("", {}, CallContext("", self._tenant), request)

    def _rounds(self, name: str, arguments: dict[str, Any], context: CallContext) -> Rounds:
        async def send(request: NextRequest | None) -> Returned:
            place = request.place if request and request.is_held else None
            if request and place and self._paused.is_elsewhere(place):
                return await self._paused.answer(place, request, context)
            return await self._send(name, arguments, context, request)

        return Rounds(send, self._label, name, context, self._server.task_seconds)

    async def _send(
        self,
        name: str,
        arguments: dict[str, Any],
        context: CallContext,
        request: NextRequest | None,
    ) -> Returned:
        try:
            own, connection = await self._own_connection()
        except Problem as problem:
            rejection = problem.rejection if isinstance(problem, Rejected) else None
            return replace(not_run(problem.message), rejection=rejection)
        lineage = self._lineage
        keeps_state = connection.keeps_state
        broken = self._descent.is_broken(own, keeps_state=keeps_state)
        approval_id = lineage and lineage.approval_of(context.item_id)
        if request:  # the call has begun
            approval_id = None
        if lineage and approval_id and self._has_lost_state(approval_id, own, keeps_state):
            # A second one runs, or replicas that take turns would void every approval.
            if not lineage.follows_void(approval_id):
                if broken:  # the model is told now
                    self._descent = Descent()
                return approved_for_lost_state()
            broken = True

        life = own.life
        calls = None
        if keeps_state or own.cookies:  # now, since the call may be interrupted
            calls = self._count_call(own)
            self._mark_call(context.item_id, Mark(own, _UNTOLD if broken else life, calls))
        self._descent = Descent() if calls is None else Descent(Mark(own, life, calls))
        owner: object = None  # the connection is this line's, or this user's
        if connection is not own.connection or self._server.config.scope == "tenant":
            user = lineage and lineage.user
            owner = (self._tenant, user) if user else self._as_owner
        cookies = None if connection is own.connection else own.cookies
        returned = await connection.call(name, arguments, context, cookies, request, owner)
        if isinstance(returned, Unfinished) and connection.holds_calls:
            self._paused.note_held()
        if cookies and own.holders:
            self._slots.take_place(own)
        if returned.outcome == "not_run":
            self._descent = self._descent._replace(lost=broken or self._descent.lost)
            return returned
        if connection.keeps_state or cookies:
            mark = Mark(own, life, self._count_call(own) if calls is None else calls)
            self._mark_call(context.item_id, mark)
            if own is self._own:
                self._descent = Descent(mark)
        if not broken:
            return returned
        notice = lost_state_notice(self._label)
        return replace(returned, result=replace(returned.result, notice=notice))

    def release(self) -> None:
        own = self._own
        self._own = None
        if own:
            self._pass_on(own)
            self._slots.release(own)
        self._release_common()

    def _listing_failed(self, problem: Problem) -> Problem:
        why = f"Could not list the tools of MCP server {self._label!r}: {problem.message}."
        if isinstance(problem, Rejected):
            return Rejected(f"{why} {way_in(self._server)}", problem.rejection, "tools")
        return Problem(
            why,
            status=problem.status,
            code=problem.code,
            param="tools",
            retry_after=problem.retry_after,
        )

    def _slot_of(self, user: str | None) -> Slot:
        server = self._server
        if server.config.scope == "tenant":
            return self._slots.named(server, server.target.tenant, None)
        if server.config.scope == "user" and user:
            return self._slots.named(server, self._tenant, user)
        return Slot(server, self._tenant, user)

    def _take(self, slot: Slot) -> Slot:
        self._own = self._slots.hold(slot)
        if self._lineage and not slot.name:
            slot.sessions |= self._lineage.sessions
        return slot

    def _own_slot(self) -> Slot:
        """A new one if another branch has taken the state. It has this response's credentials."""
        own = self._own or self._take(self._slot_of(None))
        last = self._descent.mark
        made_last_call = last is not None and last.slot is own and last.calls == own.calls
        is_ours = made_last_call and not own.user  # which saves a search of the history
        if self._lineage and not is_ours and not self._lineage.may_call(own):
            self._slots.release(own)
            self._descent = Descent(lost=True)
            own = self._take(self._slot_of(self._lineage.user))
        if own.server is not self._server:
            own.server = self._server
            if own.connection:
                own.connection.renew(self._server)
        return own

    async def _own_connection(self) -> tuple[Slot, McpConnection]:
        while True:
            own = self._own_slot()
            connection = await self._ready_for_call(own)
            # Another branch may have called during the wait.
            if self._own is None or self._own_slot() is own:
                return own, connection

    def _common_slot(self) -> Slot:
        if self._common is None:
            server = self._server
            self._common = self._slots.hold(self._slots.named(server, server.target.tenant, None))
        return self._common

    def _release_common(self) -> None:
        common = self._common
        self._common = None
        if common:
            self._slots.release(common)

    async def _tools(self) -> list[ListedTool]:
        server = self._server
        own = self._own_slot()
        tools = server.fresh_tools
        connection = own.connection
        # What is listed after a call may depend on that call, so it is never shared.
        if connection and connection.usable and (tools is None or connection.has_own_tools):
            return (await self._repeatable(own, lambda opened: opened.tools()))[1]
        if tools is not None:
            return tools
        common = self._common_slot()
        rules = server.config
        server.listers += 1
        try:
            # An old list is better than a wait for a place.
            await self._slots.find_place(common, patient=server.tools is None)
            connection, tools = await self._repeatable(common, lambda opened: opened.tools())
        except Problem as problem:
            if problem.status != 429 or server.tools is None:
                raise
            return server.tools
        finally:
            server.listers -= 1
            if server.is_process:  # a request may offer more servers than there are places
                self._release_common()
        if server.config is rules:  # or else a reload came meanwhile
            server.tools = tools
            server.listed_until = connection.listed_until
        return tools

    async def _ready_for_call(self, own: Slot) -> McpConnection:
        if own.connection is None:
            server = self._server
            common = self._common_slot()
            if not server.keeps_state:
                connection, _ = await self._repeatable(common, lambda opened: opened.prepare())
                if not connection.keeps_state or common is own:
                    return connection
                server.keeps_state = True
            spare = common.connection
            is_spare = spare and spare.is_open and not spare.has_called and not server.listers
            if is_spare and common is not own and own.connection is None:
                self._slots.hand_over(common, own)
            if server.is_process:
                self._release_common()
        return (await self._repeatable(own, lambda opened: opened.prepare()))[0]

    async def _repeatable(
        self, slot: Slot, step: Callable[[McpConnection], Awaitable[_T]]
    ) -> tuple[McpConnection, _T]:
        """Take a step that is safe to repeat, again on a new connection if the old one is dead."""
        connection = await self._connect(slot)
        was_open = connection.is_open
        try:
            return connection, await step(connection)
        except Problem:
            if connection.usable or not was_open:
                raise
        connection = await self._connect(slot)
        return connection, await step(connection)

    def _has_lost_state(self, approval_id: str, own: Slot, keeps_state: bool) -> bool:
        """In another session, a call such as `confirm_order` means something else."""
        # State that a whole tenant may change is nothing that an approval can count on.
        if self._lineage is None or self._server.config.scope == "tenant":
            return False
        return self._lineage.descent(own, approval_id).is_broken(own, keeps_state=keeps_state)

    def _count_call(self, own: Slot) -> int:
        """From now on the state is for this line, or for this user."""
        if self._lineage and not own.name:
            own.user = own.user or self._lineage.user
        if self._slots.has_place(own):  # or else it can keep no mark
            own.calls += 1
        return own.calls

    def _mark_call(self, item_id: str, mark: Mark) -> None:
        self._slots.leave_mark((self._label, item_id), mark)
        if self._lineage is None:
            return
        approval_id = self._lineage.approval_of(item_id)
        if approval_id:
            self._slots.leave_mark((self._label, call_approved_by(approval_id)), mark)
        if not mark.slot.name:
            mark.slot.callers.add(self._lineage.state.id)

    def _pass_on(self, own: Slot) -> None:
        """Let descendants find the state by this response's items. Keep it for its approvals."""
        lineage = self._lineage
        if lineage is None:
            return
        state = lineage.state
        asked = [item.id or "" for item in state.output if type(item) is McpApprovalRequest]
        for approval_id in filter(lineage.follows_void, asked):
            self._slots.note_second_try((self._label, approval_id))
        mark = self._descent.mark
        if mark is None:
            for approval_id in asked if self._descent.lost else ():
                self._slots.note_loss((self._label, approval_id))
            return
        if self._descent.elsewhere or self._descent.lost:
            mark = mark._replace(life=_UNTOLD)
        if lineage.includes_latest_call(own):
            mark = mark._replace(calls=own.calls)
        now = anyio.current_time()
        own.approvals = {key: until for key, until in own.approvals.items() if until > now}
        for approval_id in asked:
            self._slots.leave_mark((self._label, approval_id), mark)
            own.approvals[approval_id] = now + self._approval_seconds
        for call in state.calls.values():
            copied = call.returned and call.returned.recorded_in
            if copied and call.ruling.server == self._label and call.index is not None:
                item = state.output[call.index]
                if type(item) is McpCall:
                    self._slots.leave_mark((self._label, item.id or ""), mark)
                    if not own.name:
                        own.callers.add(state.id)
