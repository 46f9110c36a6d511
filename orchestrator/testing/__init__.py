"""Test agents and servers without a model: a real HTTP engine that follows a script."""

from orchestrator.testing.engine.model import CHATML, ScriptedReply, tool_call
from orchestrator.testing.engine.server import ScriptedEngine
from orchestrator.testing.recording import Diverged, rehearse, scripted

Reply = ScriptedReply

__all__ = ["CHATML", "Diverged", "Reply", "ScriptedEngine", "rehearse", "scripted", "tool_call"]
