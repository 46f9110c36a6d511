"""The bounded table of a process's MCP connections, and of the state that they hold.

A slot is one owner's place at one server. It takes up room only while it has something to keep:
a connection, or cookies. A slot that no response holds is idle, and is emptied after a while, or
sooner to make room. Those for which an approval waits go last.

Each call leaves a *mark* under the id of its item. A later response finds the slot again by the
ids in its history, and sees from the mark's `life` whether the slot was emptied in between, and
from its `calls` whether another branch has called since.
"""

from __future__ import annotations

import asyncio
import sys
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from orchestrator.calls.mcp.http.cookies import Cookies
from orchestrator.calls.mcp.known_server import KnownServer
from orchestrator.calls.mcp.targets import Target
from orchestrator.calls.places import Places
from orchestrator.settings import Settings

if TYPE_CHECKING:
    from orchestrator.calls.mcp.connection import McpConnection

PROCESS_WAIT_SECONDS = 30.0  # there are few processes, so a burst of responses takes turns

_MARKS_OF_A_SESSION = 256
_MARKS_OF_MANY_SESSIONS = 4096
_REMEMBERED_LOSSES = 16384
_REMEMBERED_SUMMARIES = 2048

ItemKey = tuple[str, str]  # a server's label, and an item's id
SlotName = tuple[Target, str | None, str | None]  # and a tenant and a user


@dataclass(slots=True, eq=False)
class Slot:
    server: KnownServer
    tenant: str | None
    user: str | None = None
    name: SlotName | None = None  # a session's has none, and is found by its marks
    connection: McpConnection | None = None
    cookies: Cookies = field(default_factory=Cookies)  # for calls on the common connection
    life: int = 0  # grows whenever its state is lost
    calls: int = 0  # how many have been made in it
    holders: int = 0
    sessions: set[str] = field(default_factory=set)  # the roots and conversations that have held it
    marks: dict[ItemKey, None] = field(default_factory=dict)  # the oldest comes first
    callers: set[str] = field(default_factory=set)  # the responses of a session that used it
    approvals: dict[str, float] = field(default_factory=dict)  # those that wait, and until when

    @property
    def awaited_until(self) -> float:
        return max(self.approvals.values(), default=0)


class Mark(NamedTuple):
    slot: Slot
    life: int
    calls: int


class Clue(NamedTuple):
    """An item of a history that may lead to a mark."""

    label: str | None  # None: of any server
    item_id: str
    ran: bool  # it is a call that reached the server


def _trim(oldest_first: OrderedDict[Any, Any], most: int) -> None:
    while len(oldest_first) > most:
        oldest_first.popitem(last=False)


def _most_open_files() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


