"""/v1/responses."""

from __future__ import annotations

from typing import Annotated, Literal, TypedDict

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.types import ASGIApp

from orchestrator.api.body import Json
from orchestrator.api.endpoint import Endpoint, Exchange, TokenCount, json_reply
from orchestrator.api.reply import Reply
from orchestrator.api.responses.hosted import ShownItem
from orchestrator.api.responses.paging import (
    ItemPage,
    Paging,
    ResponsePage,
    as_listed,
    item_page,
    response_list,
)
from orchestrator.api.responses.request import read_request
from orchestrator.api.responses.variants import OPEN_RESPONSES, api_of, triggers_compaction
from orchestrator.api.responses.view import (
    Deleted,
    ResponseObject,
    ResponsesView,
    ResponseUsage,
    begun_object,
    response_object,
    usage_object,
)
from orchestrator.core.compaction import compacted
from orchestrator.core.items import Compaction
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.core.state import with_ids
from orchestrator.intake.conversion import missing
from orchestrator.intake.order import Order
from orchestrator.log.follower import StoredFeed
from orchestrator.memory.large_json import LateJson
from orchestrator.runtime.feed import outcome


class Retrieval(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1)] = -1
    include: list[str] = []  # results of hosted tools, beside those that its request asked for


class CompactedResponse(TypedDict):
    id: str
    object: Literal["response.compaction"]
    created_at: int
    output: list[ShownItem]
    usage: ResponseUsage


class InputTokens(TokenCount):
    object: Literal["response.input_tokens"]


def _read(body: Json) -> tuple[Request, list[str], bool]:
    return *read_request(body), triggers_compaction(body)


async def _order(exchange: Exchange, purpose: Literal["respond", "compact"] = "respond") -> Order:
    request, ignored, triggered = await exchange.read(_read)
    api = api_of(exchange.http.headers, exchange.services.settings)
    if purpose == "compact" and api is OPEN_RESPONSES and request.model is None:
        raise missing("model")  # as that specification demands
    purpose = "compact" if triggered else purpose
    return Order(request, exchange.caller, api, purpose=purpose, ignored_tools=ignored)


async def create(exchange: Exchange) -> ASGIApp:
    """Create a response."""
    order = await _order(exchange)
    feed = await exchange.start(order)
    if order.request.background and not order.request.stream:
        try:
            await feed.read()  # its request is on disk
        finally:
            feed.leave()
        if feed.state.requested.idempotency_key or isinstance(feed, StoredFeed):  # a repeat, maybe
            return json_reply(
                response_object(await exchange.services.responses.load(feed.state.id, order.caller))
            )
        return json_reply(begun_object(feed.state.requested, "queued"))
    late = LateJson()
    view = ResponsesView(feed.state, encode=late.encode)
    return Reply(feed, view, stream=order.request.stream, late=late)


async def retrieve(exchange: Exchange) -> ASGIApp:
    """Read a response, or stream it from any event, running or ended."""
    query = exchange.query(Retrieval, "include")
    stored = exchange.services.responses
    if not query.stream:
        state = await stored.load(exchange.path("id"), exchange.caller)
        return json_reply(response_object(state, query.include))
    feed = await stored.follow(exchange.path("id"), exchange.caller)
    late = LateJson()
    view = ResponsesView(feed.state, query.starting_after, late.encode, query.include)
    return Reply(feed, view, stream=True, eager=True, late=late)


async def list_responses(exchange: Exchange) -> ASGIApp:
    """List stored responses."""
    paging = exchange.query(Paging)
    states, more = await exchange.services.responses.page(
        exchange.caller,
        after=paging.after,
        limit=paging.limit,
        oldest_first=paging.order == "asc",
    )
    return json_reply(response_list(states, has_more=more))


async def cancel(exchange: Exchange) -> ASGIApp:
    """Cancel a response. Finished results are kept."""
    state = await exchange.runtime.cancel(exchange.path("id"), exchange.caller)
    return json_reply(response_object(state))


async def delete(exchange: Exchange) -> ASGIApp:
    """Cancel a response, and erase its content."""
    await exchange.runtime.delete(exchange.path("id"), exchange.caller)
    return json_reply(Deleted(id=exchange.path("id"), object="response.deleted", deleted=True))


async def input_items(exchange: Exchange) -> ASGIApp:
    """List a response's own input."""
    paging = exchange.query(Paging)
    state = await exchange.services.responses.load(exchange.path("id"), exchange.caller)
    return json_reply(item_page(state.input_items(), paging))


async def input_tokens(exchange: Exchange) -> ASGIApp:
    """Count the tokens of a request's prompt."""
    request, _ = read_request(await exchange.body())
    count = await exchange.runtime.count_tokens(Order(request, exchange.caller))
    return json_reply(InputTokens(object="response.input_tokens", input_tokens=count))


async def compact(exchange: Exchange) -> ASGIApp:
    """Summarise a history into one item that stands for it."""
    order = await _order(exchange, "compact")
    request = replace(order.request, stream=False, background=False)
    feed = await exchange.start(replace(order, request=request))
    try:
        state = await outcome(feed)
    finally:
        feed.leave()
    summaries = [item for item in state.output if isinstance(item, Compaction)]
    if not summaries:
        why = state.ended and (
            state.ended.content.message or f"It ended by {state.ended.ended_by}."
        )
        raise Problem(f"The history was not compacted. {why}", status=502, code="compaction_failed")
    past = await exchange.services.sessions.before(state.requested, exchange.caller)
    history = past + state.request.input
    output = with_ids(compacted(history, summaries[-1]), state.id, len(history))
    reply: CompactedResponse = {
        "id": state.id,
        "object": "response.compaction",
        "created_at": state.requested.at // 1000,
        "output": list(map(as_listed, output)),
        "usage": usage_object(state.usage),
    }
    return json_reply(reply)


ENDPOINTS = [
    Endpoint("POST", "/v1/responses", create, body=Request, reply=ResponseObject, metered=True),
    Endpoint("GET", "/v1/responses", list_responses, query=Paging, reply=ResponsePage),
    Endpoint("POST", "/v1/responses/input_tokens", input_tokens, body=Request, reply=TokenCount),
    Endpoint(
        "POST",
        "/v1/responses/compact",
        compact,
        body=Request,
        reply=CompactedResponse,
        metered=True,
    ),
    Endpoint("GET", "/v1/responses/{id}", retrieve, query=Retrieval, reply=ResponseObject),
    Endpoint("DELETE", "/v1/responses/{id}", delete, reply=Deleted, urgent=True),
    Endpoint("POST", "/v1/responses/{id}/cancel", cancel, reply=ResponseObject, urgent=True),
    Endpoint("GET", "/v1/responses/{id}/input_items", input_items, query=Paging, reply=ItemPage),
]
