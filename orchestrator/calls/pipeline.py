"""The one pipeline that every call goes through, whichever provider runs it.

    step       method   event
    gate       judge    batch_judged
    guards     hold_output   guarded       decided before the call is logged, with its verdict
    approval   ask      approval_asked     the response ends, and a later one carries the answer
    claim      claim    dispatched         committed before anything is sent
    dispatch   send     call_suspended     if the provider pauses it: see `core/suspension.py`
                        call_checkpointed  if its work goes on elsewhere, as a task does
    guards     _guard_result guarded       decided before the result is logged, with it
    result     _take    call_returned      or result_received, if it may be too long
    fit        fit      call_returned

`decide` names the next step from the log alone, so a call can be picked up at any of them after a
crash. Nothing here retries. A provider may send a call again only after a 401, with which it did
not run: `call_rejected` and a second `dispatched` are committed first.

Guards are no step of `decide`, since what they check may not be in the log: see `guards/`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import anyio
from msgspec import json
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.calls import links, questions
from orchestrator.calls.approvals import claim_key, fingerprint, result_of_holder
from orchestrator.calls.progress import PacedProgress
from orchestrator.calls.provider import (
    CallContext,
    Parent,
    Postponed,
    Provider,
    Returned,
    SignInNeeded,
)
from orchestrator.calls.providers import join_session, list_all, warnings_of
from orchestrator.calls.result_budget import ResultBudget
from orchestrator.concurrency.waiting import together
from orchestrator.core import events as ev
from orchestrator.core import gate, results, sign_in
from orchestrator.core.decide import choose
from orchestrator.core.display import approval_request, listed_labels
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem
from orchestrator.core.state import CallState
from orchestrator.core.suspension import checkpoint_of, origin_of, resumes_work
from orchestrator.core.toolbox import Choice, Toolbox
from orchestrator.log.follower import Follower
from orchestrator.log.journal import Journal
from orchestrator.log.store import Store
from orchestrator.models.catalog import Catalog
from orchestrator.safety.schemas import violation, without_stalling

if TYPE_CHECKING:
    from orchestrator.calls.guards.chain import Guards
    from orchestrator.calls.guards.output import HeldOutput
    from orchestrator.log.reader import Reader

_MOST_DECLINED = 10  # of one call's questions


@dataclass(slots=True)
class Claimed:
    """A batch, of which as many dispatches are committed as may be in flight."""

    ours: list[CallState] = field(default_factory=list)
    held_elsewhere: list[tuple[CallState, str]] = field(default_factory=list)  # and by whom
    queued: deque[CallState] = field(default_factory=deque)  # not claimed until a call has ended


class Pipeline:
    """The calls of one response."""

    def __init__(
        self,
        journal: Journal,
        past: list[Item],
        providers: Mapping[str, Provider],
        parent: Parent,
        *,
        catalog: Catalog,
        store: Store,
        follower: Follower,
        guards: Guards | None = None,
    ) -> None:
        self._journal = journal
        self._state = journal.state
        self._past = past
        self._providers = providers
        self._parent = parent
        self._caller = parent.caller
        self._catalog = catalog
        self._store = store
        self._follower = follower
        self._guards = guards
        self._toolbox: Toolbox | None = None
        self._resent: set[str] = set()  # calls of repeatable tools that an earlier worker sent
        if providers:
            join_session(providers, self._state, past)

    @property
    def toolbox(self) -> Toolbox:
        """Not to be read until every provider has listed its tools."""
        if self._toolbox is None:
            self._toolbox = Toolbox.of(self._state, self._past)
        return self._toolbox

    async def list_tools(self, labels: list[str]) -> None:
        shown = listed_labels(self._past + self._state.request.input)
        listings = await list_all({label: self._providers[label] for label in labels})
        for label, tools in listings.items():
            if isinstance(tools, SignInNeeded):
                self._ask_to_sign_in(label, tools)
                continue
            asking = next((t.name for t in tools if t.needs_approval and not t.dormant), None)
            if asking and not self._state.requested.rules.can_ask:
                why = f"{asking!r} of MCP server {label!r} needs approval, which this API lacks."
                raise Problem(f"{why} Use /v1/responses.", param="mcp_servers")
            listing = ev.ToolListing(tools, warnings_of(self._providers[label]))
            listed = ev.ToolsListed(
                at=clock.now(), server=label, shown=label not in shown, content=listing
            )
            # A stream opens with its first output, so that errors until then can be HTTP errors.
            self._journal.append_unhurried(listed)
        self.offer_readers()

    def offer_readers(self) -> None:
        """Wake the tool that reads a server's resources, once a result has linked to one."""
        state = self._state
        for label, tools in state.listed.items():
            reader = links.reader_of(state, label)
            if reader is None or not reader.dormant:
                continue
            can_run = state.requested.rules.can_ask or not reader.needs_approval
            if can_run and links.has_link(self._history(), label):
                awake = ev.ToolListing([*tools[:-1], replace(reader, dormant=False)])
                event = ev.ToolsListed(at=clock.now(), server=label, shown=False, content=awake)
                self._journal.append_unhurried(event)
                self._toolbox = None

    def _history(self) -> Iterable[Item]:
        return chain(self._past, self._state.request.input, self._state.output)

    def _ask_to_sign_in(self, label: str, needed: SignInNeeded) -> None:
        state = self._state
        requested = state.requested
        if sign_in.was_declined(state, chain(self._past, state.request.input), label):
            why = f"MCP server {label!r} is left out, since the user did not sign in."
            listing = ev.ToolListing(warnings=[why])
            self._journal.append_unhurried(
                ev.ToolsListed(at=clock.now(), server=label, shown=False, content=listing)
            )
        elif requested.rules.can_ask and requested.visible and requested.purpose == "respond":
            number = sign_in.FIRST_NUMBER + state.sign_ins
            arguments = ev.Note(sign_in.question(label, needed.url).arguments)
            self._journal.append_unhurried(
                ev.ListingSuspended(at=clock.now(), server=label, number=number, content=arguments)
            )
        else:
            raise needed

    async def judge(self, check_answer: Callable[[str], Awaitable[str | None]] | None) -> None:
        state = self._state
        toolbox = self.toolbox
        generation = state.generations[-1]
        choice = choose(state, toolbox, summarising=generation.started.summarising)
        if not generation.calls and state.request.answer_schema is None:  # no schema to check
            return self._journal.append(gate.judge(state, toolbox, choice, violation))
        verdict_now = partial(gate.judge, state, toolbox, choice, violation)
        verdict = await without_stalling(verdict_now)
        is_answer = not generation.calls and not generation.started.summarising
        if check_answer and is_answer and verdict.verdict == "passed":
            fault = await check_answer("".join(generation.answer))
            verdict = gate.invalid_answer(state, fault) if fault else verdict
        if state.stop:  # it may have come while the gate worked in a thread
            verdict = verdict_now()
        self._journal.append(verdict)

    def hold_output(self, choice: Choice, append: Callable[[ev.Event], None]) -> HeldOutput | None:
        """None if no guard has to see the next generation before the log does."""
        guards = self._guards
        if guards and (
            "answer" in guards.stages or ("call" in guards.stages and self.toolbox.tools)
        ):
            from orchestrator.calls.guards.output import HeldOutput

            return HeldOutput(guards, self._state, self.toolbox, choice, append)
        return None

    async def guard_approved(self, calls: list[CallState], reader: Reader) -> None:
        """Close those that a guard denies, which came after their approval was asked for."""
        from orchestrator.calls.guards.approved import guard_approved
        from orchestrator.calls.guards.chain import denied

        for call in calls:
            is_new = call.approval_id and not (call.dispatched or call.resumed)
            if is_new and self._guards and "call" in self._guards.stages:
                checked = await guard_approved(self._guards, call, self._state, reader)
                for event in checked.events:
                    self._journal.append_unhurried(event)
                if checked.denial:
                    self._close_unsent(call, denied(checked.denial, "this call"))

    def ask(self, call: CallState) -> None:
        digest = self._store.keyring.digest(fingerprint(approval_request(self._state, call)))
        self._journal.append(ev.ApprovalAsked(call=call.slot, digest=digest))

    async def claim(self, calls: list[CallState]) -> Claimed:
        """Commit each call's dispatch. If the response is stopped meanwhile, none is to be sent."""
        claimed = Claimed()
        most = self._state.requested.rules.max_calls_in_flight
        # A journal makes one claim at a time, so approved calls wait for the loop's next step.
        claimed.queued += (call for call in calls[most:] if not call.approval_id)
        for call in calls[:most]:
            if checkpoint_of(call):  # it is only waited for
                claimed.ours.append(call)
                continue
            tool = self.toolbox.served(call.ruling.server, call.text.name)
            if tool is None:
                self._close_unsent(call, "The tool is not offered now.")
                continue
            if tool.own_name == links.READER.name and not self._was_linked(call):
                self._close_unsent(call, "No result of this server has linked to that URI.")
                continue
            event = ev.Dispatched(
                at=clock.now(),
                call=call.slot,
                server=tool.server,
                tool=tool.own_name,
                repeatable=tool.repeatable,
                by_client=tool.by_client,
            )
            holder = None
            if call.dispatched:
                self._resent.add(call.slot)
            if call.approval_id and not call.dispatched:
                holder = await self._journal.claim(claim_key(call.approval_id), event)
            else:
                self._journal.append(event)
            if holder:
                claimed.held_elsewhere.append((call, holder))
            else:
                claimed.ours.append(call)
        await self._journal.committed()
        if not self._state.stop:
            return claimed
        for call in claimed.ours:
            if not checkpoint_of(call):
                self._close_unsent(call, "The response was stopped first.")
        return Claimed()

    async def send(self, claimed: Claimed, may_go_on: Callable[[], bool]) -> None:
        """Run the calls at the same time. Each result is logged as it comes."""
        queued = claimed.queued
        budget = self._budget(len(claimed.ours) + len(queued))
        postponed: list[Postponed] = []

        async def send_in_turn(call: CallState) -> None:
            try:
                await self._send(call, budget)
                while queued and may_go_on() and not postponed:
                    with anyio.CancelScope(shield=True):  # it ends with the commit or the journal
                        ours = (await self.claim([queued.popleft()])).ours
                    for call in ours:
                        await self._send(call, budget)
            except Postponed as problem:  # raised now, it would interrupt the others
                postponed.append(problem)

        sending = [partial(send_in_turn, call) for call in claimed.ours]
        copying = [partial(self._copy, call, holder) for call, holder in claimed.held_elsewhere]
        await together(sending + copying)
        if postponed:
            raise postponed[0]

    async def fit(self, calls: list[CallState]) -> None:
        """For results whose own fitting was cut short by a stop or a crash."""
        budget = self._budget(len(calls))
        await together(partial(self._fit, call, budget) for call in calls)

    def _was_linked(self, call: CallState) -> bool:
        server = call.ruling.server
        keyring = self._store.keyring
        return links.was_linked(call.text.arguments, self._history(), self._state, server, keyring)

    async def _send(self, call: CallState, budget: ResultBudget | None) -> None:
        assert call.index is not None
        item_id = self._state.output[call.index].id or ""
        guards = self._guards
        guards_result = guards is not None and not guards.stages.isdisjoint(("result", "media"))
        resumed = checkpoint_of(call) or (call.resumed.content.suspension if call.resumed else None)
        if resumed and resumed.polls:
            self._resent.add(call.slot)
        if resumed and resumed.kept:
            resumed = questions.unsealed(resumed, self._store.keyring, self._caller.tenant)
            if resumed is None:
                why = "The paused call cannot be taken up: the secret has changed."
                return self._close(call, Returned("unknown", results.outcome_unknown(why)))
        # Its text may hold what the guards would take out of the result.
        progress = PacedProgress(partial(self._log_progress, call), keeps_text=not guards_result)
        context = CallContext(
            item_id,
            self._caller.tenant,
            self._caller.traceparent,
            None if guards_result else partial(self._keep_meanwhile, call),
            origin_of(self._state, call),
            resumed,
            self._parent,
            partial(self._report_usage, call),
            guarded=guards_result,
            report_progress=progress.report,
            log_rejection=partial(self._log_rejection, call),
            checkpoint=partial(self._checkpoint, call),
        )
        provider = self._providers[call.ruling.server]
        send = partial(provider.call, call.text.name, json.decode(call.text.arguments))
        try:
            # Its response may have been stopped before it could show the questions.
            is_unasked = resumed and questions.is_from_tool(resumed)
            returned = resumed if resumed and is_unasked else await send(context)
            if isinstance(returned, ev.Suspension):
                returned = await self._screen_questions(call, returned, send, context)
        finally:
            progress.close()
        if isinstance(returned, Returned) and returned.links:
            keyring = self._store.keyring
            returned = links.with_seals(returned, self._state, call.ruling.server, keyring)
        if guards and guards_result and isinstance(returned, Returned):
            returned = await self._guard_result(guards, call, item_id, returned)
        if isinstance(returned, ev.Suspension):
            return self._suspend(call, returned)
        await self._take(call, returned, budget)

    async def _screen_questions(
        self,
        call: CallState,
        returned: Returned | ev.Suspension,
        send: Callable[[CallContext], Awaitable[Returned | ev.Suspension]],
        context: CallContext,
    ) -> Returned | ev.Suspension:
        """Decline a tool's questions that nobody may be shown, so that it can end by itself."""
        requested = self._state.requested
        why = ""
        for _ in range(_MOST_DECLINED):
            if not (isinstance(returned, ev.Suspension) and questions.is_from_tool(returned)):
                break
            shown: ev.Suspension | str = returned
            if not (requested.rules.can_ask and requested.visible):
                shown = questions.CANNOT_PAUSE
            elif self._guards and "result" in self._guards.stages:
                append = self._journal.append_unhurried
                guard = partial(questions.guard_questions, self._guards, call, context.item_id)
                shown = await guard(returned, append)
            if isinstance(shown, ev.Suspension):
                return shown
            why = shown
            returned = await send(replace(context, resumed=questions.declined(returned)))
        if isinstance(returned, ev.Suspension):
            if not questions.is_from_tool(returned):
                return returned
            error = results.tool_error("The tool kept asking, and was given up.")
            returned = Returned("error", ev.CallResult(error=error))
        return questions.told_of_decline(returned, why)

    def _checkpoint(self, call: CallState, kept: str) -> None:
        suspension = ev.Suspension(kept, polls=True)
        content = questions.sealed(suspension, self._store.keyring, self._caller.tenant)
        self._journal.append(ev.CallCheckpointed(at=clock.now(), call=call.slot, content=content))

    def _suspend(self, call: CallState, suspension: ev.Suspension) -> None:
        requested = self._state.requested
        if suspension.questions and not (requested.rules.can_ask and requested.visible):
            tools = ", ".join(question.tool for question in suspension.questions)
            why = f"It stopped at {tools}, for approval. That takes a stored response."
            self._close(call, Returned("error", ev.CallResult(error=results.tool_error(why))))
        else:
            suspension = questions.sealed(suspension, self._store.keyring, self._caller.tenant)
            event = ev.CallSuspended(at=clock.now(), call=call.slot, content=suspension)
            self._journal.append(event)

    async def _log_rejection(self, call: CallState, again: bool) -> bool:
        assert call.dispatched is not None
        self._journal.append(ev.CallRejected(at=clock.now(), call=call.slot, status=401))
        if again and not self._state.stop:
            self._journal.append(replace(call.dispatched, at=clock.now()))
        await self._journal.committed()
        return not self._state.stop

    def _report_usage(self, call: CallState, usage: ev.Usage) -> None:
        self._journal.append_unhurried(ev.UsageReported(call=call.slot, usage=usage))

    def _log_progress(self, call: CallState, progress: ev.Progress) -> None:
        if not (self._journal.lost or self._state.handed_over or self._state.ended):
            # Not `append`, which would put off the keep-alives of streams that do not show it.
            event = ev.ProgressReported(at=clock.now(), call=call.slot, content=progress)
            self._journal.append_unhurried(event)
            self._journal.hurry()

    async def _guard_result(
        self, guards: Guards, call: CallState, item_id: str, returned: Returned
    ) -> Returned | ev.Suspension:
        from orchestrator.calls.guards.chain import can_review
        from orchestrator.calls.guards.results import guard_result, without_result

        if returned.outcome == "not_run":
            return returned
        can_ask = can_review(self._state.requested)
        try:
            left, decisions = await guard_result(guards, call, item_id, returned, can_ask=can_ask)
        except anyio.get_cancelled_exc_class():
            why = "The tool ran. The response was stopped before its guards had seen the result."
            self._close(call, without_result(returned, why))
            raise
        for event in decisions:
            self._journal.append_unhurried(event)
        return left

    def _keep_meanwhile(self, call: CallState, returned: Returned) -> None:
        event = ev.ResultReceived(
            at=clock.now(),
            call=call.slot,
            outcome=returned.outcome,
            size=returned.size,
            files_unread=True,
            content=returned.result,
        )
        self._journal.append_result(event)

    async def _take(self, call: CallState, returned: Returned, budget: ResultBudget | None) -> None:
        if budget is None or budget.take_if_small(returned.result) or returned.outcome == "not_run":
            return self._close(call, returned)
        self._log(ev.ResultReceived, call, returned)  # first, since counting its tokens is slow
        await self._fit(call, budget)

    async def _fit(self, call: CallState, budget: ResultBudget | None) -> None:
        event = call.received
        assert event is not None
        whole = Returned(event.outcome, event.content, event.size, event.recorded_in)
        self._close(call, await budget.fit(whole) if budget else whole)

    async def _copy(self, call: CallState, holder: str) -> None:
        """If the holder did not run the call, it stays open here, and is claimed again."""
        assert call.approval_id is not None
        returned = await result_of_holder(
            call.approval_id, holder, self._caller, self._follower, self._store
        )
        if returned:
            self._close(call, returned)

    def _close_unsent(self, call: CallState, why: str) -> None:
        self._close(call, Returned("not_run", results.not_sent(f"Not run. {why}")))

    def _close(self, call: CallState, returned: Returned) -> None:
        if returned.outcome == "not_run" and (call.slot in self._resent or resumes_work(call)):
            why = "The call was interrupted, and could not be sent again."
            returned = Returned("unknown", results.outcome_unknown(why))
        self._log(ev.CallReturned, call, returned)

    def _log(
        self, kind: type[ev.ResultReceived | ev.CallReturned], call: CallState, returned: Returned
    ) -> None:
        event = kind(
            at=clock.now(),
            call=call.slot,
            outcome=returned.outcome,
            size=returned.size,
            recorded_in=returned.recorded_in,
            content=returned.result,
        )
        self._journal.append_result(event)
        if returned.result.loaded:
            self._toolbox = None

    def _budget(self, calls: int) -> ResultBudget | None:
        """None if the model's context length is not known."""
        model = self._catalog.find(self._state.model)
        if model is None or not model.context_length:
            return None
        return ResultBudget(model, self._state, self._past, calls)
