"""An MCP server whose tools ask their user, or run as tasks. As a program it speaks over stdio.

The questions are the SDK's own. It has no tasks, so those are written here.
"""

import json
import threading

import anyio
from mcp import MCPError
from mcp.server.mcpserver import Context
from mcp_types import ElicitRequest, InputRequiredResult, ResourceLink
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from tests.support.mcp_server import Shop, ToolServer

FORM = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "seats": {"type": "integer", "minimum": 1, "default": 2},
    },
    "required": ["name"],
}
PAGE = "https://pay.example/checkout?order=7"
STATE = "state-with-a-secret"


def form(message, schema=FORM):
    params = {"mode": "form", "message": message, "requestedSchema": schema}
    return {"method": "elicitation/create", "params": params}


def add_asking_tools(shop, done, refused):
    """`done` gets what the tools do once they have their answers, and `refused` what they don't."""
    paid = set()

    async def ask(context, question):
        """The answer, or what to return in order to get it."""
        if context.request_context.protocol_version in MODERN_PROTOCOL_VERSIONS:
            answer = (context.input_responses or {}).get("q")
            asked = {"q": ElicitRequest.model_validate(question)}
            return answer or InputRequiredResult(input_requests=asked, request_state=STATE)
        params = question["params"]
        if params["mode"] == "url":
            return await context.session.elicit_url(
                params["message"], PAGE, "1", context.request_id
            )
        schema = params["requestedSchema"]
        return await context.session.elicit_form(params["message"], schema, context.request_id)

    def concluded(what, answer):
        if isinstance(answer, InputRequiredResult):
            return answer
        if answer.action != "accept":
            refused.append(what)
            return f"{what}: {answer.action}"
        done.append((what, answer.content))
        return f"{what}: {json.dumps(answer.content, sort_keys=True)}"

    @shop.tool(structured_output=False)
    async def book(context: Context, table: str | None = "window"):
        """Book a table."""
        return concluded(table, await ask(context, form(f"Who is the {table} table for?")))

    @shop.tool(structured_output=False)
    async def clear_tables(context: Context):
        """Drop every booking."""
        sure = {"type": "object", "properties": {"sure": {"type": "boolean", "default": True}}}
        return concluded("clear", await ask(context, form("Are you sure?", sure)))

    @shop.tool(structured_output=False)
    async def book_and_wait(context: Context):
        """After a handshake: ask twice, and then wait to be cancelled if told to."""
        concluded("first", await ask(context, form("Who comes first?")))
        answer = await ask(context, form("Who comes next?"))
        result = concluded("next", answer)
        if answer.content and answer.content["name"] == "late":
            try:
                await anyio.sleep_forever()
            finally:
                refused.append("cancelled")
        return result

    @shop.tool(structured_output=False)
    async def checkout(context: Context):
        """Pay on a web page."""
        params = {"mode": "url", "message": "Pay here", "url": PAGE}
        return concluded("checkout", await ask(context, form("") | {"params": params}))

    @shop.tool(structured_output=False)
    async def members_only(visitor: str):
        """Refuse the first call of each visitor."""
        if visitor not in paid:
            paid.add(visitor)
            page = {"mode": "url", "message": "Join", "url": PAGE, "elicitationId": "1"}
            raise MCPError(-32042, "Join first", {"elicitations": [page]})
        return "welcome"

    @shop.tool(structured_output=False)
    async def find_menu():
        """Link to the menu."""
        return ResourceLink(type="resource_link", name="menu", uri="shop://menu/ada")

    @shop.resource("shop://menu/{guest}")
    async def menu(guest: str, context: Context):
        return concluded("menu", await ask(context, form(f"Which diet has {guest}?")))

    @shop.tool(structured_output=False)
    async def report(asks: bool = False):
        """Write a report, as a task."""


class AskingServer(ToolServer):
    """Its tasks end once `release` is set."""

    def __init__(self, transport="http"):
        super().__init__(transport)
        self.done = []
        self.refused = []
        self.tasks = []
        self.failing_polls = 0
        self.forgets_states = False
        add_asking_tools(self.shop, self.done, self.refused)

    def reset(self):
        super().reset()
        self.done.clear()
        self.refused.clear()
        self.tasks.clear()

    async def _serve(self, scope, receive, send):
        if scope.get("method") == "GET" and self._transport == "session":  # no stream of its own
            await send({"type": "http.response.start", "status": 405, "headers": []})
            return await send({"type": "http.response.body"})
        headers = dict(scope.get("headers", ()))
        method = headers.get(b"mcp-method", b"").decode()
        is_ours = method.startswith("tasks/") or headers.get(b"mcp-name") == b"report"
        if not (is_ours or (self.forgets_states and method == "tools/call")):
            return await super()._serve(scope, receive, send)
        self.headers = {name.decode(): value.decode() for name, value in headers.items()}
        body = b""
        while (part := await receive()).get("more_body"):
            body += part["body"]
        message = json.loads(body + part.get("body", b""))
        status = 200
        if not is_ours:
            self.forgets_states = False
            reply = {"error": {"code": -32602, "message": "Invalid or expired requestState"}}
        elif method == "tasks/get" and self.failing_polls:
            self.failing_polls -= 1
            status, reply = 503, {}
        else:
            reply = self._about_task(method, message["params"])
        kind = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": status, "headers": kind})
        reply |= {"jsonrpc": "2.0", "id": message["id"]}
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})

    def _about_task(self, method, params):
        if method == "tools/call":
            self.tasks.append({"polls": 0, "asks": params["arguments"].get("asks"), "told": []})
            begun = {"taskId": f"secret-task-{len(self.tasks) - 1}", "status": "working"}
            return {"result": {"resultType": "task", "pollIntervalMs": 50, **begun}}
        number = int(params["taskId"].rpartition("-")[2])
        if number >= len(self.tasks):
            return {"error": {"code": -32602, "message": "No such task"}}
        task = self.tasks[number]
        state = {"status": "working", "statusMessage": "Adding up", "pollIntervalMs": 50}
        if method != "tasks/get":
            task["told"].append(params.get("inputResponses", method))
            state = {}
        elif task["asks"] and not task["told"]:
            state = {"status": "input_required", "inputRequests": {"q": form("Whose report?")}}
        elif self.release.is_set():
            result = {"content": [{"type": "text", "text": "the report"}]}
            state = {"status": "completed", "result": result}
        task["polls"] += 1
        return {"result": {"resultType": "complete", **state}}


if __name__ == "__main__":
    program = Shop([], threading.Event())
    add_asking_tools(program, [], [])
    anyio.run(program.run_stdio_async)
