"""A prompt that ends inside its last message, for the model to go on with.

Templates have no switch for that. So the message is rendered with a made-up word at its end, and
the prompt is cut at that word. Many templates drop a message's reasoning, so reasoning that is left
open is written after the prompt for a new turn.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from orchestrator.core.problems import Problem
from orchestrator.core.request import Prefill
from orchestrator.prompting.dialect import Dialect

# What a parser reads before the output of such a prompt. It then keeps the first space, and takes
# markers as it would in the middle of prose.
LEAD = "!"
_TAIL_LENGTH = 256


def open_end(asked: Prefill | None, messages: Sequence[Mapping[str, Any]]) -> Prefill | None:
    """Once the model has gone on to call a tool, the message is no longer the last."""
    return asked if messages and messages[-1]["role"] == "assistant" else None


def marked(messages: Sequence[Any], word: str) -> list[Any]:
    content = messages[-1]["content"]
    if isinstance(content, list):  # its reasoning, then its text
        content = [*content[:-1], content[-1] | {"text": content[-1].get("text", "") + word}]
    else:
        content += word
    return [*messages[:-1], messages[-1] | {"content": content}]


def then_reasoning(
    parts: Iterable[str], last: Mapping[str, Any], dialect: Dialect, opener: str
) -> Iterator[str]:
    tail = ""
    for part in parts:
        tail = (tail + part[-_TAIL_LENGTH:])[-_TAIL_LENGTH:]
        yield part
    if not tail.rstrip().endswith(opener.rstrip()):
        yield opener
    thought = last.get(dialect.reasoning_key, "")
    yield thought[0]["thinking"] if isinstance(thought, list) else thought


def up_to(word: str, parts: Iterable[str]) -> Iterator[str]:
    for part in parts:
        before, found, _ = part.partition(word)
        yield before
        if found:
            return
    raise cannot_continue("The model's chat template does not show it.")


def cannot_continue(why: str) -> Problem:
    message = f"The last assistant message cannot be continued (prefill). {why}"
    return Problem(message, code="unsupported_parameter", param="continue_final_message")
