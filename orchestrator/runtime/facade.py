"""What the server, the SDK and the command line can ask of the runtime."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from orchestrator.core.access import Caller
from orchestrator.core.events import StopCause
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.intake.admission import Admission
from orchestrator.intake.order import Order
from orchestrator.intake.roles import Roles
from orchestrator.intake.tokens import prompt_tokens
from orchestrator.log.follower import Follower
from orchestrator.runtime.cancellation import Cancellation
from orchestrator.runtime.feed import Feed
from orchestrator.runtime.launcher import Launcher, OnEnd
from orchestrator.runtime.readiness import Readiness
from orchestrator.runtime.worker import Worker


class Runtime:
    def __init__(
        self,
        admission: Admission,
        launcher: Launcher,
        cancellation: Cancellation,
        readiness: Readiness,
        worker: Worker,
        follower: Follower,
        roles: Roles,
    ) -> None:
        self._admission = admission
        self._launcher = launcher
        self._cancellation = cancellation
        self._readiness = readiness
        self._worker = worker
        self._follower = follower
        self._roles = roles

    @property
    def unready(self) -> str | None:
        """Why new work should go elsewhere, if it should."""
        return self._readiness.obstacle()

    @property
    def running(self) -> Collection[str]:
        """The ids of the responses that this process runs."""
        return self._worker.running.keys()

    def under_way(self) -> set[object]:
        """Something for each response that runs, and each request that is passed on."""
        return {*self._worker.running, *self._worker.passing}

    @contextmanager
    def passing_on(self) -> Iterator[None]:
        """Around a request that makes no response, so that a drain waits for it."""
        request = object()
        self._worker.passing.add(request)
        try:
            yield
        finally:
            self._worker.passing.remove(request)

    def check_room(self, tenant: str) -> None:
        """Raise if one more response could not start now."""
        self._launcher.check_room(tenant)

    async def start(self, order: Order, on_end: OnEnd | None = None) -> Feed:
        """Begin a response. If it is not stored, `on_end` gets its session to hold."""
        return await self._launcher.start(self._roles.recognised(order), on_end)

    async def holder_of(self, order: Order) -> Feed | None:
        """The response that has the order's durable key, if any has. It needs no engine."""
        return await self._launcher.holder_of(order)

    async def count_tokens(self, order: Order) -> int:
        return await prompt_tokens(self._admission, self._roles.recognised(order))

    async def cancel(self, response_id: str, caller: Caller) -> State:
        """Stop a response, wherever it runs, and wait for its end."""
        return await self._cancellation.cancel(response_id, caller)

    def stop(self, response_id: str, cause: StopCause, problem: Problem | None = None) -> None:
        """For whoever began it in this process. It does nothing to one that has ended."""
        if response_id in self._worker.running:
            self._worker.running[response_id].stop(cause, problem)

    async def delete(self, response_id: str, caller: Caller) -> None:
        await self._cancellation.delete(response_id, caller)

    async def delete_conversation(self, conversation_id: str, caller: Caller) -> None:
        """Its responses hold most of its content, so they go too."""
        await self._cancellation.delete_conversation(conversation_id, caller)

    async def drain(self, seconds: float) -> None:
        """Take no more work. What runs is handed over, or gets `seconds` to finish."""
        await self._worker.drain(seconds)
        self._follower.dismiss()
