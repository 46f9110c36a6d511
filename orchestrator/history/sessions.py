"""The history before a response: its ancestors' items, or its conversation's.

A history is read for a caller, who gets nothing that has been deleted. With no caller it is read
for an audit, which also gets what `keep_unstored` has only hidden.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection
from copy import copy
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.concurrency.waiting import together
from orchestrator.core import ids
from orchestrator.core.access import Caller
from orchestrator.core.conversation import Conversation
from orchestrator.core.events import ConversationView, Event, RequestContent, Requested
from orchestrator.core.ids import is_log_id
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.request import Request
from orchestrator.core.state import State, with_ids
from orchestrator.history.cache import ENTRY_BYTES, HistoryCache, ReadConversation, Session
from orchestrator.log.blocks import TURNS, Block, Blocks
from orchestrator.log.reader import Logs, Stored
from orchestrator.log.rows import Row, events_in
from orchestrator.memory.budget import briefly, hold_common, reserve
from orchestrator.memory.large_work import aside_if_large
from orchestrator.memory.weights import items_bytes, weigh

_EDIT_BYTES = 300  # one that adds no items


class Past(Struct, frozen=True):
    """The history that a response begins with."""

    items: list[Item] = []
    size: int = 0  # in memory
    as_of: int = 0  # see `HistoryCache`
    parent: Session | None = None  # while it is held, other follow-ups can share it
    input_size: int = 0  # of the response's own input

    def extended(self, state: State, head: bytes) -> Session:
        """The session of the response, once it has ended."""
        items = self.items + state.history()
        size = self.size + self.input_size + items_bytes(state.output)
        parent = self.parent
        turns = parent.turns if parent else 0
        start = parent.block_start if parent and turns % TURNS else (len(self.items), state.id)
        session = _session(state, head, items, size, self.as_of, turns + 1, start)
        if state.requested.conversation:
            return replace(session, member=_stripped(state))
        return session


def _session(
    last: State,
    head: bytes,
    items: list[Item],
    size: int,
    as_of: int,
    turns: int,
    start: tuple[int, str],
) -> Session:
    root = last.requested.root or last.id
    resent = last.requested.resent_root
    return Session(last.id, root, last.ownership, head, items, size, as_of, resent, turns, start)


class Sessions:
    def __init__(self, logs: Logs, cache: HistoryCache, blocks: Blocks | None = None) -> None:
        self._logs = logs
        self._blocks = blocks
        self._cache = cache
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def empty(self) -> Past:
        return Past(as_of=self._cache.erasures)

    async def continued(self, response_id: str, caller: Caller) -> Session:
        """The session that a caller's `previous_response_id` names."""
        session = await self._cached(response_id, caller)
        if session is None:
            # Follow-ups that come together wait for one of them to read it.
            async with self._loading.setdefault(response_id, asyncio.Lock()):
                session = await self._cached(response_id, caller)
                while session is None or self._cache.is_stale(session):
                    with briefly():
                        session = await self._load(response_id, caller)
                self._cache.keep(session)
        hold_common(session.common, session.size)
        return session

    async def outline(self, response_id: str, caller: Caller) -> Session:
        """`continued`, for writing an order. Admission asks the database if it has been erased."""
        session = self._cache.get(response_id)
        if isinstance(session, Session) and caller.sees(session.ownership):
            return session
        return await self.continued(response_id, caller)

    async def _cached(self, response_id: str, caller: Caller) -> Session | None:
        session = self._cache.get(response_id)
        if (
            isinstance(session, Session)
            and caller.sees(session.ownership)
            # Another replica may have erased part of it a moment ago.
            and not await self._logs.has_erasure(session.root)
            and not self._cache.is_stale(session)
        ):
            return session
        return None

    async def confirmed(self, session: Session) -> Session | None:
        """A session that a connection has held, or None if a part of it has been erased since."""
        if not self._cache.is_stale(session):
            return session
        as_of = self._cache.erasures
        return None if await self._logs.has_erasure(session.root) else replace(session, as_of=as_of)

    async def before(self, requested: Requested, caller: Caller | None) -> list[Item]:
        """The history that a logged response began with."""
        if requested.parent:
            return (await self._load(requested.parent, caller)).items
        return await self._read_by(requested.conversation, caller)

    async def owner_under(self, called_by: str, caller: Caller) -> str | None:
        """A sub-agent's run or a fork holds content of the response above it, so has its owner."""
        origin = ids.origin(called_by) if not ids.is_log_id(called_by) else None
        above = await self._logs.ownership(f"resp_{origin.owner}" if origin else called_by)
        if above is None or above.tenant != caller.tenant:  # a program may use several logs
            return caller.user
        if not caller.owns(above):
            raise not_found("call", called_by, "called_by")
        return above.user

    async def conversation(self, conversation_id: str, caller: Caller) -> Conversation:
        read = await self._read_edits(conversation_id)
        found = Conversation(read.events) if read.events else None
        if found is None or not caller.sees(found.ownership):
            raise not_found("conversation", conversation_id, "conversation")
        self._cache.keep(read)
        return found

    async def edits(self, conversation_id: str) -> list[Event]:
        return (await self._read_edits(conversation_id)).events

    async def _read_edits(self, conversation_id: str) -> ReadConversation:
        read = self._read_so_far(conversation_id)
        if not conversation_id.startswith("conv_"):
            return read
        known = read.size
        edits = len(read.events)
        with briefly():
            async for page in self._logs.pages(conversation_id, len(read.events)):
                await aside_if_large(partial(_add_edits, read, page))
        reserve(read.size - known)
        # A log that has been purged has nothing new either.
        if edits and edits == len(read.events) and not await self._logs.has(conversation_id):
            return ReadConversation(conversation_id, self._cache.erasures)
        return read

    async def members(
        self, conversation: Conversation, *, is_whole: bool = False
    ) -> dict[str, State]:
        """A conversation's responses that have ended.

        `is_whole` says that the caller has just found none of them to be erased.
        """
        read = self._read_so_far(conversation.id)
        unread = [key for key in conversation.responses if key not in read.members]
        ended_here = self._ended_here(unread)
        is_remembered = bool(read.members or ended_here)
        if is_remembered and not is_whole and await self._logs.has_erasure(conversation.id):
            read.members = {}
            read.size = weigh(read.events).held
            unread = conversation.responses
            ended_here = {}
        loaded, size = await self._load_histories([key for key in unread if key not in ended_here])
        size_here = sum(items_bytes(state.history()) for state in ended_here.values())
        reserve(size_here)
        read.members |= ended_here | {key: stored.state for key, stored in loaded.items()}
        read.size += size + size_here + (len(loaded) + len(ended_here)) * ENTRY_BYTES
        self._cache.keep(read, next(iter(ended_here), None))
        return read.members

    def _ended_here(self, response_ids: list[str]) -> dict[str, State]:
        """The members among these that this process ran, and still has in memory."""
        entries = map(self._cache.get, response_ids)
        return {
            entry.id: entry.member
            for entry in entries
            if isinstance(entry, Session) and entry.member and not self._cache.is_stale(entry)
        }

    async def with_members(
        self, conversation_id: str, caller: Caller
    ) -> tuple[Conversation, dict[str, State]]:
        """`conversation` and `members`. After a turn in this process, it takes one round trip."""
        if self._cache.get(conversation_id) is None:
            conversation = await self.conversation(conversation_id, caller)
            return conversation, await self.members(conversation)
        read = partial(self.conversation, conversation_id, caller)
        check = partial(self._logs.has_erasure, conversation_id)
        works: list[Callable[[], Awaitable[Any]]] = [read, check]
        conversation, has_erasure = await together(works)
        return conversation, await self.members(conversation, is_whole=not has_erasure)

    async def view(
        self, conversation_id: str, caller: Caller, continues: str | None
    ) -> tuple[ConversationView, Past, str | None]:
        """The reference by which a new response's history can be read again, it, and its user."""
        while True:
            begun = self._read_so_far(conversation_id)
            conversation, members = await self.with_members(conversation_id, caller)
            if not self._cache.is_stale(begun):
                break
        shown = shown_members(members).keys() - {continues}
        skipped = [key for key in conversation.responses if key not in shown]
        view = ConversationView(conversation.id, conversation.events, skipped)
        items = _history(conversation, members, skipped)
        read = self._cache.get(conversation_id)
        size = read.size if read else await aside_if_large(partial(items_bytes, items))
        return view, Past(items, size, begun.as_of), conversation.ownership.user

    def _read_so_far(self, conversation_id: str) -> ReadConversation:
        """A copy, which the reader may add to."""
        known = self._cache.get(conversation_id)
        read = ReadConversation(conversation_id, self._cache.erasures)
        if isinstance(known, ReadConversation):
            read.events = known.events.copy()
            read.members = known.members.copy()
            read.size = known.size
            read.common = known.common
            hold_common(known.common, known.size)
        return read

    async def _read_by(self, view: ConversationView | None, caller: Caller | None) -> list[Item]:
        if view is None:
            return []
        conversation = Conversation((await self._logs.events(view.id))[: view.events])
        members = await self.members(conversation)
        gone = [key for key, member in members.items() if _is_gone(member, caller)]
        return _history(conversation, members, [*view.skipped, *gone])

    async def _load(self, response_id: str, caller: Caller | None) -> Session:
        as_of = self._cache.erasures
        named = [response_id] if response_id.startswith("resp_") and is_log_id(response_id) else []
        loaded, size = await self._load_histories(named, running=True)
        tip = loaded.get(response_id)
        if tip is None or (caller and not caller.sees(tip.state.ownership)):
            raise _unusable(f"No stored response with id {response_id!r}.")
        if tip.final_hash is None:
            raise still_running(response_id)
        last = tip.state
        known, unread = await self._ancestors(last.requested, caller)
        turns = known.turns if known else 0
        blocks = await self._blocks_among(unread, turns) if caller else {}
        ends = [index for index, key in enumerate(unread, 1) if key in blocks]
        in_blocks = {key for end in ends for key in unread[end - TURNS : end]}
        wanted = [key for key in unread if key not in in_blocks]
        loaded, more = await self._load_histories(wanted, running=True)
        if len(loaded) < len(wanted):  # it has just been purged
            raise _unusable(f"No stored response with id {response_id!r}.")
        states = {key: loaded[key].state for key in wanted} | {last.id: last}
        for state in states.values():
            if _is_gone(state, caller):
                why = f"This session cannot be continued: its response {state.id!r} was erased."
                raise _unusable(why, "previous_response_erased")
        size += more + sum(block.size for block in blocks.values())
        if known:
            items = known.items.copy()
            size += known.size
        else:
            first = next(iter(states.values()))
            items = await self._read_by(first.requested.conversation, caller)
            size += items_bytes(items)
        start = known.block_start if known else (0, "")
        for key in (*unread, last.id):
            start = start if turns % TURNS else (len(items), key)
            turns += 1
            if key in blocks:
                items += blocks[key].items
            elif key in states:
                items += states[key].history()
        session = _session(last, tip.final_hash, items, size, as_of, turns, start)
        if known:
            self._cache.keep(session, known.id)
        return session

    async def _blocks_among(self, response_ids: list[str], before: int) -> dict[str, Block]:
        """Those that lie wholly among these turns, which have `before` turns before them."""
        if self._blocks is None:
            return {}
        whole = response_ids[-before % TURNS :]
        spans = zip(whole[::TURNS], whole[TURNS - 1 :: TURNS], strict=False)
        return await self._blocks.read(list(spans))

    async def _ancestors(
        self, requested: Requested, caller: Caller | None
    ) -> tuple[Session | None, list[str]]:
        """The newest one that is in memory, as when replicas take turns, and those after it."""
        if requested.parent is None:
            return None, []
        newest = self._cache.newest_under(requested.root or requested.id)
        known = await self._cached(newest, caller) if newest and caller else None
        if known and known.id == requested.parent:
            return known, []
        lineage = await self._logs.lineage(requested.parent, known.id if known else "")
        if known and lineage[:1] == [known.id]:
            return known, lineage[1:]
        return None, lineage or [requested.parent]

    async def _load_histories(
        self, response_ids: list[str], *, running: bool = False
    ) -> tuple[dict[str, Stored], int]:
        """Those that have ended, or all if `running`, cut down to their history; and its size."""
        kept: dict[str, Stored] = {}
        size = 0
        portions = aiter(self._logs.load_portions(response_ids, only_items=True))
        while response_ids:
            with briefly():
                portion = await anext(portions, None)
                if portion is None:
                    break
                portion = {
                    key: each for key, each in portion.items() if running or each.state.ended
                }
                more = await aside_if_large(partial(_strip, portion))
            reserve(more)
            kept |= portion
            size += more
        return kept, size


