"""The history before a response: its ancestors' items, or its conversation's."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection

from msgspec import Struct

from orchestrator.core.conversation import Conversation
from orchestrator.core.events import ConversationView, Event, Requested
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.state import State, with_ids
from orchestrator.log.reader import Logs
from orchestrator.log.rows import unpack

_CACHE_BYTES = 16 * 1024 * 1024
_ENTRY_BYTES = 4096  # what a cached session costs besides its text


class Session(Struct, frozen=True):
    """An ended response with everything before it: all that a child needs."""

    id: str
    root: str
    tenant: str
    visible: bool
    head: bytes
    items: list[Item]
    size: int


class _Known(Struct):
    """What has been read of a conversation. Its log only grows, and an ended response is final."""

    id: str
    events: list[Event] = []
    members: dict[str, State] = {}
    size: int = 0


def extend(past: list[Item], past_size: int, state: State, head: bytes, size: int) -> Session:
    first = state.requested
    items = past + state.history()
    root = first.root or first.id
    return Session(first.id, root, first.tenant, first.visible, head, items, past_size + size)


def _unusable(message: str, code: str = "previous_response_not_found") -> Problem:
    return Problem(message, code=code, param="previous_response_id")


class Sessions:
    def __init__(self, reader: Logs) -> None:
        self._reader = reader
        self._tips: OrderedDict[str, Session | _Known] = OrderedDict()
        self._bytes = 0
        self._forgotten = 0  # what was read before this grew may have been erased since

    def remember(self, session: Session | _Known, parent: str | None = None) -> None:
        """Only a session's newest response is cached; going back to an older one reads the log."""
        for stale in (parent, session.id):
            if stale and stale in self._tips:
                self._bytes -= self._tips.pop(stale).size + _ENTRY_BYTES
        self._tips[session.id] = session
        self._bytes += session.size + _ENTRY_BYTES
        while self._bytes > _CACHE_BYTES and len(self._tips) > 1:
            self._bytes -= self._tips.popitem(last=False)[1].size + _ENTRY_BYTES

    def forget(self) -> None:
        self._forgotten += 1
        self._tips.clear()
        self._bytes = 0

    async def continued(self, response_id: str, tenant: str) -> Session:
        """The session that a tenant's `previous_response_id` names."""
        session = self._tips.get(response_id)
        # Another replica may have erased part of it a moment ago.
        if (
            isinstance(session, Session)
            and session.tenant == tenant
            and not await self._reader.has_erasure(session.root)
        ):
            return session
        session = await self._load(response_id, tenant)
        self.remember(session)
        return session

    async def before(self, requested: Requested) -> list[Item]:
        """The history that a logged response began with."""
        if requested.parent:
            return (await self._load(requested.parent, None)).items
        return await self._read_by(requested.conversation)

    async def conversation(self, conversation_id: str, tenant: str) -> Conversation:
        known, forgotten = self._known(conversation_id), self._forgotten
        events, size = known.events.copy(), known.size
        if conversation_id.startswith("conv_"):
            async for page in self._reader.pages(conversation_id, len(events)):
                events += [event for row in page for event in unpack(row)]
                size += sum(len(row.content or b"") for row in page)
        found = Conversation(events) if events else None
        if found is None or found.tenant != tenant or found.erased:
            raise not_found("conversation", conversation_id, "conversation")
        if forgotten == self._forgotten:
            self.remember(_Known(found.id, events, known.members, size))
        return found

    async def members(self, conversation: Conversation) -> dict[str, State]:
        """A conversation's responses that have ended."""
        known, forgotten = self._known(conversation.id), self._forgotten
        members, size = known.members.copy(), known.size
        if members and await self._reader.has_erasure(conversation.id):
            members, size = {}, 0
        loaded = await self._reader.load_many(k for k in conversation.responses if k not in members)
        for key, stored in loaded.items():
            if stored.state.ended:
                members[key], size = stored.state, size + stored.size + _ENTRY_BYTES
        if forgotten == self._forgotten:
            self.remember(_Known(conversation.id, known.events, members, size))
        return members

    def _known(self, conversation_id: str) -> _Known:
        known = self._tips.get(conversation_id)
        return known if isinstance(known, _Known) else _Known(conversation_id)

    async def view(self, conversation: Conversation) -> tuple[ConversationView, list[Item]]:
        """What a new response reads, and the reference by which it can be read again."""
        members = await self.members(conversation)
        skipped = [key for key in conversation.responses if not shown(members.get(key))]
        view = ConversationView(conversation.id, conversation.events, skipped)
        return view, _history(conversation, members, skipped)

    async def _read_by(self, view: ConversationView | None) -> list[Item]:
        if view is None:
            return []
        conversation = Conversation((await self._reader.events(view.id))[: view.events])
        return _history(conversation, await self.members(conversation), view.skipped)

    async def _load(self, response_id: str, tenant: str | None) -> Session:
        """With no tenant, hidden responses are read too: for recovery and for auditors."""
        lineage = await self._reader.lineage(response_id)
        loaded = await self._reader.load_many(lineage)
        tip = loaded.get(response_id)
        if tip is None or (tenant and not _is_open_to(tip.state, tenant)):
            raise _unusable(f"No stored response with id {response_id!r}.")
        if tip.final_hash is None:
            why = f"Response {response_id!r} is still running. Wait for its end, or cancel it."
            raise _unusable(why, "previous_response_in_progress")
        states = [loaded[key].state for key in lineage]
        for state in states:
            if state.erased and (tenant or not state.erased.content_kept):
                why = f"This session cannot be continued: its response {state.id!r} was erased."
                raise _unusable(why, "previous_response_erased")
        past = await self._read_by(states[0].requested.conversation)
        past += [item for state in states[:-1] for item in state.history()]
        size = sum(stored.size for stored in loaded.values())
        return extend(past, 0, tip.state, tip.final_hash, size)


def shown(member: State | None) -> bool:
    """An early failure was an HTTP error: its client will send the same input again."""
    return member is not None and not member.failed_early and not member.erased


def _is_open_to(state: State, tenant: str) -> bool:
    return state.requested.tenant == tenant and state.requested.visible and not state.erased


def _history(
    conversation: Conversation, members: dict[str, State], skipped: Collection[str]
) -> list[Item]:
    erased = (key for key, m in members.items() if m.erased and not m.erased.content_kept)
    left_out = {*skipped, *erased}
    return conversation.items(
        lambda key: [] if key in left_out else with_ids(members[key].history(), key)
    )
