"""Python functions as tools. They pass the same gate and the same log as an MCP server's."""

from __future__ import annotations

import copy
import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Annotated, Any, cast, get_args, get_origin

import docstring_parser
from msgspec import json
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from orchestrator.calls.attachments import result_with, text_and_files
from orchestrator.calls.call import Call
from orchestrator.calls.context import Context
from orchestrator.calls.provider import CallContext, Returned, cut
from orchestrator.concurrency.threads import in_own_thread
from orchestrator.concurrency.waiting import cancelled_once, deadline_in, is_interruption
from orchestrator.core.events import DEFAULT_DISPLAY, CallResult
from orchestrator.core.problems import Problem
from orchestrator.core.results import not_sent, outcome_unknown, tool_error
from orchestrator.core.tools import ListedTool
from orchestrator.settings import Settings

NeedsApproval = bool | Callable[[Context[Any], Call], bool | Awaitable[bool]]

# The item id of the call that is running. An agent that a tool runs is linked to it.
current_call: ContextVar[str | None] = ContextVar("current_call", default=None)

_NAME = re.compile(r"[\w-]{1,64}")
# Not a content-free logger: it is the program's own code, whose author needs the message.
_logger = logging.getLogger(__name__)


class ToolError(Exception):
    """Raise it in a tool to tell the model what went wrong."""


class Untitled(GenerateJsonSchema):
    """A field's title only repeats its name, and costs tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """A typed function, sync or async, that a model may call.

    An agent takes plain functions too. Wrap one to rename it or to have its calls approved. With
    `defer_loading`, the model is shown it only once it has searched for such a tool.
    """

    def __init__(
        self,
        function: Callable[..., object],
        *,
        name: str | None = None,
        description: str | None = None,
        needs_approval: NeedsApproval = False,
        defer_loading: bool = False,
    ) -> None:
        inner = function.func if isinstance(function, partial) else function
        self.function = function
        self.needs_approval = needs_approval
        self.name: str = name or getattr(inner, "__name__", type(inner).__name__)
        check_tool(self.name, description, needs_approval)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise Problem(f"The tool {self.name!r} is a generator. Return its whole result.")
        docstring = docstring_parser.parse(inspect.getdoc(inner) or "")
        try:
            self._parameters = _offered(function)
            kinds = {key: _context_in(each.annotation) for key, each in self._parameters.items()}
            self._contexts = {key: kind for key, kind in kinds.items() if kind}
            shown = {key: each for key, each in self._parameters.items() if not kinds[key]}
            self._arguments = _model(shown, docstring)
            schema = self._arguments.model_json_schema(schema_generator=Untitled)
        except (NameError, ValueError, PydanticUserError) as error:
            raise Problem(
                f"The signature of the tool {self.name!r} gives no JSON schema: "
                f"{str(error).splitlines()[0].split('. ')[0]}. Use types that pydantic knows, "
                "and bind other arguments with functools.partial."
            ) from error
        del schema["title"]
        self.listed = ListedTool(
            self.name,
            {"type": "object"} | schema,
            description or (docstring.description or "").strip() or None,
            needs_approval=needs_approval is True,
            deferred=bool(defer_loading),
        )
        try:
            json.encode(self.listed)
        except (TypeError, ValueError) as error:
            raise Problem(f"The tool {self.name!r} cannot be described in JSON: {error}") from None

    @property
    def needs_deps(self) -> bool:
        """Does it ask for a context whose `deps` cannot be None?"""
        kinds = [kind for each in self._contexts.values() for kind in get_args(each)]
        none = type(None)
        return any(k not in (Any, object, None, none) and none not in get_args(k) for k in kinds)

    def bound(self, arguments: dict[str, Any], context: Context[Any]) -> Callable[[], object]:
        """The function with a model's arguments, converted. Raises ValidationError."""
        values = self._arguments.model_validate_json(json.encode(arguments))
        positional = []
        named = {}
        for field, parameter in self._parameters.items():
            is_context = field in self._contexts
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(context if is_context else getattr(values, field))
            elif is_context:
                named[parameter.name] = context
            elif field in values.model_fields_set or isinstance(parameter.default, FieldInfo):
                named[parameter.name] = getattr(values, field)
        return partial(self.function, *positional, **named)


