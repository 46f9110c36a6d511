"""Each API's request as the messages and tools that vLLM 0.32 gives to a template."""

import json


def from_chat(body, model):
    messages = []
    for given in body["messages"]:
        message = {"role": given["role"], "content": _text(given.get("content"))}
        reasoning = given.get("reasoning") or given.get("reasoning_content")
        if reasoning:
            message["reasoning_content"] = reasoning
        for call in given.get("tool_calls") or ():
            function = call["function"]
            _add_call(message, function["name"], json.loads(function["arguments"]))
        messages.append(message)
    return _without_developer(messages, model), body.get("tools") or []


def from_responses(body, model):
    messages = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})

    def open_turn(*without):
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in without):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    items = body["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        match item.get("type", "message"):
            case "reasoning":
                thought = _text(item.get("content") or item.get("summary"))
                open_turn("reasoning_content")["reasoning_content"] = thought
            case "message" if item["role"] == "assistant":
                open_turn("content")["content"] = _text(item["content"])
            case "message":
                messages.append({"role": item["role"], "content": _text(item["content"])})
            case "function_call":
                _add_call(open_turn(), item["name"], json.loads(item["arguments"]))
            case "custom_tool_call":
                _add_call(open_turn(), item["name"], {"input": item["input"]})
            case "function_call_output" | "custom_tool_call_output":
                messages.append({"role": "tool", "content": _text(item["output"])})
            # vLLM refuses the next two. They are taken so that smg, which sends them, has a figure.
            case "mcp_list_tools":
                pass
            case "mcp_call":
                _add_call(open_turn(), item["name"], json.loads(item["arguments"]))
                messages.append({"role": "tool", "content": item["output"]})
            case other:
                raise ValueError(f"Unsupported input item type: {other}")
    free_text = {"type": "object", "properties": {"input": {"type": "string"}}}
    tools = [
        _tool(tool, tool.get("parameters") or free_text)
        for tool in body.get("tools") or ()
        if tool["type"] in ("function", "custom")
    ]
    return _without_developer(messages, model), tools


def from_messages(body, model):
    system = [block["text"] for block in _blocks(body.get("system") or [])]
    system = [text for text in system if not text.startswith("x-anthropic-billing-header")]
    messages = []
    for given in body["messages"]:
        if given["role"] == "system" and not model.takes_late_system:
            system.append(_text(given["content"]))
            continue
        message = {"role": given["role"]}
        texts = []
        for block in _blocks(given["content"]):
            match block["type"]:
                case "text":
                    texts.append(block["text"])
                case "thinking":
                    message["reasoning_content"] = block["thinking"]
                case "tool_use":
                    _add_call(message, block["name"], block["input"])
                case "tool_result":
                    messages.append({"role": "tool", "content": _text(block["content"])})
        if texts or given["role"] == "assistant":
            messages.append(message | {"content": "\n".join(texts)})
    tools = [_tool(tool, tool["input_schema"]) for tool in body.get("tools") or ()]
    return [{"role": "system", "content": "".join(system)}, *messages], tools


def _without_developer(messages, model):
    """If the template does not know that role, all instructions move to the top."""
    knows = "'developer'" in model.source or '"developer"' in model.source
    if knows or all(message["role"] != "developer" for message in messages):
        return messages
    instructing = ("system", "developer")
    texts = [message["content"] for message in messages if message["role"] in instructing]
    rest = [message for message in messages if message["role"] not in instructing]
    return [{"role": "system", "content": "\n\n".join(texts)}, *rest]


def _tool(tool, parameters):
    function = {"name": tool["name"], "description": tool.get("description") or ""}
    return {"type": "function", "function": function | {"parameters": parameters}}


def _add_call(message, name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    message.setdefault("tool_calls", []).append(call)


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(content):
    return "\n".join(block.get("text", "") for block in _blocks(content or []))
