"""What a stream yields: a view of the fold's changes. Each is in the log before it is seen."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Generic

from orchestrator.core.changes import (
    AgentChanged,
    Began,
    CallAdvanced,
    Change,
    ItemClosed,
    ItemOpened,
    TextCited,
    TextGrew,
)
from orchestrator.core.items import McpCall
from orchestrator.core.state import State
from orchestrator.sdk.result import Call, Citation, Output, Result, denied_calls


@dataclass(frozen=True, slots=True)
class _Positioned:
    type: ClassVar[str]
    # The same in every process and every replay. `Agent.follow` goes on after it.
    position: str = field(default="", kw_only=True, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """JSON's types only: `type`, `position`, and the event's own field."""
        (name,) = self.__match_args__  # type: ignore[misc]
        value = getattr(self, name)
        own = value if isinstance(value, str) else value.to_dict()
        return {"type": self.type, "position": self.position, name: own}

    def to_json(self) -> str:
        """One line of ASCII, so it fits a server-sent event whatever the text is."""
        return json.dumps(self.to_dict(), separators=(",", ":"))


@dataclass(frozen=True, slots=True)
class Started(_Positioned):
    """A response has begun. Keep its id to resume the run after a crash."""

    type = "started"
    id: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta(_Positioned):
    type = "reasoning_delta"
    text: str


@dataclass(frozen=True, slots=True)
class TextDelta(_Positioned):
    """Text as it is written. Only the result says whether it became an answer."""

    type = "text_delta"
    text: str


@dataclass(frozen=True, slots=True)
class Cited(_Positioned):
    """The text so far ends with a statement that has a source."""

    type = "cited"
    citation: Citation


@dataclass(frozen=True, slots=True)
class CallStarted(_Positioned):
    type = "call_started"
    call: Call


@dataclass(frozen=True, slots=True)
class CallProgress:
    """How far a call has come, as its tool says."""

    call_id: str
    name: str
    done: float
    total: float | None
    message: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class CallProgressed(_Positioned):
    type = "call_progressed"
    progress: CallProgress


@dataclass(frozen=True, slots=True)
class CallFinished(_Positioned):
    """Follows every CallStarted, also of a call that failed, or was refused or denied."""

    type = "call_finished"
    call: Call


@dataclass(frozen=True, slots=True)
class HandedOff(_Positioned):
    """Another agent has the run from here on."""

    type = "handed_off"
    agent: str


@dataclass(frozen=True, slots=True)
class Finished(_Positioned, Generic[Output]):
    """The last event."""

    type = "finished"
    result: Result[Output]


Progress = (
    Started
    | ReasoningDelta
    | TextDelta
    | Cited
    | CallStarted
    | CallProgressed
    | CallFinished
    | HandedOff
)
Event = Progress | Finished[Output]

END = "end"  # in a position, in place of a number: after a response's last event


def finished(result: Result[Output]) -> Finished[Output]:
    return Finished(result, position=f"{result.id}:{END}")


class Teller:
    """Tells one response's changes, from its first, as events."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._told = 0

    def tell(self, changes: Iterable[Change]) -> Iterator[Progress]:
        for change in changes:
            match change:
                case TextGrew():
                    kind = TextDelta if change.channel == "text" else ReasoningDelta
                    for text in change.deltas:
                        yield kind(text, position=self._next())
                case TextCited() if not change.citation.container_id:
                    cited = Citation.of(change.citation, change.statement)
                    yield Cited(cited, position=self._next())
                case ItemOpened(item=McpCall() as item):
                    yield CallStarted(Call.of(item), position=self._next())
                case ItemClosed(item=McpCall() as item):
                    yield CallFinished(Call.of(item), position=self._next())
                case CallAdvanced(item_id, tool, said):
                    progress = CallProgress(item_id, tool, said.done, said.total, said.message)
                    yield CallProgressed(progress, position=self._next())
                case AgentChanged():
                    yield HandedOff(change.agent, position=self._next())
                case Began():
                    yield Started(self._state.id, position=self._next())
                    for call in denied_calls(self._state):
                        begun = replace(call, status="running", error=None)
                        yield CallStarted(begun, position=self._next())
                        yield CallFinished(call, position=self._next())

    def _next(self) -> str:
        self._told += 1
        return f"{self._state.id}:{self._told}"
