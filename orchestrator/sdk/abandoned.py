"""Ending the responses of a runtime whose event loop stopped under it."""

from __future__ import annotations

from contextlib import suppress

import anyio

from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem
from orchestrator.log.leases import Leases
from orchestrator.log.store import open_reader
from orchestrator.services import Services, open_services

_CLOSING_SECONDS = 10


async def cancel_abandoned(stopped: Services) -> None:
    """As after a crash, another worker takes them over. If that fails, any later one will."""
    settings = stopped.settings.model_copy(update={"engine": [], "models": {}})
    worker = stopped.lease.worker
    with suppress(Problem):
        async with open_reader(settings.database) as reader:
            leases = Leases(reader.database, settings.lease_seconds)
            left = [key for key, _ in await leases.held_by(worker)]
            for key, stored in (await reader.load_many(left)).items():
                if not stored.state.requested.idempotency_key:  # a cancel would be final
                    await leases.request_cancel(key)
            await leases.release(worker)
        if left:
            async with open_services(settings) as services:
                for key in left:
                    feed = await services.responses.follow(key, Caller())
                    with anyio.move_on_after(_CLOSING_SECONDS):
                        while await feed.read():
                            pass
