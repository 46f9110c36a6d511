"""From a session's history to what an engine is sent: messages, templates and grammars."""

from orchestrator.prompting.prompt import RebuiltPrompt, rebuild_prompt

__all__ = ["RebuiltPrompt", "rebuild_prompt"]
