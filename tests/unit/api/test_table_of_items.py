"""An SDK that gains a type of item or block fails these, until the table says what it becomes."""

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase as BetaMessages
from anthropic.types.message_create_params import MessageCreateParamsBase as Messages
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as Chat
from openai.types.responses.response_create_params import ResponseCreateParamsBase as Responses

from orchestrator.api.table import items
from tests.support.sdk_types import inside, tags

TYPES = {
    "RESPONSES_ITEMS": lambda: tags(inside(Responses, "input")),
    "RESPONSES_PARTS": lambda: tags(inside(Responses, "input", "content")),
    "CHAT_ROLES": lambda: tags(inside(Chat, "messages"), "role"),
    "CHAT_PARTS": lambda: tags(inside(Chat, "messages", "content")),
    "MESSAGES_BLOCKS": lambda: tags(
        inside(Messages, "messages", "content") + inside(BetaMessages, "messages", "content")
    ),
}


@pytest.mark.parametrize("section", TYPES)
def test_every_type_of_the_sdks_is_in_the_table(section):
    known = TYPES[section]()
    assert len(known) > 2
    assert known - getattr(items, section).keys() == set()
