"""Making, editing and reading conversations. Every edit is an event."""

from __future__ import annotations

from orchestrator import clock
from orchestrator.core.conversation import Conversation
from orchestrator.core.events import (
    VERSION,
    ConversationContent,
    ConversationEdited,
    ConversationOpened,
)
from orchestrator.core.items import Item
from orchestrator.core.problems import not_found
from orchestrator.log.reader import Reader
from orchestrator.log.store import Store
from orchestrator.runtime.caller import Caller
from orchestrator.runtime.inputs import Inputs
from orchestrator.runtime.sessions import Sessions, shown


class Conversations:
    def __init__(self, store: Store, reader: Reader, sessions: Sessions, inputs: Inputs) -> None:
        self._store = store
        self._reader = reader
        self._sessions = sessions
        self._inputs = inputs

    async def create(
        self, caller: Caller, items: list[Item], metadata: dict[str, str]
    ) -> Conversation:
        at = clock.now()
        content = ConversationContent(metadata, await self._inputs.resolve(items, [], caller))
        opened = ConversationOpened(
            version=VERSION,
            id=clock.new_id("conv", at),
            at=at,
            tenant=caller.tenant,
            content=content,
        )
        await self._store.append(opened.id, opened)
        return Conversation([opened])

    async def get(self, conversation_id: str, caller: Caller) -> Conversation:
        return await self._sessions.conversation(conversation_id, caller.tenant)

    async def items(self, conversation: Conversation) -> list[Item]:
        members = await self._sessions.members(conversation)

        def of_response(key: str) -> list[Item]:
            state = members.get(key)
            return state.input_items() + state.output if state and shown(state) else []

        return conversation.items(of_response)

    async def add(
        self, conversation: Conversation, items: list[Item], caller: Caller
    ) -> list[Item]:
        """Return the items as stored, with their ids."""
        added = await self._inputs.resolve(items, [], caller)
        edited = await self.edit(conversation, ConversationContent(added=added))
        return edited.last_added

    async def edit(self, conversation: Conversation, edit: ConversationContent) -> Conversation:
        """Return the conversation as it stood straight after the edit."""
        event = ConversationEdited(at=clock.now(), content=edit)
        seq = await self._store.append(conversation.id, event)
        if seq is None:
            raise not_found("conversation", conversation.id)
        return Conversation((await self._reader.events(conversation.id))[: seq + 1])
