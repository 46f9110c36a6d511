"""The one loop: ask `decide` for the next step, take it, append what happened."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import anyio
from msgspec import json
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.core import decide as steps
from orchestrator.core import events as ev
from orchestrator.core import gate, ids
from orchestrator.core.fold import approval_request
from orchestrator.core.items import ExecutionError, Item, McpCall, McpListTools
from orchestrator.core.problems import Problem
from orchestrator.core.state import Call
from orchestrator.core.toolbox import Toolbox
from orchestrator.core.tools import McpTool
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.journal import Journal, JournalLost
from orchestrator.log.store import Store
from orchestrator.logs import get_logger
from orchestrator.runtime.approvals import claim_key, fingerprint
from orchestrator.runtime.caller import Caller
from orchestrator.runtime.catalog import Catalog
from orchestrator.runtime.feed import Follower
from orchestrator.runtime.generation import generate
from orchestrator.runtime.pacer import Pacer
from orchestrator.runtime.room import Room
from orchestrator.runtime.turn import Turn
from orchestrator.tools.schemas import violation, without_stalling
from orchestrator.tools.server import CallContext, ToolServer

logger = get_logger(__name__)
T = TypeVar("T")
# A result cannot be had again, so it waits only this long to share a commit with others.
_RESULT_SECONDS = 0.003
_OUTAGE_PAUSE_SECONDS = 0.5


@dataclass(slots=True)
class Services:
    """What all the runs of a process share."""

    catalog: Catalog
    store: Store
    follower: Follower
    pacer: Pacer
    cache_salt: Callable[[Caller], str | None]


class Run:
    def __init__(
        self,
        services: Services,
        journal: Journal,
        past: list[Item],
        servers: Mapping[str, ToolServer],
        caller: Caller,
    ) -> None:
        self.journal = journal
        self.state = journal.state
        self.past = past
        self.caller = caller
        self.watched = self.state.request.stream or self.state.requested.background
        self.shown_at: int | None = None  # when a client last had something to see
        self.accepted_at: int | None = None  # when an engine first took the request
        self._services = services
        self._servers = servers
        self._toolbox: Toolbox | None = None
        self._scope: anyio.CancelScope | None = None
        self._calling = False
        self._handing_over = False
        self._resent: set[str] = set()  # calls of repeatable tools that an earlier worker sent

    async def drive(self) -> None:
        """Run until the response has ended or been handed over, and that is committed."""
        state = self.state
        try:
            while not state.ended and not state.handed_over and not self.journal.lost:
                try:
                    await self._take(steps.decide(state, self.past, clock.now()))
                except JournalLost:
                    raise
                except Exception as error:
                    if state.stop:
                        raise  # closing it is what fails, so another try would too
                    if isinstance(error, DatabaseUnavailable) and state.requested.background:
                        await self._interruptible(anyio.sleep(_OUTAGE_PAUSE_SECONDS))
                    else:
                        self.fail(error)
            await self.journal.committed()
        finally:
            for server in self._servers.values():
                server.release()

    def append(self, event: ev.Event) -> None:
        if self.journal.append(event) and self.watched:
            self.shown_at = clock.now()
            self.journal.hurry()

    def stop(self, cause: ev.StopCause, failure: ev.Failure | None = None, why: str = "") -> None:
        """End early. A call already sent finishes if the caller merely left."""
        if self.state.ended or self.state.handed_over:
            return
        if not self.state.stop:
            note = ev.Note(why)
            self.append(
                ev.StopRequested(at=clock.now(), cause=cause, failure=failure, content=note)
            )
        if cause != "caller_left" or not self._calling:
            self.interrupt()

    def fail(self, error: Exception) -> None:
        if isinstance(error, Problem):
            transient = error.status == 503
            failure = ev.Failure(error.code, error.status, error.param, transient)
            self.stop("error", failure, error.message)
        else:
            logger.error("response failed", response=self.state.id, exc_info=error)
            self.stop("error", ev.Failure("server_error"), "The server failed; its log says where.")

    def hand_over(self) -> None:
        """Leave the rest to another worker. A call already sent finishes first."""
        self._handing_over = True
        if not self._calling:
            self.interrupt()

    def interrupt(self) -> None:
        if self._scope:
            self._scope.cancel()

    @property
    def toolbox(self) -> Toolbox:
        if self._toolbox is None:  # first needed once every server is listed
            state = self.state
            self._toolbox = Toolbox(state.request, self.past + state.request.input, state.listed)
        return self._toolbox

    async def _take(self, step: steps.Step) -> None:
        state = self.state
        match step:
            case steps.Record():
                self.append(step.event)
            case steps.Judge():
                summarising = state.generations[-1].started.summarising
                choice = steps.choose(state, self.toolbox, summarising=summarising)
                judge = partial(gate.judge, state, self.toolbox, choice, violation)
                self.append(await without_stalling(judge))
            case steps.Ask():
                asked = fingerprint(approval_request(state, step.call))
                digest = self._services.store.keyring.digest(asked)
                self.append(ev.ApprovalAsked(call=step.call.slot, digest=digest))
            case _ if self._handing_over:
                self.append(ev.HandedOver(at=clock.now()))
            case steps.Generate():
                await self._interruptible(self._generate(step))
            case steps.ListTools():
                await self._interruptible(self._list_tools(step.servers))
            case steps.Dispatch():
                await self._dispatch(step.calls)

    async def _interruptible(self, work: Awaitable[None]) -> None:
        with anyio.CancelScope() as self._scope:
            await work
        self._scope = None

    async def _list_tools(self, labels: list[str]) -> None:
        specs = {t.server_label: t for t in self.state.request.tools if isinstance(t, McpTool)}
        history = self.past + self.state.request.input
        shown = {item.server_label for item in history if type(item) is McpListTools}
        listings = await _together([self._servers[label].list_tools() for label in labels])
        for label, listing in zip(labels, listings, strict=True):
            spec = specs[label]
            tools = [
                replace(tool, needs_approval=True) if spec.needs_approval(tool) else tool
                for tool in listing
                if spec.allows(tool)
            ]
            asking = next((tool.name for tool in tools if tool.needs_approval), None)
            if asking and self.state.requested.api in ("chat", "messages"):
                why = f"{asking!r} of MCP server {label!r} needs approval, which this API lacks."
                raise Problem(f"{why} Use /v1/responses.", param="mcp_servers")
            # Not hurried: a stream opens with its first output, so that errors can be HTTP errors.
            self.journal.append(
                ev.ToolsListed(
                    at=clock.now(),
                    server=label,
                    shown=label not in shown,
                    content=ev.Listing(tools),
                )
            )

    async def _generate(self, step: steps.Generate) -> None:
        state, services = self.state, self._services
        self.toolbox.check_choice(state.request)
        if state.takeovers:  # what stopped its worker may have restarted the engines too
            await services.catalog.until_ready(state.requested.model, doubting=step.attempt > 0)
        turn = Turn(
            step=step,
            request=state.request,
            history=self.past + state.history(),
            toolbox=self.toolbox,
            choice=steps.choose(state, self.toolbox, summarising=step.summarising),
            session=state.request.prompt_cache_key or state.requested.root or state.id,
            cache_salt=services.cache_salt(self.caller),
            pacer=services.pacer,
            append=self._append_generated,
            keep_template=services.store.keep_template,
            accepted=self._accepted,
        )
        await generate(await services.catalog.model(state.requested.model), turn)

    def _append_generated(self, event: ev.Event) -> None:
        if self._handing_over and type(event) is ev.GenerationFinished:
            interrupted = event.finish == "cancelled" and not self.state.stop
            event = replace(event, finish="abandoned") if interrupted else event
        self.append(event)

    def _accepted(self) -> None:
        self.accepted_at = self.accepted_at or clock.now()

    async def _dispatch(self, calls: list[Call]) -> None:
        sending: list[Call] = []
        repeats: list[tuple[Call, str]] = []
        for call in calls:
            tool = self.toolbox.served(call.ruling.server, call.text.name)
            if tool is None:
                self.append(steps.not_run(call.slot, clock.now(), "The tool is not offered now."))
                continue
            event = ev.Dispatched(
                at=clock.now(),
                call=call.slot,
                server=tool.server,
                tool=tool.own_name,
                repeatable=tool.repeatable,
            )
            if call.dispatched:
                self._resent.add(call.slot)
            if not call.approval_id or call.dispatched:
                self.append(event)
            elif holder := await self.journal.claim(claim_key(call.approval_id), event):
                repeats.append((call, holder))
                continue
            sending.append(call)
        await self.journal.committed()  # nothing is sent until its dispatch is on disk
        if self.state.stop:
            for call in sending:
                self._close(
                    steps.not_run(call.slot, clock.now(), "The response was stopped first.")
                )
            return
        model, room = self._services.catalog.find(self.state.requested.model), None
        if model and model.context_length:
            room = Room(model, self.state, self.past, len(sending))
        work = [self._send(call, room) for call in sending]
        work += [self._copy_outcome(*repeat) for repeat in repeats]
        self._calling = True
        try:
            with anyio.CancelScope() as self._scope:
                await _together(work)
        finally:
            self._scope, self._calling = None, False

    async def _send(self, call: Call, room: Room | None) -> None:
        item_id = ids.item_id(McpCall.prefix, self.state.id, call.slot)
        context = CallContext(item_id, self.caller.tenant, self.caller.traceparent)
        server = self._servers[call.ruling.server]
        returned = await server.call(call.text.name, json.decode(call.text.arguments), context)
        if room:
            returned = await room.fit(returned)
        self._close(
            ev.CallReturned(
                at=clock.now(),
                call=call.slot,
                outcome=returned.outcome,
                size=returned.size,
                recorded_in=returned.recorded_in,
                content=returned.result,
            )
        )

    def _close(self, returned: ev.CallReturned) -> None:
        if returned.outcome == "not_run" and returned.call in self._resent:
            why = "The call was interrupted, and could not be sent again."
            returned = steps.outcome_unknown(returned.call, returned.at, why)
        self.journal.append(returned)
        self.journal.hurry_after(_RESULT_SECONDS)
        self.shown_at = clock.now()

    async def _copy_outcome(self, call: Call, holder: str) -> None:
        """Another response has run this approval, or is running it."""
        feed = await self._services.follower.follow(holder)
        while True:
            calls = feed.state.calls.values()
            first = next((c.returned for c in calls if c.approval_id == call.approval_id), None)
            if first or not await feed.read():
                break
        assert first is not None  # its dispatch came with the claim, and every dispatch returns
        result = first.content
        if not self.caller.sees(feed.state):
            kept = (
                f"This call was already made (outcome: {first.outcome}). Its result was not kept."
            )
            error = (
                None if first.outcome == "ok" else ExecutionError([{"type": "text", "text": kept}])
            )
            result = ev.Result(None if error else kept, error)
        self.append(
            replace(first, at=clock.now(), call=call.slot, recorded_in=holder, content=result)
        )


async def _together(work: Sequence[Awaitable[T]]) -> list[T]:
    """Run at the same time. All finish before the first error, if any, is raised."""
    if len(work) == 1:
        return [await work[0]]
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
