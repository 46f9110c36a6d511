"""A run: its first response, and the children that approvals and crashes call for.

The runtime runs each response. A run only reads the chain of them that the log has so far, and
orders the next. Each order has a durable key, so that of two processes which place the same one,
the second follows the first.
"""

from __future__ import annotations

import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
from msgspec import json
from msgspec.structs import replace

from orchestrator.calls.provider import Parent
from orchestrator.calls.python import call_users_function, current_call
from orchestrator.core.access import Caller
from orchestrator.core.changes import Change
from orchestrator.core.continuation import was_cut_short
from orchestrator.core.events import GUARD_DENIED, Usage
from orchestrator.core.items import Item, McpApprovalResponse
from orchestrator.core.limits import carried_on
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.request import Request
from orchestrator.core.spending import Spending, is_out_of_tokens, total_usage
from orchestrator.core.state import State
from orchestrator.core.tools import label_of
from orchestrator.history.chain import Chain
from orchestrator.intake.conversion import check_storable
from orchestrator.intake.order import Order
from orchestrator.runtime.feed import Feed, LiveFeed
from orchestrator.sdk.answers import (
    Approvals,
    Deciders,
    Reply,
    answers_to,
    asked_by,
    responses_for,
    unused_approvals,
    verdicts,
)
from orchestrator.sdk.events import CallFinished, CallStarted, Progress, Started, Teller
from orchestrator.sdk.options import checked_id, checked_key, options_of, with_options
from orchestrator.sdk.result import Result
from orchestrator.sdk.team import RunningTeam

if TYPE_CHECKING:
    from orchestrator.sdk.backend import Backend


class Delegation(NamedTuple):
    """The call of which a run is the sub-agent's part."""

    parent: Parent
    origin: str
    decisions: Mapping[str, object]  # on what that the run was paused for


