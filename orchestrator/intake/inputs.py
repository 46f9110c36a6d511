"""Making a client's items whole: by id, from encrypted content, and with their media read.

What cannot be made whole is left out or becomes a note, since the client will send it again. Only
an input that holds nothing else is refused.
"""

from __future__ import annotations

import os
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Container, Sequence
from contextlib import suppress
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from msgspec import UNSET, json
from msgspec.structs import replace

from orchestrator.core import envelope, ids
from orchestrator.core.access import Caller
from orchestrator.core.conversation import Conversation
from orchestrator.core.events import Envelope
from orchestrator.core.items import (
    Compaction,
    ComputerCallOutput,
    CustomToolCallOutput,
    FunctionCallOutput,
    InputImage,
    InputText,
    Item,
    ItemReference,
    McpCall,
    Message,
    OutputText,
    Reasoning,
    ReasoningText,
    Screenshot,
    user_message,
)
from orchestrator.core.notes import left_out
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.trust import Trust
from orchestrator.files.uploads import Uploads
from orchestrator.intake.call_ids import with_distinct_call_ids
from orchestrator.intake.media import MEDIA, Media
from orchestrator.log.keyring import Keyring
from orchestrator.log.reader import Reader
from orchestrator.memory.budget import briefly, reserve
from orchestrator.memory.weights import weigh
from orchestrator.safety.images import is_whole_image

_MOST_CONVERSATIONS = 32  # that one request's references are looked for in
_MESSAGES = frozenset([Message])
_GONE = "it is not stored here"
_MOST_BLANKS = 8
_KEY_BYTES = 16
# The second form is Open WebUI's.
_THOUGHT_OPENER = re.compile(
    r"\s*<(?:(think|seed:think|mm:think)>"
    r'|(details) type="reasoning"[^>]{0,200}>\s*(?:<summary>[^<]{0,200}</summary>)?)'
)


class Inputs:
    def __init__(self, reader: Reader, keyring: Keyring, uploads: Uploads, max_bytes: int) -> None:
        self._uploads = uploads
        self._reader = reader
        self._keyring = keyring
        self._max_bytes = max_bytes

    def new_envelope(self, caller: Caller, owner: str | None) -> Envelope:
        key = os.urandom(_KEY_BYTES)
        wrapped = self._keyring.encrypt(key + _stamp(owner), _context(caller))
        return Envelope(key, urlsafe_b64encode(wrapped).decode())

    async def resolve(
        self,
        items: list[Item],
        past: Sequence[Item],
        caller: Caller,
        trusted: Container[Trust] = (),
    ) -> list[Item]:
        """What is logged then stands alone: no prompt depends on a lookup or a download."""
        only_messages = _MESSAGES.issuperset(map(type, items))
        known = {} if only_messages else await self._referenced(items, past, caller)
        resolved: list[Item] = []
        media = Media(self._uploads, caller, self._max_bytes, trusted)
        last = len(items) - 1
        for index, item in enumerate(items):
            if type(item) is Message:
                if not MEDIA.isdisjoint(map(type, item.content)):
                    resolved.append(await media.in_message(item, index, last))
                elif item.role == "assistant" and index < last:
                    resolved += _with_thought_apart(item)
                else:
                    resolved.append(item)
            elif isinstance(item, FunctionCallOutput | CustomToolCallOutput):
                if type(item.output) is list and not MEDIA.isdisjoint(map(type, item.output)):
                    item = replace(item, output=await media.in_result(item.output))
                resolved.append(item)
            elif type(item) is ComputerCallOutput:
                resolved.append(await _with_screenshot_read(item, media))
            elif type(item) is Reasoning and envelope.holds_call(item.encrypted_content):
                continue
            elif _is_reference(item) and item.id in known:
                resolved.append(known[item.id])
                weight = weigh(known[item.id])
                media.spend(weight.text + weight.images)
            else:
                try:
                    resolved.append(self._opened(item, caller, index))
                except Problem:
                    if not last:
                        raise
                    resolved += _in_place_of(item)
        return with_distinct_call_ids(resolved) if last > 1 and not only_messages else resolved

    def _opened(self, item: Item, caller: Caller, index: int) -> Item:
        if _is_reference(item):
            raise not_found("item", item.id or "", f"input[{index}].id")
        if isinstance(item, McpCall) and item.images:
            inline = [u for u in item.images if u.startswith("data:") and is_whole_image(u)]
            return replace(item, images=inline or UNSET)
        if isinstance(item, Compaction) and (item.encrypted_content or not item.summary):
            return replace(item, summary=self._decrypt(item.encrypted_content, caller, index))
        if isinstance(item, Reasoning) and item.encrypted_content and not item.text:
            text = self._decrypt(item.encrypted_content, caller, index)
            return replace(item, content=[ReasoningText(text)])
        return item

    def _decrypt(self, token: str, caller: Caller, index: int) -> str:
        try:
            wrapped = urlsafe_b64decode(envelope.wrapped_key(token))
            opened = self._keyring.decrypt(wrapped, _context(caller))
            if caller.confined and opened[_KEY_BYTES:] != _stamp(caller.user):
                raise InvalidTag
            return envelope.decrypt(opened[:_KEY_BYTES], token)
        except (InvalidTag, ValueError):
            raise Problem(
                "This encrypted_content was not issued to you by this server.",
                code="invalid_encrypted_content",
                param=f"input[{index}].encrypted_content",
            ) from None

    async def _referenced(
        self, items: list[Item], past: Sequence[Item], caller: Caller
    ) -> dict[str | None, Item]:
        wanted = {item.id for item in items if type(item) is not Message and _is_reference(item)}
        if not wanted:
            return {}
        with briefly():  # the rest of their responses is let go
            found = self._carried_calls(items, caller)
            if wanted - found.keys():
                found |= await self._find(wanted - found.keys(), past, caller)
        known = {key: found[key] for key in wanted & found.keys()}
        reserve(weigh(known).held)
        return known

    def _carried_calls(self, items: list[Item], caller: Caller) -> dict[str | None, Item]:
        """Hosted calls of responses that were not stored: see `_close_call` in the fold."""
        calls: dict[str | None, Item] = {}
        for index, item in enumerate(items):
            if type(item) is Reasoning and envelope.holds_call(item.encrypted_content):
                with suppress(Problem):  # the call then gets a note in place of its result
                    text = self._decrypt(item.encrypted_content or "", caller, index)
                    call = json.decode(text, type=McpCall)
                    calls[call.id] = call
        return calls

    async def _find(
        self, wanted: set[str | None], past: Sequence[Item], caller: Caller
    ) -> dict[str | None, Item]:
        known = {item.id: item for item in past if item.id in wanted}
        origins = list(filter(None, map(ids.origin, wanted - set(known))))
        owners = {origin.owner for origin in origins}
        loaded = await self._reader.load_named([f"resp_{key}" for key in owners], caller)
        for stored in loaded.values():
            if caller.sees(stored.state.ownership):
                known |= {i.id: i for i in (*stored.state.input_items(), *stored.state.output)}
        # A conversation's own items are all ones that a client wrote.
        written = {origin.owner for origin in origins if origin.generation == ids.INPUT}
        for owner in sorted(written - {key[5:] for key in loaded})[:_MOST_CONVERSATIONS]:
            events = await self._reader.events(f"conv_{owner}")
            conversation = Conversation(events) if events else None
            if conversation and caller.sees(conversation.ownership):
                known |= {item.id: item for item in conversation.items(lambda _: [])}
        return known


