"""Telling servers that nobody will resume a response's suspended calls.

A cancel or an erasure must not fail for a server's sake, so this is tried once, and only briefly.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import anyio

from orchestrator.calls.approvals import claim_key
from orchestrator.calls.mcp.paused_calls import WITHDRAWAL_SECONDS
from orchestrator.calls.providers import Providers
from orchestrator.calls.questions import unsealed
from orchestrator.concurrency.waiting import together
from orchestrator.core import ids
from orchestrator.core.items import McpCall
from orchestrator.core.state import CallState, State
from orchestrator.core.suspension import is_resumable, origin_of, suspended_calls
from orchestrator.log.reader import Reader
from orchestrator.log.store import Store


@dataclass(slots=True, frozen=True)
class Withdrawal:
    providers: Providers
    store: Store
    reader: Reader

    async def after_cancel(self, state: State) -> State:
        """Of a response that has ended. Returns it as it was."""
        if suspended_calls(state) and not state.requested.is_fork:
            with anyio.move_on_after(WITHDRAWAL_SECONDS):
                await self._withdraw_all(state)
        return state

    async def _withdraw_all(self, state: State) -> None:
        await together(partial(self._withdraw, state, call) for call in suspended_calls(state))

    async def _withdraw(self, state: State, call: CallState) -> None:
        assert call.suspended is not None
        requested = state.requested
        item_id = ids.item_id(McpCall.prefix, state.id, call.slot)
        if await self.store.is_claimed(claim_key(ids.question_id(item_id))):
            return  # a later response has resumed it, and the call is that one's now
        if is_resumable(state, call):
            begun = await self.reader.called_by([item_id, origin_of(state, call)], requested.tenant)
            for stored in (await self.reader.load_many(begun)).values():
                if stored.state.requested.delegated:
                    await self._withdraw_all(stored.state)
        suspension = unsealed(call.suspended.content, self.store.keyring, requested.tenant)
        if suspension and suspension.kept:
            await self.providers.withdraw(suspension, requested.tenant, requested.actor is None)
