"""The SDKs' types of items, parts, blocks and tools, by section of the table, with examples."""

import typing
from collections.abc import Iterable, Sequence

import typing_extensions as te
from anthropic.types.beta.message_create_params import MessageCreateParamsBase as BetaMessages
from anthropic.types.message_create_params import MessageCreateParamsBase as Messages
from openai.types.beta.response_create_params import ResponseCreateParamsBase as BetaResponses
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as Chat
from openai.types.responses.response_create_params import ResponseCreateParamsBase as Responses

from tests.support.sdk_types import inside

_RESPONSES = (Responses, BetaResponses)
_MESSAGES = (Messages, BetaMessages)
SECTIONS = {
    "RESPONSES_ITEMS": (_RESPONSES, "input"),
    "RESPONSES_PARTS": (_RESPONSES, "input", "content"),
    "RESPONSES_TOOLS": (_RESPONSES, "tools"),
    "CHAT_ROLES": ((Chat,), "messages"),
    "CHAT_PARTS": ((Chat,), "messages", "content"),
    "CHAT_TOOLS": ((Chat,), "tools"),
    "MESSAGES_ROLES": (_MESSAGES, "messages"),
    "MESSAGES_BLOCKS": (_MESSAGES, "messages", "content"),
    "MESSAGES_TOOLS": (_MESSAGES, "tools"),
}


def kinds_in(section):
    requests, *path = SECTIONS[section]
    return list(dict.fromkeys(kind for request in requests for kind in inside(request, *path)))


def tag_field(section):
    return "role" if section.endswith("ROLES") else "type"


def example(kind):
    """A value with its type and its required fields."""
    origin = te.get_origin(kind)
    if te.is_typeddict(kind):
        hints = te.get_type_hints(kind, include_extras=True)
        required = {name for name, hint in hints.items() if te.get_origin(hint) is te.Required}
        return {name: example(hint) for name, hint in hints.items() if name in {"type", *required}}
    if origin is typing.Literal:
        return te.get_args(kind)[0]
    if origin in (list, Iterable, Sequence):
        return [example(te.get_args(kind)[0])]
    if origin is dict or kind is object:
        return {}
    if origin:
        return example(te.get_args(kind)[0])
    return {str: "word", bool: False}.get(kind, 1)
