"""The scripted engine's model: what it is told to write, its template and its tokenizer."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

Json = dict[str, Any]

CHATML = Path(__file__).with_name("chatml.jinja")
END_TOKEN = "<|im_end|>"
_TOKEN_SIZE = 4


@dataclass(frozen=True)
class ScriptedReply:
    """One generation. Each chunk counts as one token towards the request's limit."""

    text: str | Sequence[str] = ""  # a string is cut into small chunks; a list is sent as it is
    finish: str | None = "stop"  # or "length", "abort", "error"; None: the stream just ends
    delay: float = 0  # seconds before each chunk
    hold: threading.Event | None = None  # waited for after the text, before the finish
    # (input, output) or (input, output, cached), or fields of a Chat Completions `usage`.
    usage: Sequence[int] | Mapping[str, Any] | None = None
    status: int = 200  # any other is a refusal, and `text` its message
    per_chunk: int = 1  # how many of those chunks are sent as one, as by speculative decoding

    @property
    def chunks(self) -> list[str]:
        return cut(self.text) if isinstance(self.text, str) else list(self.text)


def tool_call(name: str, /, **arguments: Any) -> str:
    """A call as the model writes it."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def cut(text: str) -> list[str]:
    return [text[at : at + _TOKEN_SIZE] for at in range(0, len(text), _TOKEN_SIZE)]


def tokenize(text: str) -> list[int]:
    """A token is four bytes and its id spells them, so there is no vocabulary to ship."""
    data = text.encode()
    starts = range(0, len(data), _TOKEN_SIZE)
    return [int.from_bytes(b"\1" + data[at : at + _TOKEN_SIZE]) for at in starts]


def token_count(text: str) -> int:
    return len(range(0, len(text.encode()), _TOKEN_SIZE))


def detokenize(tokens: Sequence[int]) -> str:
    data = b"".join(token.to_bytes(_TOKEN_SIZE + 1).lstrip(b"\0")[1:] for token in tokens)
    return data.decode(errors="replace")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment()
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string(CHATML.read_text(encoding="utf-8"))


def prompt_of(body: Json) -> str:
    """The text that the model would see for a request of either mode."""
    if "messages" not in body:
        prompt = body["prompt"]
        return prompt if isinstance(prompt, str) else detokenize(prompt)
    messages = []
    for message in body["messages"]:
        content = message.get("content")
        if isinstance(content, list):
            content = "".join(part.get("text", _placeholder(part)) for part in content)
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        messages.append(message | {"content": content, "reasoning_content": reasoning})
    continues = body.get("continue_final_message")
    opens = body.get("add_generation_prompt", not continues)
    text = _template().render(
        messages=messages, tools=body.get("tools"), add_generation_prompt=opens
    )
    return text.rpartition(END_TOKEN)[0] if continues else text


def _placeholder(part: Json) -> str:
    return f"<{part['type'].removeprefix('input_').removesuffix('_url')}>"


def until_stop(chunks: list[str], stops: Sequence[str], keep: bool) -> tuple[list[str], str | None]:
    """The chunks up to the first stop sequence, and that sequence."""
    text = "".join(chunks)
    found = [(text.index(stop) + len(stop), stop) for stop in stops if stop and stop in text]
    if not found:
        return chunks, None
    left, stop = min(found)
    if not keep:
        left -= len(stop)
    kept = []
    for chunk in chunks:
        if left > 0:
            kept.append(chunk[:left])
        left -= len(chunk)
    return kept, stop
