"""A Messages conversation as our items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import json

from orchestrator.api.messages import body as wire
from orchestrator.core import ids
from orchestrator.core import items as it
from orchestrator.core.problems import Problem

_FAILED = "The tool failed."  # templates have no place for `is_error`


def signature(item: it.Reasoning) -> str:
    """Its id, and for thinking that the client is not shown, the text in encrypted form."""
    return f"{item.id}.{item.encrypted_content}" if item.encrypted_content else item.id or ""


def history(system: str | list[wire.TextBlock] | None, turns: list[wire.Turn]) -> list[it.Item]:
    items: list[it.Item] = []
    if system:
        items.append(it.Message(role="system", content=_parts(system)))
    results = {
        block.tool_use_id: block
        for turn in turns
        if not isinstance(turn.content, str)
        for block in turn.content
        if type(block) is wire.McpToolResultBlock
    }
    for index, turn in enumerate(turns):
        items += _turn_items(turn, results, index)
    return items


def _turn_items(
    turn: wire.Turn, results: dict[str, wire.McpToolResultBlock], index: int
) -> Iterator[it.Item]:
    text = it.OutputText if turn.role == "assistant" else it.InputText
    if isinstance(turn.content, str):
        yield it.Message(role=turn.role, content=[text(turn.content)])
        return
    for plain, run in groupby(turn.content, lambda block: isinstance(block, wire.PlainBlock)):
        if plain:
            blocks = [block for block in run if isinstance(block, wire.PlainBlock)]
            yield it.Message(role=turn.role, content=_parts(blocks, text))
            continue
        for block in run:
            if turn.role != "assistant" and isinstance(block, _MODELS_OWN):
                why = "Only an assistant message can hold thinking or a tool use."
                raise Problem(why, param=f"messages[{index}].content")
            item = _item(block, results)
            if item:
                yield item


_MODELS_OWN = (wire.ThinkingBlock, wire.ToolUseBlock)


def _item(block: wire.Block, results: dict[str, wire.McpToolResultBlock]) -> it.Item | None:
    match block:
        case wire.ThinkingBlock():
            return _reasoning(block)
        case wire.McpToolUseBlock():
            return _server_call(block, results.get(block.id))
        case wire.ToolUseBlock():
            return it.FunctionCall(
                id=_ours(block.id),
                call_id=block.id,
                name=block.name,
                arguments=_arguments(block),
            )
        case wire.ToolResultBlock():
            parts = _parts(block.content or "")
            output = [it.InputText(_FAILED), *parts] if block.is_error else parts
            return it.FunctionCallOutput(call_id=block.tool_use_id, output=output)
    return None


def _ours(item_id: str) -> str | None:
    """Our own ids say which generation wrote a block, which keeps its turn together."""
    return item_id if ids.origin(item_id) else None


def _arguments(block: wire.ToolUseBlock) -> str:
    # Spaced as models write them, for the templates that print the text as it is.
    return json.format(json.encode(block.input), indent=0).decode()


def _reasoning(block: wire.ThinkingBlock) -> it.Reasoning | None:
    item_id, _, token = (block.signature or "").partition(".")
    if block.thinking:
        return it.Reasoning(id=_ours(item_id), content=[it.ReasoningText(block.thinking)])
    return it.Reasoning(id=item_id, encrypted_content=token) if token and _ours(item_id) else None


def _server_call(use: wire.McpToolUseBlock, result: wire.McpToolResultBlock | None) -> it.McpCall:
    content = (result.content or "") if result else None
    return it.McpCall(
        id=_ours(use.id),
        server_label=use.server_name,
        name=use.name,
        arguments=_arguments(use),
        output="\n".join(b.text for b in content) if isinstance(content, list) else content,
        status="completed" if result and not result.is_error else "failed",
    )


def _parts(
    content: str | Sequence[wire.PlainBlock],
    text: type[it.InputText | it.OutputText] = it.InputText,
) -> list[it.Part]:
    if isinstance(content, str):
        return [text(content)]
    parts: list[it.Part] = []
    for block in content:
        match block:
            case wire.TextBlock():
                parts.append(text(block.text))
            case wire.ImageBlock(source=wire.UrlSource(url=url)):
                parts.append(it.InputImage(url))
            case wire.ImageBlock(source=wire.Base64Source() as source):
                parts.append(it.InputImage(f"data:{source.media_type};base64,{source.data}"))
            case wire.DocumentBlock():
                lines = (block.title, block.context, block.source.data)
                parts.append(text("\n".join(filter(None, lines))))
            case wire.ToolReferenceBlock():
                parts.append(text(f"The tool {block.tool_name} can be called."))
    return parts
