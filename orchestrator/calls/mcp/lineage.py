"""Which state in a server a response descends from, going by the items of its history.

The items are the same however the history came: by `previous_response_id`, a conversation, a
WebSocket, or from a client that sends it all again. An id leads to a slot only if this process left
a mark under it, for the same server, tenant and user. So a made-up id leads nowhere.

Two people may hold the same history. So state that has no named user follows one line: it is for
the history that includes the latest call that was made in it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.outcomes import is_void
from orchestrator.calls.mcp.slots import Clue, Mark, Slot, Slots
from orchestrator.core import ids
from orchestrator.core.display import display_of
from orchestrator.core.items import (
    Compaction,
    ExecutionError,
    Item,
    McpApprovalRequest,
    McpCall,
    Message,
)
from orchestrator.core.state import State

_CLUES_OF_A_SUMMARY = 128
_CLUES_OF_A_LABEL = 16
_LONGEST_LABEL = 256
_UNKNOWN_CALLS = Clue(None, "", ran=True)


class Descent(NamedTuple):
    """What became of the state that a history counts on."""

    mark: Mark | None = None  # the newest that is ours
    lost: bool = False  # this process had it, and it has ended or is another's
    elsewhere: bool = False  # a later call ran where this process cannot follow

    def is_broken(self, slot: Slot, *, keeps_state: bool) -> bool:
        if self.lost or (self.elsewhere and keeps_state):
            return True
        return self.mark is not None and (self.mark.slot, self.mark.life) != (slot, slot.life)


class Lineage:
    def __init__(
        self, state: State, past: Sequence[Item], label: str, server: KnownServer, slots: Slots
    ) -> None:
        requested = state.requested
        self.state = state
        self.user = requested.user
        self.sessions = {requested.root or state.id}
        if requested.conversation:
            self.sessions.add(requested.conversation.id)
        self.answered = [approval.request_id for approval in requested.content.approvals]
        self._past = past
        self._label = label
        self._server = server
        self._slots = slots

    def descent(self, own: Slot, approval_id: str | None = None) -> Descent:
        """`own` is the slot that the response has so far.

        With `approval_id`, of the history as it was when that approval was asked for.
        """
        elsewhere = False
        for clue in self._clues(approval_id):
            key = (self._label, clue.item_id)
            mark = self._slots.mark(key)
            if mark and self._may_join(mark.slot, own):
                return Descent(mark, elsewhere=elsewhere)
            if mark or self._slots.was_lost(key):
                return Descent(lost=True)
            elsewhere |= clue.ran
        return Descent(elsewhere=elsewhere)

    def may_call(self, slot: Slot) -> bool:
        """Another branch may take the state at any time, so this is asked before each call."""
        if slot.name:
            return True
        if slot.user:
            return slot.user == self.user
        return not slot.calls or self.includes_latest_call(slot)

    def includes_latest_call(self, slot: Slot) -> bool:
        marks = (self._slots.mark((self._label, clue.item_id)) for clue in self._clues(None))
        return any(mark and mark.slot is slot and mark.calls == slot.calls for mark in marks)

    def approval_of(self, item_id: str) -> str | None:
        if not self.state.requested.content.approvals:
            return None
        origin = ids.origin(item_id)
        call = origin and self.state.calls.get(ids.slot(origin.generation, origin.position))
        return call.approval_id if call else None

    def follows_void(self, approval_id: str) -> bool:
        """Was the last approved call before this approval was asked for a void one?"""
        for item in _before(approval_id, chain(reversed(self.state.output), self._history())):
            if (
                type(item) is McpCall
                and item.server_label == self._label
                and item.approval_request_id
            ):
                return is_void(item)
        return self._slots.is_second_try((self._label, approval_id))

    def _may_join(self, found: Slot, own: Slot) -> bool:
        if found is own or found.name or own.name:
            return found is own
        if found.tenant != own.tenant or not self.may_call(found):
            return False
        if found.server is self._server and found.user == self.user:
            return True
        # The request names its user for the first time, or has a new credential.
        return self._is_logged_descendant(found) and self._server.target.renews(found.server.target)

    def _is_logged_descendant(self, slot: Slot) -> bool:
        """Our own log says so, and not just items that a client has sent."""
        if not self.sessions.isdisjoint(slot.sessions):
            return True
        marks = (self._slots.mark((self._label, key)) for key in self.answered)
        return any(mark and mark.slot is slot for mark in marks)

    def _history(self) -> Iterator[Item]:
        return chain(reversed(self.state.request.input), reversed(self._past))

    def _clues(self, approval_id: str | None) -> Iterator[Clue]:
        """The newest first."""
        history = self._history()
        if approval_id is None:
            yield from _own_calls(self.state, self._label)
        else:
            history = _before(approval_id, history)
        for clue in _clues_in(history, self._slots):
            if clue.label in (self._label, None):
                yield clue
        # An approval may come without its history, or for a second time.
        if approval_id:
            yield Clue(self._label, approval_id, ran=False)
            return
        for key in [*map(call_approved_by, self.answered), *self.answered]:
            yield Clue(self._label, key, ran=False)


def _own_calls(state: State, label: str) -> Iterator[Clue]:
    """Also those of an earlier worker, or of the attempt that this response continues."""
    for call in reversed(state.calls.values()):
        returned = call.returned
        if call.ruling.server == label and (returned or call.dispatched):
            maker = (returned and returned.recorded_in) or state.id
            ran = not returned or returned.outcome != "not_run"
            prefix = display_of(state, label).prefix
            yield Clue(label, ids.item_id(prefix, maker, call.slot), ran)


def calls_before(state: State, past: Sequence[Item], label: str, slots: Slots) -> list[Clue]:
    """Those of one label that a response has behind it, the newest first."""
    clues = _clues_in(chain(reversed(state.request.input), reversed(past)), slots)
    return [*_own_calls(state, label), *(clue for clue in clues if clue.label in (label, None))]


def call_approved_by(approval_id: str) -> str:
    """What a repeated approval knows its call by, in place of the id of the call's item."""
    return f"{approval_id}/call"


