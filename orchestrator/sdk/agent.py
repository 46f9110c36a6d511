"""An agent: a model, instructions and tools. The runtime does the work; this only places orders."""

from __future__ import annotations

import asyncio
import inspect
import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from msgspec.structs import replace
from typing_extensions import TypeForm

from orchestrator.calls.context import Context
from orchestrator.calls.guards.guard import Guard
from orchestrator.calls.python import NeedsApproval, Tool
from orchestrator.config import load_settings, suggestion, validated
from orchestrator.core.problems import Problem
from orchestrator.sdk import hosting
from orchestrator.sdk.answers import Answerer, Approvals, Approver, Deciders, Reply
from orchestrator.sdk.arguments import AgentArguments
from orchestrator.sdk.background import BackgroundRun
from orchestrator.sdk.definition import Definition, Instructions
from orchestrator.sdk.events import Event, Progress, finished
from orchestrator.sdk.following import Following
from orchestrator.sdk.hosted import Hosted
from orchestrator.sdk.hosting import Host
from orchestrator.sdk.options import (
    OPTIONS,
    Deps,
    Input,
    RunOptions,
    checked_user,
    items_of,
)
from orchestrator.sdk.remote.settings import remote_settings
from orchestrator.sdk.result import Output, Result
from orchestrator.sdk.run import Run, user_of
from orchestrator.sdk.servers import MCPServer
from orchestrator.sdk.sub_agents import SubAgent
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.audit.inspect.regression import RerunReport
    from orchestrator.sdk.log import Criteria

T = TypeVar("T")
Begin = Callable[[Run], AsyncGenerator[Progress, None]]


