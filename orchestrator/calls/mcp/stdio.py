"""A configured command as an MCP server, on the SDK's stdio transport."""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from mcp import StdioServerParameters, stdio_client

from orchestrator.calls.mcp.redaction import Redactor
from orchestrator.calls.mcp.transports import NotSent
from orchestrator.diagnostics import get_logger
from orchestrator.settings import McpServerSettings

_MAX_LINE = 64 * 1024
_log = get_logger(__name__)


@asynccontextmanager
async def child_streams(
    label: str, config: McpServerSettings, redactor: Redactor
) -> AsyncIterator[tuple[Any, Any]]:
    command = StdioServerParameters(
        command=config.command or "",
        args=config.args,
        env={name: value.get_secret_value() for name, value in config.env.items()},
        cwd=config.cwd,
    )
    reading, writing = os.pipe()
    threading.Thread(target=_log_lines, args=(reading, label, redactor), daemon=True).start()
    async with AsyncExitStack() as stack:
        with open(writing, "w") as stderr:
            try:
                streams = await stack.enter_async_context(stdio_client(command, stderr))
            except OSError as error:
                raise NotSent(f"its command could not be started ({error.strerror})") from None
        yield streams


def _log_lines(descriptor: int, label: str, redactor: Redactor) -> None:
    """The child's standard error goes through us, as it may print its environment."""
    with open(descriptor, encoding="utf-8", errors="replace") as stderr:
        while line := stderr.readline(_MAX_LINE):
            _log.debug("mcp server wrote", server=label, line=redactor.error(line.rstrip()))
