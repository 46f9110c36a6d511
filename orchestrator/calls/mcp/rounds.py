"""A call that takes more than one request: its tool asks the user, or runs as a task.

    the server's reply   what is kept                     the next request
    input_required       its opaque state                 the call, with that state and the answers
    a task               its id, in the log at once       a poll, which is safe to repeat
    a task that asks     its id                           the answers, and then a poll

After a handshake a question comes while its call is open. `open_calls` makes that look like the
first row, with a state that only that connection knows.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Literal

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.calls.provider import CallContext, Returned
from orchestrator.calls.questions import told_of_decline, with_notice
from orchestrator.core import events as ev
from orchestrator.core.elicitation import ELICITATION, Elicitation, elicitation_in
from orchestrator.core.items import ProtocolError
from orchestrator.core.results import outcome_unknown, tool_error

HELD = "orchestrator/held"  # in a reply: the call is open on its connection
UNPLACED = "orchestrator/unplaced"  # in a reply: a question was declined, as nobody's for certain
VISIT_FIRST = "orchestrator/visit-first"  # in a reply: the call was refused until a page is visited

LONGEST_POLL_SECONDS = 30.0

_FAULT = "orchestrator/fault"
_MAY_PASS = "orchestrator/may-pass"
_INVALID_PARAMS = -32602  # also what servers say to a state that has expired
_MOST_ROUNDS = 10  # with nobody asked in between
_MOST_QUESTIONS = 16
_LONGEST_QUESTION = 100_000
_FIRST_POLL_SECONDS = 0.01  # servers suggest seconds, also for a tool that takes none
_USUAL_POLL_SECONDS = 1.0
_OUTAGE_SECONDS = 300.0  # for which polls may fail
_CANCEL_SECONDS = 2.0

Fields = dict[str, Any]


class CallPlace(Struct, frozen=True, omit_defaults=True):
    """Where a call paused. It is logged, though encrypted, so it has no credential."""

    connection: str
    process: str | None = None  # its address in `relay`
    configured: str | None = None  # these three as in its `Target`
    holder: str | None = None
    url: str | None = None  # only if that is all it takes to reach the server
    url_digest: str | None = None


class NextRequest(Struct, frozen=True):
    """One that follows a call's first."""

    method: Literal["tools/call", "tasks/get", "tasks/update", "tasks/cancel"] = "tools/call"
    state: str | None = None
    responses: Fields | None = None
    task: str | None = None
    is_held: bool = False
    place: CallPlace | None = None


class Unfinished(Returned, frozen=True, kw_only=True):
    """A reply that is not the call's result."""

    reply: Fields
    place: CallPlace | None = None


class KeptCall(Struct, frozen=True, omit_defaults=True):
    state: str | None = None
    task: str | None = None
    is_held: bool = False
    visit_first: bool = False
    notice: str | None = None
    place: CallPlace | None = None


def unfinished(reply: Fields, place: CallPlace | None = None) -> Unfinished:
    return Unfinished("ok", ev.CallResult(), reply=reply, place=place)


