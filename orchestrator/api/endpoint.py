"""What every route has in common: who is calling, a JSON reply, and the API's error shape."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NotRequired, TypedDict, TypeVar

from msgspec import Struct, json
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from orchestrator import clock
from orchestrator.api.access import Access, authenticate
from orchestrator.api.attempts import attempt_of, connection_of, is_clients_own, try_of
from orchestrator.api.body import Json, read_json
from orchestrator.api.headers import HttpRequest, with_headers
from orchestrator.api.streaming import StreamedReply, each_of
from orchestrator.core.access import Caller
from orchestrator.core.continuation import was_cut_short
from orchestrator.core.problems import Problem, server_fault
from orchestrator.core.state import State
from orchestrator.diagnostics import get_logger
from orchestrator.intake.conversion import convert
from orchestrator.intake.order import Order
from orchestrator.intake.retries import Refused
from orchestrator.log.pool import asking_tenant
from orchestrator.memory.budget import Share, current_share, is_large
from orchestrator.memory.large_json import json_pieces
from orchestrator.memory.large_work import aside_if_large
from orchestrator.runtime.facade import Runtime
from orchestrator.runtime.feed import Feed
from orchestrator.services import Services

logger = get_logger(__name__)
T = TypeVar("T")
encode = json.Encoder().encode
CALLER = "orchestrator.caller"  # in a request's scope
_LARGE_BYTES = 64 * 1024
_LOGGED_CHARACTERS = 100
_HEADER_BYTES = 200  # besides its text


class Cause(TypedDict):
    code: str
    message: str


class ErrorDetail(Cause):
    type: str
    param: NotRequired[str | None]


class ErrorReply(TypedDict):
    """The Messages routes add `type` and `request_id`."""

    error: ErrorDetail


class TokenCount(TypedDict):
    input_tokens: int


ErrorShape = Callable[[Problem], ErrorReply]


class Exchange(Struct):
    """One HTTP request, once its caller is known."""

    services: Services
    caller: Caller
    http: Request
    share: Share
    refused: Refused | None = None  # the last request on this connection
    awaited: State | None = None  # a response whose reply is expected to reach the client

    @property
    def runtime(self) -> Runtime:
        return self.services.runtime

    async def body(self) -> Json:
        self.services.runtime.check_room(self.caller.tenant)  # under overload, no body is read
        return await read_json(self.http, self.services.settings, self.share)

    async def body_if_any(self) -> Json:
        headers = self.http.headers
        bare = headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers
        return {} if bare else await self.body()

    async def read(self, translate: Callable[[Json], T]) -> T:
        """The body, as `translate` makes it. Nothing else of it is kept."""
        return await aside_if_large(translate, await self.body())

    async def start(self, order: Order, key: str | None = None) -> Feed:
        """Begin a response, or find the one that an earlier try at this request began.

        `key` stands in for the Idempotency-Key, where one request makes several responses.
        """
        headers = self.http.headers
        key = key or headers.get("idempotency-key")
        attempt = attempt_of(headers)
        if self.refused and self.refused.next_try == await try_of(self.http):
            attempt = replace(attempt, first_refused_at=self.refused.first_at)
        order = replace(order, idempotency_key=key, attempt=attempt)
        self.caller = order.caller  # which has the user that the request claims
        feed = await self.services.runtime.start(order)
        requested = feed.state.requested
        if requested.retry_digest and is_clients_own(self.http.scope, headers):
            # Now and not after the reply, since the client's next request may overtake us.
            self.services.retries.expect_reply(connection_of(self.http.scope), requested)
            self.awaited = feed.state
        return feed

    def end(self, state: State, *, replied: bool) -> None:
        """`state` is of the response that was awaited."""
        whole = state.requested.background or (state.ended and not was_cut_short(state))
        if not (replied and whole):
            self.services.retries.withdraw_reply(connection_of(self.http.scope), state.requested)

    def quota_lines(self) -> bytes:
        return self.services.quotas.header_lines(self.caller)

    def query(self, kind: type[T], *lists: str) -> T:
        """Each of `lists` may be given several times, and with `[]` after its name."""
        given = self.http.query_params
        several = {name: given.getlist(name) + given.getlist(f"{name}[]") for name in lists}
        return convert({**given, **several}, kind, strict=False)

    def path(self, name: str) -> str:
        return str(self.http.path_params[name])


def json_reply(value: Any, status: int = 200) -> ASGIApp:
    if status == 200 and is_large():
        return StreamedReply(each_of(json_pieces(value)), "application/json")
    return Response(encode(value), status, None, "application/json")


def openai_error(problem: Problem) -> ErrorReply:
    kinds = {401: "authentication_error", 424: "external_connector_error", 429: "rate_limit_error"}
    usual = "invalid_request_error" if problem.status < 500 else "server_error"
    kind = kinds.get(problem.status, usual)
    error: ErrorDetail = {
        "message": problem.message,
        "type": kind,
        "param": problem.param,
        "code": problem.code,
    }
    return {"error": error}


def error_reply(problem: Problem, shape: ErrorShape = openai_error) -> Response:
    headers = {}
    if problem.status == 401:
        headers["www-authenticate"] = "Bearer"
    if problem.retry_after is not None:
        headers["retry-after"] = str(math.ceil(problem.retry_after))
    if problem.should_retry is not None:
        headers["x-should-retry"] = str(problem.should_retry).lower()
    if problem.response_id:
        headers["x-request-id"] = headers["request-id"] = problem.response_id
    return Response(encode(shape(problem)), problem.status, headers, "application/json")


def log_refusal(problem: Problem, method: str, path: str, tenant: str | None = None) -> None:
    """Clients often hide an error's body. Its message is left out, as it may quote content."""
    # A response logs its own end, and a line for each 429 would add to an overload.
    if problem.status >= 500 or problem.status in (429, 499) or problem.response_id:
        return
    logger.info(
        "request refused",
        method=method,
        path=path[:_LOGGED_CHARACTERS],
        status=problem.status,
        code=problem.code,
        param=problem.param and problem.param[:_LOGGED_CHARACTERS],
        tenant=tenant,
    )


