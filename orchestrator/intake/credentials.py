"""Keeping MCP credentials out of the log."""

from __future__ import annotations

from urllib.parse import urlsplit, urlunsplit

from msgspec import Struct, json
from msgspec.structs import replace

from orchestrator.calls.mcp.redaction import is_token
from orchestrator.core.access import Caller
from orchestrator.core.request import Request
from orchestrator.core.tools import McpTool, ToolSpec
from orchestrator.log.keyring import Keyring

REDACTED = "<redacted>"


class Credentials(Struct, frozen=True):
    """What a background response needs to reach its servers from another worker."""

    caller: Caller
    servers: list[McpTool]

    def in_tools_of(self, logged: Request) -> list[ToolSpec]:
        return [*(tool for tool in logged.tools if not isinstance(tool, McpTool)), *self.servers]

    def encrypt(self, keyring: Keyring, response_id: str) -> bytes:
        return keyring.encrypt(json.encode(self), response_id.encode())

    @staticmethod
    def decrypt(keyring: Keyring, response_id: str, data: bytes) -> Credentials:
        return json.decode(keyring.decrypt(data, response_id.encode()), type=Credentials)


def redacted(request: Request) -> Request:
    tools = [_redact(tool) if isinstance(tool, McpTool) else tool for tool in request.tools]
    return replace(request, tools=tools)


def _redact(tool: McpTool) -> McpTool:
    url = tool.server_url
    if url:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        path = "/".join(REDACTED if is_token(part) else part for part in parts.path.split("/"))
        url = urlunsplit((parts.scheme, host, path, parts.query and REDACTED, ""))
    return replace(
        tool,
        server_url=url,
        headers=tool.headers and dict.fromkeys(tool.headers, REDACTED),
        authorization=tool.authorization and REDACTED,
    )