class Rounds:
    def __init__(
        self,
        send: Callable[[NextRequest | None], Awaitable[Returned]],
        label: str,
        tool: str,
        context: CallContext,
        task_seconds: float,
    ) -> None:
        self._send = send
        self._label = label
        self._tool = tool
        self._context = context
        self._task_seconds = task_seconds
        self._notice: str | None = None
        self._has_declined = False
        self._task: str | None = None
        self._status: str | None = None
        self._place: CallPlace | None = None

    async def resume(self, suspension: ev.Suspension) -> Returned | ev.Suspension:
        kept = msgspec.json.decode(suspension.kept, type=KeptCall)
        self._notice = kept.notice
        self._place = kept.place
        responses = {answer.question: _response(answer) for answer in suspension.answers}
        self._task = kept.task
        if kept.task and not kept.is_held:
            return self._noted(await self._follow(kept.task, responses))
        if kept.visit_first:
            if all(answer.approved for answer in suspension.answers):
                return await self.go_on(await self._send(None))
            return self._noted(_failed("The tool needs a visit to a page, which was declined."))
        returned = await self._send(self._next_round(kept, responses))
        if kept.task and returned.outcome in ("not_run", "unknown"):
            return self._noted(await self._follow(kept.task, {}))
        if kept.is_held and returned.outcome == "not_run":
            why = "The connection on which the tool waited for its answer is lost."
            returned = _unknown(why)
        elif kept.state and not kept.is_held and _error_code(returned) == _INVALID_PARAMS:
            if not all(answer.approved for answer in suspension.answers):
                return self._noted(_failed("The tool had a question, which was declined."))
            returned = await self._send(None)  # it has not run, and asks anew
        return await self.go_on(returned)

    async def go_on(self, returned: Returned) -> Returned | ev.Suspension:
        """From a reply, until there is a result or a person has to answer."""
        for number in range(_MOST_ROUNDS):
            if not isinstance(returned, Unfinished):
                return self._noted(returned)
            self._notice = returned.result.notice or self._notice
            self._place = returned.place
            reply = returned.reply
            if reply["resultType"] == "task":
                return self._noted(await self._begin_task(reply))
            state = reply.get("requestState")
            kept = KeptCall(
                state if isinstance(state, str) else None,
                self._task,
                is_held=HELD in reply,
                visit_first=VISIT_FIRST in reply,
            )
            self._has_declined |= UNPLACED in reply
            responses = None
            if reply.get("inputRequests"):
                suspension = self._asking(reply["inputRequests"], kept)
                if suspension:
                    return suspension
                if not kept.is_held:
                    return self._noted(_cannot_be_asked())
                responses = {key: {"action": "decline"} for key in reply["inputRequests"]}
            await anyio.sleep(_FIRST_POLL_SECONDS * (2**number - 1))
            request = self._next_round(kept, responses)
            # Earlier rounds have run, so a 401 now does not let the whole call be sent again.
            returned = replace(await self._send(request), rejection=None)
        if isinstance(returned, Unfinished):
            why = f"The tool had no result after {_MOST_ROUNDS} rounds."
            returned = _unknown(why) if HELD in returned.reply else _failed(why)
        return self._noted(returned)

    def _next_round(self, kept: KeptCall, responses: Fields | None) -> NextRequest:
        return NextRequest(
            state=kept.state, responses=responses, is_held=kept.is_held, place=self._place
        )

    def _noted(self, outcome: Returned | ev.Suspension) -> Returned | ev.Suspension:
        if isinstance(outcome, ev.Suspension):
            return outcome
        if self._has_declined:
            why = "several calls shared the connection, and it did not say which it was for"
            outcome = with_notice(outcome, "Call the tool again if it needed an answer.")
            outcome = told_of_decline(outcome, why)
        notice = self._notice
        self._notice = None
        self._has_declined = False
        return with_notice(outcome, notice)

    def _asking(self, requests: object, kept: KeptCall) -> ev.Suspension | None:
        """None unless each request is a question that can be shown."""
        if not isinstance(requests, dict) or len(requests) > _MOST_QUESTIONS:
            return None
        questions = []
        for key, request in requests.items():
            arguments = _question(self._tool, request)
            if arguments is None:
                return None
            questions.append(ev.Question(key, self._label, ELICITATION, arguments))
        polls = kept.task is not None
        return ev.Suspension(self._encoded(kept), questions, polls=polls, is_open=kept.is_held)

    def _encoded(self, kept: KeptCall) -> str:
        return msgspec.json.encode(replace(kept, notice=self._notice, place=self._place)).decode()

    async def _begin_task(self, reply: Fields) -> Returned | ev.Suspension:
        task = reply.get("taskId")
        if not isinstance(task, str) or not task:
            return _unknown("The MCP server began a task, and did not name it.")
        self._report_status(reply)
        return await self._follow(task, {})

    def _report_status(self, reply: Fields) -> None:
        """It is all the progress that a task has. Each poll repeats it."""
        status = reply.get("statusMessage")
        report = self._context.report_progress
        if report and status and isinstance(status, str) and status != self._status:
            self._status = status
            report(ev.Progress(message=status))

    async def _follow(self, task: str, responses: Fields) -> Returned | ev.Suspension:
        context = self._context
        self._task = task
        if context.checkpoint and not responses:
            context.checkpoint(self._encoded(KeptCall(task=task)))
        try:
            with anyio.move_on_after(self._task_seconds):
                return await self._poll(task, responses)
        except anyio.get_cancelled_exc_class():
            if context.parent and context.parent.state.called_off:
                await self._cancel(task)
            raise
        await self._cancel(task)
        return _unknown(f"The tool's task did not end within {self._task_seconds:g} s.")

    async def _poll(self, task: str, responses: Fields) -> Returned | ev.Suspension:
        pause = _FIRST_POLL_SECONDS
        longest = _USUAL_POLL_SECONDS
        answered = set(responses)  # a server may go on showing these for a moment
        heard_at = anyio.current_time()
        while True:
            request = NextRequest("tasks/get", task=task)
            if responses:
                request = NextRequest("tasks/update", task=task, responses=responses)
            returned = await self._send(request)
            if returned.outcome == "not_run":
                returned = poll_fault("its server cannot be reached", may_pass=True)
            if not isinstance(returned, Unfinished):
                return returned
            reply = returned.reply
            self._place = returned.place or self._place
            if HELD in reply:
                return await self.go_on(returned)
            self._report_status(reply)
            status = reply.get("status")
            if _FAULT in reply:
                is_out = anyio.current_time() - heard_at > _OUTAGE_SECONDS
                if is_out or not (reply[_MAY_PASS] or responses):
                    return _unknown(f"The tool's task cannot be followed: {reply[_FAULT]}.")
                if not reply[_MAY_PASS]:  # it may have ended, or have had these answers already
                    responses = {}
                    answered = set()
            elif responses:
                responses = {}
                if self._context.checkpoint:
                    self._context.checkpoint(self._encoded(KeptCall(task=task)))
            elif status == "input_required" and (asked := _new_requests(reply, answered)):
                suspension = self._asking(asked, KeptCall(task=task))
                if suspension is None:
                    await self._cancel(task)
                return suspension or _cannot_be_asked()
            else:
                longest = _poll_seconds(reply)
            if _FAULT not in reply:
                heard_at = anyio.current_time()
            await anyio.sleep(pause)
            pause = min(pause * 1.5, longest)

    async def _cancel(self, task: str) -> None:
        with anyio.move_on_after(_CANCEL_SECONDS, shield=True):
            await self._send(NextRequest("tasks/cancel", task=task))


