"""A fake vLLM that plays the part of the model in a session, and the session's MCP server."""

import json
import re

from aiohttp import web
from jinja2 import TemplateError

from benchmarks.prefix_cache import conversions, replies
from benchmarks.prefix_cache.model import PrefixCache, assistant_message

_APIS = {
    "/v1/completions": (None, replies.completion),
    "/v1/chat/completions": (conversions.from_chat, replies.chat),
    "/v1/responses": (conversions.from_responses, replies.responses),
    "/v1/messages": (conversions.from_messages, replies.messages),
}
_CARD = {"id": replies.MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 1_048_576}
_PAGES = {
    "/health": {},
    "/version": {"version": "0.32.0"},
    "/v1/models": {"object": "list", "data": [_CARD | {"created": 0}]},
}


class Engine:
    def __init__(self):
        self.model = None
        self.cache = PrefixCache()
        self._tools = []
        self._steps = []
        self._calls = []  # of the latest step

    def begin(self, session):
        self.cache = PrefixCache()
        self._tools = session.tools
        self._steps = [step for turn in session.turns for step in turn.steps]

    def app(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/mcp", self._mcp)
        for path in _PAGES:
            app.router.add_get(path, self._page)
        for path in _APIS:
            app.router.add_post(path, self._generate)
        return app

    async def _page(self, request):
        return web.json_response(_PAGES[request.path])

    async def _generate(self, request):
        body = await request.json()
        convert, reply = _APIS[request.path]
        try:
            if convert:
                variables = body.get("chat_template_kwargs")
                prompt = self.model.render(*convert(body, self.model), variables)
            else:
                prompt = body["prompt"]
            # A request for one token asks what the template takes, and is no part of the session.
            probes = 1 in (body.get("max_tokens"), body.get("max_completion_tokens"))
            output = replies.Output("Hi", "", "Hi", []) if probes else self._next_output(prompt)
        except (TemplateError, ValueError) as error:
            problem = {"message": str(error), "type": "BadRequestError", "code": 400}
            return web.json_response({"error": problem}, status=400)
        whole, events = reply(output, body)
        if not body.get("stream"):
            return web.json_response(whole)
        stream = web.Response(text="".join(map(_frame, events)), content_type="text/event-stream")
        stream.enable_chunked_encoding()
        return stream

    def _next_output(self, prompt):
        if len(self.cache.prefills) == len(self._steps):
            raise ValueError("The session is over.")
        step = self._steps[len(self.cache.prefills)]
        names = [_as_offered(call.name, prompt) for call in step.calls]
        raw = self.model.writes(assistant_message(step, names))
        self.cache.generate(prompt, raw)
        self._calls = step.calls
        calls = [(name, call.arguments) for name, call in zip(names, step.calls, strict=True)]
        return replies.Output(raw, step.reasoning, step.text, calls)

    async def _mcp(self, request):
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        reply = {"jsonrpc": "2.0", "id": message["id"]}
        match message["method"]:
            case "initialize":
                reply["result"] = {
                    "protocolVersion": "2025-06-18",
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "tickets", "version": "1"},
                }
            case "tools/list":
                tools = [
                    {
                        "name": t["name"],
                        "description": t["description"],
                        "inputSchema": t["parameters"],
                    }
                    for t in self._tools
                ]
                reply["result"] = {"tools": tools}
            case "tools/call":
                arguments = message["params"]["arguments"]
                text = next(call.result for call in self._calls if call.arguments == arguments)
                reply["result"] = {"content": [{"type": "text", "text": text}], "isError": False}
            case _:
                reply["error"] = {"code": -32601, "message": "Method not found"}
        return web.json_response(reply)


def _as_offered(name, prompt):
    """A server may put its label before a tool's name."""
    found = re.search(rf'(?:"name": ?"|def )([\w.-]*{name})["(]', prompt)
    if not found:
        raise ValueError(f"The prompt does not offer {name}.")
    return found[1]


def _frame(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
