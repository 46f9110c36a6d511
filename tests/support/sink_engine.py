"""An engine for prompts of many megabytes. It reads them without keeping or parsing them."""

import asyncio
import json
import re
import threading

from aiohttp import web

from orchestrator.testing import ScriptedEngine

_ASKED = re.compile(rb"\[write (\d+)( slowly)?\]")
_TOP = re.compile(rb'"(?:top_)?logprobs":(\d+)')
_WORDS = [f" w{number}" for number in range(3000)]


def writing(tokens, slowly=False):
    """Text for the end of a prompt. Without it, the answer is one token."""
    return f"[write {tokens}{' slowly' * slowly}]"


class SinkEngine(ScriptedEngine):
    """While `gate` is clear, every generation waits before its end."""

    def __init__(self):
        super().__init__(context_length=100_000_000)
        self.gate = threading.Event()
        self.gate.set()
        self.waiting = 0
        self._events = {}

    async def _handle(self, request):
        if request.path == "/tokenize" and request.content_length > 1000:
            await _end_of(request)
            tokens = b"123456," * (request.content_length // 4)
            return web.Response(body=b'{"tokens":[%b1]}' % tokens, content_type="application/json")
        if not request.path.endswith("completions"):
            return await super()._handle(request)
        end = await _end_of(request)
        chat = "chat" in request.path
        tokens, slowly = (_ASKED.findall(end) or [(1, False)])[-1]
        top = int((_TOP.findall(end) or [0])[-1])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        step = 1 if slowly else 100
        for start in range(0, int(tokens), step):
            places = range(start, min(start + step, int(tokens)))
            await response.write(b"".join(self._event(n % 100, chat, top) for n in places))
            await asyncio.sleep(0.005 if slowly else 0)
        self.waiting += 1
        try:
            while not self.gate.is_set():
                await asyncio.sleep(0.02)
        finally:
            self.waiting -= 1
        await response.write_eof(
            b'data: {"choices":[{"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
        )
        return response

    def _event(self, place, chat, top):
        if (place, chat, top) not in self._events:
            words = _WORDS[place * 30 :][: max(top, 1)]
            choice = {"delta": {"content": words[0]}} if chat else {"text": words[0]}
            if top:
                others = [{"token": word, "logprob": -1.2345678} for word in words]
                choice["logprobs"] = {"content": [others[0] | {"top_logprobs": others}]}
            data = json.dumps({"choices": [choice]}).encode()
            self._events[place, chat, top] = b"data: %b\n\n" % data
        return self._events[place, chat, top]


async def _end_of(request):
    end = b""
    async for chunk in request.content.iter_any():
        end = (end + chunk[-2000:])[-2000:]
    return end
