"""Going back to the connection on which a call paused, in whichever process that is."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from msgspec import Struct, json

from orchestrator.calls.mcp.outcomes import not_run
from orchestrator.calls.mcp.relay import Relay
from orchestrator.calls.mcp.rounds import CallPlace, NextRequest, Unfinished
from orchestrator.calls.provider import CallContext, Returned
from orchestrator.concurrency.tasks import Tasks
from orchestrator.core.results import outcome_unknown
from orchestrator.log.oauth_values import OAuthValues

if TYPE_CHECKING:
    from orchestrator.calls.mcp.connection import McpConnection

WITHDRAWAL_SECONDS = 4.0

_LOST = "The process in which the tool waited for its answer has stopped, or cannot be reached."


class _Answers(Struct, frozen=True, tag=True):
    connection: str
    request: NextRequest
    item_id: str
    tenant: str
    guarded: bool


class _Withdrawn(Struct, frozen=True, tag=True):
    connection: str
    held: str
    task: str | None


class _RelayedReply(Struct, frozen=True):
    returned: Returned | None = None
    unfinished: Unfinished | None = None


class PausedCalls:
    def __init__(
        self, connections: Collection[McpConnection], values: OAuthValues | None, tasks: Tasks
    ) -> None:
        """`connections` are the pool's, as they come and go. Relaying takes a database."""
        self._connections = connections
        self._relay = Relay(values, tasks, self._reply_to, self._holds_calls) if values else None
        self.process = self._relay.address if self._relay else None

    def note_held(self) -> None:
        if self._relay:
            self._relay.listen()

    def is_elsewhere(self, place: CallPlace) -> bool:
        return self.process is not None and place.process not in (None, self.process)

    async def answer(self, place: CallPlace, request: NextRequest, call: CallContext) -> Returned:
        """Of a call that is held elsewhere."""
        assert self._relay and place.process
        letter = _Answers(place.connection, request, call.item_id, call.tenant, call.guarded)
        text = await self._relay.ask(place.process, json.encode(letter).decode())
        reply = json.decode(text or "{}", type=_RelayedReply)
        return reply.unfinished or reply.returned or Returned("unknown", outcome_unknown(_LOST))

    async def withdraw(self, place: CallPlace, held: str | None, task: str | None) -> bool:
        """False if its own connection could not be used for that."""
        if self._relay and place.process and held and self.is_elsewhere(place):
            letter = _Withdrawn(place.connection, held, task)
            await self._relay.post(place.process, json.encode(letter).decode())
            return True
        connection = self._open(place.connection)
        return connection is not None and await connection.withdraw(held, task)

    def _holds_calls(self) -> bool:
        return any(connection.holds_calls for connection in self._connections)

    def _open(self, connection_id: str) -> McpConnection | None:
        found = (each for each in self._connections if each.id == connection_id)
        return next((each for each in found if each.can_send), None)

    async def _reply_to(self, text: str) -> str:
        letter: _Answers | _Withdrawn = json.decode(text, type=_Answers | _Withdrawn)
        connection = self._open(letter.connection)
        returned = not_run("the connection is gone")
        if connection and isinstance(letter, _Withdrawn):
            await connection.withdraw(letter.held, letter.task)
        elif connection and isinstance(letter, _Answers):
            context = CallContext(letter.item_id, letter.tenant, guarded=letter.guarded)
            returned = await connection.call("", {}, context, None, letter.request, None)
        if isinstance(returned, Unfinished):
            self.note_held()
            return json.encode(_RelayedReply(unfinished=returned)).decode()
        return json.encode(_RelayedReply(returned)).decode()