class Slots:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._connections: Places[Slot] = Places(
            "MCP connections",
            "max_mcp_connections",
            settings.max_mcp_connections,
            settings.max_mcp_connections_per_tenant,
        )
        self._processes: Places[Slot] = Places(
            "MCP processes",
            "max_mcp_processes",
            settings.max_mcp_processes,
            settings.max_mcp_processes_per_tenant,
        )
        self._most_idle = _most_open_files() // 4  # an idle session may keep a socket open
        self._named: dict[SlotName, Slot] = {}
        self._marks: dict[ItemKey, Mark] = {}
        self._lost: OrderedDict[ItemKey, None] = OrderedDict()
        self._summaries: OrderedDict[str, list[Clue]] = OrderedDict()
        self._second_tries: OrderedDict[ItemKey, None] = OrderedDict()
        self._freed = asyncio.Event()  # a process has become idle, or has gone

    def named(self, server: KnownServer, tenant: str | None, user: str | None) -> Slot:
        """The slot that all responses with this tenant and user share. The caller must hold it."""
        name = (server.target, tenant, user)
        slot = self._named.get(name)
        if slot is None:
            slot = Slot(server, tenant, user, name)
            self._named[name] = slot
        return slot

    def hold(self, slot: Slot) -> Slot:
        slot.holders += 1
        timer = self._room(slot).idle.pop(slot, None)
        if timer:
            timer.cancel()
        return slot

    def release(self, slot: Slot) -> None:
        slot.holders -= 1
        if slot.holders:
            return
        if slot.server.is_replaced:
            return self.empty(slot)
        connection = slot.connection
        if not self.has_place(slot) or not (connection.usable if connection else slot.cookies):
            return self.empty(slot)
        if connection:
            connection.mark_idle()
        loop = asyncio.get_running_loop()
        until = max([loop.time() + self._settings.mcp_idle_seconds, *slot.approvals.values()])
        room = self._room(slot)
        room.idle[slot] = loop.call_at(until, self.empty, slot)
        if len(room.idle) > self._most_idle:
            self.empty(room.next_to_go(slot.tenant) or slot)
        self._wake(slot)

    def has_place(self, slot: Slot) -> bool:
        return slot in self._room(slot).taken

    async def find_place(self, slot: Slot, *, patient: bool = True) -> None:
        """For a slot that is held. Raises a 429 if every place stays in use."""
        room = self._room(slot)
        is_process = room is self._processes
        deadline = anyio.current_time() + (PROCESS_WAIT_SECONDS if is_process and patient else 0)
        while slot not in room.taken:
            if not room.is_full(slot.tenant) or room.next_to_go(slot.tenant):
                ending = self.take_place(slot)
                if ending and is_process:
                    await ending.closed.wait()
            elif anyio.current_time() >= deadline:
                raise room.refusal(slot.tenant)
            else:
                with anyio.CancelScope(deadline=deadline):
                    await self._freed.wait()

    def take_place(self, slot: Slot) -> McpConnection | None:
        """Even in a full room. Returns the connection that was ended for it, if any."""
        room = self._room(slot)
        if slot in room.taken:
            return None
        ending = None
        leaving = room.next_to_go(slot.tenant) if room.is_full(slot.tenant) else None
        if leaving:
            ending = leaving.connection
            self.empty(leaving)
        room.take(slot)
        return ending

    def hand_over(self, giver: Slot, taker: Slot) -> None:
        """Move a connection that has served no call, with its place."""
        taker.connection = giver.connection
        giver.connection = None
        self.empty(giver)
        self.take_place(taker)

    def empty(self, slot: Slot) -> None:
        """End its state, and free its place. Those who hold it can go on to use it."""
        if self._room(slot).free(slot):
            self._wake(slot)
        if slot.name and not slot.holders:
            self._named.pop(slot.name, None)
        if slot.connection:
            slot.connection.retire()
            slot.connection = None
        slot.life += 1
        slot.cookies = Cookies()
        for key in slot.marks:
            self._marks.pop(key, None)
            self._lost[key] = None
        slot.marks.clear()
        _trim(self._lost, _REMEMBERED_LOSSES)

    def empty_idle(self) -> None:
        for slot in [*self._connections.idle, *self._processes.idle]:
            self.empty(slot)

    def empty_replaced(self) -> None:
        for slot in [*self._connections.idle, *self._processes.idle]:
            if slot.server.is_replaced:
                self.empty(slot)

    def empty_used_by(self, response_ids: Collection[str]) -> None:
        erased = set(response_ids)
        for slot in [*self._connections.taken, *self._processes.taken]:
            if not erased.isdisjoint(slot.callers):
                self.empty(slot)

    def leave_mark(self, key: ItemKey, mark: Mark) -> None:
        slot = mark.slot
        if not self.has_place(slot):
            return self.note_loss(key)
        self._marks[key] = mark
        slot.marks[key] = None
        if len(slot.marks) > (_MARKS_OF_MANY_SESSIONS if slot.name else _MARKS_OF_A_SESSION):
            oldest = next(iter(slot.marks))
            del slot.marks[oldest]
            self._marks.pop(oldest, None)

    def mark(self, key: ItemKey) -> Mark | None:
        return self._marks.get(key)

    def note_loss(self, key: ItemKey) -> None:
        self._lost[key] = None
        _trim(self._lost, _REMEMBERED_LOSSES)

    def was_lost(self, key: ItemKey) -> bool:
        return key in self._lost

    def note_summary(self, item_id: str, clues: list[Clue]) -> None:
        self._summaries[item_id] = clues
        _trim(self._summaries, _REMEMBERED_SUMMARIES)

    def summarised(self, item_id: str) -> list[Clue] | None:
        """None if this process does not know what the summary stands for."""
        return self._summaries.get(item_id)

    def note_second_try(self, approval: ItemKey) -> None:
        """It was asked for after a void one, and its answer may come without that history."""
        self._second_tries[approval] = None
        _trim(self._second_tries, _REMEMBERED_LOSSES)

    def is_second_try(self, approval: ItemKey) -> bool:
        return approval in self._second_tries

    def _room(self, slot: Slot) -> Places[Slot]:
        return self._processes if slot.server.is_process else self._connections

    def _wake(self, slot: Slot) -> None:
        if slot.server.is_process:
            self._freed.set()
            self._freed = asyncio.Event()
