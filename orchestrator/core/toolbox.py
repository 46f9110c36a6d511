"""The tools that a model is offered, under the flat names that it sees."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.core.actions import definition
from orchestrator.core.deferred import clients_part, is_deferred, overview, providers_part
from orchestrator.core.events import ToolKind
from orchestrator.core.items import AdditionalTools, Item, ToolSearchOutput, has_any
from orchestrator.core.problems import Problem
from orchestrator.core.request import Request, ToolChoice
from orchestrator.core.safe_names import all_safe, is_safe, safe_names_for
from orchestrator.core.sign_in import declined_in
from orchestrator.core.state import State
from orchestrator.core.tools import (
    TOOL_SEARCH,
    ActionTool,
    CustomTool,
    FunctionTool,
    HostedToolSearch,
    ListedTool,
    NamespaceTool,
    Schema,
    ToolSearchTool,
    ToolSpec,
    ToolToggle,
)

_Selector = tuple[str, str | None, str | None]  # a type, a server or namespace, and a name
# The tools that are named by their type alone.
_SELECTED_AS = {
    **{kind: kind for kind in ("tool_search", "shell", "local_shell", "apply_patch")},
    **dict.fromkeys(("computer", "computer_use", "computer_use_preview"), "computer"),
}
_HOSTED = ("web_search", "file_search", "code_interpreter")  # each is its provider's label
NO_PARAMETERS: Schema = {"type": "object", "properties": {}}
_FREE_TEXT: Schema = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class OfferedTool(Struct, frozen=True):
    name: str  # as the model sees it
    own_name: str
    kind: ToolKind
    description: str | None
    parameters: Schema
    strict: bool = False
    namespace: str | None = None
    server: str = ""
    needs_approval: bool = False
    repeatable: bool = False
    by_client: bool = False
    deferred: bool = False

    @property
    def namespace_of_calls(self) -> str | None:
        """Clients look for a deferred function that has none under its own name."""
        alone = self.deferred and self.kind == "function" and not self.namespace
        return self.own_name if alone else self.namespace

    @property
    def takes_arguments(self) -> bool:
        schema = self.parameters
        others = ("$ref", "anyOf", "oneOf", "allOf", "additionalProperties", "patternProperties")
        return any(schema.get(key) for key in ("properties", "required", *others))


class Choice(Struct, frozen=True):
    """What one generation may call. The prompt still lists every tool, so its head is stable."""

    mode: Literal["auto", "required", "none"]
    allowed: tuple[OfferedTool, ...] = ()


class Toolbox:
    """Without `safe_names`, a client's tools keep their own, as in the prompts of log format 1."""

    def __init__(
        self,
        request: Request,
        history: Iterable[Item],
        listed: Mapping[str, Sequence[ListedTool]],
        *,
        safe_names: bool = True,
    ) -> None:
        self._safe_names = safe_names
        self._renamed: dict[str, str] = {}
        self.by_name: dict[str, OfferedTool] = {}
        self.tools: tuple[OfferedTool, ...] = ()
        self.deferred: tuple[OfferedTool, ...] = ()  # what our own search can find, loaded or not
        self.server_instructions: dict[str, str] = {}  # by label
        self._served: dict[tuple[str, str], OfferedTool] = {}
        items = list(history)
        empty = [label for label, tools in listed.items() if not tools]
        self.declined = sorted(declined_in(items).intersection(empty)) if empty else []
        loads_tools = has_any(items, AdditionalTools, ToolSearchOutput)
        if request.tools or loads_tools or listed:
            self._gather(request, items if loads_tools else [], listed)

    @classmethod
    def of(cls, state: State, past: Sequence[Item]) -> Toolbox:
        """As it stands for a response's next generation."""
        history = [*past, *state.request.input]
        if TOOL_SEARCH in state.providers:
            history += state.output
        return cls(state.request, history, state.listed, safe_names=state.requested.version > 1)

    def _gather(
        self, request: Request, items: list[Item], listed: Mapping[str, Sequence[ListedTool]]
    ) -> None:
        kinds = set(map(type, request.tools))
        we_search = HostedToolSearch in kinds
        hides = ToolSearchTool in kinds and not we_search
        tools = {t.name: t for t in _client_tools(request.tools) if not (hides and t.deferred)}
        toggles: list[ToolToggle] = []
        loaded: set[tuple[str | None, str]] = set()  # by provider, which a client's tool lacks
        for item in items:
            if type(item) is AdditionalTools:
                added = list(_client_tools(item.tools))
                toggles += item.toggles
            elif type(item) is ToolSearchOutput:
                added = list(_client_tools(clients_part(item)))
                loaded.update(providers_part(item))
            else:
                continue
            tools |= {t.name: t for t in added}
            loaded.update((None, flat_name(t.namespace, t.own_name)) for t in added)
        if tools and self._safe_names and not all_safe(tools):
            self._renamed = safe_names_for(tools, tools)
            tools = {t.name: t for t in map(self._under_safe_name, tools.values())}
        listed = {label: [t for t in each if not t.dormant] for label, each in listed.items()}
        names = (t.offered_as or t.name for listing in listed.values() for t in listing)
        uses = Counter(names) if listed else {}
        specs = {spec.server_label: spec for spec in request.servers} if we_search else {}
        for server, listing in listed.items():
            if listing and listing[0].server_instructions:
                self.server_instructions[server] = listing[0].server_instructions
            for entry in listing:
                name = entry.offered_as or entry.name
                if uses[name] > 1 or name in tools:
                    name = entry.shared_as or flat_name(server, name)
                while name in tools:
                    name += "_"
                tools[name] = OfferedTool(
                    name,
                    entry.name,
                    "server",
                    entry.description,
                    entry.input_schema,
                    server=server,
                    needs_approval=entry.needs_approval,
                    repeatable=entry.repeatable,
                    by_client=entry.by_client,
                    deferred=we_search and is_deferred(entry, specs.get(server)),
                )
        if toggles:
            tools = _still_offered(tools, toggles)
        if we_search:
            self.deferred = tuple(tool for tool in tools.values() if tool.deferred)
            tools = _with_search(tools, self.deferred, loaded, request)
        self.by_name = tools
        self.tools = tuple(tools.values())
        self._served = {(t.server, t.own_name): t for t in self.tools if t.kind == "server"}

    def _under_safe_name(self, tool: OfferedTool) -> OfferedTool:
        name = self._renamed.get(tool.name, tool.name)
        if name == tool.name or tool.name.isascii():
            return replace(tool, name=name)
        # The safe name has lost the letters that say what it does.
        return replace(tool, name=name, description=f"{tool.name}: {tool.description or ''}")

    def client_name(self, namespace: str | None, own_name: str) -> str:
        """The name to render for a client's tool, which may no longer be offered."""
        name = flat_name(namespace, own_name) if namespace else own_name
        if namespace == own_name and name not in self.by_name:  # see `namespace_of_calls`
            name = own_name
        if name in self.by_name or is_safe(name) or not self._safe_names:
            return name
        return self._renamed.get(name) or safe_names_for([name], self.by_name)[name]

    def called(self, name: str) -> OfferedTool | None:
        """A model may use the name that a tool's own server gives it, as descriptions do."""
        tool = self.by_name.get(name) or self.by_name.get(self._renamed.get(name, name))
        if tool:
            return tool
        meant = [tool for tool in self._served.values() if tool.own_name == name]
        return meant[0] if len(meant) == 1 and not meant[0].name.endswith(name) else None

    def served(self, server: str, own_name: str) -> OfferedTool | None:
        return self._served.get((server, own_name))

    def name_of(self, server: str, own_name: str) -> str:
        """The name to render for a past server call, whose tool may no longer be offered."""
        tool = self.served(server, own_name)
        return tool.name if tool else own_name

    def found_by(self, found: ToolSearchOutput) -> list[OfferedTool]:
        """The providers' tools that it has loaded."""
        keys = set(providers_part(found))
        return [tool for tool in self.deferred if tool.server and _is_among(tool, keys)]

    def matching(self, choice: ToolChoice) -> tuple[OfferedTool, ...]:
        entries = (choice.tools or []) if choice.type == "allowed_tools" else [choice]
        wanted = set(map(_selector, entries))
        return tuple(tool for tool in self.tools if not wanted.isdisjoint(_selectors(tool)))

    def check_choice(self, request: Request) -> None:
        asked = request.tool_choice
        if asked == "required" and not self.tools:
            raise Problem("tool_choice is `required`, but no tool is offered.", param="tool_choice")
        if isinstance(asked, ToolChoice) and asked.mode != "auto" and not self.matching(asked):
            raise Problem("tool_choice names no tool that is offered.", param="tool_choice")

    def choice(self, request: Request, *, first: bool) -> Choice:
        """A forced choice holds for the first generation only; a restriction holds for all."""
        asked = request.tool_choice
        if asked == "none" or not self.tools:
            return Choice("none")
        if isinstance(asked, str):
            return Choice(asked if first else "auto", self.tools)
        if asked.type == "allowed_tools":
            allowed = self.matching(asked)
            mode = (asked.mode or "auto") if first else "auto"
            return Choice(mode if allowed else "none", allowed)
        return Choice("required", self.matching(asked)) if first else Choice("auto", self.tools)


