"""WebSocket mode of /v1/responses: the same view, one JSON frame for each event.

Requests with one `stream_id` form a lane and run in order; lanes run at the same time. The last
unstored response of each lane stays in the connection's memory, where the next can continue it.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from orchestrator.api.access import authenticate, invalid_key
from orchestrator.api.body import Json, convert, parse_json, unsupported
from orchestrator.api.endpoint import encode, error_reply, openai_error
from orchestrator.api.responses.request import read_request
from orchestrator.api.responses.view import ResponsesView
from orchestrator.core.problems import Problem
from orchestrator.logs import get_logger
from orchestrator.runtime.admission import Order
from orchestrator.runtime.caller import Caller
from orchestrator.runtime.capacity import Share
from orchestrator.runtime.feed import opening
from orchestrator.runtime.service import Runtime
from orchestrator.runtime.sessions import Session

logger = get_logger(__name__)

MAX_REQUESTS = 64  # running or waiting, on one connection
MAX_HELD = 64  # lanes whose last response is remembered
ARRIVING = "orchestrator.arriving"  # in a socket's state: where the server counts a partial frame
_WATCH_SECONDS = 0.5
_POLICY_VIOLATION = 1008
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
    erasures: int  # the runtime's count when it was last known to be whole


class _Memory:
    """The unstored history of one connection: at most `max_body_bytes`, as a client could send."""

    def __init__(self, runtime: Runtime, share: Share) -> None:
        self._runtime = runtime
        self._share = share
        self._lanes: dict[Lane, _Held] = {}

    async def find(self, response_id: str | None) -> _Held | None:
        held = next((h for h in self._lanes.values() if h.session.id == response_id), None)
        if held and held.erasures != (erasures := self._runtime.eraser.erasures):
            # It may have begun as a stored session, of which a part is now erased.
            if await self._runtime.reader.has_erasure(held.session.root):
                self.forget(response_id)
                return None
            held.erasures = erasures
        return held

    def keep(self, lane: Lane, session: Session, parent: _Held | None, erasures: int) -> None:
        new = session.items[len(parent.session.items) :] if parent else session.items
        size = len(encode(new)) + (parent.size if parent else 0)
        lanes, limit = self._lanes, self._runtime.settings.max_body_bytes
        lanes.pop(lane, None)
        if size <= limit:
            lanes[lane] = _Held(session, size, erasures)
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
        self._share.resize(sum(held.size for held in self._lanes.values()))


class _Connection:
    def __init__(self, socket: WebSocket, runtime: Runtime, caller: Caller, share: Share) -> None:
        self._caller = caller
        self._socket = socket
        self._runtime = runtime
        self._memory = _Memory(runtime, share)
        self._lanes: dict[Lane, deque[_Waiting]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Until the client leaves, which cancels whatever it still has running."""
        self._tasks.add(asyncio.create_task(self._watch()))
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                await self._receive(message.get("bytes") or (message.get("text") or "").encode())
                del message  # or an idle socket would hold its last frame, uncounted
        finally:
            for task in self._tasks:
                task.cancel()
            for queue in self._lanes.values():
                for waiting in queue:
                    waiting.share.resize(0)
            await asyncio.wait(self._tasks)

    async def _watch(self) -> None:
        """A socket outlives the check of its key, and what it holds may be erased meanwhile."""
        while self._runtime.keys.admits(self._caller.key_id):
            with suppress(Problem):
                await self._memory.drop_erased()
            await asyncio.sleep(_WATCH_SECONDS)
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        await self._send_error(None, invalid_key())
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.close(_POLICY_VIOLATION)

    async def _receive(self, data: bytes) -> None:
        lane: Lane = None
        share = Share(self._runtime.capacity.bytes, self._caller.tenant)
        try:
            share.grow(len(data))
            body = parse_json(data, self._runtime.settings, share)
            frame = convert(body, Frame)
            lane = frame.stream_id
            if frame.type == "response.create":
                return self._enqueue(_Waiting(frame, body, len(data), share))
            share.resize(0)
            if frame.type == "response.steer":
                await self._send(lane, [encode(_steering_refused(body))])
            else:
                raise unsupported("type", "Send frames of type `response.create`.")
        except Problem as problem:
            share.resize(0)
            await self._send_error(lane, problem)

    def _enqueue(self, request: _Waiting) -> None:
        sizes = [each.size for queue in self._lanes.values() for each in queue]
        limit = self._runtime.settings.max_body_bytes
        if len(sizes) >= MAX_REQUESTS or sum(sizes) + request.size > limit:
            why = (
                f"A connection holds at most {MAX_REQUESTS} unfinished requests, of max_body_bytes "
                f"({limit}) together. Wait for one to end."
            )
            raise Problem(why, status=429, code="rate_limit_exceeded")
        lane = request.frame.stream_id
        if lane not in self._lanes:
            self._lanes[lane] = deque()
            task = asyncio.create_task(self._work(lane))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._lanes[lane].append(request)

    async def _work(self, lane: Lane) -> None:
        queue = self._lanes[lane]
        while queue:
            try:
                await self._respond(queue[0])
            except Exception as error:
                self._memory.forget(queue[0].body.get("previous_response_id"))
                await self._send_error(lane, _as_problem(error))
            queue.popleft().share.resize(0)
        del self._lanes[lane]

    async def _respond(self, waiting: _Waiting) -> None:
        runtime, lane = self._runtime, waiting.frame.stream_id
        if not runtime.keys.admits(self._caller.key_id):
            raise invalid_key()
        request, ignored = read_request(waiting.body | {"stream": True})
        if request.background:
            raise unsupported("background", "Create a background response over HTTP.")
        erasures = runtime.eraser.erasures
        parent = await self._memory.find(request.previous_response_id)
        order = Order(
            request,
            self._caller,
            purpose="hold" if waiting.frame.generate is False else "respond",
            ignored_tools=ignored,
            held=parent.session if parent else None,
        )
        ended: list[Session] = []
        feed = await runtime.start(order, None if request.store else ended.append)
        try:
            view, changes = ResponsesView(feed.state), await opening(feed)
            while changes:
                if ended:  # before the client hears of the end, and continues on another lane
                    self._memory.keep(lane, ended.pop(), parent, erasures)
                await self._send(lane, map(_payload, view.frames(changes)))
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

    async def _send_error(self, lane: Lane, problem: Problem) -> None:
        event = {"type": "error", "status": problem.status, **openai_error(problem)}
        await self._send(lane, [encode(event)])


def _payload(frame: bytes) -> bytes:
    """The JSON of a server-sent event."""
    return frame[frame.index(_DATA) + len(_DATA) : -2]


def _as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    logger.error("request failed", path=ROUTE.path, exc_info=error)
    return Problem("The server failed; its log says where.", status=500, code="server_error")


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


async def converse(socket: WebSocket) -> None:
    runtime: Runtime = socket.app.state.runtime
    try:
        caller = await authenticate(socket, runtime, "tenant")
        share = runtime.capacity.enter(caller.tenant)
    except Problem as problem:
        return await socket.send_denial_response(error_reply(problem))
    state = socket.scope.setdefault("state", {})
    state[ARRIVING] = Share(runtime.capacity.bytes, caller.tenant)
    try:
        await socket.accept()
        await _Connection(socket, runtime, caller, share).serve()
    finally:
        state.pop(ARRIVING).resize(0)
        runtime.capacity.leave(caller.tenant, share)


ROUTE = WebSocketRoute("/v1/responses", converse)
