"""A stored response through the Responses view."""

from __future__ import annotations

from collections.abc import AsyncGenerator

from orchestrator.api.responses.view import ResponsesView
from orchestrator.audit.inspect.replay import replay
from orchestrator.log.reader import Logs
from orchestrator.memory.large_json import LateJson


async def replay_stream(
    logs: Logs, response_id: str, until: int | None = None
) -> AsyncGenerator[bytes]:
    """The bytes that a streaming Responses client got."""
    view: ResponsesView | None = None
    late = LateJson()
    async for state, changes in replay(logs, response_id, until):
        view = view or ResponsesView(state, encode=late.encode)
        frames = view.frames(changes)
        if late.has_marks:
            for piece in late.pieces(b"".join(frames)):
                yield piece
            late.clear()
        elif frames:
            yield b"".join(frames)