def _add_edits(read: ReadConversation, rows: list[Row]) -> None:
    events = [event for row in rows for event in events_in(row)]
    read.events += events
    for event in events:
        edit = getattr(event, "content", None)
        plain = edit is None or not (edit.added or edit.metadata)
        read.size += _EDIT_BYTES if plain else weigh(edit).held


def _strip(loaded: dict[str, Stored]) -> int:
    """Leave only what later prompts need, and return its size."""
    for key, stored in loaded.items():
        loaded[key] = stored._replace(state=_stripped(stored.state))
    return sum(items_bytes(stored.state.history()) for stored in loaded.values())


def _stripped(whole: State) -> State:
    """A copy without instructions, tools and raw output."""
    state = copy(whole)
    content = RequestContent(Request(input=state.request.input))
    state.requested = replace(state.requested, content=content)
    state.request = content.request
    state.rerouted = None
    if state.reassigned:
        state.reassigned = replace(state.reassigned, content=content)
    state.listed = {}
    state.generations = [
        replace(generation, answer=[], citations=[], calls=[]) for generation in state.generations
    ]
    return state


def shown_members(members: dict[str, State]) -> dict[str, State]:
    """An early failure was an HTTP error, so its client will send the same input again.

    An attempt that was continued is left out too: its continuation has the same items.
    """
    continued = {member.requested.continues for member in members.values()}
    return {
        key: member
        for key, member in members.items()
        if not (member.failed_early or member.ownership.hidden or key in continued)
    }


def _is_gone(state: State, caller: Caller | None) -> bool:
    if caller:
        return not caller.sees(state.ownership)
    return state.erased is not None and not state.erased.content_kept


def still_running(response_id: str) -> Problem:
    why = f"Response {response_id!r} is still running. Wait for its end, or cancel it."
    return _unusable(why, "previous_response_in_progress")


def _unusable(message: str, code: str = "previous_response_not_found") -> Problem:
    return Problem(message, code=code, param="previous_response_id")


def _history(
    conversation: Conversation, members: dict[str, State], left_out: Collection[str]
) -> list[Item]:
    skipped = set(left_out)
    return conversation.items(
        lambda key: [] if key in skipped else with_ids(members[key].history(), key)
    )
