"""Refusing a request whose options contradict each other, or that is over a limit."""

from __future__ import annotations

from itertools import chain

from msgspec import json

from orchestrator.core.items import (
    ActionOutput,
    ClientCall,
    CustomToolCallOutput,
    FunctionCallOutput,
    Item,
)
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.core.toolbox import flat_name
from orchestrator.core.tools import (
    FunctionTool,
    HostedTool,
    McpTool,
    NamespaceTool,
    Schema,
    label_of,
)
from orchestrator.intake.bounds import declared_tools
from orchestrator.intake.order import Order
from orchestrator.models.model import Model
from orchestrator.safety.schemas import schema_fault
from orchestrator.settings import Settings


def check_options(order: Order) -> None:
    request = order.request
    if request.previous_response_id is not None and request.conversation is not None:
        raise Problem("Give previous_response_id or conversation, not both.", param="conversation")
    if not request.store and (request.background or request.conversation):
        needy = "background" if request.background else "conversation"
        raise Problem(
            f"`{needy}` needs the response to be stored. Set store to true.", param="store"
        )
    has_history = request.previous_response_id or request.conversation
    if not (request.input or request.instructions or has_history or order.purpose == "hold"):
        raise Problem(order.api.no_input, code="missing_required_parameter", param="input")
    if request.text.format.type == "json_schema" and request.text.format.schema is None:
        why = "A json_schema format needs a `schema`."
        raise Problem(why, code="missing_required_parameter", param="text.format.schema")
    names = set()
    for index, tool in enumerate(request.tools):
        if isinstance(tool, McpTool | HostedTool):
            keys = [(True, False, label_of(tool))]
        else:
            keys = [(False, isinstance(tool, NamespaceTool), getattr(tool, "name", ""))]
        if isinstance(tool, NamespaceTool):  # the model knows its tools by their flat names
            keys += [(False, False, flat_name(tool.name, member.name)) for member in tool.tools]
        for key in keys:
            if key in names:
                raise Problem(f"Two tools are named {key[2]!r}.", param=f"tools[{index}]")
            names.add(key)


def check_priority(order: Order, model: Model) -> None:
    """Callers with keys share the engine's queue, so none may go ahead of the others."""
    priority = order.request.extensions.passed.get("priority")
    if not priority or order.caller.key_id is None:
        return
    if not all(replica.engine.capabilities.priority_can_yield for replica in model.engines):
        why = "With API keys in use, `priority` may only be lowered, which this engine cannot do."
    elif priority < 0:
        why = "With API keys in use, `priority` may only be lowered. Send a number above 0."
    else:
        return
    raise Problem(why, code="unsupported_parameter", param="priority")


def check_outputs(items: list[Item], past: list[Item]) -> None:
    """We hold this session's whole history, so an output without its call is a mistake."""
    unmatched: dict[str | None, int] = {
        item.call_id: index
        for index, item in enumerate(items)
        if isinstance(item, FunctionCallOutput | CustomToolCallOutput | ActionOutput)
        and item.call_id
    }
    for item in chain(items, reversed(past)):
        if not unmatched:
            return
        if isinstance(item, ClientCall):
            unmatched.pop(item.call_id, None)
    for call_id, index in unmatched.items():
        why = f"No tool call with call_id {call_id!r:.100} is in this session."
        raise Problem(why, param=f"input[{index}].call_id")


def _over(settings: Settings, what: str, setting: str, param: str) -> Problem:
    why = f"{what} is over {setting} ({getattr(settings, setting)})."
    return Problem(why, code="limit_exceeded", param=param)


def check_input_count(request: Request, settings: Settings) -> None:
    if len(request.input) > settings.max_input_items:
        raise _over(settings, "The number of input items", "max_input_items", "input")


def check_schemas(request: Request, settings: Settings) -> None:
    def check(schema: Schema, param: str, *, enforced: bool) -> None:
        if len(json.encode(schema)) > settings.max_schema_bytes:
            raise _over(settings, "The size of this schema", "max_schema_bytes", param)
        fault = schema_fault(schema) if enforced else None
        if fault:
            raise Problem(
                f"{param} cannot be enforced: {fault}", code="invalid_schema", param=param
            )

    for count, (tool, param) in enumerate(declared_tools(request.tools, request.input), 1):
        if count > settings.max_tools:
            raise _over(settings, "The number of tools", "max_tools", "tools")
        schema = getattr(tool, "parameters", None)
        if schema:
            strict = isinstance(tool, FunctionTool) and bool(tool.strict)
            check(schema, f"{param}.parameters", enforced=strict)
    if request.answer_schema:
        check(request.answer_schema, "text.format.schema", enforced=True)
