"""Which state in a server a response descends from, going by the items of its history.

The items are the same however the history came: by `previous_response_id`, a conversation, a
WebSocket, or from a client that sends it all again. An id leads to a slot only if this process left
a mark under it, for the same target, tenant and user. So a made-up id leads nowhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.calls.mcp.outcomes import STATE_GONE
from orchestrator.calls.mcp.slots import Mark, Slot, Slots
from orchestrator.core import ids
from orchestrator.core.items import Compaction, ExecutionError, Item, McpCall
from orchestrator.core.state import State


class Descent(NamedTuple):
    """What became of the state that a history counts on."""

    mark: Mark | None = None  # the newest that is ours
    lost: bool = False  # this process had it, and ended it
    elsewhere: bool = False  # a later call ran where this process cannot follow

    def is_broken(self, slot: Slot, *, keeps_state: bool) -> bool:
        if self.lost or (self.elsewhere and keeps_state):
            return True
        return self.mark is not None and self.mark != (slot, slot.life)


class _Clue(NamedTuple):
    item_id: str
    ran: bool  # it is a call that reached the server
    logged: bool  # it comes from our log, and not from this request's input


class Lineage:
    def __init__(self, state: State, past: Sequence[Item], label: str) -> None:
        self.state = state
        self.user = state.request.safety_identifier or state.request.user or None
        self._past = past
        self._label = label

    def descent(self, slots: Slots, own: Slot, approval_id: str | None = None) -> Descent:
        """`own` is the slot that the response would have by itself.

        With `approval_id`, of the history as it was when that approval was asked for.
        """
        elsewhere = False
        for clue in self._clues(approval_id):
            key = (self._label, clue.item_id)
            mark = slots.mark(key)
            if mark and _may_use(mark.slot, own, logged=clue.logged):
                return Descent(mark, elsewhere=elsewhere)
            if mark or slots.was_lost(key):
                return Descent(lost=True)
            elsewhere |= clue.ran
        return Descent(elsewhere=elsewhere)

    def approval_of(self, item_id: str) -> str | None:
        origin = ids.origin(item_id)
        call = origin and self.state.calls.get(ids.slot(origin.generation, origin.position))
        return call.approval_id if call else None

    def _clues(self, approval_id: str | None) -> Iterator[_Clue]:
        """The newest first."""
        state = self.state
        answered = [approval.request_id for approval in state.requested.content.approvals]
        if approval_id is None:
            yield from self._own_calls()
        reached = approval_id is None
        for items, logged in ((state.request.input, False), (self._past, True)):
            for item in reversed(items):
                if not reached:
                    reached = item.id == approval_id
                elif type(item) is McpCall and item.server_label == self._label:
                    if STATE_GONE in (item.result_text or ""):
                        return  # the model has been told, and counts on nothing before this
                    yield _Clue(item.id or "", _ran(item), logged)
                elif type(item) is Compaction:
                    yield _Clue(item.id or "", False, logged)
        # An approval may come without its history.
        for key in [approval_id] if approval_id else answered:
            yield _Clue(key, False, True)

    def _own_calls(self) -> Iterator[_Clue]:
        """Those of an earlier worker, or of the attempt that this response continues."""
        state = self.state
        for call in reversed(state.calls.values()):
            returned = call.returned
            if call.ruling.server == self._label and (returned or call.dispatched):
                maker = (returned and returned.recorded_in) or state.id
                ran = not returned or returned.outcome != "not_run"
                yield _Clue(ids.item_id(McpCall.prefix, maker, call.slot), ran, True)


def _may_use(found: Slot, own: Slot, *, logged: bool) -> bool:
    if found.name or own.name:
        return found is own
    if found.server is not own.server or found.tenant != own.tenant:
        return False
    # A client may name its user in only some requests of a session that we keep for it.
    return found.user == own.user or (logged and None in (found.user, own.user))


def _ran(call: McpCall) -> bool:
    if call.status in ("completed", None) and call.error is None:
        return True
    return isinstance(call.error, ExecutionError) or "may have run" in (call.result_text or "")
