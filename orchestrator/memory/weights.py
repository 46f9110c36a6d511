"""How much memory a value takes, or will take once it is parsed, prompted with or generated.

Python stores a string at the width of its widest character, so one emoji makes 4 MB of text 16 MB.
Encoding such a string also leaves a copy in UTF-8 attached to it.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from itertools import filterfalse
from operator import mul
from typing import Any

from msgspec import Struct, StructMeta, json

from orchestrator.core.events import (
    CallParsed,
    CallResult,
    CallReturned,
    DeltasReceived,
    Event,
    SourcesCited,
    ToolsListed,
)
from orchestrator.core.items import (
    FunctionCall,
    InputAudio,
    InputImage,
    InputText,
    InputVideo,
    Item,
    Logprob,
    McpApprovalRequest,
    McpCall,
    Message,
    OutputText,
    Screenshot,
)
from orchestrator.core.request import Request

WIDEST = 4  # bytes for a character
VALUE_BYTES = 160  # a JSON value of a request, over its life as a dict, a struct and a message
_OBJECT_BYTES = 80
_TOKEN_BYTES = 100  # its string, and its place in each list that gathers the output
_TEXT_COPIES = 4  # of a response's output: as items, as the next prompt, and on their way out
_LOGPROB_BYTES = 130  # for each candidate of each token
_USUAL_TOKENS = 256
_WIDE_HEAD_BYTES = b"\xe9\xe9".decode("latin-1").__sizeof__() - 2  # besides its characters
_SLICE_LENGTH = 1_000_000
_SHORT_ARGUMENTS = 256
_FEW_ITEMS = 16
_HOLDERS = {dict, list, tuple}
_CALLS = (McpCall, FunctionCall, McpApprovalRequest)
_CLIPS = (InputAudio, InputVideo)
_SPECIAL = {*_CLIPS, InputImage, Screenshot, Logprob, McpCall, FunctionCall, McpApprovalRequest}
_WITH_OUTPUT = {DeltasReceived, SourcesCited, CallReturned, ToolsListed, CallParsed}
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
    wide = list(filterfalse(str.isascii, strings))
    if wide:
        _weigh_wide(wide, weight)
    parents = [each for each in level if type(type(each)) is StructMeta or type(each) in _HOLDERS]
    weight.held += len(parents) * 2 * _OBJECT_BYTES
    special = [each for each in parents if type(each) in _SPECIAL]
    if special:
        _weigh_special(special, weight)
    below = gc.get_referents(*parents)
    weight.held += len(below) * 8
    return below


def _weigh_special(values: list[Any], weight: Weight) -> None:
    # The collector does not look into log probabilities.
    candidates = sum(len(each.top_logprobs) + 1 for each in values if type(each) is Logprob)
    weight.held += candidates * 2 * _LOGPROB_BYTES
    urls = [each.image_url for each in values if isinstance(each, InputImage)]
    urls += [each.url for each in values if type(each) in _CLIPS]
    urls += [url for each in values if type(each) is McpCall for url in each.images or ()]
    images = sum(map(len, filter(str.isascii, urls)))
    weight.images += images
    weight.text -= images
    for text in [each.arguments for each in values if type(each) in _CALLS]:
        if len(text) <= _SHORT_ARGUMENTS:
            weight.decoded += len(text) * _OBJECT_BYTES // 4
            continue
        marks = 3 * text.count("{") + text.count("[") + text.count(",")
        weight.decoded += marks * _OBJECT_BYTES + len(text) * (WIDEST if "\\u" in text else 1)


def _weigh_wide(strings: list[str], weight: Weight) -> None:
    """What they take beyond a byte for each character."""
    lengths = list(map(len, strings))
    # A text that has been encoded is larger by that copy, so its width can come out too great.
    sizes = map(str.__sizeof__, strings)
    widths = [
        (size - _WIDE_HEAD_BYTES) // length for size, length in zip(sizes, lengths, strict=True)
    ]
    length = sum(lengths)
    encoded = sum(
        len(text[start : start + _SLICE_LENGTH].encode(errors="replace"))
        for text in strings
        for start in range(0, len(text), _SLICE_LENGTH)
    )
    weight.width = max(weight.width, min(max(widths), WIDEST))
    weight.held += min(sum(map(mul, widths, lengths)), length * WIDEST) - length + encoded
    weight.text += encoded - length


def items_bytes(items: Sequence[Item]) -> int:
    """`weigh(items).held`, and quicker for a few plain messages and calls."""
    if len(items) > _FEW_ITEMS:
        return weigh(items).held
    size = 0
    others = []
    for item in items:
        part = item.content[0] if type(item) is Message and len(item.content) == 1 else None
        plain = type(part) is InputText or (
            type(part) is OutputText and not (part.logprobs or part.annotations)
        )
        text = getattr(part, "text", "")
        if plain and text.isascii():
            size += len(text) + len(item.id or "") + 6 * _OBJECT_BYTES
        elif plain:
            size += sys.getsizeof(text) + 2 * len(text) + 6 * _OBJECT_BYTES
        elif type(item) is McpCall and (call_size := _plain_call_bytes(item)):
            size += call_size
        else:
            others.append(item)
    return size + weigh(*others).held if others else size


def _plain_call_bytes(call: McpCall) -> int | None:
    texts = (call.server_label, call.name, call.arguments, call.output or "")
    if call.error or call.images or call.notice or not all(map(str.isascii, texts)):
        return None
    return sum(map(len, texts)) + 10 * _OBJECT_BYTES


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


def _is_plain(result: CallResult) -> bool:
    return result == CallResult(result.output) and (result.output or "").isascii()


def output_bytes(events: Sequence[Event]) -> int:
    """What a running response comes to hold for these events."""
    size = 0
    for event in events:
        if type(event) not in _WITH_OUTPUT:
            continue
        if type(event) is DeltasReceived:
            deltas = event.content
            size += len(deltas.raw) * _TOKEN_BYTES + len("".join(deltas.raw)) * _TEXT_COPIES
            if deltas.logprobs:
                size += sum(len(each.top_logprobs) + 2 for each in deltas.logprobs) * _LOGPROB_BYTES
        elif type(event) is CallReturned and _is_plain(event.content):
            size += 3 * len(event.content.output or "") + 4 * _OBJECT_BYTES
        elif type(event) is ToolsListed:  # its objects are the pool's, which all responses share
            size += _TEXT_COPIES * len(json.encode(event.content))
        elif type(event) is CallReturned:
            weight = weigh(event.content)
            size += weight.held + 2 * weight.text
        elif type(event) is SourcesCited:  # as a record, a change and an annotation
            size += 3 * weigh(event.content).held
        elif type(event) is CallParsed:
            size += len(event.content.arguments) * _TEXT_COPIES
    return size
