"""A prompt that ends inside its last message, for the model to go on with.

Templates have no switch for that. So the message is rendered with a made-up word at its end, and
the prompt is cut at that word.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from orchestrator.core.problems import Problem
from orchestrator.core.request import Prefill
from orchestrator.prompting.dialect import Dialect

# What a parser reads before the output of such a prompt. It then keeps the first space, and takes
# markers as it would in the middle of prose.
LEAD = "."


def open_end(asked: Prefill | None, messages: Sequence[Mapping[str, Any]]) -> Prefill | None:
    """Once the model has gone on to call a tool, the message is no longer the last."""
    return asked if messages and messages[-1]["role"] == "assistant" else None


def marked(messages: Sequence[Any], prefill: Prefill, dialect: Dialect, word: str) -> list[Any]:
    last = dict(messages[-1])
    if isinstance(last["content"], list):  # its reasoning, then its text
        index, key = (0, "thinking") if prefill == "reasoning" else (-1, "text")
        parts = last["content"] = list(last["content"])
        parts[index] = parts[index] | {key: parts[index].get(key, "") + word}
    else:
        key = dialect.reasoning_key if prefill == "reasoning" else "content"
        last[key] = last.get(key, "") + word
    return [*messages[:-1], last]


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
