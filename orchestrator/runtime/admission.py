"""Turning a request into the first event of a response, or refusing it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Literal

from msgspec import json
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.core.events import VERSION, Api, RequestContent, Requested, Rules
from orchestrator.core.items import (
    AdditionalTools,
    ClientCall,
    CustomToolCallOutput,
    FunctionCallOutput,
    Item,
    ToolSearchOutput,
)
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request
from orchestrator.core.toolbox import flat_name
from orchestrator.core.tools import FunctionTool, McpTool, NamespaceTool, Schema, ToolSpec
from orchestrator.log.keyring import Keyring
from orchestrator.log.reader import Reader
from orchestrator.runtime.approvals import verified_approvals
from orchestrator.runtime.caller import Caller
from orchestrator.runtime.credentials import redacted
from orchestrator.runtime.inputs import Inputs
from orchestrator.runtime.sessions import Session, Sessions
from orchestrator.settings import Settings
from orchestrator.tools.schemas import schema_fault, without_stalling
from orchestrator.tools.server import ToolServer


@dataclass(slots=True, frozen=True)
class Order:
    """A request, with what its API adds."""

    request: Request
    caller: Caller = field(default_factory=Caller)
    api: Api = "responses"
    purpose: Literal["respond", "compact", "hold"] = "respond"
    ignored_tools: Sequence[str] = ()
    idempotency_key: str | None = None
    called_by: str | None = None
    servers: Mapping[str, ToolServer] = field(default_factory=dict)  # in-process ones, by label
    held: Session | None = None  # the parent, where a connection holds its unstored history


@dataclass(slots=True, frozen=True)
class Admitted:
    requested: Requested
    past: list[Item]
    past_size: int


class Admission:
    def __init__(
        self,
        settings: Settings,
        reader: Reader,
        keyring: Keyring,
        sessions: Sessions,
        inputs: Inputs,
    ) -> None:
        self._settings = settings
        self._reader = reader
        self._keyring = keyring
        self._sessions = sessions
        self._inputs = inputs
        self._rules = Rules(**{name: getattr(settings, name) for name in Rules.__struct_fields__})

    async def admit(self, order: Order, model: str) -> Admitted:
        request, caller = order.request, order.caller
        _check_options(order)
        await without_stalling(partial(_check_limits, request, self._settings))
        parent, view, past = None, None, []
        if request.previous_response_id is not None:
            parent = await self._parent(order, request.previous_response_id)
            past = parent.items
        elif request.conversation is not None:
            conversation = await self._sessions.conversation(request.conversation, caller.tenant)
            view, past = await self._sessions.view(conversation)
        request = replace(request, input=await self._inputs.resolve(request.input, past, caller))
        if parent:
            _check_outputs(request.input, past)
        approvals = []
        if order.purpose == "respond":
            approvals = await verified_approvals(request, past, caller, self._reader, self._keyring)
        encrypts = (
            "reasoning.encrypted_content" in request.include
            or order.purpose == "compact"
            or request.context_management
        )
        content = RequestContent(
            redacted(request) if request.tools else request,
            list(order.ignored_tools),
            self._inputs.new_envelope(caller) if encrypts else None,
            approvals,
        )
        at = clock.now()
        requested = Requested(
            version=VERSION,
            id=clock.new_id("resp", at),
            at=at,
            tenant=caller.tenant,
            model=model,
            api=order.api,
            purpose=order.purpose,
            actor=caller.key_id,
            parent=parent.id if parent else None,
            parent_head=parent.head if parent else None,
            root=parent.root if parent else view.id if view else None,
            conversation=view,
            called_by=order.called_by,
            stored=request.store or self._settings.keep_unstored,
            visible=request.store,
            background=request.background,
            rules=self._rules,
            content=content,
        )
        past_size = parent.size if parent else len(json.encode(past)) if past else 0
        return Admitted(requested, past, past_size)

    async def _parent(self, order: Order, response_id: str) -> Session:
        held = order.held
        if held is None or held.id != response_id or held.visible:
            return await self._sessions.continued(response_id, order.caller.tenant)
        if order.request.store:
            why = "A stored response cannot continue an unstored one. Set store to false."
            raise Problem(why, param="store")
        return held


def _check_options(order: Order) -> None:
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
        why = "`input` is required." if order.api == "responses" else "`messages` has no content."
        raise Problem(why, code="missing_required_parameter", param="input")
    if request.text.format.type == "json_schema" and request.text.format.schema is None:
        why = "A json_schema format needs a `schema`."
        raise Problem(why, code="missing_required_parameter", param="text.format.schema")
    names = set()
    for index, tool in enumerate(request.tools):
        name = tool.server_label if isinstance(tool, McpTool) else getattr(tool, "name", "")
        keys = [(isinstance(tool, McpTool), isinstance(tool, NamespaceTool), name)]
        if isinstance(tool, NamespaceTool):  # the model knows its tools by their flat names
            keys += [(False, False, flat_name(name, member.name)) for member in tool.tools]
        for key in keys:
            if key in names:
                raise Problem(f"Two tools are named {key[2]!r}.", param=f"tools[{index}]")
            names.add(key)


def _check_outputs(items: list[Item], past: list[Item]) -> None:
    """We hold this session's whole history, so an output without its call is a mistake."""
    unmatched: dict[str | None, int] = {
        item.call_id: index
        for index, item in enumerate(items)
        if isinstance(item, FunctionCallOutput | CustomToolCallOutput) and item.call_id
    }
    for item in chain(items, reversed(past)):
        if not unmatched:
            return
        if isinstance(item, ClientCall):
            unmatched.pop(item.call_id, None)
    for call_id, index in unmatched.items():
        why = f"No tool call with call_id {call_id!r:.100} is in this session."
        raise Problem(why, param=f"input[{index}].call_id")


def _check_limits(request: Request, settings: Settings) -> None:
    def over(what: str, setting: str, param: str) -> Problem:
        why = f"{what} is over {setting} ({getattr(settings, setting)})."
        return Problem(why, code="limit_exceeded", param=param)

    def check(schema: Schema, param: str, *, enforced: bool) -> None:
        if len(json.encode(schema)) > settings.max_schema_bytes:
            raise over("The size of this schema", "max_schema_bytes", param)
        if enforced and (fault := schema_fault(schema)):
            raise Problem(
                f"{param} cannot be enforced: {fault}", code="invalid_schema", param=param
            )

    if len(request.input) > settings.max_input_items:
        raise over("The number of input items", "max_input_items", "input")
    for count, (tool, param) in enumerate(_declared_tools(request), 1):
        if count > settings.max_tools:
            raise over("The number of tools", "max_tools", "tools")
        if schema := getattr(tool, "parameters", None):
            strict = isinstance(tool, FunctionTool) and bool(tool.strict)
            check(schema, f"{param}.parameters", enforced=strict)
    if request.answer_schema:
        check(request.answer_schema, "text.format.schema", enforced=True)


def _declared_tools(request: Request) -> Iterator[tuple[ToolSpec, str]]:
    lists: list[tuple[Sequence[ToolSpec], str]] = [(request.tools, "tools")]
    lists += [
        (item.tools, f"input[{index}].tools")
        for index, item in enumerate(request.input)
        if isinstance(item, AdditionalTools | ToolSearchOutput)
    ]
    for tools, path in lists:
        for index, tool in enumerate(tools):
            yield tool, f"{path}[{index}]"
            if isinstance(tool, NamespaceTool):
                lists.append((tool.tools, f"{path}[{index}].tools"))
