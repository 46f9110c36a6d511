"""A small model run in this process with numpy: enough for a demo, with no GPU or server."""

from orchestrator_adapters.local.engine import DEFAULT_MODEL, LocalEngine

__all__ = ["DEFAULT_MODEL", "LocalEngine"]
