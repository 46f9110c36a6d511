"""Counting the tokens of an order's prompt, with nothing run or logged."""

from __future__ import annotations

from msgspec.structs import replace

from orchestrator.calls.provider import SignInNeeded
from orchestrator.calls.providers import list_all, release_all
from orchestrator.core.toolbox import Toolbox
from orchestrator.generation.generate import count_tokens
from orchestrator.intake.admission import Admission
from orchestrator.intake.order import Order


async def prompt_tokens(admission: Admission, order: Order) -> int:
    admitted = await admission.admit(replace(order, only_counted=True))
    try:
        listings = await list_all(admitted.providers)
    finally:
        release_all(admitted.providers)
    listed = {}
    for label, tools in listings.items():
        if isinstance(tools, SignInNeeded):
            raise tools
        listed[label] = tools
    request = admitted.requested.content.request
    history = admitted.past.items + request.input
    return await count_tokens(admitted.model, request, history, Toolbox(request, history, listed))
