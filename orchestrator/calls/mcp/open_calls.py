"""The calls that are open on one connection of the handshake revisions, and their questions.

There a server asks while its call is open, and the answer has to go back on the same connection.
So such a call runs in a task of the connection's, and is *held* there while its response has ended
to wait for a person. Nothing of this outlives the process, and others reach it through `relay`.

A question names its task, but not its call. Over streamable HTTP it comes in that call's reply.
Otherwise it is shown only if every call that may have asked is the same owner's, or is declined.
A call that was given up may still ask, so it counts for as long as the connection lasts.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from secrets import token_hex

from orchestrator.calls.mcp.faults import HttpStatus, NoReply
from orchestrator.calls.mcp.rounds import HELD, UNPLACED, Fields
from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.waiting import scope_type
from orchestrator.core.elicitation import ELICITATION

_DECLINE = {"action": "decline"}
_MOST_HELD = 256
_running: ContextVar[_OpenCall | None] = ContextVar("open_call", default=None)


class _Asked:
    def __init__(self, params: Fields, candidates: list[_OpenCall]) -> None:
        self.key = token_hex(8)
        self.params = params
        self.candidates = candidates  # the calls that may have asked it
        self.shown_by: _OpenCall | None = None
        self.answer: asyncio.Future[Fields] = asyncio.get_running_loop().create_future()


class _OpenCall:
    def __init__(self, owner: object, token: str | None, task: str | None) -> None:
        self.token = token
        self.task = task  # for whose result it waits
        self.owner = owner
        self.scope = scope_type()()
        self.news = asyncio.Event()
        self.outcome: Fields | Exception | None = None
        self.carried: set[str] = set()  # the ids of the server's requests that came in its reply
        self.missed_question = False


def note_carried(request_id: int | str) -> None:
    """For a transport: the reply that this task is reading has a request of the server's in it."""
    call = _running.get()
    if call:
        call.carried.add(str(request_id))


