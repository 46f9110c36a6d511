"""The responses that this process runs under its lease: a task for each, and one clock for all."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from functools import partial

import anyio

from orchestrator import clock
from orchestrator.calls.providers import release_all
from orchestrator.concurrency.beat import next_beat
from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.waiting import CLEAN_UP_SECONDS
from orchestrator.core import events as ev
from orchestrator.core.problems import Problem, shutting_down
from orchestrator.core.state import State
from orchestrator.diagnostics import get_logger
from orchestrator.intake.capacity import Place
from orchestrator.log import database
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.journal import JournalLost
from orchestrator.log.known_keys import KnownKeys
from orchestrator.log.leases import Leases
from orchestrator.log.pool import asking_tenant
from orchestrator.log.writer import TAKEN_OVER, Writer
from orchestrator.memory.budget import current_share
from orchestrator.runtime.loop import Loop, SharedByLoops
from orchestrator.runtime.response import RunningResponse
from orchestrator.safety.schemas import check_schemas_for
from orchestrator.settings import Settings

logger = get_logger(__name__)

_FIRST_KEEP_ALIVE_MS = 1000  # after an engine has accepted: a stream's client needs the id
_LAST_COMMIT_SECONDS = 2  # for stopped responses to end, at shutdown
_DRAIN_POLL_SECONDS = 0.005


class Worker:
    def __init__(
        self,
        settings: Settings,
        tasks: Tasks,
        writer: Writer,
        leases: Leases,
        keys: KnownKeys,
        shared: SharedByLoops,
        *,
        serves: bool,
    ) -> None:
        self.running: dict[str, RunningResponse] = {}
        self.starting: set[str] = set()  # perhaps in the log, so recovery must leave them alone
        self.draining = False
        self._drain_is_overdue = False
        self.passing: set[object] = set()  # one for each request that is passed on to an engine
        self._settings = settings
        # Only an agent's tools need their caller's context variables.
        self._start = tasks.start_reusing if serves else tasks.start
        self._writer = writer
        self._leases = leases
        self._keys = keys
        self._shared = shared

    def launch(self, response: RunningResponse, place: Place) -> None:
        """The response's task frees its `place`."""
        state = response.state
        place.share.urgent = True
        self._start(state.id, partial(self._run, response, place))
        # After the task's first step, and so mostly while an engine reads the prompt.
        asyncio.get_running_loop().call_soon(response.journal.prepare_ahead)
        self.running[state.id] = response
        if self._keys.has_lapsed(state.requested.actor):
            response.stop("cancel")
        if state.requested.background:
            response.journal.hurry()
            if self.draining:
                response.hand_over()
        if self._drain_is_overdue:
            _cut_short(response)

    async def _run(self, response: RunningResponse, place: Place) -> None:
        state = response.state
        journal = response.journal
        current_share.set(place.share)
        asking_tenant.set(None)  # what has been admitted must not be turned away by the database
        try:
            check_schemas_for(state.id)
            if state.takeovers:
                await journal.committed()  # so it counts, should this response kill us too
            await Loop(response, self._shared).run()
            _log_end(state)
            if state.handed_over:
                await self._leases.give_up(state.id, journal.worker)
                journal.lose(JournalLost(shutting_down("Resume the stream.").message))
        except (JournalLost, DatabaseUnavailable) as problem:
            logger.warning("response let go", response=state.id, reason=problem.code)
        except Exception:
            logger.exception("response let go", response=state.id)
        finally:
            if journal.behind or not state.ended:
                journal.lose(JournalLost("The response was interrupted."))
            journal.close()
            del self.running[state.id]
            place.free()
            response.tab.close()
            if response.providers:
                release_all(response.providers)

    def let_go_of_fenced(self) -> None:
        """What was logged under a lease that we have lost is another worker's now."""
        for response in list(self.running.values()):
            journal = response.journal
            if journal.seq and journal.worker != self._writer.worker:
                journal.lose(JournalLost(TAKEN_OVER))

    async def keep_time(self) -> None:
        """Keep-alives, deadlines, revoked keys, and callers who wait too long for the database."""
        while True:
            await next_beat(min(0.25, self._settings.keep_alive_seconds / 2))
            self._check_times()

    def _check_times(self) -> None:
        """A call of its own: a loop's variables would keep the last response alive, even erased."""
        now = clock.now()
        most_seconds = self._settings.max_run_seconds
        outage = self._writer.stalled_for > database.OUTAGE_SECONDS
        for response in list(self.running.values()):
            state = response.state
            if outage and response.journal.behind:
                _give_up_waiting(response)
            elif state.ended or state.handed_over:
                continue
            elif self._keys.has_lapsed(state.requested.actor):
                response.stop("cancel")
            elif now - state.requested.at > most_seconds * 1000:
                why = f"The response ran past max_run_seconds ({most_seconds:g})."
                response.stop("error", Problem(why, status=504, code="timeout"))
            elif response.journal.watched and now >= self._keep_alive_due(response):
                response.journal.append(ev.KeptAlive(at=now))

    def _keep_alive_due(self, response: RunningResponse) -> float:
        shown_at = response.journal.shown_at
        due = (shown_at or response.state.requested.at) + self._settings.keep_alive_seconds * 1000
        if shown_at is None and response.accepted_at:
            return min(due, response.accepted_at + _FIRST_KEEP_ALIVE_MS)
        return due

    async def drain(self, seconds: float) -> None:
        """Hand background responses over, and give the others `seconds` to finish."""
        self.draining = True
        for response in list(self.running.values()):
            if response.state.requested.background:
                response.hand_over()
        await _wait_while(lambda: bool(self.running or self.starting or self.passing), seconds)
        self._drain_is_overdue = True
        for response in list(self.running.values()):
            _cut_short(response)
        await _wait_while(lambda: any(r.calling for r in self.running.values()), CLEAN_UP_SECONDS)
        await _wait_while(lambda: bool(self.running or self.starting), _LAST_COMMIT_SECONDS)
        for response in list(self.running.values()):
            response.journal.lose(JournalLost("The response was interrupted."))


def _cut_short(response: RunningResponse) -> None:
    if response.state.requested.background:
        response.interrupt()
    else:
        response.stop("error", shutting_down("It could not wait for this response."))


async def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = anyio.current_time() + seconds
    while condition() and anyio.current_time() < deadline:
        await anyio.sleep(_DRAIN_POLL_SECONDS)


def _give_up_waiting(response: RunningResponse) -> None:
    """Background work outlasts an outage if its caller has its id, or a key to ask with."""
    problem = DatabaseUnavailable("commits are failing")
    requested = response.state.requested
    response.fail_caller(problem)
    if not (requested.background and (response.journal.seq or requested.idempotency_key)):
        response.stop("caller_left", problem)


def _log_end(state: State) -> None:
    """A line costs a good part of what a short response does, so the usual end gets none."""
    ended = state.ended
    level = logging.DEBUG if ended and ended.status == "completed" else logging.INFO
    if ended and logger.isEnabledFor(level):
        logger.log(
            level,
            "response ended",
            response=state.id,
            tenant=state.requested.tenant,
            status=ended.status,
            ended_by=ended.ended_by,
            code=ended.failure and ended.failure.code,
        )
