"""The server's end of a link, and the WebSocket route that leads to it."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from functools import partial

import anyio
from msgspec import Struct
from msgspec.structs import replace
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from orchestrator.api.access import readmit
from orchestrator.api.body import parse_json
from orchestrator.api.endpoint import log_refusal
from orchestrator.api.responses.websocket import ARRIVING, admitted
from orchestrator.api.sdk import messages as ms
from orchestrator.api.sdk.orders import RelayedAgents, as_fork
from orchestrator.api.sdk.outbox import Outbox, encode
from orchestrator.api.sdk.questions import ClientGone, Questions
from orchestrator.api.sdk.relays import RelayedSpending
from orchestrator.concurrency.waiting import until_first_ends
from orchestrator.core import events as ev
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem, server_fault
from orchestrator.core.state import State
from orchestrator.diagnostics import get_logger
from orchestrator.intake.conversion import convert
from orchestrator.intake.roles import agent_named
from orchestrator.memory.budget import Share, counting_for
from orchestrator.memory.large_work import aside_if_large
from orchestrator.runtime.feed import LiveFeed
from orchestrator.services import Services

logger = get_logger(__name__)
_WATCH_SECONDS = 0.5
_LAST_WORD_SECONDS = 0.5  # for a refusal to go out before its socket is closed
Links = dict[str, "ServerLink"]


class ServerLink:
    """For one response."""

    def __init__(self, services: Services, caller: Caller, links: Links) -> None:
        self.id = secrets.token_urlsafe()
        self.caller = caller
        self._services = services
        self._links = links
        self._outbox = Outbox()
        self._questions = Questions(self._outbox, lambda: self._socket is not None)
        self._socket: anyio.CancelScope | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._starting = anyio.CancelScope()
        self._spending: RelayedSpending | None = None
        self._response: str | None = None
        self._has_order = False
        self._has_left = False
        self._is_lost = False
        links[self.id] = self

    async def serve(self, socket: WebSocket, heard: int) -> None:
        """Until the socket breaks, or the client comes on another."""
        settings = self._services.settings
        if self._socket:
            self._socket.cancel()
        if self._timer:
            self._timer.cancel()
        self._socket = scope = anyio.CancelScope()
        hello = ms.Hello(
            ms.VERSION, self.id, self._outbox.heard, settings.lease_seconds, settings.max_body_bytes
        )
        try:
            with scope, suppress(WebSocketDisconnect, RuntimeError):
                await socket.send_bytes(encode(hello))
                sending = partial(self._outbox.keep_sending, socket.send_bytes, heard)
                beside = partial(until_first_ends, sending, self._watch_key)
                await until_first_ends(partial(self._receive_all, socket, scope), beside)
        finally:
            if self._socket is scope:
                self._socket = None
                if not self._is_lost:
                    loop = asyncio.get_running_loop()
                    self._timer = loop.call_later(settings.lease_seconds, self._lose)

    async def _watch_key(self) -> None:
        """A socket outlives the check of its key. A response may outlive its token."""
        with suppress(Problem):  # the client hears why when it connects again
            while True:
                await anyio.sleep(_WATCH_SECONDS)
                if not (self.caller.token and self._has_order):
                    readmit(self.caller, self._services)

    async def _receive_all(self, socket: WebSocket, scope: anyio.CancelScope) -> None:
        services = self._services
        while not self._is_lost:
            frame = await socket.receive()
            if frame["type"] != "websocket.receive":
                if frame.get("code") == ms.GOODBYE:
                    self._has_left = True
                    self._lose()
                return
            socket.scope["state"][ARRIVING].resize(0)
            data = frame.pop("bytes", None) or (frame.pop("text", None) or "").encode()
            try:
                with counting_for(services.capacity.share_for(self.caller.tenant)) as share:
                    body = await parse_json(b'{"frame":%b}' % data, services.settings, share)
                    confirmed, message = convert(body, _ClientFrame).frame
                    if self._socket is not scope:  # the next socket will bring it again
                        return
                    self._outbox.note_frame(confirmed, has_message=message is not None)
                    self._take(message, share)
            except Problem as problem:
                if problem.status == 429 and self._has_order:
                    return  # uncounted, so the client sends it again
                self._post(ms.Failed(ms.Fault.of(problem)))
                self._lose()  # or each further frame would add to the outbox
                await anyio.sleep(_LAST_WORD_SECONDS)
            del data

    def _take(self, message: ms.FromClient | None, share: Share) -> None:
        match message:
            case ms.Start() if not self._has_order:
                self._has_order = True
                share.hold()
                self._services.tasks.start(
                    "run a client's order", partial(self._run, message, share)
                )
            case ms.Replied():
                self._questions.take_reply(message)
            case ms.UsedByCall():
                self._questions.take_usage(message)
            case ms.SaidByCall():
                self._questions.take_progress(message)
            case ms.Checkpointed():
                self._questions.take_checkpoint(message)
            case ms.Spent() if self._spending:
                self._spending.note_spent()
            case ms.Leave():
                self._has_left = True
                self._pass_stop_on()

    async def _run(self, start: ms.Start, share: Share) -> None:
        services = self._services
        if start.tokens_left is not None:
            self._spending = RelayedSpending(start.tokens_left)
        try:
            caller = readmit(self.caller, services)
            agents = RelayedAgents(start, self._questions, services.settings)
            is_served = partial(agent_named, services.agents, services.catalog)
            order = await aside_if_large(partial(agents.first_order, start, caller, is_served))
            if start.forking:
                order = await as_fork(services, order, start.forking)
            order = replace(order, spending=self._spending, observer=self._observe)
            # It may wait for the client, and the response's own deadline has yet to begin.
            with self._starting, anyio.fail_after(services.settings.max_run_seconds):
                feed = await services.runtime.start(order)
            if self._starting.cancelled_caught:
                return
            if type(feed) is not LiveFeed:
                return self._post(ms.Repeated(feed.state.id))
            self._open(feed.state)
            self._pass_stop_on()
            await feed.skip_to_end()
        except Problem as problem:
            log_refusal(problem, "WS", ROUTE.path, self.caller.tenant)
            self._post(ms.Failed(ms.Fault.of(problem)))
        except TimeoutError:
            why = "The client did not answer within the server's max_run_seconds."
            self._post(ms.Failed(ms.Fault(why, 408, "timeout")))
        except Exception:
            logger.exception("request failed", path=ROUTE.path)
            self._post(ms.Failed(ms.Fault.of(server_fault())))
        finally:
            share.release()

    def _open(self, state: State) -> None:
        if self._response is None:
            self._response = state.id
            self._post(ms.Opened(state.requested))

    def _observe(self, state: State, events: list[ev.Event], caller: Caller) -> None:
        self._open(state)  # a key is committed before its response is handed to us
        self._post(ms.Logged([event for event in events if type(event) is not ev.Requested]))

    def _post(self, message: ms.FromServer) -> None:
        if not self._is_lost:
            self._outbox.post(encode(message))

    def _lose(self) -> None:
        self._is_lost = True
        self._links.pop(self.id, None)
        if not self._response:  # a guard of its input may be waiting
            self._starting.cancel()
        self._questions.give_up()  # first, so that a call which was never sent can say so
        self._pass_stop_on()

    def _pass_stop_on(self) -> None:
        runtime = self._services.runtime
        if self._response and self._has_left:
            runtime.stop(self._response, "caller_left")
        if self._response and self._is_lost:
            runtime.stop(self._response, "error", ClientGone())


class _ClientFrame(Struct):
    frame: tuple[ms.Count, ms.FromClient | None]


class _Return(Struct):
    link: str | None = None
    heard: ms.Count = 0


async def connect(socket: WebSocket) -> None:
    services: Services = socket.app.state.services
    links: Links = socket.app.state.links
    async with admitted(socket) as entry:
        if entry is None:
            return
        caller, _ = entry
        try:
            query = convert(dict(socket.query_params), _Return, strict=False)
            link = links.get(query.link) if query.link else ServerLink(services, caller, links)
            if link is None or _who(link.caller) != _who(caller):
                raise Problem("This process has no such link.", status=404, code=ms.UNKNOWN_LINK)
        except Problem as problem:
            with suppress(WebSocketDisconnect, RuntimeError):
                await socket.send_bytes(encode(ms.Fault.of(problem)))
            return
        await link.serve(socket, query.heard)
        with suppress(WebSocketDisconnect, RuntimeError):
            await socket.close()


def _who(caller: Caller) -> tuple[str | None, ...]:
    return caller.tenant, caller.key_id, caller.user


ROUTE = WebSocketRoute(f"{ms.PATH}/link", connect)