def flat_name(namespace: str | None, name: str) -> str:
    if not namespace:
        return name
    # Engines and parsers allow few characters in a name; labels and namespaces allow any.
    return "".join(c if c.isalnum() or c in "_-" else "_" for c in namespace) + "__" + name


def _is_among(tool: OfferedTool, loaded: Container[tuple[str | None, str]]) -> bool:
    if tool.server:
        return (tool.server, tool.own_name) in loaded or ("", tool.own_name) in loaded
    return (None, flat_name(tool.namespace, tool.own_name)) in loaded


def _with_search(
    tools: dict[str, OfferedTool],
    deferred: Sequence[OfferedTool],
    loaded: Container[tuple[str | None, str]],
    request: Request,
) -> dict[str, OfferedTool]:
    """Less those that wait to be found. The search's description says what there is to find."""
    asked = request.tool_choice
    forced = {_selector(asked)} if isinstance(asked, ToolChoice) else set()
    offered = {}
    for name, tool in tools.items():
        if tool.server == TOOL_SEARCH:
            about = f"{tool.description} {overview(deferred, request)}"
            offered[name] = replace(tool, description=about.rstrip())
        elif not tool.deferred or _is_among(tool, loaded) or forced.intersection(_selectors(tool)):
            offered[name] = tool
    return offered