def _task_named_in(params: Fields) -> str | None:
    match params:
        case {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": str(task)}}}:
            return task
    return None


class OpenCalls:
    def __init__(self, hold_seconds: float) -> None:
        self._hold_seconds = hold_seconds
        self._open: dict[_OpenCall, None] = {}
        self._held: dict[str, _OpenCall] = {}  # also those that have ended meanwhile
        self._asked: list[_Asked] = []
        self._abandoned: set[object] = set()  # the owners of calls that may still run, and ask

    @property
    def only_abandoned_remain(self) -> bool:
        """Is a call that was given up all that would get other owners' questions declined?"""
        return not self._open and bool(self._abandoned - {None})

    @property
    def holds_calls(self) -> bool:
        now = asyncio.get_running_loop().time()
        return any(call.scope.deadline > now for call in self._held.values())

    def knows_call_of(self, request_id: int | str, params: Fields) -> bool:
        is_carried = any(str(request_id) in call.carried for call in self._open)
        return is_carried or _task_named_in(params) is not None

    async def send(
        self,
        tasks: Tasks,
        owner: object,
        request: Callable[[], Awaitable[Fields]],
        token: str | None = None,
        *,
        is_sent: bool = False,
        task: str | None = None,
    ) -> Fields:
        """Its result, or a reply that asks for input, as a stateless server's would.

        If it `is_sent`, `request` only reads the reply, and runs in any case so as to close it.
        """
        call = _OpenCall(owner, token, task)
        self._open[call] = None
        variables = copy_context()

        async def run() -> None:
            previous = [(each, each.set(value)) for each, value in variables.items()]
            previous.append((_running, _running.set(call)))
            try:
                await self._run(call, request, is_sent)
            finally:
                for variable, value in reversed(previous):
                    variable.reset(value)

        tasks.start_reusing("mcp call", run)
        return await self._wait(call)

    def token_of(self, state: str | None) -> str | None:
        """Under which a held call reports its progress."""
        return self._held[state].token if state in self._held else None

    async def resume(self, state: str, responses: Fields) -> Fields:
        call = self._held.pop(state, None)
        if call is None:
            raise NoReply("the connection on which it waited for its answer is gone")
        call.scope.deadline = math.inf
        for asked in self._asked:
            if asked.shown_by is call and asked.key in responses and not asked.answer.done():
                asked.answer.set_result(responses[asked.key])
        return await self._wait(call)

    async def decline(self, state: str) -> None:
        """Nobody will answer a held call. It is cancelled if it does not end soon by itself."""
        call = self._held.get(state)
        if call is None:
            return
        try:
            with suppress(Exception):  # whatever it ends with, nobody waits for that
                reply = await self.resume(state, dict.fromkeys(self._requests_of(call), _DECLINE))
                if HELD in reply and self._held.get(reply["requestState"]) is call:
                    del self._held[reply["requestState"]]
        finally:
            call.scope.cancel()

    async def answer(self, request_id: int | str, params: Fields) -> Fields:
        """For the SDK's callback, which is cancelled if the server stops waiting."""
        candidates = [call for call in self._open if str(request_id) in call.carried]
        task = None if candidates else _task_named_in(params)
        if task:  # which may ask between two polls, while only other users' calls are open
            candidates = [call for call in self._open if call.task == task]
            if not candidates:
                return _DECLINE
        if not candidates:
            candidates = list(self._open)
            if len({call.owner for call in candidates} | self._abandoned) > 1 or not candidates:
                for call in candidates:
                    call.missed_question = True
                return _DECLINE
        asked = _Asked(params, candidates)
        self._asked.append(asked)
        try:
            self._place_questions()
            return await asked.answer
        finally:
            self._asked.remove(asked)

    def close(self) -> None:
        for call in list(self._open):
            call.scope.cancel()
            self._end(call, NoReply("the connection was lost"))

    async def _run(
        self, call: _OpenCall, request: Callable[[], Awaitable[Fields]], is_sent: bool
    ) -> None:
        outcome: Fields | Exception | None = None
        try:
            with call.scope:
                if is_sent or not call.scope.cancel_called:
                    outcome = await request()
        except Exception as error:
            outcome = error
        finally:
            may_run_on = outcome is None or isinstance(outcome, NoReply | HttpStatus)
            if may_run_on and len(self._abandoned) < 2:
                self._abandoned.add(call.owner)
            self._end(call, NoReply("the call was given up") if outcome is None else outcome)

    def _end(self, call: _OpenCall, outcome: Fields | Exception) -> None:
        if call not in self._open:
            return
        del self._open[call]
        call.outcome = outcome
        call.news.set()
        if self._asked:
            self._place_questions()

    def _place_questions(self) -> None:
        """Of one owner's calls, those that have not asked end in time. The rest show a question."""
        waiting = [asked for asked in self._asked if not asked.answer.done()]
        showing = {asked.shown_by for asked in waiting}
        unplaced = [asked for asked in waiting if asked.shown_by is None]
        for asked in waiting:
            if asked.shown_by:
                if asked.shown_by not in self._open:
                    asked.answer.set_result({"action": "cancel"})
                continue
            left = [call for call in asked.candidates if call in self._open]
            free = [call for call in left if call not in showing] or left
            rivals = [
                each for each in unplaced if not each.shown_by and set(free) & set(each.candidates)
            ]
            if not free:
                asked.answer.set_result(_DECLINE)
            elif len(free) <= len(rivals):
                asked.shown_by = free[0]
                showing.add(free[0])
                free[0].news.set()

    async def _wait(self, call: _OpenCall) -> Fields:
        try:
            while True:
                requests = self._requests_of(call) if self._asked else None
                if requests or call.missed_question:
                    return self._hold(call, requests)
                if isinstance(call.outcome, Exception):
                    raise call.outcome
                if call.outcome is not None:
                    return call.outcome
                call.news.clear()
                await call.news.wait()
        except asyncio.CancelledError:
            call.scope.cancel()
            raise

    def _requests_of(self, call: _OpenCall) -> Fields:
        shown = [each for each in self._asked if each.shown_by is call and not each.answer.done()]
        return {each.key: {"method": ELICITATION, "params": each.params} for each in shown}

    def _hold(self, call: _OpenCall, requests: Fields | None) -> Fields:
        state = token_hex(16)
        reply = {"resultType": "input_required", "requestState": state, HELD: True}
        if len(self._held) >= _MOST_HELD:
            self._held.pop(next(iter(self._held))).scope.cancel()
        self._held[state] = call
        call.scope.deadline = asyncio.get_running_loop().time() + self._hold_seconds
        if requests:
            return reply | {"inputRequests": requests}
        call.missed_question = False
        return reply | {UNPLACED: True}
