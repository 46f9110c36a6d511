"""/v1/chat/completions."""

from __future__ import annotations

from starlette.types import ASGIApp

from orchestrator.api.chat.body import ChatBody
from orchestrator.api.chat.request import read_body, translate
from orchestrator.api.chat.view import ChatCompletion, ChatView, chat_error
from orchestrator.api.endpoint import Endpoint, Exchange
from orchestrator.api.reply import Reply
from orchestrator.intake.order import Api, Order

CHAT = Api(
    "chat", no_input="`messages` has no content.", hosted_tools="web_search_options", can_ask=False
)


async def create_chat_completion(exchange: Exchange) -> ASGIApp:
    """Create a chat completion. Its id is that of a response."""
    given = await exchange.body()
    body = read_body(given)
    order = Order(
        translate(body),
        exchange.caller,
        api=CHAT,
        ignored_tools=[] if given.get("web_search_options") is None else ["web_search"],
    )
    feed = await exchange.start(order)
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    view = ChatView(feed.state, include_usage=include_usage)
    return Reply(feed, view, stream=order.request.stream)


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/chat/completions",
        create_chat_completion,
        body=ChatBody,
        errors=chat_error,
        reply=ChatCompletion,
    ),
]
