"""What the scripted engine does as Ollama: its own chat route, and its cutting of long prompts."""

import json
from collections.abc import Iterator

from orchestrator.testing.engine.model import Json, prompt_of, token_count
from orchestrator.testing.engine.stream import ReplyEvents


def as_chat_completion(body: Json) -> Json:
    """The fields of a request to /api/chat that decide the reply."""
    options = body.get("options") or {}
    return {
        "model": body.get("model"),
        "messages": [_message(message) for message in body["messages"]],
        "tools": body.get("tools"),
        "stream": body.get("stream", True),
        "stream_options": {"include_usage": True},
        "max_tokens": options.get("num_predict"),
        "think": body.get("think"),
        "stop": options.get("stop"),
        "logprobs": body.get("logprobs"),
        "top_logprobs": body.get("top_logprobs"),
    }


def _message(message: Json) -> Json:
    content = "<image>" * len(message.get("images", ())) + message["content"]
    return message | {"content": content, "reasoning": message.get("thinking")}


def tokens_kept(body: Json, context: int) -> int:
    """Ollama drops the oldest messages until the rest fit, and then cuts into the last."""
    messages = body["messages"]
    for start in range(len(messages)):
        system = [message for message in messages[:start] if message["role"] == "system"]
        tokens = token_count(prompt_of(body | {"messages": system + messages[start:]}))
        if tokens <= context:
            return tokens
    return context


class ReplyLines:
    """A reply as /api/chat streams it: lines of JSON, with each call whole or not at all."""

    def __init__(self, events: ReplyEvents) -> None:
        self._events = events

    def output(self) -> Iterator[bytes]:
        calls: list[Json] = []
        for data in self._events.output():
            for event in _decoded(data):
                choice = event["choices"][0]
                delta = choice["delta"]
                for call in delta.get("tool_calls", ()):
                    if "id" in call:
                        calls.append(call["function"] | {"arguments": ""})
                    calls[-1]["arguments"] += call["function"].get("arguments", "")
                message = {"content": delta.get("content", ""), "thinking": delta.get("reasoning")}
                if any(message.values()):
                    yield _line(message, logprobs=(choice["logprobs"] or {}).get("content"))
        for call in calls:
            try:
                function = call | {"arguments": json.loads(call["arguments"])}
            except ValueError:
                continue
            yield _line({"content": "", "tool_calls": [{"function": function}]})

    def ending(self) -> bytes:
        events = _decoded(self._events.ending())
        if not events:
            return b""
        if "error" in events[0]:
            return json.dumps({"error": events[0]["error"]["message"]}).encode() + b"\n"
        usage = events[-1]["usage"]
        return _line(
            {"content": ""},
            done=True,
            done_reason=events[0]["choices"][0]["finish_reason"].replace("tool_calls", "stop"),
            prompt_eval_count=usage["prompt_tokens"],
            eval_count=usage["completion_tokens"],
        )


def _decoded(data: bytes) -> list[Json]:
    payloads = (event.removeprefix(b"data: ") for event in data.split(b"\n\n"))
    return [json.loads(payload) for payload in payloads if payload.startswith(b"{")]


def _line(message: Json, **fields: object) -> bytes:
    line = {"message": {"role": "assistant", **message}, "done": False, **fields}
    return json.dumps(line).encode() + b"\n"