def check_tool(name: object, description: object, needs_approval: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Problem(
            f"{name!r} cannot name a tool. Pass Tool(function, name=...), "
            "with up to 64 letters, digits, _ and -."
        )
    if not isinstance(description, str | None):
        raise Problem(f"The description of the tool {name!r} must be text.")
    if not isinstance(needs_approval, bool) and not takes(needs_approval, "ctx", "call"):
        why = f"needs_approval of the tool {name!r} must be True, False"
        raise Problem(f"{why} or a function of (ctx, call).")


def takes(function: object, *arguments: object) -> bool:
    """Can it be called with as many?"""
    try:
        inspect.signature(cast(Callable[..., object], function)).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        pass  # some built-in functions have no signature
    return True


def _offered(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """By field name, which differs because pydantic reserves names such as `json` and `_id`."""
    fixed = function.keywords if isinstance(function, partial) else {}  # not the model's to set
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return {
        f"p{index}": each
        for index, each in enumerate(parameters)
        if each.name not in fixed and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def _context_in(annotation: object) -> object:
    """Also within a union. A context in a tool's schema would let the model say who the user is."""
    if annotation is Context or get_origin(annotation) is Context:
        return annotation
    return next(filter(None, map(_context_in, get_args(annotation))), None)


def _model(
    parameters: dict[str, inspect.Parameter], docstring: docstring_parser.Docstring
) -> type[BaseModel]:
    described = {each.arg_name: each.description for each in docstring.params}
    fields: dict[str, Any] = {}
    for field, each in parameters.items():
        kind: Any = Any if each.annotation is each.empty else each.annotation
        text = described.get(each.name)
        if text:
            kind = Annotated[kind, Field(description=text)]
        default = ... if each.default is each.empty else each.default
        fields[field] = (Annotated[kind, Field(alias=each.name)], default)
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)


class PythonTools:
    """The provider of an agent's functions."""

    display = DEFAULT_DISPLAY

    def __init__(self, tools: Iterable[Tool], settings: Settings) -> None:
        self._settings = settings
        self._context: Context[Any] = Context(None)
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise Problem(f"Two tools are named {tool.name!r}. Rename one: Tool(f, name=...).")

    def given(self, context: Context[Any]) -> PythonTools:
        """The same tools, for one run."""
        tools = copy.copy(self)
        tools._context = context
        return tools

    async def list_tools(self) -> list[ListedTool]:
        return [tool.listed for tool in self._tools.values()]

    async def call(self, name: str, arguments: dict[str, Any], context: CallContext) -> Returned:
        seconds = self._settings.tool_timeout_seconds
        token = current_call.set(context.item_id)
        try:
            with deadline_in(seconds):
                return await self._run(self._tools[name], arguments, context)
            why = f"It ran past tool_timeout_seconds ({seconds:g})."
            return Returned("unknown", outcome_unknown(why))
        except BaseException as error:
            if is_interruption(error):
                raise
            if context.guarded:
                from orchestrator.diagnostics import describe  # slow to import

                _logger.warning("tool %s raised %s", name, describe(error))
            else:
                _logger.warning("tool %s raised", name, exc_info=error)
            return self._returned(told_of(error), failed=True)
        finally:
            current_call.reset(token)

    def release(self) -> None:
        pass

    async def _run(self, tool: Tool, arguments: dict[str, Any], context: CallContext) -> Returned:
        try:
            call = tool.bound(arguments, self._context)
        except ValidationError as error:
            why = f"Not run: the arguments are not valid. {faults(error)}"
            return Returned("not_run", not_sent(why))
        value = await call_users_function(call)
        text, files = text_and_files(value)
        if files:
            return await result_with(files, text, self._settings.max_result_bytes, context)
        return self._returned(text, failed=False)

    def _returned(self, text: str, *, failed: bool) -> Returned:
        return text_returned(text, self._settings.max_result_bytes, failed=failed)


def text_returned(text: str, limit: int, *, failed: bool) -> Returned:
    data = text.encode(errors="replace")
    size = len(data) if len(data) > limit else None
    text = cut(data, size, limit) if size else data.decode()
    if failed:
        return Returned("error", CallResult(error=tool_error(text)), size)
    return Returned("ok", CallResult(output=text), size)


def told_of(error: BaseException) -> str:
    """Other exceptions' messages were not written for a model, and may hold a password."""
    if isinstance(error, ToolError):
        return str(error) or "The tool failed."
    message = str(error) if isinstance(error, ValueError) else ""
    return f"{type(error).__name__}: {message}".rstrip(": ")


async def call_users_function(call: Callable[[], object]) -> object:
    if inspect.iscoroutinefunction(call):
        return await cancelled_once(call)
    value = await in_own_thread(call)
    if inspect.isawaitable(value):
        return await cancelled_once(lambda: cast(Awaitable[object], value))
    return value


def faults(error: ValidationError) -> str:
    places = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:5])
    return "; ".join(f"{place}: {why}" if place else why for place, why in places)