class Run:
    def __init__(
        self,
        services: Backend,
        order: Order,
        deciders: Deciders,
        options: Mapping[str, Any],
        delegation: Delegation | None = None,
    ) -> None:
        """`options` are those of this call. They beat the ones that a resumed run began with."""
        self.states: list[State] = []  # of the responses that have ended
        self._services = services
        self._order = order
        self._request = order.request
        self._deciders = deciders
        self._options = options
        self._delegation = delegation
        self._chain = Chain(services.responses, order.caller)
        self._spending = self._count_afresh()
        self._feed: Feed | None = None
        self._shown: list[Change] = []  # of the next feed, before it was resumed

    @property
    def usage(self) -> Usage | None:
        """So far. None until it has a response."""
        return total_usage([*self.states, self._feed.state]) if self._feed else None

    def begin(
        self, items: list[Item], session: str | None, key: str | None = None
    ) -> AsyncGenerator[Progress, None]:
        parent = None if session is None else checked_id(session)
        request = replace(self._request, input=items, previous_response_id=parent)
        order = self._order_of(request)
        if self._delegation and request.store:
            order = _keyed(order, ["call", self._delegation.origin])
        elif key is not None:
            agent = order.agent or [request.instructions, request.text]
            name = ["run", order.caller.user, checked_key(key)]
            order = _keyed(order, name, identity=[agent, parent, items])
        return self._read(self._begin(order))

    def resume(
        self, id: str, approve: Approvals, answer: Reply | None = None
    ) -> AsyncGenerator[Progress, None]:
        return self._read(self._resume(checked_id(id), approve, answer))

    async def cancel(self, id: str) -> list[State]:
        """Stop the run at whichever of its responses it has come to."""
        caller = self._order.caller
        state = await self._services.responses.load(checked_id(id), caller)
        self._check_user(state)
        states = [*await self._chain.before(state), state, *await self._chain.after(state)]
        runtime = self._services.runtime
        states[-1] = await runtime.cancel(states[-1].id, caller)
        while _would_go_on(states):
            feed = await runtime.start(self._calling_off(states[-1]))
            try:
                if type(feed) is not LiveFeed:  # another process has carried the run on
                    await runtime.cancel(feed.state.id, caller)
                while await feed.read():
                    pass
            finally:
                feed.leave()
            states.append(feed.state)
        return states

    def _calling_off(self, last: State) -> Order:
        """A response that has ended cannot be stopped. Its child is, before it does anything."""
        first = last.requested
        request = Request(
            model=first.served_as if self._is_served(last) else last.model,
            input=[*answers_to(last, "The run was cancelled.")] if asked_by(last) else [],
            previous_response_id=last.id,
        )
        caller = replace(self._order.caller, user=first.user)
        order = Order(request, caller, self._order.api, agent=last.agent, called_off=True)
        return _keyed(order, ["continue", last.id])

    def leave(self) -> None:
        if self._feed:
            self._feed.leave()

    async def _read(self, feeds: AsyncIterator[Feed]) -> AsyncGenerator[Progress, None]:
        async for feed in feeds:
            self._feed = feed
            teller = Teller(feed.state)
            shown = self._shown
            self._shown = []
            try:
                if self._request.stream and not feed.state.ended:
                    for event in _still_open(list(teller.tell(shown))):
                        yield event
                while changes := await feed.read():
                    if self._request.stream:
                        for event in teller.tell(changes):
                            yield event
            finally:
                await self._let_go(feed)
            self.states.append(feed.state)
            for warning in feed.state.warnings:
                warnings.warn(warning, stacklevel=1)

    async def _let_go(self, feed: Feed) -> None:
        try:
            if self._delegation and self._delegation.parent.state.called_off:
                with anyio.CancelScope(shield=True), suppress(Problem):  # it has a deadline
                    await self._services.runtime.cancel(feed.state.id, self._order.caller)
        finally:
            feed.leave()

    async def _begin(self, order: Order) -> AsyncIterator[Feed]:
        runtime = self._services.runtime
        held = await runtime.holder_of(order) if order.idempotency_key else None
        yield held or await runtime.start(await self._with_outcomes(order))
        async for feed in self._go_on([]):
            yield feed

    async def _with_outcomes(self, order: Order) -> Order:
        request = order.request
        if request.previous_response_id is None:
            return order
        past = await self._services.sessions.outline(request.previous_response_id, order.caller)
        return replace(order, request=await self._chain.with_outcomes(request, past.items))

    async def _resume(
        self, id: str, approve: Approvals, answer: Reply | None
    ) -> AsyncIterator[Feed]:
        """The feed of a dead process's response ends when its lease has run out."""
        named = await self._services.responses.follow(id, self._order.caller)
        self._check_user(named.state)
        self.states += await self._chain.before(named.state)
        if not Result([named.state], str).ok:
            self._shown = named.take_backlog()
        yield named
        is_given = approve is not None or answer is not None
        answers = answers_to(named.state, approve, answer) if is_given else []
        async for feed in self._go_on(answers):
            yield feed

    async def _go_on(self, given: list[McpApprovalResponse]) -> AsyncIterator[Feed]:
        """Catch up with what has become of the last response, and go on as far as the run can."""
        while True:
            last = self.states[-1]
            ours = type(self._feed) is LiveFeed
            if not ours:
                self._adopt_options()
            if last.ended and last.ended.ended_by == "answer" and Result([last], str).ok:
                return
            feed: Feed | None = None if ours else await self._chain.next(last)
            if feed is None:
                if not ours:
                    await self._check_agent(last)
                answers = given or await self._decide(last)
                if not answers and (ours or not self._may_try_again(last)):
                    return
                feed = await self._continue(answers or unused_approvals(last))
            if given and _differ(given, feed.state):
                why = f"The approvals of {last.id} were already answered otherwise."
                raise Problem(why, status=409)
            given = []
            yield feed

    def _may_try_again(self, last: State) -> bool:
        result = Result([last], str)
        if result.ended_by == "client_calls":
            raise Problem(f"{last.id} waits for its client's calls. Continue it through the API.")
        spent = self._spending is not None and self._spending.exhausted
        failure = last.ended.failure if last.ended else None
        denied = failure is not None and failure.code == GUARD_DENIED
        return not (result.ok or asked_by(last) or last.called_off or spent or denied)

    async def _decide(self, last: State) -> list[McpApprovalResponse]:
        """On its approvals: as the caller of a sub-agent has, or by the callback."""
        asked = {item.id or "": item for item in asked_by(last)}
        known = self._delegation.decisions if self._delegation else {}
        if asked.keys() <= known.keys():
            return responses_for(last, known)
        team = self._order.team
        deciders = self._deciders
        if isinstance(team, RunningTeam):
            deciders = team.deciders_of(last.agent).or_else(deciders)
        callbacks = {
            key: callback for key, item in asked.items() if (callback := deciders.of(item))
        }
        if len(callbacks) < len(asked):
            return []
        decisions = {}
        for key, callback in callbacks.items():
            try:
                decisions[key] = await call_users_function(callback)
            except Exception as error:
                error.add_note(f"Run {last.id} still waits for approval. Answer with resume().")
                with suppress(AttributeError):
                    error.run_id = last.id  # type: ignore[attr-defined]
                raise
        return responses_for(last, decisions)

    async def _continue(self, answers: list[McpApprovalResponse]) -> Feed:
        for answer in answers:
            check_storable(answer)
        parent = self.states[-1].id
        request = replace(self._within_limits(), input=[*answers], previous_response_id=parent)
        order = _keyed(self._order_of(request), ["continue", parent])
        return await self._services.runtime.start(order)

    def _within_limits(self) -> Request:
        """Limits cover a run, so neither a pause nor a crash renews them."""
        unfinished = list(takewhile(_is_unfinished, reversed(self.states)))
        return carried_on(self._request, unfinished[::-1]) if unfinished else self._request

    def _order_of(self, request: Request) -> Order:
        called_by = self._order.called_by or current_call.get()
        return replace(self._order, request=request, called_by=called_by, spending=self._spending)

    def _adopt_options(self) -> None:
        """Another process, or an earlier call, began the last response."""
        logged = options_of(self.states[0].own_request, self.states[-1].own_request)
        self._request = with_options(replace(self._request, **logged), self._options)
        self._spending = self._count_afresh()

    def _count_afresh(self) -> Spending | None:
        limit = self._request.max_total_tokens
        above = None
        if self._delegation and self._delegation.parent.spending:
            above = self._delegation.parent.spending, self._delegation.origin
        if limit is None and above is None:
            return None
        spending = Spending(limit, above)
        for state in self.states:
            spending.note(state)
        return spending

    def _is_served(self, state: State) -> bool:
        """Is this agent the client of a server's own?"""
        served_as = state.requested.served_as
        return served_as is not None and served_as == self._order.request.model

    def _check_user(self, state: State) -> None:
        if self._order.caller.user not in (None, state.requested.user):
            raise not_found("response", state.id)

    async def _check_agent(self, last: State) -> None:
        """Before anything is ordered: the wrong agent would use the run's approvals up."""
        order = self._order
        if self._is_served(last):
            return  # it has its own tools
        began = self.states[0].requested.agent
        if order.team and last.agent in order.team.names:
            order = await order.team.order(last.agent, order, midway=True)
        elif began and began != order.agent:
            raise Problem(f"{last.id} is a run of the agent {began!r}. Resume it with that one.")
        offered = set(map(label_of, order.request.server_tools))
        for call in last.calls.values():
            label = call.ruling.server
            if label in offered or not (call.digest or call.suspended):
                continue
            listed = await order.providers[label].list_tools() if label in order.providers else []
            if call.text.name not in [tool.name for tool in listed]:
                why = f"{last.id} waits on the tool {call.text.name!r}, which this agent lacks."
                raise Problem(f"{why} Resume it with the agent that began it.")


