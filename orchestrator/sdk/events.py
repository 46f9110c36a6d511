"""What a stream yields: a view of the fold's changes. Each is in the log before it is seen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic

from orchestrator.core.changes import Began, Change, ItemClosed, ItemOpened, TextGrew
from orchestrator.core.items import McpCall
from orchestrator.sdk.result import Call, Output, Result


@dataclass(frozen=True, slots=True)
class Started:
    """A response has begun. Keep its id to resume the run after a crash."""

    id: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class TextDelta:
    """Text as it is written. Only the result says whether it became an answer."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStarted:
    call: Call


@dataclass(frozen=True, slots=True)
class CallFinished:
    """Follows every CallStarted, also of a call that failed or was refused."""

    call: Call


@dataclass(frozen=True, slots=True)
class Finished(Generic[Output]):
    """The last event."""

    result: Result[Output]


Progress = Started | ReasoningDelta | TextDelta | CallStarted | CallFinished
Event = Progress | Finished[Output]


def progress(response_id: str, changes: Iterable[Change]) -> Iterator[Progress]:
    for change in changes:
        match change:
            case TextGrew():
                yield from map(
                    TextDelta if change.channel == "text" else ReasoningDelta, change.deltas
                )
            case ItemOpened(item=McpCall() as item):
                yield CallStarted(Call.of(item))
            case ItemClosed(item=McpCall() as item):
                yield CallFinished(Call.of(item))
            case Began():
                yield Started(response_id)
