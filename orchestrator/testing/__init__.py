"""Test agents and servers without a model: a real HTTP engine that follows a script."""

from orchestrator.testing.engine import ScriptedEngine
from orchestrator.testing.engine_model import CHATML, Reply, tool_call

__all__ = ["CHATML", "Reply", "ScriptedEngine", "tool_call"]