async def user_of(services: Backend, id: str) -> str | None:
    """A resumed run goes on as the user who began it."""
    return (await services.responses.load(checked_id(id), Caller())).requested.user


def _differ(given: list[McpApprovalResponse], state: State) -> bool:
    ours = verdicts(given)
    logged = verdicts(state.request.input)
    if any(each.decision == "change" for each in state.guarded.get(("input", ""), ())):
        return any(bool(logged.get(key)) != bool(verdict) for key, verdict in ours.items())
    return ours != logged


def _keyed(order: Order, name: object, identity: object = None) -> Order:
    return replace(
        order, idempotency_key=json.encode(name).decode(), identity=json.encode(identity)
    )


def _still_open(events: list[Progress]) -> Iterator[Progress]:
    """The starts whose ends are yet to come."""
    finished = {event.call.id for event in events if isinstance(event, CallFinished)}
    for event in events:
        is_open = isinstance(event, CallStarted) and event.call.id not in finished
        if is_open or isinstance(event, Started):
            yield event


def _would_go_on(states: list[State]) -> bool:
    """Does the run wait for an answer, or for its key?"""
    last = states[-1]
    keyed = states[0].requested.idempotency_key is not None
    return bool(asked_by(last)) or (keyed and _is_unfinished(last) and not last.called_off)


def _is_unfinished(state: State) -> bool:
    """Otherwise the model, or a limit that resuming renews, has ended it."""
    ended = state.ended
    failed = ended is not None and ended.failure is not None and not state.stop
    return bool(asked_by(state)) or was_cut_short(state) or failed or is_out_of_tokens(state)
