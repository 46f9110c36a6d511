"""Cancelling a response wherever it runs, and deleting, which has to cancel first."""

from __future__ import annotations

from dataclasses import dataclass

import anyio

from orchestrator.calls.withdrawal import Withdrawal
from orchestrator.core.access import Caller
from orchestrator.core.conversation import Conversation
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.core.suspension import delegating_calls, suspended_calls
from orchestrator.history.erasure import Eraser
from orchestrator.history.responses import StoredResponses
from orchestrator.history.sessions import Sessions
from orchestrator.log.choices import other_choices
from orchestrator.log.leases import Leases
from orchestrator.log.reader import Reader
from orchestrator.memory.budget import briefly
from orchestrator.runtime.worker import Worker


@dataclass(slots=True, frozen=True)
class Cancellation:
    worker: Worker
    leases: Leases
    reader: Reader
    responses: StoredResponses
    sessions: Sessions
    eraser: Eraser
    withdrawal: Withdrawal
    lease_seconds: float

    async def cancel(self, response_id: str, caller: Caller) -> State:
        feed = await self.responses.follow(response_id, caller)
        if feed.state.ended:
            return await self.withdrawal.after_cancel(feed.state)
        await self.leases.request_cancel(response_id)
        if response_id in self.worker.running:
            self.worker.running[response_id].stop("cancel")
        # If its worker is dead, it ends when another has taken over.
        with anyio.move_on_after(2 * self.lease_seconds + 5):
            while await feed.read():
                pass
            return await self.withdrawal.after_cancel(feed.state)
        why = f"Response {response_id} is marked as cancelled, but has not ended yet."
        raise Problem(why, status=503, code="cancel_pending", retry_after=1)

    async def delete(self, response_id: str, caller: Caller) -> None:
        """With its other choices and the attempts that it continued: they hold the same input.

        Their sub-agents' responses and their forks go too. So do the forks of later turns, which
        may hold a copy of the history.
        """
        attempts = [response_id]
        state = await self.cancel(response_id, caller)
        if state.request.extensions.choice:
            attempts += await self._cancel_other_choices(response_id, caller)
        calls = delegating_calls(state)
        earlier = state.requested.continues
        while earlier:
            attempts.append(earlier)
            stored = await self.reader.load(earlier)
            earlier = stored.state.requested.continues if stored else None
            calls += delegating_calls(stored.state) if stored else []
        first = state.requested
        later = [] if first.is_fork else await self.reader.later_in_session(first)
        attempts += await self._cancel_sub_agents([*calls, *attempts, *later], caller)
        await self.eraser.erase(attempts[::-1], caller)  # it goes last, so a retry finds the rest

    async def delete_conversation(self, conversation_id: str, caller: Caller) -> None:
        members = (await self.sessions.conversation(conversation_id, caller)).responses
        calls = await self._cancel_all(members, caller)
        below = await self._cancel_sub_agents([*calls, *members], caller)
        await self.eraser.erase([*below, *members, conversation_id], caller)
        # Others may have joined meanwhile. From now on none can.
        erased = Conversation(await self.reader.events(conversation_id))
        late = erased.responses[len(members) :]
        if late:
            below = await self._cancel_sub_agents(await self._cancel_all(late, caller), caller)
            await self.eraser.erase([*below, *late], caller)

    async def _cancel_sub_agents(self, calls: list[str], caller: Caller) -> list[str]:
        """Return their responses, at every depth. The id of a response leads to its forks."""
        found: list[str] = []
        while calls:
            level = await self.reader.called_by(calls, caller.tenant)
            calls = [*await self._cancel_all(level, caller), *level]
            found += level
        return found

    async def _cancel_other_choices(self, first: str, caller: Caller) -> list[str]:
        for running in list(self.worker.running.values()):
            if running.journal.state.requested.first_choice == first:
                await running.journal.committed()  # until then it has no mark
        others = await other_choices(self.reader.database, first)
        await self._cancel_all(others, caller)
        return others

    async def _cancel_all(self, response_ids: list[str], caller: Caller) -> list[str]:
        """Return their calls of sub-agents."""
        calls: list[str] = []
        portions = aiter(self.reader.load_portions(response_ids))
        while True:
            with briefly():
                portion = await anext(portions, None)
                if portion is None:
                    return calls
                for key, stored in portion.items():
                    is_over = stored.state.ended and not suspended_calls(stored.state)
                    state = stored.state if is_over else await self.cancel(key, caller)
                    calls += delegating_calls(state)
