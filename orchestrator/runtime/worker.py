"""The responses that this process runs, under its lease."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from orchestrator import clock
from orchestrator.core import events as ev
from orchestrator.core.changes import Change, Finished
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.journal import JournalLost
from orchestrator.log.leases import Leases
from orchestrator.log.writer import Writer
from orchestrator.logs import get_logger
from orchestrator.runtime.feed import LiveFeed
from orchestrator.runtime.runner import Run
from orchestrator.settings import Settings

logger = get_logger(__name__)

_FIRST_KEEP_ALIVE_MS = 1000  # after an engine has accepted: a stream's client needs the id
OUTAGE_SECONDS = 8  # how long a caller waits for the database


class Observer(Protocol):
    def __call__(self, state: State, events: list[ev.Event], /) -> None:
        """Called with events once they are committed. It must not raise."""


class Worker:
    def __init__(self, settings: Settings, writer: Writer, leases: Leases) -> None:
        self.runs: dict[str, Run] = {}
        self.entering: set[str] = set()  # in the log perhaps, and about to run
        self.observers: list[Observer] = []
        self.draining = False
        self._settings = settings
        self._writer = writer
        self._leases = leases
        self._feeds: dict[str, LiveFeed] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def launch(self, run: Run, on_end: Callable[[], None], on_exit: Callable[[], None]) -> LiveFeed:
        """`on_end` is called once the end is committed, before any client hears of it."""
        state, journal = run.state, run.journal
        background = state.requested.background
        feed = LiveFeed(state, lambda: None if background else run.stop("caller_left"))

        def on_commit(events: list[ev.Event], changes: list[Change]) -> None:
            if changes and type(changes[-1]) is Finished:
                on_end()
            feed.push(changes)
            for observe in self.observers:
                observe(state, events)

        def on_loss(problem: Problem) -> None:
            run.interrupt()
            self._detach(run, feed, problem)

        journal.on_loss = on_loss
        journal.listen(on_commit)
        self.runs[state.id], self._feeds[state.id] = run, feed
        task = asyncio.create_task(self._drive(run, on_exit), name=state.id)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return feed

    async def _drive(self, run: Run, on_exit: Callable[[], None]) -> None:
        state = run.state
        try:
            if state.takeovers:
                await run.journal.committed()  # so it counts, should this response kill us too
            await run.drive()
            _log_end(state)
            if state.handed_over:
                await self._leases.give_up(state.id, run.journal.worker)
                run.journal.lose(JournalLost("This server is shutting down. Resume the stream."))
        except (JournalLost, DatabaseUnavailable) as problem:
            logger.warning("response let go", response=state.id, reason=problem.code)
        except Exception:
            logger.exception("response let go", response=state.id)
        finally:
            if run.journal.behind or not state.ended:
                run.journal.lose(JournalLost("The response was interrupted."))
            del self.runs[state.id], self._feeds[state.id]
            on_exit()

    def _detach(self, run: Run, feed: LiveFeed, cause: Problem) -> None:
        state = run.state
        # A background request may be on disk though we never heard so, and would then be run.
        unkeyed = state.requested.background and not state.requested.idempotency_key
        repeats = state.dispatched or unkeyed
        feed.fail(
            Problem(
                f"{cause.message} (Response {state.id}.)",
                status=cause.status,
                code=cause.code,
                should_retry=False if repeats else None,
            )
        )

    async def keep_time(self) -> None:
        """Keep-alives, deadlines, and callers who have waited too long for the database."""
        while True:
            await asyncio.sleep(min(0.25, self._settings.keep_alive_seconds / 2))
            self._tick()

    def _tick(self) -> None:
        """A call of its own: a loop's variables would keep the last response alive, even erased."""
        settings = self._settings
        now, outage = clock.now(), self._writer.stalled_for > OUTAGE_SECONDS
        for key, run in list(self.runs.items()):
            state = run.state
            if outage and run.journal.behind:
                self._turn_away(run, self._feeds[key])
            elif state.ended or state.handed_over:
                continue
            elif now - state.requested.at > settings.max_run_seconds * 1000:
                why = f"The response ran past max_run_seconds ({settings.max_run_seconds:g})."
                run.stop("error", ev.Failure("timeout", 504), why)
            elif run.watched and now >= self._keep_alive_due(run):
                run.append(ev.KeptAlive(at=now))

    def _turn_away(self, run: Run, feed: LiveFeed) -> None:
        """Background work outlasts an outage if its caller has its id, or a key to ask with."""
        problem, requested = DatabaseUnavailable("commits are failing"), run.state.requested
        self._detach(run, feed, problem)
        if not (requested.background and (run.journal.seq or requested.idempotency_key)):
            failure = ev.Failure(problem.code, problem.status, transient=True)
            run.stop("caller_left", failure, problem.message)

    def _keep_alive_due(self, run: Run) -> float:
        due = (run.shown_at or run.state.requested.at) + self._settings.keep_alive_seconds * 1000
        if run.shown_at is None and run.accepted_at:
            return min(due, run.accepted_at + _FIRST_KEEP_ALIVE_MS)
        return due

    async def drain(self, seconds: float) -> None:
        """Hand background responses over, and give the others `seconds` to finish."""
        self.draining = True
        for run in self.runs.values():
            if run.state.requested.background:
                run.hand_over()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
        for run in list(self.runs.values()):
            if run.state.requested.background:
                run.interrupt()
            else:
                run.stop("error", ev.Failure("shutting_down", 503), "The server is shutting down.")
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)


def _log_end(state: State) -> None:
    """A line costs a good part of what a short response does, so the usual end gets none."""
    level = logging.DEBUG if state.status == "completed" else logging.INFO
    if (ended := state.ended) and logger.isEnabledFor(level):
        logger.log(
            level,
            "response ended",
            response=state.id,
            tenant=state.requested.tenant,
            status=ended.status,
            ended_by=ended.ended_by,
            code=ended.failure and ended.failure.code,
        )
