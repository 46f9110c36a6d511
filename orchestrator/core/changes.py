"""What a client can see happen. `fold` reports these, and each API's stream is a view of them."""

from __future__ import annotations

from msgspec import Struct

from orchestrator.core.events import Channel, CitedSpan, Ended, Progress, Requested
from orchestrator.core.items import Item, Logprob

_PORTION_BYTES = 256 * 1024
_FRAME_BYTES = 200  # about what an event adds to its text


class Began(Struct, frozen=True):
    pass


class ItemOpened(Struct, frozen=True):
    """A message or reasoning item opens empty; any other opens whole, less a call's result."""

    index: int
    item: Item


class TextGrew(Struct, frozen=True):
    index: int
    item_id: str
    channel: Channel
    deltas: list[str]
    logprobs: list[Logprob]  # of all these deltas together


class TextCited(Struct, frozen=True):
    index: int
    item_id: str
    number: int  # among the item's citations
    citation: CitedSpan  # it ends where the item's text so far does
    statement: str  # the text of its span


class ItemClosed(Struct, frozen=True):
    index: int
    item: Item


class CallAdvanced(Struct, frozen=True):
    """No API has an event for this. The SDK does."""

    item_id: str
    tool: str
    progress: Progress


class StillWorking(Struct, frozen=True):
    pass


class ModelChanged(Struct, frozen=True):
    requested: Requested  # with the name and the defaults of the model that generates from here on


class AgentChanged(Struct, frozen=True):
    agent: str


class Concluded(Struct, frozen=True):
    """The last change. From here on the state is final."""

    ended: Ended


Change = (
    Began
    | ItemOpened
    | TextGrew
    | TextCited
    | ItemClosed
    | CallAdvanced
    | StillWorking
    | ModelChanged
    | AgentChanged
    | Concluded
)


def take_portion(unread: list[Change]) -> list[Change]:
    """Take a bounded part of a backlog: its frames wait in memory for a reader who is slow."""
    count = len(unread)
    if count > 1:
        size = 0
        for taken, change in enumerate(unread, 1):
            if type(change) is TextGrew:
                size += len("".join(change.deltas)) + len(change.deltas) * _FRAME_BYTES
            else:
                size += _FRAME_BYTES
            # A sign of life may repeat all of a request's instructions and tools.
            if size > _PORTION_BYTES or type(change) is StillWorking:
                count = taken
                break
    portion = unread[:count]
    del unread[:count]
    return portion
