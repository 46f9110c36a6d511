"""How much memory a value takes, or will take once it is parsed, prompted with or generated.

Python stores a string at the width of its widest character, so one emoji makes 4 MB of text 16 MB.
Encoding such a string also leaves a copy in UTF-8 attached to it.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence

from msgspec import Struct

from orchestrator.core.events import CallParsed, CallReturned, DeltasReceived, Event, ToolsListed
from orchestrator.core.items import (
    FunctionCall,
    InputImage,
    InputText,
    Item,
    Logprob,
    McpApprovalRequest,
    McpCall,
    Message,
    OutputText,
)
from orchestrator.core.request import Request

WIDEST = 4  # bytes for a character
VALUE_BYTES = 160  # a JSON value of a request, over its life as a dict, a struct and a message
_OBJECT_BYTES = 80
_TOKEN_BYTES = 100  # its string, and its place in each list that gathers the output
_TEXT_COPIES = 4  # of a response's output: as items, as the next prompt, and on their way out
_LOGPROB_BYTES = 130  # for each candidate of each token
_USUAL_TOKENS = 256
_FEW_ITEMS = 16
_SPECIAL = {InputImage, Logprob, McpCall, FunctionCall, McpApprovalRequest}
_BATCH = 20_000  # objects in one call, which no other thread can interrupt


class Weight(Struct):
    held: int = 0  # in memory now
    text: int = 0  # its strings in UTF-8, or a little more. Images are left out
    images: int = 0
    decoded: int = 0  # calls' arguments, which a prompt needs as objects
    width: int = 1  # of its widest character

    def add(self, other: Weight) -> None:
        self.held += other.held
        self.text += other.text
        self.images += other.images
        self.decoded += other.decoded
        self.width = max(self.width, other.width)


def weigh(*values: object) -> Weight:
    """For parsed JSON and stored types. It goes a level at a time, with few steps in Python."""
    weight = Weight()
    level: list[object] = list(values)
    while level:
        below: list[object] = []
        for start in range(0, len(level), _BATCH):
            below += _weigh_level(level[start : start + _BATCH], weight)
        level = below
    return weight


def _weigh_level(level: list[object], weight: Weight) -> list[object]:
    """Return what these objects refer to."""
    strings = [each for each in level if type(each) is str]
    length = sum(map(len, strings))
    weight.text += length
    weight.held += length + len(strings) * _OBJECT_BYTES
    for text in [text for text in strings if not text.isascii()]:
        _weigh_wide(text, weight)
    parents = [each for each in level if isinstance(each, (dict, list, tuple, Struct))]
    weight.held += len(parents) * 2 * _OBJECT_BYTES
    for each in [each for each in parents if type(each) in _SPECIAL]:
        _weigh_special(each, weight)
    below = gc.get_referents(*parents)
    weight.held += len(below) * 8
    return below


def _weigh_special(value: object, weight: Weight) -> None:
    urls: Sequence[str] = ()
    if isinstance(value, Logprob):  # the collector does not look into these
        weight.held += (len(value.top_logprobs) + 1) * 2 * _LOGPROB_BYTES
    elif isinstance(value, InputImage):
        urls = [value.image_url]
    elif isinstance(value, McpCall | FunctionCall | McpApprovalRequest):
        text = value.arguments
        marks = 3 * text.count("{") + text.count("[") + text.count(",")
        weight.decoded += marks * _OBJECT_BYTES + len(text) * (WIDEST if "\\u" in text else 1)
        urls = value.images or () if isinstance(value, McpCall) else ()
    for url in urls:
        if url.isascii():
            weight.images += len(url)
            weight.text -= len(url)


def _weigh_wide(text: str, weight: Weight) -> None:
    size = sys.getsizeof(text)
    width = min(max((size - _OBJECT_BYTES) // len(text), 1), WIDEST)
    sample = text[:: len(text) // 256 + 1]
    encoded = len(text) * len(sample.encode(errors="replace")) // len(sample)
    weight.width = max(weight.width, width)
    weight.held += len(text) * (width - 1) + encoded
    weight.text += encoded - len(text)


def items_bytes(items: Sequence[Item]) -> int:
    """`weigh(items).held`, and quicker for a few plain messages."""
    if len(items) > _FEW_ITEMS:
        return weigh(items).held
    size = 0
    for item in items:
        part = item.content[0] if type(item) is Message and len(item.content) == 1 else None
        plain = type(part) is InputText or (type(part) is OutputText and not part.logprobs)
        text = getattr(part, "text", "")
        if plain and text.isascii():
            size += len(text) + len(item.id or "") + 6 * _OBJECT_BYTES
        elif plain:
            size += sys.getsizeof(text) + 2 * len(text) + 6 * _OBJECT_BYTES
        else:
            size += weigh(item).held
    return size


def parsed_bytes(content: bytes) -> int:
    """About the most that a row's content takes as events."""
    objects = (content.count(b"{") + content.count(b'"') // 4) * _OBJECT_BYTES
    objects += content.count(b"[") * _OBJECT_BYTES
    text = len(content) * (1 if content.isascii() else WIDEST)
    return text + min(objects, 8 * len(content))  # some of those marks are in strings


def prompt_scratch(weight: Weight) -> int:
    """What writing a prompt takes for a moment: a template copies a text as it adds to it."""
    return weight.text * (2 * weight.width + 2) + 2 * weight.images + weight.decoded


def expected_output(request: Request) -> int:
    """What is set aside for a response's output before it begins.

    Most limits on tokens are far above what is written, so text gets only a usual amount. Log
    probabilities can weigh thirty times as much, and get all that the request's limit allows.
    """
    limit = request.max_output_tokens or _USUAL_TOKENS
    size = min(limit, _USUAL_TOKENS) * _TOKEN_BYTES
    if request.wants_logprobs:
        size += min(limit, 32_768) * ((request.top_logprobs or 0) + 2) * _LOGPROB_BYTES
    return size


def output_bytes(events: Sequence[Event]) -> int:
    """What a running response comes to hold for these events."""
    size = 0
    for event in events:
        if type(event) is DeltasReceived:
            deltas = event.content
            size += len(deltas.raw) * _TOKEN_BYTES + sum(map(len, deltas.raw)) * _TEXT_COPIES
            if deltas.logprobs:
                size += sum(len(each.top_logprobs) + 2 for each in deltas.logprobs) * _LOGPROB_BYTES
        elif type(event) is CallReturned or type(event) is ToolsListed:
            weight = weigh(event.content)
            size += weight.held + 2 * weight.text
        elif type(event) is CallParsed:
            size += len(event.content.arguments) * _TEXT_COPIES
    return size
