"""The sessions and conversations that a process keeps in memory, and what it knows to be erased.

Reading a history takes time, and part of it may be erased meanwhile. So a reader notes `erasures`
before it begins, and what it read carries that number as `as_of`. An entry is kept only if nothing
under its root has been erased since.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from weakref import WeakValueDictionary

from msgspec import Struct, field

from orchestrator.core.access import Ownership
from orchestrator.core.events import Event
from orchestrator.core.items import Item
from orchestrator.core.state import State
from orchestrator.memory.budget import Common, Spare

ENTRY_BYTES = 4096  # what an entry costs besides its text
_CACHE_BYTES = 16 * 1024 * 1024
_REMEMBERED_ERASURES = 4096


class Session(Struct, frozen=True, weakref=True):
    """An ended response with everything before it: all that a child needs."""

    id: str
    root: str
    ownership: Ownership
    head: bytes
    items: list[Item]
    size: int  # in memory
    as_of: int
    resent_root: str | None = None
    turns: int = 1  # how many responses it has
    block_start: tuple[int, str] = (0, "")  # of its last block of turns: an item and a response
    member: State | None = None  # the response itself, for the next turn of its conversation
    common: Common = field(default_factory=Common)


class ReadConversation(Struct, weakref=True):
    """What has been read of a conversation. Its log only grows, and an ended response is final."""

    id: str
    as_of: int
    events: list[Event] = []
    members: dict[str, State] = {}
    size: int = 0
    common: Common = field(default_factory=Common)

    @property
    def root(self) -> str:
        return self.id

    @property
    def is_watched(self) -> bool:
        """Other replicas hear that a conversation was erased only through its responses."""
        return any(not member.erased for member in self.members.values())


class HistoryCache:
    def __init__(self, spare: Spare | None = None) -> None:
        """`spare` holds the latest entry that is too large for the cache itself."""
        self._spare = spare or Spare()
        self.erasures = 0  # grows with each one that this process hears of
        self._entries: OrderedDict[str, Session | ReadConversation] = OrderedDict()
        self._in_use: WeakValueDictionary[str, Session | ReadConversation]
        self._in_use = WeakValueDictionary()
        self._newest: WeakValueDictionary[str, Session] = WeakValueDictionary()  # by root
        self._bytes = 0
        self._erased_at: OrderedDict[str, int] = OrderedDict()  # by root, the latest last
        self._known_since = 0  # erasures up to this one are no longer listed

    def get(self, log_id: str) -> Session | ReadConversation | None:
        return self._entries.get(log_id) or self._in_use.get(log_id)

    def newest_under(self, root: str) -> str | None:
        """The id of the session with this root that was kept last."""
        session = self._newest.get(root) or self.get(root)
        return session.id if isinstance(session, Session) else None

    def keep(self, entry: Session | ReadConversation, parent: str | None = None) -> None:
        """Only a session's newest response is kept; going back to an older one reads the log."""
        if self.is_stale(entry) or (isinstance(entry, ReadConversation) and not entry.is_watched):
            return
        for replaced in (parent, entry.id):
            if replaced and replaced in self._entries:
                self._drop(replaced)
        if isinstance(entry, Session) and entry.id != entry.root:  # or its own id finds it
            self._newest[entry.root] = entry
        if entry.size > _CACHE_BYTES // 64:
            self._in_use[entry.id] = (
                entry  # so that its follow-ups share it, even once it is dropped
            )
        if entry.size > _CACHE_BYTES:
            return self._spare.keep(entry, entry.size)
        self._entries[entry.id] = entry
        self._bytes += entry.size + ENTRY_BYTES
        while self._bytes > _CACHE_BYTES and len(self._entries) > 1:
            self._drop(next(iter(self._entries)))

    def is_stale(self, entry: Session | ReadConversation) -> bool:
        """May something under its root have been erased since it was read?"""
        return entry.as_of < self._erased_at.get(entry.root, self._known_since)

    def forget(self, roots: Collection[str]) -> None:
        """Something of each of these sessions or conversations has been erased."""
        self.erasures += 1
        for root in roots:
            self._erased_at[root] = self.erasures
            self._erased_at.move_to_end(root)
        for log_id in [key for key, entry in self._entries.items() if entry.root in roots]:
            self._drop(log_id)
        for log_id, entry in list(self._in_use.items()):
            if entry.root in roots:
                del self._in_use[log_id]
        if getattr(self._spare.value, "root", None) in roots:
            self._spare.drop()
        while len(self._erased_at) > _REMEMBERED_ERASURES:
            self._known_since = self._erased_at.popitem(last=False)[1]

    @property
    def is_empty(self) -> bool:
        return not (self._entries or self._in_use)

    def roots(self) -> set[str]:
        return {entry.root for entry in (*self._entries.values(), *self._in_use.values())}

    def _drop(self, log_id: str) -> None:
        self._bytes -= self._entries.pop(log_id).size + ENTRY_BYTES
