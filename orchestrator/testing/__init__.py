"""Test agents and servers without a model: a real HTTP engine that follows a script."""

from orchestrator.testing.engine import ScriptedEngine
from orchestrator.testing.engine_model import CHATML, Reply, tool_call
from orchestrator.testing.recording import Diverged, rehearse, scripted

__all__ = ["CHATML", "Diverged", "Reply", "ScriptedEngine", "rehearse", "scripted", "tool_call"]
