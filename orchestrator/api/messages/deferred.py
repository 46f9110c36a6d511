"""Tools with `defer_loading`: each is offered from the place in the history that loads it.

Listed with the others, each newly loaded tool would change the head of the prompt, and the engine
would have to read the whole conversation again.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from orchestrator.core import items as it
from orchestrator.core.request import Request, ToolChoice
from orchestrator.core.tools import ClientToolSpec, FunctionTool

_REFERENCE = re.compile(r"The tool (\S+) can be called\.")  # what a `tool_reference` is read as
_SEARCHES = re.compile(r"(?=.*tool).*(search|find|load|discover)", re.IGNORECASE)


def with_deferred(request: Request, names: Collection[str]) -> Request:
    functions = [tool for tool in request.tools if isinstance(tool, FunctionTool)]
    # With no search of the client's own, only ours could load a tool that is held back.
    if not any(_SEARCHES.match(tool.name) for tool in functions if tool.name not in names):
        return request
    waiting = {tool.name: tool for tool in functions if tool.name in names}
    moved = set(waiting)
    items: list[it.Item] = []
    for item in request.input:
        if isinstance(item, it.FunctionCall) and item.name in waiting:
            del waiting[item.name]
            moved.remove(item.name)  # the turn that loaded it has been cut from the history
        loaded: list[ClientToolSpec] = [waiting.pop(n) for n in _loads(item) if n in waiting]
        items.append(item)
        if loaded:
            items.append(it.AdditionalTools(tools=loaded))
    choice = request.tool_choice
    if isinstance(choice, ToolChoice) and choice.name in waiting:
        moved.remove(choice.name)
    moved -= {tool.name for tool in functions if tool.defer_loading}  # for our search to find
    tools = [t for t in request.tools if not (isinstance(t, FunctionTool) and t.name in moved)]
    return replace(request, input=items, tools=tools)


def _loads(item: it.Item) -> Iterator[str]:
    if isinstance(item, it.AdditionalTools):
        yield from (toggle.name for toggle in item.toggles if toggle.enabled and toggle.name)
    parts = item.output if isinstance(item, it.FunctionCallOutput) else ()
    for part in item.content if isinstance(item, it.Message) else parts:
        if isinstance(part, it.InputText) and (found := _REFERENCE.fullmatch(part.text)):
            yield found[1]