async def _with_screenshot_read(item: ComputerCallOutput, media: Media) -> Item:
    parts = await media.in_result(item.result)
    if isinstance(parts[0], InputImage):
        return replace(item, output=Screenshot(parts[0].image_url, parts[0].detail))
    # It has become a note, for which its own type has no place.
    return FunctionCallOutput(id=item.id, call_id=item.call_id, output=parts)


def _context(caller: Caller) -> bytes:
    return b"envelope " + caller.tenant.encode()


def _stamp(owner: str | None) -> bytes:
    return sha256(owner.encode()).digest()[:16] if owner else b""


def _is_reference(item: Item) -> bool:
    """Some clients send our own items back as an id and little else."""
    if isinstance(item, Reasoning):
        hollow = not (item.text or item.encrypted_content or item.summary)
    elif isinstance(item, McpCall):
        hollow = item.output is None and item.error is None
    else:
        return isinstance(item, ItemReference)
    return hollow and ids.origin(item.id) is not None


def _in_place_of(item: Item) -> list[Item]:
    """For an item that is gone, or that someone else has sealed."""
    if isinstance(item, Reasoning):
        return [replace(item, encrypted_content=None)] if item.summary else []
    if isinstance(item, McpCall):
        return [replace(item, output=left_out("The result", _GONE), images=UNSET)]
    if isinstance(item, Compaction):
        if item.summary:
            return [replace(item, encrypted_content="")]
        what = "A summary of the conversation so far"
        return [user_message(left_out(what, "this server cannot decrypt it"))]
    if (item.id or "").startswith(f"{Reasoning.prefix}_"):
        return []
    return [user_message(left_out("An earlier item", _GONE))]


def _with_thought_apart(message: Message) -> list[Item]:
    """Some clients send reasoning back at the start of the answer, between its tags."""
    first = message.content[0] if message.content else None
    if not isinstance(first, OutputText | InputText) or "<" not in first.text[:_MOST_BLANKS]:
        return [message]
    opener = _THOUGHT_OPENER.match(first.text)
    if opener is None:
        return [message]
    thought, closer, answer = first.text[opener.end() :].partition(f"</{opener[1] or opener[2]}>")
    if not closer and opener[1] != "think":  # a thought that was cut off has no closer
        return [message]
    said = replace(message, content=[OutputText(answer.lstrip("\n")), *message.content[1:]])
    thought = thought.strip("\n")
    return [Reasoning(content=[ReasoningText(thought)]), said] if thought.strip() else [said]
