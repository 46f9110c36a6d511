"""Agents on self-hosted models, whose every run is gated, durable and replayable."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.audit.inspect.regression import RerunReport
    from orchestrator.audit.inspect.waiting import Waiting
    from orchestrator.calls.attachments import File
    from orchestrator.calls.context import Context
    from orchestrator.calls.guards.guard import Ask, Change, Deny, Guard
    from orchestrator.calls.python import Tool, ToolError
    from orchestrator.core.problems import Problem
    from orchestrator.sdk.agent import Agent
    from orchestrator.sdk.app import App
    from orchestrator.sdk.events import (
        CallFinished,
        CallProgress,
        CallProgressed,
        CallStarted,
        Cited,
        Event,
        Finished,
        HandedOff,
        ReasoningDelta,
        Started,
        TextDelta,
    )
    from orchestrator.sdk.hosted import CodeInterpreter, FileSearch, WebSearch
    from orchestrator.sdk.log import Log
    from orchestrator.sdk.result import Call, Citation, NoAnswer, Result, ToolQuestion
    from orchestrator.sdk.servers import MCPServer
    from orchestrator.sdk.sub_agents import SubAgent
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name):
        """Import on first use: the parser's users, for one, need none of the runtime."""
        if name not in __all__:
            raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
        return getattr(import_module(f"orchestrator.{_HOMES.get(name, 'sdk.events')}"), name)

    def __dir__():
        return __all__


__all__ = [
    "Agent",
    "App",
    "Ask",
    "Call",
    "CallFinished",
    "CallProgress",
    "CallProgressed",
    "CallStarted",
    "Change",
    "Citation",
    "Cited",
    "CodeInterpreter",
    "Context",
    "Deny",
    "Event",
    "File",
    "FileSearch",
    "Finished",
    "Guard",
    "HandedOff",
    "Log",
    "MCPServer",
    "NoAnswer",
    "Problem",
    "ReasoningDelta",
    "RerunReport",
    "Result",
    "Started",
    "SubAgent",
    "TextDelta",
    "Tool",
    "ToolError",
    "ToolQuestion",
    "Waiting",
    "WebSearch",
]
_HOMES = {
    "Agent": "sdk.agent",
    "App": "sdk.app",
    "Ask": "calls.guards.guard",
    "Call": "sdk.result",
    "Citation": "sdk.result",
    "ToolQuestion": "sdk.result",
    "Change": "calls.guards.guard",
    "Deny": "calls.guards.guard",
    "Context": "calls.context",
    "File": "calls.attachments",
    "Guard": "calls.guards.guard",
    "CodeInterpreter": "sdk.hosted",
    "FileSearch": "sdk.hosted",
    "WebSearch": "sdk.hosted",
    "Log": "sdk.log",
    "MCPServer": "sdk.servers",
    "NoAnswer": "sdk.result",
    "Problem": "core.problems",
    "RerunReport": "audit.inspect.regression",
    "Result": "sdk.result",
    "SubAgent": "sdk.sub_agents",
    "Waiting": "audit.inspect.waiting",
    "Tool": "calls.python",
    "ToolError": "calls.python",
}
