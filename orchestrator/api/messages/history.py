"""A Messages conversation as our items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast, get_args

from msgspec.structs import replace

from orchestrator.api.body import Json
from orchestrator.api.messages import hosted
from orchestrator.api.messages.body import Turn
from orchestrator.api.messages.citations import read_cited
from orchestrator.api.messages.client_tools import tool_change
from orchestrator.api.messages.use_ids import as_written, call_id_of
from orchestrator.api.parts import as_list, as_text, read_part, read_parts, read_result, type_of
from orchestrator.api.roles import read_message, role_of
from orchestrator.core import ids
from orchestrator.core import items as it
from orchestrator.core.problems import Problem
from orchestrator.core.request import Effort
from orchestrator.core.tools import ToolSpec

_FAILED = "The tool failed."  # templates have no place for `is_error`
_EFFORTS = get_args(Effort)
_MODELS_OWN = ("thinking", "tool_use", "mcp_tool_use")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
# Only another vendor can read them, or they record its own work, which its answer then used.
_LEFT_OUT = ("redacted_thinking", "mcp_tool_listing", "fallback")
_NOT_PARTS = {
    *_MODELS_OWN,
    *_LEFT_OUT,
    *_TOOL_CHANGES,
    "server_tool_use",
    "tool_result",
    "compaction",
}


def signature(item: it.Reasoning) -> str:
    """Its id, and for thinking that the client is not shown, the text in encrypted form."""
    return f"{item.id}.{item.encrypted_content}" if item.encrypted_content else item.id or ""


def history(system: Any, turns: list[Turn], tools: Sequence[ToolSpec]) -> list[it.Item]:
    items: list[it.Item] = []
    if system:
        items.append(it.Message(role="system", content=read_parts(system)))
    unanswered: dict[str, list[int]] = {}  # the places of server calls, by id, which may repeat
    last = len(turns) - 1
    last_user = next((n for n in range(last, -1, -1) if turns[n].role == "user"), -1)
    for index, turn in enumerate(turns):
        if turn.content is None and last:
            continue
        if turn.clear_at == "next_user_message" and index < last_user:
            changes = [b for b in as_list(turn.content) if type_of(b) in _TOOL_CHANGES]
            turn = replace(turn, content=changes)
        at = f"messages[{index}]" if index == last else None
        role = role_of(turn.role)
        if type(turn.content) not in (list, dict) or role is None:
            items.append(read_message(turn.role, turn.content, at, alone=not last))
            continue
        blocks = as_list(turn.content)
        if not last and role != "assistant" and any(type_of(b) in _MODELS_OWN for b in blocks):
            why = "Only an assistant message can hold thinking or a tool use."
            raise Problem(why, param=f"{at}.content")
        for piece in _pieces(blocks, role == "assistant", at if role == "user" else None):
            if isinstance(piece, list):
                items.append(it.Message(role="user" if role == "tool" else role, content=piece))
            elif piece["type"] in _TOOL_CHANGES:
                items.append(tool_change(piece, f"messages[{index}].content"))
            else:
                for change in as_list(piece.get("tool_changes")):
                    items.append(tool_change(change, f"messages[{index}].content"))
                _add_block(piece, items, unanswered, tools)
    return items


def latest_effort(turns: list[Turn]) -> Effort | None:
    """A system message may change the effort from its place on."""
    for turn in reversed(turns):
        if type(turn.output_config) is dict and turn.output_config.get("effort") in _EFFORTS:
            return cast(Effort, turn.output_config["effort"])
    return None


def _pieces(blocks: list[Any], models: bool, new_at: str | None) -> Iterator[list[it.Part] | Json]:
    """Each run of plain content as parts, and the blocks between the runs as they are."""
    text = it.OutputText if models else it.InputText
    parts: list[it.Part] = []
    for index, block in enumerate(blocks):
        kind = type_of(block)
        if kind in _NOT_PARTS or kind.endswith("_tool_result"):
            if parts:
                yield parts
                parts = []
            yield block
        elif models and kind == "text" and block.get("citations"):
            parts.append(read_cited(block))
        else:
            # Clients add a user's next words to a turn that was refused, so only its end is new.
            new = new_at and index == len(blocks) - 1
            parts += read_part(block, text, f"{new_at}.content[{index}]" if new else None)
    if parts:
        yield parts


def _add_block(
    block: Json, items: list[it.Item], unanswered: dict[str, list[int]], tools: Sequence[ToolSpec]
) -> None:
    match block["type"]:
        case "tool_use":
            items.append(_client_call(block, tools))
        case "tool_result":
            items.append(_client_result(block))
        case "thinking":
            items += _reasoning(block)
        case "mcp_tool_use":
            unanswered.setdefault(as_text(block.get("id")), []).append(len(items))
            items.append(_server_call(block))
        case "mcp_tool_result":
            places = unanswered.get(as_text(block.get("tool_use_id")))
            call = items[places[0]] if places else None
            if places and isinstance(call, it.McpCall):
                items[places.pop(0)] = _with_result(call, block)
            else:
                items.append(_client_result(block))
        case "server_tool_use":
            use = hosted.read_use(block)
            if use and use.id:
                unanswered.setdefault(use.id, []).append(len(items))
                items.append(use)
        case kind if kind in hosted.RESULT_TYPES:
            places = unanswered.get(as_text(block.get("tool_use_id")))
            call = items[places[0]] if places else None
            if places and isinstance(call, it.McpCall):
                items[places.pop(0)], following = hosted.read_result(call, block)
                items += following
        case "compaction" if block.get("content"):
            items.append(it.Compaction(encrypted_content="", summary=as_text(block["content"])))


def _ours(item_id: str) -> str | None:
    """Our own ids say which generation wrote a block, which keeps its turn together."""
    return item_id if ids.origin(item_id) else None


def _arguments(given: Any) -> str:
    return as_text(given) or "{}"


def _client_call(use: Json, tools: Sequence[ToolSpec]) -> it.FunctionCall:
    use_id = as_text(use.get("id"))
    call_id = call_id_of(use_id)
    name = as_text(use.get("name"))
    arguments = _arguments(as_written(use_id, name, use.get("input"), tools))
    return it.FunctionCall(id=_ours(call_id), call_id=call_id, name=name, arguments=arguments)


def _client_result(result: Json) -> it.FunctionCallOutput:
    output = read_result(result.get("content"))
    parts: list[it.Part] = [it.InputText(output)] if isinstance(output, str) else output
    if result.get("is_error") or result.get("status") == "failed":
        parts.insert(0, it.InputText(_FAILED))
    call_id = call_id_of(as_text(result.get("tool_use_id")))
    return it.FunctionCallOutput(call_id=call_id, output=parts or [it.InputText("")])


def _reasoning(block: Json) -> list[it.Item]:
    item_id, _, token = as_text(block.get("signature")).partition(".")
    text = as_text(block.get("thinking"))
    if text:
        return [it.Reasoning(id=_ours(item_id), content=[it.ReasoningText(text)])]
    return [it.Reasoning(id=item_id, encrypted_content=token)] if token and _ours(item_id) else []


def _server_call(use: Json) -> it.McpCall:
    return it.McpCall(
        id=_ours(as_text(use.get("id"))),
        server_label=as_text(use.get("server_name")),
        name=as_text(use.get("name")),
        arguments=_arguments(use.get("input")),
        status="failed",
    )


def _with_result(call: it.McpCall, result: Json) -> it.McpCall:
    output = read_result(result.get("content"))
    if not isinstance(output, str):
        images = [part.image_url for part in output if isinstance(part, it.InputImage)]
        call = replace(call, images=images) if images else call
        output = "\n".join(
            p.text for p in output if isinstance(p, it.InputText | it.InputFile | it.Clip)
        )
    return replace(call, output=output, status="failed" if result.get("is_error") else "completed")
