"""The ASGI app."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from orchestrator.api import keys, openapi, passthrough, sign_ins, status, usage
from orchestrator.api.audit import routes as audit
from orchestrator.api.chat import routes as chat
from orchestrator.api.endpoint import Endpoint, error_reply, log_refusal
from orchestrator.api.files import containers, stores, uploads
from orchestrator.api.messages import routes as messages
from orchestrator.api.responses import conversations, websocket
from orchestrator.api.responses import routes as responses
from orchestrator.api.sdk import link
from orchestrator.api.sdk import routes as sdk
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.intake.roles import ServedAgent
from orchestrator.server import metrics
from orchestrator.server.cors import Cors
from orchestrator.services import open_services
from orchestrator.settings import Settings
from orchestrator.telemetry.tracing import tracing

logger = get_logger(__name__)

ENDPOINTS = [
    *responses.ENDPOINTS,
    *conversations.ENDPOINTS,
    *chat.ENDPOINTS,
    *messages.ENDPOINTS,
    *passthrough.ENDPOINTS,
    *uploads.ENDPOINTS,
    *stores.ENDPOINTS,
    *containers.ENDPOINTS,
    *sdk.ENDPOINTS,
    *audit.ENDPOINTS,
    *usage.ENDPOINTS,
    *keys.ENDPOINTS,
    *sign_ins.ENDPOINTS,
    *status.ENDPOINTS,
    *metrics.ENDPOINTS,
]
ENDPOINTS.append(openapi.endpoint(ENDPOINTS))
# The requests that make responses, which so need not be tried against each route's pattern.
_BY_PATH: dict[object, Endpoint] = {
    (each.method, each.path): each
    for each in ENDPOINTS
    if each.method == "POST" and "{" not in each.path
}


class _App(Starlette):
    def build_middleware_stack(self) -> ASGIApp:
        """Endpoints answer their own errors, so Starlette's two layers for that would only cost."""
        origins = self.state.cors_origins
        return Cors(self._route, origins) if origins else self._route

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = _BY_PATH.get((scope.get("method"), scope.get("path")))
        if endpoint and not scope.get("root_path"):
            return await endpoint(scope, receive, send)
        try:
            await self.router(scope, receive, send)
        except HTTPException as error:
            await _no_route(Request(scope), error)(scope, receive, send)


def create_app(settings: Settings, agents: Mapping[str, ServedAgent] = {}) -> Starlette:
    """The app opens its services in its lifespan, and keeps them in `app.state.services`."""

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        counts = metrics.Metrics(settings)
        async with (
            tracing(serves=True) as trace,
            open_services(
                settings,
                serves=True,
                agents=agents,
                observers=[counts.observe, trace],
                on_commit=counts.time_commit,
            ) as services,
        ):
            sample = partial(counts.keep_sampling, services)
            services.tasks.start_chore("sample metrics", sample, vital=False)
            app.state.metrics = counts
            app.state.links = {}
            app.state.services = services
            yield

    app = _App(
        routes=[*(endpoint.route() for endpoint in ENDPOINTS), websocket.ROUTE, link.ROUTE],
        lifespan=lifespan,
    )
    app.state.cors_origins = settings.cors_origins
    return app


def _no_route(request: Request, error: HTTPException) -> Response:
    why = f"{error.detail}: {request.method} {request.url.path}. The API is under /v1."
    problem = Problem(why, status=error.status_code, code="unknown_url")
    log_refusal(problem, request.method, request.url.path)
    reply = error_reply(problem)
    if error.status_code == 405:  # Starlette would name only the methods of the path's first route
        routes = [r for r in request.app.routes if r.matches(request.scope)[0] is Match.PARTIAL]
        reply.headers["allow"] = ", ".join(sorted({name for r in routes for name in r.methods}))
    return reply
