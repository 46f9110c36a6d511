"""What all connections to one target have in common. None of it depends on a call."""

from __future__ import annotations

import time

from orchestrator.calls.mcp.redaction import Redactor
from orchestrator.calls.mcp.targets import Target
from orchestrator.core.tools import ListedTool
from orchestrator.diagnostics import get_logger
from orchestrator.settings import Settings

logger = get_logger(__name__)


class KnownServer:
    def __init__(self, target: Target, settings: Settings) -> None:
        self.target = target
        self.config = target.config(settings)
        secrets = list(target.secrets(settings))
        self.redactor = Redactor(secrets)
        self.has_secrets = bool(secrets or (target.url and target.url.raw_query_string))
        self.headers = target.request_headers()  # replaced, never changed
        self._token: str | None = None
        self.is_process = target.url is None
        self.task_seconds = settings.mcp_task_seconds
        self.is_replaced = False  # a reload has changed or removed it
        self.tools: list[ListedTool] | None = None
        self.listed_until = 0.0
        self.instructions: str | None = None
        self.warnings: list[str] = []  # about the names in the operator's lists
        self.oddities: list[str] = []  # of its list. Each reads on from the server's name
        self.listers = 0  # the responses that wait for the common connection's list
        # What earlier connections found out, which saves the next one from asking.
        self.keeps_state = self.is_process or self.config.transport == "sse"
        self.transport = self.config.transport
        self.needs_handshake = False
        self.has_stream = True
        self.asks_without_call = False  # it has put a question that did not show whose it was
        self.task_tools: set[str] = set()  # after a handshake, these run only as tasks

    @property
    def fresh_tools(self) -> list[ListedTool] | None:
        return self.tools if time.monotonic() < self.listed_until else None

    @property
    def discovers(self) -> bool:
        """Should a new connection try the stateless revision first?"""
        if self.config.protocol != "auto":
            return self.config.protocol == "2026-07-28"
        return self.transport == "http" and not self.needs_handshake

    def use_token(self, token: str | None) -> None:
        """From OAuth. Each connection takes it up before it is next used."""
        if token == self._token:
            return
        self._token = token
        self.headers = self.target.request_headers()
        self.forget_tools()
        if token:
            self.headers["authorization"] = f"Bearer {token}"
            self.redactor.add(Redactor([token]))

    def note_warnings(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                logger.warning("unknown tool in the config", detail=warning)
        self.warnings = warnings

    def note_oddities(self, oddities: list[str]) -> None:
        for oddity in oddities:
            if oddity not in self.oddities and self.target.configured:
                logger.warning("odd tool list", server=self.target.configured, detail=oddity)
        self.oddities = oddities

    def forget_tools(self) -> None:
        self.listed_until = 0.0
