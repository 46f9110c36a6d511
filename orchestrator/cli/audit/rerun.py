"""The command that forks one response, or re-runs many sessions."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.cli.audit.filters import with_filters
from orchestrator.cli.audit.source import Generation, Json, Server, open_existing, print_json
from orchestrator.cli.options import ENGINE_SETTINGS, with_settings
from orchestrator.config import require_engine
from orchestrator.core.problems import Problem
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.audit.inspect.regression import Find, RerunReport
    from orchestrator.audit.inspect.rerun import Fork, Rerun

_INTERRUPTED = 130


@with_settings("database", *ENGINE_SETTINGS, "allow_mcp")
@with_filters(model="was_model")
def rerun(
    settings: Settings,
    filters: dict[str, object],
    response: Annotated[
        str | None,
        typer.Argument(metavar="[ID]", help="One response. Default: the sessions that match."),
    ] = None,
    generation: Generation = 1,
    model: Annotated[str | None, typer.Option(help="Another model.")] = None,
    instructions: Annotated[str | None, typer.Option(help="Other instructions.")] = None,
    live_tools: Annotated[
        bool, typer.Option("--live-tools", help="Really send calls that have no recorded result.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, help="At most this many, the newest.")] = 100,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, help="Sessions at once.")] = 8,
    fail_on: Annotated[
        Literal["answer", "calls", "failed"],
        typer.Option(help="Exit 1 if a session has this verdict, or a later one of these."),
    ] = "answer",
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Run sessions again, with tool results from the record, and report what changed."""
    from orchestrator.audit.inspect.rerun import Fork

    fork = Fork(generation, model, instructions, live_tools)
    if response is not None and filters:
        raise Problem("Give an ID or filters, not both.")
    if response is not None:
        return _fork_one(settings, server, response, fork, as_json)
    if generation != 1:
        raise Problem("--generation is of one response. Give its ID.")
    report = _run_many(settings, server, filters, fork, limit, concurrency)
    _conclude(report, fail_on, as_json)


def _fork_one(settings: Settings, server: str | None, key: str, fork: Fork, as_json: bool) -> None:
    from orchestrator.cli.audit.text import print_rerun

    async def run() -> None:
        async with _open(settings, server) as (_, run_again):
            found = await run_again(key, fork)
        (print_json if as_json else print_rerun)(found)

    asyncio.run(run())


def _run_many(
    settings: Settings,
    server: str | None,
    given: dict[str, object],
    fork: Fork,
    limit: int,
    concurrency: int,
) -> RerunReport:
    from orchestrator.audit.inspect.filters import Filters
    from orchestrator.audit.inspect.regression import Regression, RerunReport
    from orchestrator.cli.audit.regression_text import progress_bar
    from orchestrator.intake.conversion import convert

    filters = convert(given, Filters, strict=False)
    report = RerunReport()

    async def run() -> None:
        async with _open(settings, server) as (find, run_again):
            with progress_bar() as show:
                regression = Regression(find, lambda r, f: run_again(r.id, f), fork, show, report)
                await regression.run(filters, limit, concurrency)

    try:
        asyncio.run(run())
    except KeyboardInterrupt:
        report.stopped = "Interrupted."
    except Problem as problem:
        if not report.sessions:
            raise
        report.stopped = problem.message
    return report


def _conclude(report: RerunReport, fail_on: str, as_json: bool) -> None:
    from orchestrator.audit.inspect.regression import SEVERITY
    from orchestrator.cli.audit.regression_text import print_report

    (print_json if as_json else print_report)(report)
    if report.stopped == "Interrupted.":
        raise typer.Exit(_INTERRUPTED)
    if report.stopped:
        raise Problem(report.stopped)
    if report.totals["skipped"] == report.chosen:
        raise Problem("Every session was skipped, so nothing was compared.")
    failing = SEVERITY[SEVERITY.index(fail_on) :]
    raise typer.Exit(1 if any(report.totals[verdict] for verdict in failing) else 0)


@asynccontextmanager
async def _open(
    settings: Settings, server: str | None
) -> AsyncIterator[tuple[Find, Callable[[str, Fork], Awaitable[Rerun]]]]:
    if server:
        from orchestrator.cli.audit.remote import open_server

        async with open_server(server) as remote:
            yield remote.all, remote.rerun
        return

    from orchestrator.audit.inspect.rerun import rerun as run_fork
    from orchestrator.audit.inspect.search import Finder
    from orchestrator.core.access import Caller
    from orchestrator.core.ids import is_log_id
    from orchestrator.core.problems import not_found
    from orchestrator.services import open_services

    async with open_existing(settings):  # so that none is made
        require_engine(settings)
    async with open_services(settings) as services:

        async def run_again(key: str, fork: Fork) -> Rerun:
            ownership = await services.reader.ownership(key) if is_log_id(key) else None
            if ownership is None:
                raise not_found("response", key)
            return await run_fork(services, key, fork, Caller(ownership.tenant))

        yield Finder(services.reader, services.search_index).all, run_again
