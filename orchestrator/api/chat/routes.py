"""/v1/chat/completions."""

from __future__ import annotations

from starlette.types import ASGIApp

from orchestrator.api.body import Json
from orchestrator.api.chat.body import ChatBody
from orchestrator.api.chat.request import read_body, translate
from orchestrator.api.chat.view import ChatCompletion, ChatView, chat_error
from orchestrator.api.endpoint import Endpoint, Exchange
from orchestrator.api.reply import Reply
from orchestrator.core.request import Request
from orchestrator.intake.order import Api, Order

CHAT = Api(
    "chat", no_input="`messages` has no content.", hosted_tools="web_search_options", can_ask=False
)


def _read(given: Json) -> tuple[Request, list[str], bool]:
    """The request, the hosted tools that were left out of it, and whether usage is streamed."""
    body = read_body(given)
    ignored = [] if given.get("web_search_options") is None else ["web_search"]
    return translate(body), ignored, bool(body.stream_options and body.stream_options.include_usage)


async def create_chat_completion(exchange: Exchange) -> ASGIApp:
    """Create a chat completion. Its id is that of a response."""
    request, ignored, include_usage = await exchange.read(_read)
    feed = await exchange.start(Order(request, exchange.caller, CHAT, ignored_tools=ignored))
    view = ChatView(feed.state, include_usage=include_usage)
    return Reply(feed, view, stream=request.stream)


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
