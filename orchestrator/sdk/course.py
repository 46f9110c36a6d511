"""The course of a run: its first response, and the children that approvals and crashes call for."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, TypeGuard

from anyio import to_thread
from msgspec.structs import replace

from orchestrator.core.items import Item, McpApprovalRequest, McpApprovalResponse
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.core.state import State
from orchestrator.runtime.caller import Caller
from orchestrator.sdk.events import Progress, progress
from orchestrator.sdk.options import checked_id
from orchestrator.sdk.result import Call, Result
from orchestrator.tools.python import current_call
from orchestrator.tools.server import ToolServer

if TYPE_CHECKING:
    from orchestrator.runtime.feed import Feed
    from orchestrator.runtime.service import Runtime

Decision = bool | str  # only True approves; text is a reason to deny, which the model is told
Approver = Callable[[Call], Decision | Awaitable[Decision]]
Approvals = bool | Mapping[str, Decision] | None


class Course:
    def __init__(
        self,
        runtime: Runtime,
        request: Request,
        servers: Mapping[str, ToolServer],
        approver: Approver | None,
    ) -> None:
        self.states: list[State] = []  # of the responses that have ended
        self.runtime = runtime
        self._request = request
        self._servers = servers
        self._approver = approver
        self._feed: Feed | None = None

    def begin(self, items: list[Item], session: str | None) -> AsyncGenerator[Progress, None]:
        parent = None if session is None else checked_id(session)
        request = replace(self._request, input=items, previous_response_id=parent)
        return self._read(self._begin(request))

    def resume(self, id: str, decisions: Approvals) -> AsyncGenerator[Progress, None]:
        return self._read(self._resume(checked_id(id), decisions))

    def leave(self) -> None:
        if self._feed:
            self._feed.leave()

    async def _read(self, feeds: AsyncIterator[Feed]) -> AsyncGenerator[Progress, None]:
        async for feed in feeds:
            self._feed = feed
            try:
                while changes := await feed.read():
                    if self._request.stream:
                        for event in progress(feed.state.id, changes):
                            yield event
            finally:
                feed.leave()
            self.states.append(feed.state)

    async def _begin(self, request: Request) -> AsyncIterator[Feed]:
        yield await self._start(request)
        while feed := await self._ask():
            yield feed

    async def _resume(self, id: str, decisions: Approvals) -> AsyncIterator[Feed]:
        """Catch up with whatever has become of the response, and go on from there.

        The feed of a dead process's response ends when its lease has run out and it is closed.
        """
        yield await self.runtime.follow(id, Caller())
        answers = None if decisions is None else _answers(self.states[0], decisions)
        while child := await self._continuation():
            given = [item for item in child.state.request.input if _is_answer(item)]
            if answers and _verdicts(answers) != _verdicts(given):
                raise Problem(f"The approvals of {id} were already answered otherwise.", status=409)
            answers = None
            yield child
        last = Result(self.states[-1:], str)
        if last.ended_by == "client_calls":
            raise Problem(f"{last.id} waits for its client's calls. Continue it through the API.")
        if answers or not (last.ok or last.approvals):
            yield await self._continue(answers or [])
        while feed := await self._ask():
            yield feed

    async def _continuation(self) -> Feed | None:
        """The child that carries the last response on, if some process has begun one."""
        for child in await self.runtime.reader.children(self.states[-1].requested):
            feed = await self.runtime.follow(child, Caller())
            if carries_on(feed.state):
                return feed
        return None

    async def _ask(self) -> Feed | None:
        """Put the last response's approvals to the callback, if there are both."""
        asked = _asked(self.states[-1])
        if not asked or not (approver := self._approver):
            return None
        decisions = {}
        for call in map(Call.of, asked):
            decision = (
                approver(call)
                if inspect.iscoroutinefunction(approver)
                else await to_thread.run_sync(approver, call, abandon_on_cancel=True)
            )
            decisions[call.id] = await decision if inspect.isawaitable(decision) else decision
        return await self._continue(_answers(self.states[-1], decisions))

    async def _continue(self, answers: list[McpApprovalResponse]) -> Feed:
        parent = self.states[-1].id
        request = replace(self._within_limits(), input=[*answers], previous_response_id=parent)
        try:
            # Of two processes that carry one response on, the second follows the first.
            return await self._start(request, idempotency_key=f"continue {parent}")
        except Problem as problem:
            if problem.code != "idempotency_conflict":
                raise
            why = f"Another process is carrying {parent} on. Resume it again to wait for that."
            raise Problem(why, status=409, code=problem.code) from None

    def _within_limits(self) -> Request:
        """Limits cover a run, so asking for approval does not renew them."""
        request, paused = self._request, list[State]()
        for state in reversed(self.states):
            if not _asked(state):
                break
            paused.append(state)
        if not paused:
            return request
        rounds = sum(len(state.generations) for state in paused)
        actions = [call.ruling.action for state in paused for call in state.calls.values()]
        calls = actions.count("dispatch")  # those now approved will count in the child
        tokens = sum(state.usage.output_tokens for state in paused)
        most_calls, most_tokens = request.max_tool_calls, request.max_output_tokens
        spent = rounds >= self.runtime.settings.max_iterations
        spent |= most_calls is not None and calls >= most_calls
        return replace(
            request,
            tool_choice="none" if spent else "auto",
            max_tool_calls=most_calls and max(1, most_calls - calls),
            max_output_tokens=most_tokens and max(1, most_tokens - tokens),
        )

    async def _start(self, request: Request, idempotency_key: str | None = None) -> Feed:
        from orchestrator.runtime.admission import Order  # loaded by now, with the runtime

        order = Order(
            request,
            api="sdk",
            servers=self._servers,
            called_by=current_call.get(),
            idempotency_key=idempotency_key,
        )
        return await self.runtime.start(order)


def carries_on(state: State) -> bool:
    """Is it part of its parent's run? Otherwise it brings a new question."""
    first = state.requested
    resumed = first.parent is not None and first.purpose == "respond"
    return resumed and all(map(_is_answer, state.request.input))


def _is_answer(item: Item) -> TypeGuard[McpApprovalResponse]:
    return isinstance(item, McpApprovalResponse)


def _asked(state: State) -> list[McpApprovalRequest]:
    if not state.ended or state.ended.ended_by != "approval":
        return []
    return [item for item in state.output if isinstance(item, McpApprovalRequest)]


def _verdicts(answers: list[McpApprovalResponse]) -> dict[str, bool]:
    return {answer.approval_request_id: answer.approve for answer in answers}


def _answers(state: State, decisions: bool | Mapping[str, Decision]) -> list[McpApprovalResponse]:
    asked = [item.id or "" for item in _asked(state)]
    if not asked:
        raise Problem(f"{state.id} does not wait for approval. Resume it without approve=.")
    if isinstance(decisions, bool):
        decisions = dict.fromkeys(asked, decisions)
    if not isinstance(decisions, Mapping) or decisions.keys() != set(asked):
        raise Problem(f"approve= takes True, False or a decision for each of: {', '.join(asked)}.")
    return [
        McpApprovalResponse(
            approval_request_id=key,
            approve=decision is True,
            reason=decision if isinstance(decision, str) else None,
        )
        for key, decision in sorted(decisions.items())
    ]