async def send_last(send: Send, body: bytes) -> None:
    """A large body keeps its request open, and so counted, until the client has taken it."""
    if len(body) > _LARGE_BYTES:
        await send({"type": "http.response.body", "body": body, "more_body": True})
        body = b""
    await send({"type": "http.response.body", "body": body})


def head_bytes(scope: Scope) -> int:
    headers = scope["headers"]
    text = sum(map(len, chain.from_iterable(headers)))
    return len(scope["query_string"]) + len(scope["path"]) + text + len(headers) * _HEADER_BYTES


async def _note_refusal(services: Services, http: Request, before: Refused | None) -> None:
    if not attempt_of(http.headers).retries:
        first_at = clock.now()
    elif before and before.next_try == await try_of(http):
        first_at = before.first_at
    else:
        return
    next_try = await try_of(http, later=1)
    if next_try:
        services.retries.note_refusal(connection_of(http.scope), Refused(next_try, first_at))


@dataclass(frozen=True)
class Endpoint:
    method: Literal["GET", "POST", "DELETE"]
    path: str
    handler: Callable[[Exchange], Awaitable[ASGIApp]]  # its docstring describes the route
    body: Any = None  # the types of the body and the query, for the OpenAPI document
    query: type | None = None
    access: Access = "tenant"
    errors: ErrorShape = openai_error
    reply: Any = None  # the type of a JSON reply, for the same document
    urgent: bool = False  # it frees memory or reports on it, so it is let in when that is full
    metered: bool = False  # it counts against quotas, and its replies say what is left of them
    form: type | None = None  # in place of `body`, if that is multipart
    anthropic_errors: ErrorShape | None = None  # on a path that both vendors' APIs have

    def _error_reply(self, problem: Problem, http: Request) -> Response:
        shape = self.anthropic_errors if "anthropic-version" in http.headers else None
        return error_reply(problem, shape or self.errors)

    def route(self) -> Route:
        return Route(self.path, self, methods=[self.method], name=self.handler.__name__)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["app"].state
        services: Services = state.services
        http = HttpRequest(scope, receive)
        refused = services.retries.note_request(connection_of(scope))
        tenant = None
        try:
            caller = await authenticate(http, services, self.access)
            if self.access == "public":  # probes must get through, however busy we are
                share = services.capacity.share_for(caller.tenant)
                return await self._answer(Exchange(services, caller, http, share), send)
            tenant = caller.tenant
            asking_tenant.set(tenant)
            share = services.capacity.enter(tenant, head_bytes(scope), urgent=self.urgent)
            share.realm = caller.realm
            scope[CALLER] = caller
            counting = current_share.set(share)
            exchange = Exchange(services, caller, http, share, refused)
            replied = False
            try:
                if self.metered and services.quotas.exist:
                    send = with_headers(scope, send, exchange.quota_lines)
                    refusal = services.quotas.refusal(caller)  # before the body is read
                    if refusal and not attempt_of(http.headers).retries:  # it may be owed a reply
                        raise refusal
                await self._answer(exchange, send)
                replied = True
                return
            finally:
                if exchange.awaited:
                    exchange.end(exchange.awaited, replied=replied)
                current_share.reset(counting)
                services.capacity.leave(share)
        except Problem as problem:
            log_refusal(problem, self.method, self.path, tenant)
            reply = self._error_reply(problem, http)
            if problem.status in (429, 503) and not problem.response_id and self.method == "POST":
                await _note_refusal(services, http, refused)
        except Exception:
            logger.exception("request failed", path=self.path)
            reply = self._error_reply(server_fault(), http)
        state.metrics.count_error(tenant, reply.status_code)
        await reply(scope, receive, send)

    async def _answer(self, exchange: Exchange, send: Send) -> None:
        """It raises only before the reply has begun."""
        reply = await self.handler(exchange)
        http = exchange.http
        stored = self.method == "GET" and self.access != "public"
        if stored and type(reply) is Response and len(reply.body) > _LARGE_BYTES:
            exchange.share.grow(len(reply.body))
            start = {"status": reply.status_code, "headers": reply.raw_headers}
            await send({"type": "http.response.start", **start})
            await send_last(send, bytes(reply.body))
        else:
            await reply(http.scope, http.receive, send)