def _still_offered(
    tools: dict[str, OfferedTool], toggles: list[ToolToggle]
) -> dict[str, OfferedTool]:
    latest: dict[_Selector | None, tuple[int, bool]] = {None: (-1, True)}
    for place, toggle in enumerate(toggles):
        named = None
        if toggle.type:
            names = {key: getattr(toggle, key) for key in ("name", "namespace", "server_label")}
            named = _selector(ToolChoice(type=toggle.type, **names))
        latest[named] = (place, toggle.enabled)
    return {
        name: tool
        for name, tool in tools.items()
        if max(latest[key] for key in (None, *_selectors(tool)) if key in latest)[1]
    }


def _selector(entry: ToolChoice) -> _Selector:
    if entry.type in _SELECTED_AS:
        return _SELECTED_AS[entry.type], None, None
    if entry.type == "namespace":
        return entry.type, entry.name, None
    if entry.type in _HOSTED:
        return "server", entry.type, None
    if entry.names_provider:
        return "server", entry.server_label, entry.name
    return entry.type, entry.namespace, entry.name


def _selectors(tool: OfferedTool) -> Iterator[_Selector]:
    """Every way in which a `tool_choice` can name this tool."""
    if tool.kind == "server":
        yield from product(["server"], (None, tool.server), (None, tool.own_name))
        if tool.server == TOOL_SEARCH:
            yield TOOL_SEARCH, None, None
    elif tool.kind in _SELECTED_AS:
        yield _SELECTED_AS[tool.kind], None, None
    else:
        yield tool.kind, None, tool.own_name
        if tool.namespace:
            yield tool.kind, tool.namespace, tool.own_name
            yield "namespace", tool.namespace, None


def _client_tools(specs: Iterable[ToolSpec]) -> Iterator[OfferedTool]:
    for spec in specs:
        if isinstance(spec, NamespaceTool):
            for tool in _client_tools(spec.tools):
                yield replace(tool, name=flat_name(spec.name, tool.name), namespace=spec.name)
        elif isinstance(spec, ToolSearchTool):
            schema = spec.parameters or NO_PARAMETERS
            yield OfferedTool("tool_search", "tool_search", "tool_search", spec.description, schema)
        elif isinstance(spec, FunctionTool):
            yield OfferedTool(
                spec.name,
                spec.name,
                "function",
                spec.description,
                spec.parameters or NO_PARAMETERS,
                bool(spec.strict),
                deferred=spec.defer_loading,
            )
        elif isinstance(spec, CustomTool):
            name = spec.name
            about = _describe(spec)
            yield OfferedTool(name, name, "custom", about, _FREE_TEXT, deferred=spec.defer_loading)
        elif isinstance(spec, ActionTool):
            yield OfferedTool(spec.name, spec.name, spec.kind, *definition(spec))


def _describe(tool: CustomTool) -> str | None:
    if not tool.format or "definition" not in tool.format:
        return tool.description
    syntax = tool.format.get("syntax", "")
    grammar = tool.format["definition"]
    return f"{tool.description or ''}\n\n`input` must follow this {syntax} grammar:\n{grammar}"
