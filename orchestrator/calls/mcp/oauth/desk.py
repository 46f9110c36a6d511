"""A process's OAuth, which costs nothing until a server or a route needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.threads import import_in_thread
from orchestrator.log.oauth_values import OAuthValues
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.calls.mcp.oauth.sign_ins import SignIns


class OAuthDesk:
    def __init__(self, settings: Settings, values: OAuthValues, tasks: Tasks) -> None:
        self.settings = settings  # a reload replaces them
        self.values = values
        self._tasks = tasks
        self._sign_ins: SignIns | None = None

    async def open(self) -> SignIns:
        if self._sign_ins is None:
            name = "orchestrator.calls.mcp.oauth.sign_ins"  # the SDK takes most of a second
            module = await import_in_thread(name, abandon_on_cancel=True)
            made: SignIns = module.SignIns(lambda: self.settings, self.values, self._tasks)
            self._sign_ins = self._sign_ins or made
        return self._sign_ins
