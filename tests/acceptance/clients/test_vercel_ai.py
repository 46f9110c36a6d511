"""The Vercel AI SDK, through each of its providers for OpenAI's APIs."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.wire import call

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(600)]

SCRIPT = Path(__file__).parents[2] / "support" / "frameworks" / "vercel_round_trip.mjs"
PACKAGES = ["ai@7.1.21", "@ai-sdk/openai@4.0.145", "@ai-sdk/openai-compatible@3.0.103", "zod@4.6.7"]


@pytest.mark.parametrize("delivery", ["stream", "whole"])
@pytest.mark.parametrize("provider", ["responses", "unstored", "chat", "compatible"])
def test_a_tool_round_trip(npm_install, run_client, project, serve, engine, provider, delivery):
    (project / "node_modules").symlink_to(npm_install(*PACKAGES))
    script = shutil.copy(SCRIPT, project)  # Node looks for packages beside the script
    engine.says("<think>Ask first.</think>" + call("weather", city="Oslo"))
    engine.says("<think>Good news.</think>Sunny.")
    steps = json.loads(run_client("node", script, serve().url, provider, delivery))
    assert "sun over Oslo" in engine.prompts[1]
    if provider == "chat":  # OpenAI's own Chat Completions has no place for reasoning
        assert steps == [["", ""], ["", "Sunny."]]
    else:
        assert steps == [["Ask first.", ""], ["Good news.", "Sunny."]]
        assert engine.prompts[1].startswith(engine.prompts[0] + "<think>\nAsk first.")
        assert engine.prompts[1].count("Ask first.") == 1
