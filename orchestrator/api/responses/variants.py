"""What a Responses request asks for besides its fields: by a header, or by its last item."""

from __future__ import annotations

from collections.abc import Mapping

from orchestrator.api.body import Json
from orchestrator.api.parts import type_of
from orchestrator.intake.order import Api
from orchestrator.settings import Settings

RESPONSES = Api("responses")
OPEN_RESPONSES = Api("responses", reasoning_events="open-responses")


def api_of(headers: Mapping[str, str], settings: Settings) -> Api:
    chosen = settings.reasoning_events == "open-responses" or "openresponses-version" in headers
    return OPEN_RESPONSES if chosen else RESPONSES


def triggers_compaction(body: Json) -> bool:
    items = body.get("input")
    return type(items) is list and bool(items) and type_of(items[-1]) == "compaction_trigger"
