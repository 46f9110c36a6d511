"""The server, as part of a user's ASGI app."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.routing import Router
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocketClose

from orchestrator.api.endpoint import error_reply
from orchestrator.config import load_settings
from orchestrator.core.problems import Problem
from orchestrator.runtime.wiring import Services
from orchestrator.sdk.hosting import Host
from orchestrator.server.app import create_app

_NOT_STARTED = (
    "The orchestrator is not running. Starlette and FastAPI do not start a mounted app: "
    "pass its `lifespan` to yours, or enter `async with orchestrator_app.lifespan():` in your own."
)


class App:
    """All of the server's routes, to mount under any prefix.

    llm = App("http://localhost:8000")
    app = FastAPI(lifespan=llm.lifespan)
    app.mount("/llm", llm)
    """

    def __init__(
        self,
        engine: str | list[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self.settings = load_settings(config, engine=engine, **settings)
        if not self.settings.engine and not self.settings.models:
            raise Problem('No engine is configured. Pass engine="URL", or set ORCHESTRATOR_ENGINE.')
        self._app = create_app(self.settings)
        self._running = False

    @asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """Open the runtime. At the end, running responses are finished or handed over."""
        host = await Host(self.settings, self._open).enter()
        self._running = True
        try:
            yield
            await host.services.runtime.drain(self.settings.drain_seconds)
        finally:
            self._running = False
            await host.release()

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Services]:
        async with self._app.router.lifespan_context(self._app):
            yield self._app.state.services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._running:
            await self._app(scope, receive, send)
        elif scope["type"] == "lifespan":  # it is served by itself
            await Router(lifespan=self.lifespan)(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose(1011)(scope, receive, send)
        else:
            problem = Problem(_NOT_STARTED, status=503, code="not_started", should_retry=False)
            await error_reply(problem)(scope, receive, send)
