"""The server, as part of a user's ASGI app."""

from __future__ import annotations

import os
import warnings
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from starlette.routing import Router
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocketClose

from orchestrator.api.endpoint import error_reply
from orchestrator.calls.context import Context
from orchestrator.calls.python import call_users_function
from orchestrator.config import load_settings, validated
from orchestrator.core.problems import Problem
from orchestrator.sdk.arguments import AppArguments
from orchestrator.sdk.definition import Definition
from orchestrator.sdk.hosting import Host
from orchestrator.sdk.served import served_agents
from orchestrator.server.app import create_app
from orchestrator.services import Services
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.sdk.agent import Agent

_NOT_STARTED = (
    "The orchestrator is not running. Starlette and FastAPI do not start a mounted app: "
    "pass its `lifespan` to yours, or enter `async with orchestrator_app.lifespan():` in your own."
)


def _definitions(agents: Mapping[str, Agent[Any, Any]]) -> dict[str, Definition[Any]]:
    if isinstance(agents, Mapping) and all(
        isinstance(name, str) and name and name.isprintable() and hasattr(agent, "definition")
        for name, agent in agents.items()
    ):
        return {name: agent.definition for name, agent in agents.items()}
    raise Problem('agents takes a name for each agent: agents={"support": agent}.')


def _over(base: Settings, given: Mapping[str, Any]) -> Settings:
    """With no config of its own, an app starts from the settings of its first agent."""
    kept = {name: getattr(base, name) for name in base.model_fields_set}
    changes = {name: value for name, value in given.items() if value is not None}
    if "mcp_config" in changes:
        read = load_settings(None, **changes).mcp_servers
        changes["mcp_servers"] = base.mcp_servers | read
    return validated(kept | changes, lambda key: key)


class App:
    """All of the server's routes, to mount under any prefix.

    llm = App("http://localhost:8000")
    app = FastAPI(lifespan=llm.lifespan)
    app.mount("/llm", llm)

    Each of `agents` is served as a model of that name. Their contexts get `deps`, or what
    `deps_for` returns for the request's user and tenant.
    """

    def __init__(
        self,
        engine: str | list[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        agents: Mapping[str, Agent[Any, Any]] = {},
        deps: object = None,
        deps_for: Callable[[Context[None]], object] | None = None,
        **settings: Unpack[AppArguments],
    ) -> None:
        if deps_for is not None and (deps is not None or not callable(deps_for)):
            raise Problem("Pass either deps= with a value, or deps_for= with a function.")
        definitions = _definitions(agents)
        for definition in definitions.values() if deps is None and deps_for is None else ():
            if definition.tool_needing_deps:
                why = f"The tool {definition.tool_needing_deps!r} gets None as the context's deps."
                warnings.warn(f"{why} Pass deps= or deps_for=.", stacklevel=2)

        async def deps_of(context: Context[None]) -> object:
            return await call_users_function(partial(deps_for, context)) if deps_for else deps

        given = {**settings, "engine": engine}
        first = next(iter(definitions.values()), None)
        if first and not config:
            self.settings = _over(first.own_settings, given)
        else:
            self.settings = load_settings(config, **given)
        self.settings, served = served_agents(definitions, self.settings, deps_of)
        if not self.settings.engine and not self.settings.models:
            raise Problem('No engine is configured. Pass engine="URL", or set ORCHESTRATOR_ENGINE.')
        self._app = create_app(self.settings, served)
        self._needs = [settings for agent in served.values() for settings in agent.needs]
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
        async with AsyncExitStack() as stack:
            for settings in self._needs:  # the runtimes of sub-agents, which must close last
                stack.push_async_callback((await Host.hold(settings)).release)
            await stack.enter_async_context(self._app.router.lifespan_context(self._app))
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
