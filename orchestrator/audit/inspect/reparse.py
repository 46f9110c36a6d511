"""Running a response's stored raw text through today's parser. Nothing stored changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct

from orchestrator.audit.inspect.generations import Recorded, parsed_text
from orchestrator.core import events as ev
from orchestrator.core.problems import Problem
from orchestrator.core.sources import has_search
from orchestrator.core.state import Generation
from orchestrator.core.toolbox import Toolbox
from orchestrator.generation.markers import scanner_for
from orchestrator.log.reader import Logs
from orchestrator.parsing import Parsed, format_names, parse


class Difference(Struct, frozen=True):
    generation: int
    part: str  # reasoning, text, or call N
    stored: str | None
    today: str | None


class Reparsed(Struct):
    response: str
    compared: list[int] = []
    skipped: list[int] = []  # generations that the engine parsed, or whose text is not all there
    differences: list[Difference] = []


async def reparse(logs: Logs, response_id: str, format: str | None = None) -> Reparsed:
    """With `format`, read it as another format than the logged one."""
    recorded = await Recorded.read(logs, response_id)
    result = Reparsed(response_id)
    for generation in recorded.state.generations:
        started = generation.started
        finished = generation.finished
        if started.format is None or finished is None or finished.finish == "abandoned":
            result.skipped.append(generation.number)
            continue
        if finished.redacted or (recorded.state.guards and finished.finish == "cancelled"):
            result.skipped.append(generation.number)  # guards kept its raw text out of the log
            continue
        toolbox = recorded.toolbox(generation.number)
        name = format or started.format
        if name not in format_names():
            why = f"No format {name!r}. Choose from {', '.join(format_names())}."
            raise Problem(why, param="format")
        events = recorded.events_of(generation.number)
        today = _parse(events, started, finished.finish, name, toolbox)
        result.compared.append(generation.number)
        result.differences += _differences(
            generation, events, today, _shown(recorded, generation, today.text)
        )
    return result


def _parse(
    events: Sequence[ev.Event],
    started: ev.GenerationStarted,
    finish: str,
    format: str,
    toolbox: Toolbox,
) -> Parsed:
    chunks: list[str] = []
    for event in events:
        if isinstance(event, ev.DeltasReceived):
            chunks += event.content.raw
        elif isinstance(event, ev.GenerationContinued) and event.content.inserted:
            chunks.append(event.content.inserted)
    stops = started.content.sampling.get("stop", ())
    ends = started.content.end_tokens
    tools = [{"name": tool.name, "parameters": tool.parameters} for tool in toolbox.tools]
    return parse(
        chunks,
        format,
        tools,
        started.thinking,
        finish,
        stops,
        end_tokens=ends,
        read_calls=bool(tools),
        lead=started.content.lead,
    )


def _shown(recorded: Recorded, generation: Generation, text: str) -> str:
    """Without its citation markers."""
    if generation.started.summarising or not has_search(recorded.past + recorded.state.history()):
        return text
    state = recorded.before(generation.number)
    scanner = scanner_for(state.request, recorded.past + state.history())
    if scanner is None:
        return text
    return "".join(scanned.shown for scanned in scanner.feed(text) + scanner.close())


def _differences(
    generation: Generation, events: Sequence[ev.Event], today: Parsed, text: str
) -> Iterator[Difference]:
    then = {"reasoning": parsed_text(events, "reasoning"), "text": parsed_text(events, "text")}
    now = {"reasoning": today.reasoning, "text": text}
    for number, old in enumerate(generation.calls, 1):
        then[f"call {number}"] = _call(old.content.name, old.content.arguments, old.complete)
    for number, new in enumerate(today.calls, 1):
        now[f"call {number}"] = _call(new.name, new.arguments, new.complete)
    for part in then | now:
        if then.get(part) != now.get(part):
            yield Difference(generation.number, part, then.get(part), now.get(part))


def _call(name: str, arguments: str, complete: bool) -> str:
    return f"{name} {arguments}{'' if complete else ' (incomplete)'}"
