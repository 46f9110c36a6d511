"""Ending the responses of a runtime whose event loop stopped under it."""

from __future__ import annotations

from contextlib import suppress

from orchestrator.core.problems import Problem
from orchestrator.log.leases import Leases
from orchestrator.log.store import open_reader
from orchestrator.runtime.caller import Caller
from orchestrator.runtime.service import Runtime, open_runtime


async def cancel_abandoned(stopped: Runtime) -> None:
    """As after a crash, another worker takes them over. If that fails, any later one will."""
    settings = stopped.settings.model_copy(update={"engine": [], "models": {}})
    with suppress(Problem):
        async with open_reader(settings.database) as reader:
            leases = Leases(reader.database, settings.lease_seconds)
            left = [key for key, _ in await leases.held_by(stopped.writer.worker)]
            for key in left:
                await leases.request_cancel(key)
            await leases.release(stopped.writer.worker)
        if left:
            async with open_runtime(settings) as runtime:
                for key in left:
                    await runtime.cancel(key, Caller())
