"""What a client can see happen. `fold` reports these, and each API's stream is a view of them."""

from __future__ import annotations

from msgspec import Struct

from orchestrator.core.events import Channel, Ended
from orchestrator.core.items import Item, Logprob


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


class ItemClosed(Struct, frozen=True):
    index: int
    item: Item


class StillWorking(Struct, frozen=True):
    pass


class Finished(Struct, frozen=True):
    """The last change. From here on the state is final."""

    ended: Ended


Change = Began | ItemOpened | TextGrew | ItemClosed | StillWorking | Finished
