"""Several server processes behind one port. Each is a replica, with a lease of its own.

uvicorn's supervisor runs only its own Server class, which cannot drain.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from prometheus_client.multiprocess import mark_process_dead

from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.server.hangup import hung_up

logger = get_logger(__name__)

Serve = Callable[[socket.socket, Callable[[], None]], None]  # calls back once it is serving

METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # where each worker keeps its counts for the others
_SPAWN = multiprocessing.get_context("spawn")
_POLL_SECONDS = 0.1
_RESTART_SECONDS = 1  # at least, between two starts in one place
_EXIT_SECONDS = 20  # after the drain, for closing


def orphaned() -> bool:
    """Is this a worker whose supervisor has been killed?"""
    parent = multiprocessing.parent_process()
    return parent is not None and not parent.is_alive()


def log_hangup() -> None:
    if hung_up():
        logger.warning("ignoring SIGHUP", hint="Restart the server to change its settings.")


def _work(serve: Serve, listener: socket.socket, reports: Connection[str | None, None]) -> None:
    def report(error: str | None = None) -> None:
        with suppress(BrokenPipeError):
            reports.send(error)

    try:
        serve(listener, report)
    except Problem as problem:
        report(problem.message)
        raise SystemExit(2) from None


class _Child:
    def __init__(self, serve: Serve, listener: socket.socket) -> None:
        self.started_at = time.monotonic()
        self.serving = False
        self.error: str | None = None
        self._reports, theirs = _SPAWN.Pipe(duplex=False)
        self.process = _SPAWN.Process(target=_work, args=(serve, listener, theirs))
        with theirs:
            self.process.start()

    def has_exited(self) -> bool:
        exited = not self.process.is_alive()  # asked first, so that its last report is not missed
        with suppress(EOFError):
            while self._reports.poll():
                self.error = self._reports.recv()
                self.serving |= self.error is None
        return exited

    @property
    def fate(self) -> str:
        return self.error or f"A worker exited with status {self.process.exitcode}."


def supervise(serve: Serve, listener: socket.socket, count: int, drain_seconds: float) -> None:
    """Keep `count` workers running until SIGTERM or SIGINT, then wait for them to drain."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    children: list[_Child] = []
    metrics = tempfile.TemporaryDirectory(prefix="orchestrator-metrics-")
    os.environ[METRICS_FOLDER] = metrics.name
    try:
        children.extend(_Child(serve, listener) for _ in range(count))
        has_served = False
        while not signals:
            for place, child in enumerate(children):
                exited = child.has_exited()
                has_served |= child.serving
                if not exited or signals:
                    continue
                # Later the cause may pass, as an outage does, and the others are still of use.
                if not has_served:
                    raise Problem(child.fate)
                if time.monotonic() - child.started_at > _RESTART_SECONDS:
                    logger.warning("restarting a worker", pid=child.process.pid, reason=child.fate)
                    mark_process_dead(child.process.pid)  # type: ignore[no-untyped-call]
                    children[place] = _Child(serve, listener)
            log_hangup()
            time.sleep(_POLL_SECONDS)
    finally:
        listener.close()
        _stop(children, drain_seconds + _EXIT_SECONDS)
        metrics.cleanup()


def _stop(children: list[_Child], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for child in children:
        child.process.terminate()
    for child in children:
        child.process.join(max(deadline - time.monotonic(), 0))
        if child.process.is_alive():
            logger.error("killing a worker that did not stop", pid=child.process.pid)
            child.process.kill()
            child.process.join()
