"""A stored response through the Responses view."""

from __future__ import annotations

from collections.abc import AsyncIterator

from orchestrator.api.responses.view import ResponsesView
from orchestrator.audit.inspect.replay import replay
from orchestrator.log.reader import Logs


async def replay_stream(
    logs: Logs, response_id: str, until: int | None = None
) -> AsyncIterator[bytes]:
    """The bytes that a streaming Responses client got."""
    view: ResponsesView | None = None
    async for state, changes in replay(logs, response_id, until):
        view = view or ResponsesView(state)
        frames = view.frames(changes)
        if frames:
            yield b"".join(frames)
