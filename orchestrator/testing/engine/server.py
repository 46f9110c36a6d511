"""An inference engine on loopback that writes what it is told to."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from starlette.requests import Request
from starlette.responses import Response

from orchestrator.testing.engine import objections
from orchestrator.testing.engine.dialects import DIALECTS
from orchestrator.testing.engine.model import (
    CHATML,
    END_TOKEN,
    Json,
    ScriptedReply,
    detokenize,
    prompt_of,
    token_count,
    tokenize,
    tool_call,
)
from orchestrator.testing.engine.ollama import ReplyLines, as_chat_completion, tokens_kept
from orchestrator.testing.engine.serving import EventStream, Write, json_reply, serving
from orchestrator.testing.engine.stream import ReplyEvents, error_event

_HOLD_POLL_SECONDS = 0.005
# A reply without delays yields this often, so that other requests run and a hang-up is noticed.
# asyncio warns from the fifth write to a lost connection.
_WRITES_IN_A_ROW = 4


class ScriptedEngine:
    """A real HTTP server, in a thread of its own, that speaks the dialect of engine `kind`.

        with ScriptedEngine() as engine:
            engine.calls("weather", city="Oslo")
            engine.says("<think>Cold.</think>It is 3 degrees.")
            ...  # point an Agent or a server at engine.url

    Scripts are raw model text in Qwen's notation. The completions endpoint sends it as it is, and
    the chat endpoint parses it first. Both obey the request's token limit and stop sequences.
    """

    url: str

    def __init__(
        self,
        kind: str = "vllm",
        model: str = "scripted",
        context_length: int = 1_048_576,
        api_key: str | None = None,
        source: str = "",
    ) -> None:
        """`source` is the folder or hub id that it says it has loaded, if it is one to say."""
        if kind not in DIALECTS:
            raise ValueError(f"No engine kind {kind!r}. Choose from {', '.join(DIALECTS)}.")
        self.kind = kind
        self.model = model
        self.context_length = context_length
        self.api_key = api_key
        self.source = source
        self.requests: list[Json] = []  # the body of each generation request, in order
        self.aborted = 0  # generations that the client dropped
        self._dialect = DIALECTS[kind]
        self._replies: deque[ScriptedReply] = deque()
        self._responder: Callable[[Json], ScriptedReply] | None = None
        self._refused: set[str] = set()
        self._script = 0  # counts resets, so that a late abort is not charged to the next test

    @property
    def prompts(self) -> list[str]:
        """Each request's prompt as text. Chat requests are rendered with `CHATML`."""
        return [prompt_of(self._as_read(body)) for body in self.requests]

    def says(
        self,
        text: str | Sequence[str],
        finish: str | None = "stop",
        delay: float = 0,
        hold: threading.Event | None = None,
        usage: Sequence[int] | Mapping[str, Any] | None = None,
    ) -> None:
        """Queue a generation. `Reply` explains the arguments."""
        self._replies.append(ScriptedReply(text, finish, delay, hold, usage))

    def calls(self, name: str, /, **arguments: Any) -> None:
        """Queue a generation that is one call. For several, join `tool_call`s in `says`."""
        self.says(tool_call(name, **arguments))

    def fails(self, status: int, message: str = "Scripted failure.") -> None:
        """Queue an HTTP error."""
        self._replies.append(ScriptedReply(message, status=status))

    def refuses(self, *fields: str) -> None:
        """Refuse these from now on, as an older version would. With none, take all again.

        Each is a field, `field=value`, or one of those in a grammar, after `grammar.`.
        """
        self._refused = set(fields)

    def respond(self, responder: Callable[[Json], ScriptedReply] | None) -> None:
        """Answer from the request's body whenever the queue is empty."""
        self._responder = responder

    def reset(self) -> None:
        """Forget the script, the responder and what was recorded."""
        self._script += 1
        self._replies.clear()
        self._responder = None
        self._refused = set()
        self.requests.clear()
        self.aborted = 0

    def __enter__(self) -> Self:
        self._exits = ExitStack()
        self.url = self._exits.enter_context(serving(self._read, self._handle))
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    async def _read(self, request: Request) -> None:
        await request.body()

    async def _handle(self, request: Request) -> Response:
        path = request.url.path
        authorised = request.headers.get("Authorization") == f"Bearer {self.api_key}"
        if self.api_key and not authorised and path != "/health":
            return self._refusal(401, "Invalid API key.")
        body = await request.json() if request.method == "POST" else {}
        if path == "/v1/chat/completions" or (path == "/v1/completions" and self._dialect.raw):
            return await self._generate(request, body)
        if path == "/api/chat" and self.kind == "ollama":
            return await self._generate(request, body)
        if path == "/v1/models" or path in self._dialect.routes:
            found = objections.to_tools(self._dialect, body)
            if found:
                return self._voiced(found)
            return json_reply(self._page(path.rpartition("/")[2], self._as_read(body)))
        return self._refusal(404, "Not Found")

    def _page(self, name: str, body: Json) -> Json:
        match name:
            case "models":
                card: Json = {"id": self.model, "object": "model", "owned_by": self._dialect.owner}
                if self._dialect.context_key:
                    card[self._dialect.context_key] = self.context_length
                if self.kind == "vllm" and self.source:
                    card["root"] = self.source
                if self.kind == "llamacpp":
                    card["meta"] = {"n_ctx": self.context_length}
                return {"object": "list", "data": [card]}
            case "model_info":
                return {"model_path": self.source or self.model}
            case "props":
                template = CHATML.read_text(encoding="utf-8")
                return {"chat_template": template, "bos_token": "", "eos_token": END_TOKEN}
            case "apply-template":
                return {"prompt": prompt_of(body)}
            case "tokenize":
                tokens = tokenize(body["content"] if self.kind == "llamacpp" else prompt_of(body))
                return {"tokens": tokens, "count": len(tokens)}
            case "detokenize":
                key = {"llamacpp": "content", "sglang": "text"}.get(self.kind, "prompt")
                return {key: detokenize(body["tokens"])}
            case "ps":
                return {"models": []}  # as before the first request, or after five idle minutes
            case "version":
                return {"version": "scripted"}
            case _:
                return {"status": "ok"}

    def _refusal(self, status: int, message: str, **fields: object) -> Response:
        if self.kind == "ollama":
            return json_reply({"error": message}, status_code=status)
        error = self._dialect.error(status, message, **fields)
        body = {"object": "error", **error} if self._dialect.flat_errors else {"error": error}
        return json_reply(body, status_code=status)

    def _objection(self, body: Json, prompt_tokens: int, limit: int | None) -> Response | None:
        dialect = self._dialect
        found = objections.to_fields(dialect, body, self._refused)
        if found:
            return self._voiced(found)
        if dialect.checks_model and body.get("model") != self.model:
            return self._refusal(404, f"The model `{body.get('model')}` does not exist.")
        if not body.get("stream"):
            return self._refusal(400, "The scripted engine only streams. Send stream: true.")
        if limit is not None and limit < 1:
            return self._refusal(400, "max_tokens must be at least 1.", param="max_tokens")
        chat = "messages" in body
        found = (
            objections.to_tools(dialect, body)
            or objections.to_length(dialect, self.context_length, prompt_tokens, limit, chat=chat)
            or objections.to_grammar(dialect, body, self._refused)
        )
        return self._voiced(found) if found else None

    def _voiced(self, objection: objections.Objection) -> Response:
        if not objection.in_stream:
            return self._refusal(400, objection.message, **objection.fields)
        event = error_event(self._dialect, 400, objection.message)
        return Response(event, media_type="text/event-stream")

    def _as_read(self, body: Json) -> Json:
        """SGLang gives a last message of the assistant's to the user, unless it is continued."""
        messages = body.get("messages")
        if self.kind != "sglang" or not messages or messages[-1]["role"] != "assistant":
            return body
        *before, last = messages
        if not body.get("continue_final_message"):
            return body | {"messages": [*before, {"role": "user", "content": last["content"]}]}
        if last["content"]:
            return body
        return body | {"messages": before, "continue_final_message": False}

    async def _generate(self, request: Request, body: Json) -> Response:
        self.requests.append(body)
        native = request.url.path == "/api/chat"
        cuts = self.kind == "ollama" and not (native and body.get("truncate") is False)
        if native:
            body = as_chat_completion(body)
        prompt = body.get("prompt")
        prompt_tokens = len(prompt) if isinstance(prompt, list) else token_count(prompt_of(body))
        if cuts:
            prompt_tokens = tokens_kept(body, self.context_length)
        limit = body.get("max_completion_tokens", body.get("max_tokens"))
        if limit is None and prompt is not None:
            limit = self._dialect.raw_limit
        objection = self._objection(body, 0 if cuts else prompt_tokens, limit)
        if objection is not None:
            return objection
        if self._replies:
            reply = self._replies.popleft()
        elif self._responder:
            reply = self._responder(body)
        else:
            message = f"The script has no reply for request {len(self.requests)}. Queue one."
            return self._refusal(400, message)
        if reply.status != 200:
            return self._refusal(reply.status, "".join(reply.text))
        room = self.context_length - (0 if cuts else prompt_tokens)
        limit = min(limit or room, room)
        events = ReplyEvents(self._dialect, body, reply, prompt_tokens, limit)
        return EventStream(partial(self._stream, reply, ReplyLines(events) if native else events))

    async def _stream(
        self, reply: ScriptedReply, events: ReplyEvents | ReplyLines, write: Write
    ) -> bytes:
        script = self._script
        try:
            for count, data in enumerate(events.output(), 1):
                if reply.delay or count % _WRITES_IN_A_ROW == 0:
                    await asyncio.sleep(reply.delay)
                await write(data)
            while reply.hold and not reply.hold.is_set():
                await asyncio.sleep(_HOLD_POLL_SECONDS)
        except asyncio.CancelledError:
            self.aborted += script == self._script
            raise
        return events.ending()
