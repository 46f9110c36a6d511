"""WebSocket mode of /v1/responses: the same view, one JSON frame for each event.

Requests with one `stream_id` form a lane and run in order; lanes run at the same time. The last
unstored response of each lane stays in the connection's memory, where the next can continue it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Annotated, Literal

import anyio
from msgspec import Meta, Struct
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from orchestrator.api.access import authenticate, readmit
from orchestrator.api.body import Json, parse_json, unsupported
from orchestrator.api.endpoint import encode, error_reply, head_bytes, log_refusal, openai_error
from orchestrator.api.responses.request import read_request
from orchestrator.api.responses.variants import api_of, triggers_compaction
from orchestrator.api.responses.view import ResponsesView
from orchestrator.concurrency.tasks import Tasks, open_tasks
from orchestrator.concurrency.waiting import until_first_ends
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem, server_fault
from orchestrator.diagnostics import get_logger
from orchestrator.history.cache import Session
from orchestrator.intake.conversion import convert
from orchestrator.intake.order import Order
from orchestrator.log.pool import asking_tenant
from orchestrator.memory.budget import Share, counting_for, current_share
from orchestrator.memory.large_json import LateJson
from orchestrator.memory.large_work import aside, aside_if_large
from orchestrator.memory.weights import weigh
from orchestrator.runtime.feed import opening
from orchestrator.services import Services

logger = get_logger(__name__)

MAX_REQUESTS = 64  # running or waiting, on one connection
MAX_HELD = 64  # lanes whose last response is remembered
ARRIVING = "orchestrator.arriving"  # in a socket's state: where the server counts a partial frame
LEAVING = "orchestrator.leaving"  # the same, for frames that the client has yet to take
_WATCH_SECONDS = 0.5
_ITEM_BYTES = 64  # as JSON, besides its strings
_POLICY_VIOLATION = 1008
_STREAMED = {"stream": True}
_DATA = b"\ndata: "

Lane = str | None


class Frame(Struct):
    type: str
    stream_id: Annotated[str, Meta(max_length=256)] | None = None
    generate: bool | None = None


class _Waiting(Struct):
    frame: Frame
    body: Json
    size: int
    share: Share


class _Held(Struct):
    session: Session
    size: int


class _Memory:
    """The unstored history of one connection: at most `max_body_bytes`, as a client could send."""

    def __init__(self, services: Services, share: Share) -> None:
        self._services = services
        self._share = share
        self._own_bytes = share.size
        self._lanes: dict[Lane, _Held] = {}

    async def find(self, response_id: str | None) -> _Held | None:
        held = next((h for h in self._lanes.values() if h.session.id == response_id), None)
        if held is None:
            return None
        # It may have begun as a stored session, of which a part is now erased.
        whole = await self._services.sessions.confirmed(held.session)
        if whole is None:
            self.forget(response_id)
            return None
        held.session = whole
        return held

    async def keep(self, lane: Lane, session: Session, parent: _Held | None) -> None:
        new = session.items[len(parent.session.items) :] if parent else session.items
        weight = await aside_if_large(partial(weigh, new))
        size = weight.text + weight.images + len(new) * _ITEM_BYTES + (parent.size if parent else 0)
        lanes = self._lanes
        limit = self._services.settings.max_body_bytes
        lanes.pop(lane, None)
        if size <= limit:
            lanes[lane] = _Held(session, size)
        while len(lanes) > MAX_HELD or sum(held.size for held in lanes.values()) > limit:
            del lanes[next(iter(lanes))]
        self._count()

    def forget(self, response_id: object) -> None:
        self._lanes = {lane: h for lane, h in self._lanes.items() if h.session.id != response_id}
        self._count()

    async def drop_erased(self) -> None:
        for held in list(self._lanes.values()):
            await self.find(held.session.id)

    def _count(self) -> None:
        sizes = (held.session.size for held in self._lanes.values())
        self._share.resize(self._own_bytes + sum(sizes))


class _Socket:
    def __init__(
        self, socket: WebSocket, services: Services, caller: Caller, share: Share, tasks: Tasks
    ) -> None:
        self._caller = caller
        self._socket = socket
        self._services = services
        self._tasks = tasks
        self._memory = _Memory(services, share)
        self._lanes: dict[Lane, deque[_Waiting]] = {}
        self.dismissal: Problem | None = None

    async def serve(self) -> None:
        """Until the client leaves, or its key or token no longer holds."""
        try:
            await until_first_ends(self._receive_all, self._watch)
        finally:
            for queue in self._lanes.values():
                for waiting in queue:
                    waiting.share.release()

    async def _receive_all(self) -> None:
        while await self._receive_next():
            pass

    async def _receive_next(self) -> bool:
        """A call of its own, or an idle socket would hold its last frame, uncounted."""
        message = await self._socket.receive()
        if message["type"] != "websocket.receive":
            return False
        self._socket.scope["state"][ARRIVING].resize(0)
        data = message.pop("bytes", None) or (message.pop("text", None) or "").encode()
        await self._receive(data)
        return True

    async def _watch(self) -> None:
        """A socket outlives the check of its key, and what it holds may be erased meanwhile."""
        while True:
            try:
                # Turns that run when a token expires may finish. No further one begins.
                if not (self._caller.token and self._lanes):
                    readmit(self._caller, self._services)
            except Problem as problem:
                self.dismissal = problem
                return
            with suppress(Problem):
                await self._memory.drop_erased()
            await anyio.sleep(_WATCH_SECONDS)

    async def _receive(self, data: bytes) -> None:
        lane: Lane = None
        try:
            with counting_for(self._services.capacity.share_for(self._caller.tenant)) as share:
                share.realm = self._caller.realm
                body = await parse_json(data, self._services.settings, share)
                frame = convert(body, Frame)
                lane = frame.stream_id
                if frame.type == "response.create":
                    self._enqueue(_Waiting(frame, body, len(data), share))
                elif frame.type == "response.steer":
                    await self._send(lane, [encode(_steering_refused(body))])
                else:
                    raise unsupported("type", "Send frames of type `response.create`.")
        except Problem as problem:
            await self._send_error(lane, problem)

    def _enqueue(self, request: _Waiting) -> None:
        sizes = [each.size for queue in self._lanes.values() for each in queue]
        limit = self._services.settings.max_body_bytes
        if len(sizes) >= MAX_REQUESTS or sum(sizes) + request.size > limit:
            why = (
                f"A connection holds at most {MAX_REQUESTS} unfinished requests, of max_body_bytes "
                f"({limit}) together. Wait for one to end."
            )
            raise Problem(why, status=429, code="rate_limit_exceeded")
        lane = request.frame.stream_id
        if lane not in self._lanes:
            self._lanes[lane] = deque()
            self._tasks.start("serve a lane", partial(self._work, lane))
        request.share.hold()
        self._lanes[lane].append(request)

    async def _work(self, lane: Lane) -> None:
        queue = self._lanes[lane]
        while queue:
            current_share.set(queue[0].share)
            try:
                await self._respond(queue[0])
            except Exception as error:
                self._memory.forget(queue[0].body.get("previous_response_id"))
                await self._send_error(lane, _as_problem(error))
            queue.popleft().share.release()
        del self._lanes[lane]

    async def _respond(self, waiting: _Waiting) -> None:
        lane = waiting.frame.stream_id
        caller = readmit(self._caller, self._services)
        request, ignored = await aside_if_large(partial(read_request, waiting.body | _STREAMED))
        triggered = triggers_compaction(waiting.body)
        purpose: Literal["respond", "compact"] = "compact" if triggered else "respond"
        waiting.body = {"previous_response_id": request.previous_response_id}
        if request.background:
            raise unsupported("background", "Create a background response over HTTP.")
        parent = await self._memory.find(request.previous_response_id)
        order = Order(
            request,
            caller,
            api_of(self._socket.headers, self._services.settings),
            purpose="hold" if waiting.frame.generate is False else purpose,
            ignored_tools=ignored,
            held=parent.session if parent else None,
        )
        ended: list[Session] = []
        feed = await self._services.runtime.start(order, ended.append)
        try:
            late = LateJson()
            view = ResponsesView(feed.state, encode=late.encode)
            changes = await opening(feed)
            while changes:
                if ended:  # before the client hears of the end, and continues on another lane
                    await self._memory.keep(lane, ended.pop(), parent)
                events = map(_payload, view.frames(changes))
                if late.has_marks:
                    await self._send_large(lane, events, late)
                else:
                    await self._send(lane, events)
                changes = await feed.read()
        finally:
            feed.leave()
        if feed.state.status == "failed":
            self._memory.forget(request.previous_response_id)

    async def _send(self, lane: Lane, events: Iterable[bytes]) -> None:
        end = b"}" if lane is None else b',"stream_id":%b}' % encode(lane)
        # If the client has gone, `serve` is about to hear of it.
        with suppress(WebSocketDisconnect, RuntimeError):
            for event in events:
                await self._socket.send_text((event[:-1] + end).decode())

    async def _send_large(self, lane: Lane, outlines: Iterable[bytes], late: LateJson) -> None:
        """A frame has to be whole, so each is made only when the last has been sent."""

        def whole(outline: bytes) -> bytes:
            return b"".join(late.pieces(outline))

        for outline in outlines:
            await self._send(lane, [await aside(partial(whole, outline))])
        late.clear()

    async def _send_error(self, lane: Lane, problem: Problem) -> None:
        log_refusal(problem, "WS", ROUTE.path, self._caller.tenant)
        await self._send(lane, [_error_event(problem)])


def _error_event(problem: Problem) -> bytes:
    return encode({"type": "error", "status": problem.status, **openai_error(problem)})


def _payload(frame: bytes) -> bytes:
    """The JSON of a server-sent event."""
    return frame[frame.index(_DATA) + len(_DATA) : -2]


def _as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    logger.error("request failed", path=ROUTE.path, exc_info=error)
    return server_fault()


def _steering_refused(body: Json) -> Json:
    why = "A running response cannot be steered. Send this input in the next response.create."
    return {
        "type": "response.steer.failed",
        "sequence_number": 0,
        "steer": {key: body.get(key) for key in ("previous_response_id", "input")},
        "error": {
            "type": "invalid_request_error",
            "code": "steering_not_supported",
            "message": why,
        },
    }


@asynccontextmanager
async def admitted(socket: WebSocket) -> AsyncIterator[tuple[Caller, Share] | None]:
    """Accept a socket, and count what it holds. None if it has been refused."""
    services: Services = socket.app.state.services
    try:
        caller = await authenticate(socket, services, "tenant")
        asking_tenant.set(caller.tenant)
        share = services.capacity.enter(caller.tenant, head_bytes(socket.scope))
    except Problem as problem:
        log_refusal(problem, "WS", socket.url.path)
        await socket.send_denial_response(error_reply(problem))
        yield None
        return
    state = socket.scope.setdefault("state", {})
    state[ARRIVING] = services.capacity.share_for(caller.tenant)
    state[LEAVING] = services.capacity.share_for(caller.tenant)
    try:
        await socket.accept()
        yield caller, share
    finally:
        state.pop(ARRIVING).release()
        state.pop(LEAVING).release()
        services.capacity.leave(share)


async def converse(socket: WebSocket) -> None:
    async with admitted(socket) as entry:
        if entry is None:
            return
        async with open_tasks() as tasks:  # leaving cancels whatever the client still has running
            served = _Socket(socket, socket.app.state.services, *entry, tasks)
            await served.serve()
        if served.dismissal:
            with suppress(WebSocketDisconnect, RuntimeError):
                await socket.send_text(_error_event(served.dismissal).decode())
                await socket.close(_POLICY_VIOLATION)


ROUTE = WebSocketRoute("/v1/responses", converse)