def poll_fault(reason: str, *, may_pass: bool) -> Unfinished:
    """A request about a task has failed, which says nothing of the task."""
    return unfinished({_FAULT: reason, _MAY_PASS: may_pass})


def _new_requests(reply: Fields, answered: set[str]) -> Fields:
    requests = reply.get("inputRequests")
    if not isinstance(requests, dict):
        return {}
    return {key: request for key, request in requests.items() if key not in answered}


def _poll_seconds(reply: Fields) -> float:
    wished = reply.get("pollIntervalMs")
    if not isinstance(wished, int | float):
        return _USUAL_POLL_SECONDS
    return max(5 * _FIRST_POLL_SECONDS, min(wished, 1000 * LONGEST_POLL_SECONDS) / 1000)


def _question(tool: str, request: object) -> str | None:
    """The arguments of its approval request."""
    match request:
        case {"method": "elicitation/create", "params": {"mode": "url", "url": url} as params}:
            asked = Elicitation(tool, params.get("message", ""), url=url)
        case {"method": "elicitation/create", "params": dict(params)}:
            schema = params.get("requestedSchema") or {"type": "object"}
            asked = Elicitation(tool, params.get("message", ""), schema)
        case _:
            return None
    arguments = asked.arguments
    is_fit = len(arguments) <= _LONGEST_QUESTION and elicitation_in(ELICITATION, arguments)
    return arguments if is_fit else None


def _response(answer: ev.Answer) -> Fields:
    if not answer.approved:
        return {"action": "decline"}
    return {"action": "accept"} | ({} if answer.values is None else {"content": answer.values})


def _error_code(returned: Returned) -> int | None:
    error = returned.result.error
    return error.code if isinstance(error, ProtocolError) else None


def _cannot_be_asked() -> Returned:
    return _failed("The tool asks for input that is neither a form nor a web page to visit.")


def _failed(why: str) -> Returned:
    return Returned("error", ev.CallResult(error=tool_error(why)))


def _unknown(why: str) -> Returned:
    return Returned("unknown", outcome_unknown(why))
