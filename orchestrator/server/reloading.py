"""Taking up a changed config while serving.

How this works. All that can fail is done first, beside what is in use: reading the file, checking
the MCP servers, and examining the engines of new or changed models. Then everything is switched in
one step, with no wait in it. What has not changed is kept, with its connections and its state. What
was replaced is closed when the work that began before the switch has ended.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import anyio
from starlette.datastructures import State

from orchestrator.concurrency.threads import in_thread
from orchestrator.concurrency.waiting import Work
from orchestrator.config import require_engine
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.models.replica_group import ReplicaGroup
from orchestrator.server.hangup import hung_up
from orchestrator.services import Services
from orchestrator.settings import EngineSettings, Settings

logger = get_logger(__name__)

RELOADABLE = (
    *EngineSettings.model_fields,
    *("models", "default_model", "quotas"),
    *("mcp_servers", "mcp_config", "allow_mcp", "allow_public_mcp"),
)
_POLL_SECONDS = 0.5
_STILL_SECONDS = 0.1
_ADMISSION_SECONDS = 1  # for a request that has chosen its model, and is not yet running


class Reloader:
    def __init__(
        self, state: State, reread: Callable[[], Settings], on_reload: Callable[[Settings], None]
    ) -> None:
        """`state` is the app's."""
        self._state = state
        self._reread = reread
        self._on_reload = on_reload

    async def watch(self, next_tick: Work[object]) -> None:
        """One reload at a time. A signal that comes during it causes another."""
        while True:
            if hung_up():
                self._state.metrics.note_reload(failed=not await self._tried_reload())
            await next_tick()

    async def _tried_reload(self) -> bool:
        try:
            await self._reload()
        except Problem as problem:
            logger.error("not reloaded, and nothing has changed", reason=problem.message)
        except Exception:
            logger.exception("not reloaded, and nothing has changed")
        else:
            return True
        return False

    async def _reload(self) -> None:
        services: Services = self._state.services
        before = services.settings
        written = await read_when_still(self._reread)
        require_engine(written)
        differing = [name for name, value in written if value != getattr(before, name)]
        changed = [name for name in differing if name in RELOADABLE]
        settings = before.model_copy(update={name: getattr(written, name) for name in changed})

        switch_servers = services.providers.prepare(settings)
        replaced = await services.catalog.reload(settings)
        switch_servers()
        services.quotas.configure(settings.quotas)
        self._state.metrics.configure(settings)
        self._state.services = replace(services, settings=settings)

        if replaced:
            services.tasks.start("close old engines", partial(_close_later, services, replaced))
        self._on_reload(settings)
        fixed = [name for name in differing if name not in RELOADABLE]
        if fixed:
            logger.warning("some changes need a restart", settings=", ".join(fixed))
        logger.info("reloaded", changed=", ".join(changed))


async def read_when_still(read: Callable[[], Settings]) -> Settings:
    """The first half of a file that is being written may be valid, and lack its quotas."""
    written = None
    while True:
        earlier = written
        written = await in_thread(read, abandon_on_cancel=True)
        if written == earlier:
            return written
        await anyio.sleep(_STILL_SECONDS)


async def _close_later(services: Services, groups: list[ReplicaGroup]) -> None:
    await anyio.sleep(_ADMISSION_SECONDS)
    earlier = services.runtime.under_way()
    while earlier or any(group.is_in_use for group in groups):
        await anyio.sleep(_POLL_SECONDS)
        earlier &= services.runtime.under_way()
    await services.catalog.close_replaced(groups)
    logger.info("closed the engines that a reload replaced")
