"""Three clients, which send a session as the real ones do, and check each answer."""

import json
from uuid import uuid4

from benchmarks.prefix_cache.replies import MODEL

_CACHED = {"cache_control": {"type": "ephemeral"}}


class SessionError(Exception):
    pass


async def claude_code(http, session, mcp_url):
    """Modelled on 2.1.358."""
    tools = list(session.tools)
    deferred = set()
    messages = []
    user = json.dumps({"device_id": uuid4().hex, "session_id": str(uuid4())})
    for turn in session.turns:
        messages.append({"role": "user", "content": [_text(text) for text in turn.question]})
        messages += _system(turn.note)
        for step in turn.steps:
            billing = f"x-anthropic-billing-header: cc_version=2.1.358; cch={uuid4().hex[:5]};"
            body = {
                "system": [_text(billing), *(_text(t) | _CACHED for t in session.instructions)],
                "messages": _with_breakpoint(messages),
                "tools": [_messages_tool(tool, tool["name"] in deferred) for tool in tools],
                "metadata": {"user_id": user},
                "max_tokens": 32000,
                "thinking": {"type": "adaptive", "display": "omitted"},
                "context_management": {
                    "edits": [{"type": "clear_thinking_20251015", "keep": "all"}]
                },
                "output_config": {"effort": "high"},
            }
            content = _content(await _post(http, "/v1/messages", body))
            uses = [block for block in content if block["type"] == "tool_use"]
            text = "".join(block.get("text", "") for block in content)
            _check(step, text, [use["input"] for use in uses])
            results = []
            for use, call in zip(uses, step.calls, strict=True):
                use["input"] = _as_claude_code_keeps(use, tools)
                result = call.result
                if call.loads:
                    result = [{"type": "tool_reference", "tool_name": call.loads["name"]}]
                    deferred.add(call.loads["name"])
                    tools = sorted([*tools, call.loads], key=lambda tool: tool["name"])
                results.append({"tool_use_id": use["id"], "type": "tool_result", "content": result})
            messages.append({"role": "assistant", "content": content})
            if results:
                messages += [{"role": "user", "content": results}, *_system(step.note)]


def _as_claude_code_keeps(use, tools):
    """The arguments of some tools come back in the schema's order, after any defaults."""
    given = use["input"]
    if use["name"] not in ("Bash", "Edit", "Write"):
        return given
    schema = next(tool["parameters"] for tool in tools if tool["name"] == use["name"])
    properties = schema["properties"]
    defaults = {key: each["default"] for key, each in properties.items() if "default" in each}
    return defaults | {key: given[key] for key in properties if key in given}


def _text(text):
    return {"type": "text", "text": text}


def _system(note):
    return [{"role": "system", "content": [_text(note)]}] if note else []


def _with_breakpoint(messages):
    *blocks, last = messages[-1]["content"]
    return [*messages[:-1], messages[-1] | {"content": [*blocks, last | _CACHED]}]


def _messages_tool(tool, deferred):
    given = {"name": tool["name"], "description": tool["description"]}
    given["input_schema"] = tool["parameters"]
    return given | {"defer_loading": True} if deferred else given


def _content(events):
    blocks = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for key in event["delta"].keys() - {"type"}:
                block[key] = block.get(key, "") + event["delta"][key]
    for block in blocks.values():
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    return list(blocks.values())


async def codex(http, session, mcp_url):
    """Modelled on 0.177.4, with a model catalog."""
    tools = [
        {"type": "custom", "name": tool["name"], "description": tool["description"]}
        if tool["name"] == "apply_patch"
        else {"type": "function", "strict": False, **tool}
        for tool in session.tools
    ]
    items = [_message("developer", text) for text in session.instructions]
    thread = str(uuid4())
    for turn in session.turns:
        if turn.note:
            items.append(_message("developer", turn.note))
        items += [_message("user", text) for text in turn.question]
        for step in turn.steps:
            body = {
                "input": items,
                "tools": tools,
                "tool_choice": "auto",
                "parallel_tool_calls": True,
                "reasoning": {"effort": "medium"},
                "store": False,
                "include": ["reasoning.encrypted_content"],
                "prompt_cache_key": thread,
            }
            events = await _post(http, "/v1/responses", body)
            output = [e["item"] for e in events if e["type"] == "response.output_item.done"]
            calls = [item for item in output if "call_id" in item]
            _check(step, _output_text(output), list(map(_arguments, calls)))
            items += output
            for item, call in zip(calls, step.calls, strict=True):
                kind = f"{item['type']}_output"
                items.append({"type": kind, "call_id": item["call_id"], "output": call.result})


def _message(role, text):
    content = [{"type": "input_text", "text": text}]
    return {"type": "message", "id": f"msg_{uuid4()}", "role": role, "content": content}


def _arguments(call):
    return {"input": call["input"]} if "input" in call else json.loads(call["arguments"])


async def mcp_agent(http, session, mcp_url):
    server = {"type": "mcp", "server_label": "tickets", "server_url": mcp_url}
    body = {"instructions": session.instructions[0], "store": True}
    body["tools"] = [server | {"require_approval": "never"}]
    for turn in session.turns:
        events = await _post(http, "/v1/responses", body | {"input": turn.question[0]})
        response = events[-1]["response"]
        if not _output_text(response["output"]).strip().endswith(turn.steps[-1].text):
            raise SessionError(f"The turn ended without its answer: {json.dumps(response)[-300:]}")
        body["previous_response_id"] = response["id"]


def _output_text(items):
    messages = [item for item in items if item["type"] == "message"]
    return "".join(part["text"] for message in messages for part in message["content"])


def _check(step, text, arguments):
    if text.strip() != step.text or arguments != [call.arguments for call in step.calls]:
        raise SessionError(
            f"The reply is not what the model wrote: {text!r:.200} {arguments!r:.200}"
        )


async def _post(http, path, body):
    async with http.post(path, json={"model": MODEL, "stream": True} | body) as reply:
        text = await reply.text()
    if reply.status != 200:
        raise SessionError(f"{reply.status} {text:.300}")
    lines = [line[5:] for line in text.split("\n") if line.startswith("data:")]
    events = [json.loads(line) for line in lines if line.strip() != "[DONE]"]
    for event in events:
        if event.get("type") in (None, "error", "response.failed"):
            raise SessionError(json.dumps(event.get("response", event).get("error", event))[:300])
    return events