def note_summary(summary: Compaction, history: Sequence[Item], slots: Slots) -> None:
    """Remember which calls it stands for, since a client may send it in their place."""
    kept: list[Clue] = []
    counts: Counter[str | None] = Counter()
    for clue in _clues_in(reversed(history), slots):
        if len(kept) == _CLUES_OF_A_SUMMARY or len(clue.label or "") > _LONGEST_LABEL:
            kept.append(_UNKNOWN_CALLS)
            break
        counts[clue.label] += 1
        if counts[clue.label] <= _CLUES_OF_A_LABEL:
            kept.append(clue if ids.origin(clue.item_id) else clue._replace(item_id=""))
    slots.note_summary(summary.id or "", kept)


def _before(item_id: str, newest_first: Iterator[Item]) -> Iterator[Item]:
    for item in newest_first:
        if item.id == item_id:
            break
    return newest_first


def _clues_in(newest_first: Iterator[Item], slots: Slots) -> Iterator[Clue]:
    void: set[str | None] = set()  # approvals
    told: set[str | None] = set()  # labels: the model counts on nothing of theirs from here back
    hides_calls = False
    for item in newest_first:
        if type(item) is McpCall:
            hides_calls = False
            if is_void(item):
                void.add(item.approval_request_id)
            elif item.server_label not in told:
                yield Clue(item.server_label, item.id or "", _ran(item))
        elif type(item) is McpApprovalRequest and item.id in void:
            told.add(item.server_label)
        elif type(item) is Compaction:
            summarised = slots.summarised(item.id or "")
            if summarised is not None:
                yield from (clue for clue in summarised if clue.label not in told)
                return
            hides_calls = True
        elif type(item) is Message and item.role == "assistant":
            hides_calls = False  # what was summarised is still here
    if hides_calls:
        yield _UNKNOWN_CALLS


def _ran(call: McpCall) -> bool:
    if call.status in ("completed", None) and call.error is None:
        return True
    return isinstance(call.error, ExecutionError) or "may have run" in (call.result_text or "")
