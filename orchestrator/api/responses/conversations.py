"""/v1/conversations."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, Struct
from starlette.types import ASGIApp

from orchestrator.api.endpoint import Endpoint, Exchange, json_reply
from orchestrator.api.responses.paging import ItemPage, Paging, as_listed, item_list, item_page
from orchestrator.api.responses.request import read_items
from orchestrator.api.responses.view import Deleted
from orchestrator.core.conversation import Conversation
from orchestrator.core.events import ConversationContent
from orchestrator.core.items import Item
from orchestrator.core.problems import not_found
from orchestrator.intake.bounds import Metadata
from orchestrator.intake.conversion import convert

Items = Annotated[list[dict[str, Any]], Meta(max_length=20)]


class NewConversation(Struct):
    items: Items | None = None
    metadata: Metadata | None = None


class ConversationUpdate(Struct):
    metadata: Metadata | None


class NewItems(Struct):
    items: Items


class ConversationObject(TypedDict):
    id: str
    object: Literal["conversation"]
    created_at: int
    metadata: dict[str, str]


def _object(conversation: Conversation) -> ConversationObject:
    return {
        "id": conversation.id,
        "object": "conversation",
        "created_at": conversation.created_at // 1000,
        "metadata": conversation.metadata,
    }


async def _named(exchange: Exchange) -> Conversation:
    return await exchange.services.conversations.get(exchange.path("id"), exchange.caller)


async def _named_item(exchange: Exchange, conversation: Conversation) -> Item:
    for item in await exchange.services.conversations.items(conversation):
        if item.id == exchange.path("item"):
            return item
    raise not_found("item", exchange.path("item"))


async def create_conversation(exchange: Exchange) -> ASGIApp:
    """Create a conversation."""
    body = convert(await exchange.body_if_any(), NewConversation)
    items = read_items(body.items or [], "items")
    metadata = body.metadata or {}
    created = await exchange.services.conversations.create(exchange.caller, items, metadata)
    return json_reply(_object(created))


async def retrieve_conversation(exchange: Exchange) -> ASGIApp:
    """Read a conversation."""
    return json_reply(_object(await _named(exchange)))


async def update_conversation(exchange: Exchange) -> ASGIApp:
    """Replace a conversation's metadata."""
    conversation = await _named(exchange)
    metadata = convert(await exchange.body(), ConversationUpdate).metadata or {}
    conversations = exchange.services.conversations
    edited = await conversations.set_metadata(conversation, metadata, exchange.caller)
    return json_reply(_object(edited))


async def delete_conversation(exchange: Exchange) -> ASGIApp:
    """Erase a conversation and its responses."""
    await exchange.runtime.delete_conversation(exchange.path("id"), exchange.caller)
    return json_reply(Deleted(id=exchange.path("id"), object="conversation.deleted", deleted=True))


async def add_items(exchange: Exchange) -> ASGIApp:
    """Add items to a conversation."""
    conversation = await _named(exchange)
    items = read_items(convert(await exchange.body(), NewItems).items, "items")
    added = await exchange.services.conversations.add(conversation, items, exchange.caller)
    return json_reply(item_list(added))


async def list_items(exchange: Exchange) -> ASGIApp:
    """List a conversation's items."""
    items = await exchange.services.conversations.items(await _named(exchange))
    return json_reply(item_page(items, exchange.query(Paging)))


async def retrieve_item(exchange: Exchange) -> ASGIApp:
    """Read one item of a conversation."""
    return json_reply(as_listed(await _named_item(exchange, await _named(exchange))))


async def delete_item(exchange: Exchange) -> ASGIApp:
    """Take an item out of a conversation. The log keeps it until the conversation is erased."""
    conversation = await _named(exchange)
    edit = ConversationContent(removed=(await _named_item(exchange, conversation)).id)
    return json_reply(_object(await exchange.services.conversations.edit(conversation, edit)))


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/conversations",
        create_conversation,
        body=NewConversation,
        reply=ConversationObject,
    ),
    Endpoint("GET", "/v1/conversations/{id}", retrieve_conversation, reply=ConversationObject),
    Endpoint(
        "POST",
        "/v1/conversations/{id}",
        update_conversation,
        body=ConversationUpdate,
        reply=ConversationObject,
    ),
    Endpoint("DELETE", "/v1/conversations/{id}", delete_conversation, reply=Deleted, urgent=True),
    Endpoint("POST", "/v1/conversations/{id}/items", add_items, body=NewItems, reply=ItemPage),
    Endpoint("GET", "/v1/conversations/{id}/items", list_items, query=Paging, reply=ItemPage),
    Endpoint("GET", "/v1/conversations/{id}/items/{item}", retrieve_item, reply=Item),
    Endpoint(
        "DELETE",
        "/v1/conversations/{id}/items/{item}",
        delete_item,
        reply=ConversationObject,
    ),
]