class Agent(Generic[Output, Deps]):
    """A model with tools, run in this process and recorded in the log.

    `async with` keeps its connections open between runs. Without it, `run` opens and closes them
    each time, and `run_sync` keeps them until `close` or the end of the program.

    `options` are defaults for a run's options, such as `temperature`, and any setting of
    orchestrator.toml, such as `mode`. They beat ORCHESTRATOR_* variables, which beat `config`.

    With `server` and `api_key`, the loop and the log are that server's. Functions still run here.
    """

    def __init__(
        self,
        engine: str | list[str] | None = None,
        *,
        name: str | None = None,
        model: str | None = None,
        description: str | None = None,
        instructions: Instructions[Deps] | None = None,
        handoffs: Iterable[Agent[Any, Any] | str] = (),
        tools: Iterable[Callable[..., object] | Tool | SubAgent | MCPServer | Hosted] = (),
        output_type: TypeForm[Output] = str,  # type: ignore[assignment]
        guards: Sequence[Guard] = (),
        approve: Approver | None = None,
        answer: Answerer | None = None,
        database: str | None = None,
        config: str | os.PathLike[str] | Settings | None = None,
        server: str | None = None,
        **arguments: Unpack[AgentArguments],
    ) -> None:
        options: dict[str, Any] = dict(arguments)
        if isinstance(handoffs, str) or not isinstance(handoffs, Iterable):
            raise Problem("handoffs takes a list, also of one agent: handoffs=[...].")
        self.handoffs = tuple(handoffs)
        if not isinstance(tools, Iterable):
            raise Problem("tools takes a list, also of one tool: tools=[...].")
        tools = list(tools)
        if approve is not None and not callable(approve):
            raise Problem("approve= takes a function, which is given each call that needs it.")
        if answer is not None and not callable(answer):
            raise Problem("answer= takes a function, which is given each question of a tool.")
        self._given: dict[str, Any] = options | {
            "engine": engine,
            "name": name,
            "model": model,
            "description": description,
            "instructions": instructions,
            "handoffs": self.handoffs,
            "tools": tools,
            "output_type": output_type,
            "guards": guards,
            "approve": approve,
            "answer": answer,
            "database": database,
            "config": config,
            "server": server,
        }
        defaults = {key: options.pop(key) for key in options.keys() & OPTIONS}
        self.settings = _settings(
            config, options | {"engine": engine, "database": database}, server
        )
        self.name = name
        self.definition: Definition[Output] = Definition(
            self.settings,
            name=name,
            model=model,
            description=description,
            instructions=instructions,
            handoffs=[_target(each) for each in self.handoffs],
            tools=tools,
            output_type=output_type,
            defaults=defaults,
            guards=guards,
            deciders=Deciders(approve, answer),
        )
        self._deciders = self.definition.deciders
        self._entered: list[list[Host]] = []
        self._runs: dict[Run, tuple[asyncio.Task[Any] | None, list[Host]]] = {}
        self._background: set[BackgroundRun[Output]] = set()
        self._kept: list[Host] = []  # by run_sync
        weakref.finalize(self, _let_go, self._kept).atexit = False

    async def run(
        self,
        input: Input,
        *,
        session: str | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Result[Output]:
        """Run to the end. `session` is the id of an earlier result, which this run continues.

        With a `key`, this starts the run of that name, or resumes it, or returns its result.
        A run that has begun always returns. Reading the `text` of one with no answer raises.
        """
        return await self._run(lambda run: run.begin(items_of(input), session, key), options)

    def run_sync(
        self,
        input: Input,
        *,
        session: str | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Result[Output]:
        """`run`, for code that does not await. It works in a notebook, and from many threads."""
        return self._wait_for(lambda: self.run(input, session=session, key=key, **options))

    def stream(
        self,
        input: Input,
        *,
        session: str | None = None,
        key: str | None = None,
        background: bool = False,
        **options: Unpack[RunOptions[Deps]],
    ) -> AsyncGenerator[Event[Output], None]:
        """`run`, as events. The last holds the result.

        Leaving early cancels the run. With `background` it goes on, and `follow` finds it again.
        """
        events = self._stream(lambda run: run.begin(items_of(input), session, key), options)
        return self._in_background(events) if background else events

    async def follow(
        self, position: str, *, user: str | None = None
    ) -> AsyncGenerator[Event[Output], None]:
        """A run's events after an event's `position`, or all of them for its id. It only reads.

        The run may be in any process, or have ended. With `user`, it has to be that user's.
        """
        user = checked_user(user)
        hosts = await self._hold()
        try:
            following = Following(hosts[0].backend, user, has_approver=any(self._deciders))
            async with aclosing(following.events(position)) as events:
                async for event in events:
                    yield event
        finally:
            await _release(hosts)
        yield finished(Result(following.states, self.definition.parse))

    async def resume(
        self,
        id: str,
        *,
        approve: Approvals = None,
        answer: Reply | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Result[Output]:
        """Carry on a run that is paused for approval, or whose process died. No call is repeated.

        `approve` answers all of its approvals, or each by id: True, False or a reason to deny.
        `answer` is for a tool's questions, likewise: a form's values, True or False.
        A run that is alive elsewhere is waited for, and one that has an answer is only read.
        """
        return await self._run(lambda run: run.resume(id, approve, answer), options, id)

    def resume_sync(
        self,
        id: str,
        *,
        approve: Approvals = None,
        answer: Reply | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> Result[Output]:
        """`resume`, for code that does not await."""
        return self._wait_for(lambda: self.resume(id, approve=approve, answer=answer, **options))

    def resume_stream(
        self,
        id: str,
        *,
        approve: Approvals = None,
        answer: Reply | None = None,
        background: bool = False,
        **options: Unpack[RunOptions[Deps]],
    ) -> AsyncGenerator[Event[Output], None]:
        """`resume`, as events. What the response `id` has shown already is left out."""
        events = self._stream(lambda run: run.resume(id, approve, answer), options, id)
        return self._in_background(events) if background else events

    async def cancel(self, id: str, *, user: str | None = None) -> Result[Output]:
        """Stop a run and its sub-agents, in whichever process it runs, and wait for its end."""
        run = await self._open_run({"user": user})
        try:
            return Result(await run.cancel(id), self.definition.parse)
        finally:
            await self._close_run(run)

    async def rerun(
        self,
        *,
        deps: Deps | None = None,
        live_tools: bool = False,
        limit: int = 100,
        concurrency: int = 8,
        on_progress: Callable[[RerunReport], object] | None = None,
        **filters: Unpack[Criteria],
    ) -> RerunReport:
        """Run logged sessions again as this agent is now, and report what changed.

        Calls get their recorded results. Only with `live_tools` are the others really made.
        Unless the filters name an agent or sessions, they are those of this agent's name.
        """
        from orchestrator.sdk.regression import filters_for, regression_of

        chosen = filters_for(self.name, filters)
        if live_tools:
            self.definition.check_deps(deps is not None)
        hosts = await self._hold()
        try:
            run = regression_of(self.definition, hosts[0].backend, deps, live_tools, on_progress)
            await run.run(chosen, limit, concurrency)
        finally:
            await _release(hosts)
        if run.report.stopped:
            raise Problem(run.report.stopped)
        return run.report

    def rerun_sync(
        self,
        *,
        deps: Deps | None = None,
        live_tools: bool = False,
        limit: int = 100,
        concurrency: int = 8,
        on_progress: Callable[[RerunReport], object] | None = None,
        **filters: Unpack[Criteria],
    ) -> RerunReport:
        """`rerun`, for code that does not await."""
        return self._wait_for(
            lambda: self.rerun(
                deps=deps,
                live_tools=live_tools,
                limit=limit,
                concurrency=concurrency,
                on_progress=on_progress,
                **filters,
            )
        )

    def as_tool(
        self, name: str, description: str, *, needs_approval: NeedsApproval = False
    ) -> SubAgent:
        """This agent as another's tool. Each call is a run, which is as durable as the caller's."""
        return SubAgent(self.definition, name, description, needs_approval)

    def replace(self, **changes: Any) -> Agent[Output, Deps]:
        """A copy with other arguments, such as a test's `engine` and `database`."""
        return Agent(**self._given | changes)

    def close(self) -> None:
        """Close what `run_sync` has kept open."""
        if self._kept:
            hosting.wait_for(lambda: _release(self._kept))

    async def __aenter__(self) -> Self:
        self._entered.append(await self._hold())
        return self

    async def __aexit__(self, *_: object) -> None:
        loop = asyncio.get_running_loop()
        hosts = next(hosts for hosts in self._entered if hosts[0].loop is loop)
        self._entered.remove(hosts)
        # A stream that this task broke out of would be closed by the garbage collector, too late
        # if the loop ends first.
        if not any(others[0].loop is loop for others in self._entered):
            for run, (task, held) in self._runs.copy().items():
                if task is asyncio.current_task():
                    run.leave()
                    hosts += held
                    held.clear()
            for each in self._background.copy():
                if each.task.get_loop() is loop:
                    await each.stop()
        await _release(hosts)

    @asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """`async with agent`, for as long as an ASGI app runs: FastAPI(lifespan=agent.lifespan)."""
        async with self:
            yield

    def __enter__(self) -> Self:
        hosting.wait_for(self._keep)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _run(
        self, begin: Begin, options: RunOptions[Deps], resumes: str | None = None
    ) -> Result[Output]:
        self.definition.check_deps("deps" in options)
        run = await self._open_run(options, resumes)
        try:
            async for _ in begin(run):
                pass
        finally:
            await self._close_run(run)
        return Result(run.states, self.definition.parse)

    async def _stream(
        self, begin: Begin, options: RunOptions[Deps], resumes: str | None = None
    ) -> AsyncGenerator[Event[Output], None]:
        self.definition.check_deps("deps" in options)
        run = await self._open_run(options, resumes, stream=True)
        try:
            async with aclosing(begin(run)) as events:
                async for event in events:
                    yield event
        finally:
            await self._close_run(run)
        yield finished(Result(run.states, self.definition.parse))

    async def _in_background(
        self, events: AsyncGenerator[Event[Output], None]
    ) -> AsyncGenerator[Event[Output], None]:
        run = BackgroundRun(events)
        self._background.add(run)
        run.task.add_done_callback(lambda _: self._background.discard(run))
        async with aclosing(run.events()) as unread:
            async for event in unread:
                yield event

    def _wait_for(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def kept_open() -> T:
            await self._keep()
            return await work()

        return hosting.wait_for(kept_open)

    async def _hold(self) -> list[Host]:
        hosts: list[Host] = []
        try:
            for settings in self.definition.needs():
                hosts.append(await Host.hold(settings))
        except BaseException:
            await _release(hosts)
            raise
        return hosts

    async def _keep(self) -> None:
        if self._kept and self._kept[0].loop is not asyncio.get_running_loop():
            self._kept.clear()  # the parent's, before a fork
        if not self._kept:
            self._kept += await self._hold()

    async def _open_run(
        self, options: RunOptions[Deps], resumes: str | None = None, *, stream: bool = False
    ) -> Run:
        """No context manager of the generator kind: an ending loop would close it from outside."""
        rest: dict[str, Any] = dict(options)
        deps = rest.pop("deps", None)
        user = checked_user(rest.pop("user", None))
        hosts = await self._hold()
        services = hosts[0].backend
        try:
            if resumes is not None and user is None:
                user = await user_of(services, resumes)
            order = await self.definition.order(Context(deps, user), rest)
        except BaseException:
            await _release(hosts)
            raise
        if stream:
            order = replace(order, request=replace(order.request, stream=True))
        run = Run(services, order, self._deciders, rest)
        self._runs[run] = (asyncio.current_task(), hosts)
        return run

    async def _close_run(self, run: Run) -> None:
        await _release(self._runs.pop(run)[1])


def _target(given: Agent[Any, Any] | str) -> Definition[Any] | str:
    if isinstance(given, str):
        return given
    if not isinstance(given, Agent):
        raise Problem(f"handoffs takes agents or their names, not {type(given).__name__}.")
    if given.name is None:
        raise Problem("An agent that is handed off to needs a name. Pass name=.")
    return given.definition


async def _release(hosts: list[Host]) -> None:
    while hosts:
        await hosts.pop().release()


def _let_go(hosts: list[Host]) -> None:
    """For the garbage collector, which may call it in any thread and must not wait."""
    if hosts:
        release = partial(_release, hosts)
        hosts[0].loop.call_soon_threadsafe(lambda: hosting.BackgroundWork(release).start())


def _settings(
    config: str | os.PathLike[str] | Settings | None, given: dict[str, Any], server: str | None
) -> Settings:
    for name in given.keys() - Settings.model_fields.keys():
        known = [*Settings.model_fields, *OPTIONS, *inspect.signature(Agent).parameters]
        raise Problem(f"Agent has no argument {name!r}.{suggestion(name, known)}")
    if server is not None:
        return remote_settings(server, given | {"config": config})
    if isinstance(config, Settings):
        changes = {name: value for name, value in given.items() if value is not None}
        settings = validated(dict(config) | changes, lambda key: key)
    else:
        settings = load_settings(config, **given)
    return settings
