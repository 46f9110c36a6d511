"""Making a client's items whole: by id, from encrypted content, and with images inlined."""

from __future__ import annotations

import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from msgspec import UNSET
from msgspec.structs import replace

from orchestrator.core import envelope, ids
from orchestrator.core.access import Caller
from orchestrator.core.conversation import Conversation
from orchestrator.core.events import Envelope
from orchestrator.core.items import (
    Compaction,
    CustomToolCallOutput,
    FunctionCallOutput,
    InputImage,
    Item,
    ItemReference,
    McpCall,
    Message,
    Part,
    Reasoning,
    ReasoningText,
)
from orchestrator.core.problems import Problem, not_found
from orchestrator.log.keyring import Keyring
from orchestrator.log.reader import Reader
from orchestrator.memory.budget import briefly, reserve
from orchestrator.memory.weights import weigh
from orchestrator.safety.images import fetch_image


class Inputs:
    def __init__(self, reader: Reader, keyring: Keyring, max_bytes: int) -> None:
        self._reader = reader
        self._keyring = keyring
        self._max_bytes = max_bytes

    def new_envelope(self, caller: Caller) -> Envelope:
        key = os.urandom(16)
        wrapped = self._keyring.encrypt(key, _context(caller))
        return Envelope(key, urlsafe_b64encode(wrapped).decode())

    async def resolve(self, items: list[Item], past: Sequence[Item], caller: Caller) -> list[Item]:
        """What is logged then stands alone: no prompt depends on a lookup or a download."""
        known = await self._referenced(items, past, caller)
        resolved = items.copy()
        budget = _ByteBudget(self._max_bytes)
        for index, item in enumerate(items):
            if isinstance(item, Message):
                if InputImage not in map(type, item.content):
                    continue
                if item.role != "user":
                    why = f"A message with role {item.role!r} cannot hold an image."
                    raise Problem(
                        f"{why} Put it in a user message.", param=f"input[{index}].content"
                    )
                resolved[index] = replace(item, content=await _inline(item.content, budget))
            elif _is_reference(item):
                if item.id not in known:
                    raise not_found("item", item.id or "", f"input[{index}].id")
                resolved[index] = known[item.id]
                weight = weigh(resolved[index])
                budget.spend(weight.text + weight.images)
            elif isinstance(item, FunctionCallOutput | CustomToolCallOutput):
                if isinstance(item.output, list) and _has_link(item.output):
                    resolved[index] = replace(item, output=await _inline(item.output, budget))
            elif isinstance(item, McpCall) and item.images:
                inline = [url for url in item.images if url.startswith("data:")]
                resolved[index] = replace(item, images=inline or UNSET)
            elif isinstance(item, Compaction):
                text = self._decrypt(item.encrypted_content, caller, index)
                resolved[index] = replace(item, summary=text)
            elif isinstance(item, Reasoning) and item.encrypted_content and not item.text:
                text = self._decrypt(item.encrypted_content, caller, index)
                resolved[index] = replace(item, content=[ReasoningText(text)])
        return resolved

    def _decrypt(self, token: str, caller: Caller, index: int) -> str:
        try:
            wrapped = urlsafe_b64decode(envelope.wrapped_key(token))
            return envelope.decrypt(self._keyring.decrypt(wrapped, _context(caller)), token)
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
            found = await self._find(wanted, past, caller)
        known = {key: found[key] for key in wanted & found.keys()}
        reserve(weigh(known).held)
        return known

    async def _find(
        self, wanted: set[str | None], past: Sequence[Item], caller: Caller
    ) -> dict[str | None, Item]:
        known = {item.id: item for item in past if item.id in wanted}
        origins = filter(None, map(ids.origin, wanted - set(known)))
        owners = {origin.owner for origin in origins}
        loaded = await self._reader.load_named([f"resp_{key}" for key in owners], caller.tenant)
        for stored in loaded.values():
            if caller.sees(stored.state.ownership):
                known |= {i.id: i for i in (*stored.state.input_items(), *stored.state.output)}
        for owner in owners - {key[5:] for key in loaded}:
            events = await self._reader.events(f"conv_{owner}")
            conversation = Conversation(events) if events else None
            if conversation is None:
                break  # one missing item refuses the request, so the rest need no lookup
            if caller.sees(conversation.ownership):
                known |= {item.id: item for item in conversation.items(lambda _: [])}
        return known


class _ByteBudget:
    """References and links are small, and what they stand for counts towards the body limit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._limit:
            raise Problem(
                f"The referenced items and images exceed max_body_bytes ({self._limit}).",
                status=413,
                code="request_too_large",
                param="input",
            )


def _context(caller: Caller) -> bytes:
    return b"envelope " + caller.tenant.encode()


def _is_reference(item: Item) -> bool:
    """Some clients send our own items back as an id and little else."""
    if isinstance(item, Reasoning):
        hollow = not (item.text or item.encrypted_content or item.summary)
    elif isinstance(item, McpCall):
        hollow = item.output is None and item.error is None
    else:
        return isinstance(item, ItemReference)
    return hollow and ids.origin(item.id) is not None


def _is_link(part: Part) -> bool:
    return type(part) is InputImage and not part.image_url.startswith("data:")


def _has_link(parts: list[Part]) -> bool:
    return any(map(_is_link, parts))


async def _inline(parts: list[Part], budget: _ByteBudget) -> list[Part]:
    """We fetch images ourselves, so that no engine is made to dial a client's URL."""
    inlined = parts.copy()
    for index, part in enumerate(parts):
        if isinstance(part, InputImage) and _is_link(part):
            data = await fetch_image(part.image_url)
            budget.spend(len(data))
            inlined[index] = replace(part, image_url=data)
    return inlined
