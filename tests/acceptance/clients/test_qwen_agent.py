"""Qwen-Agent. By default it sends no `tools`: it describes them, and reads calls from the text."""

import json
from pathlib import Path

import pytest

from tests.support.wire import call

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(600)]

SCRIPT = Path(__file__).parents[2] / "support" / "frameworks" / "qwen_agent_round_trip.py"
# It imports the last four without declaring them.
PACKAGES = ["qwen-agent==0.0.34", "numpy", "soundfile", "tqdm", "python-dateutil"]


@pytest.mark.parametrize("calling", ["default", "native"])
def test_a_tool_round_trip(uv_install, run_client, server, engine, calling):
    engine.says("<think>Ask first.</think>" + call("weather", city="Oslo"))
    engine.says("Sunny.")
    messages = json.loads(run_client(uv_install(*PACKAGES), SCRIPT, server.url, calling))
    assert messages[0]["reasoning_content"] == "Ask first."
    assert [message["content"] for message in messages[-2:]] == ["sun over Oslo", "Sunny."]
    _, second = engine.prompts
    assert call("weather", city="Oslo") in second
    assert "<tool_response>\nsun over Oslo\n</tool_response>" in second
    if "messages" in engine.requests[0]:
        assert bool(engine.requests[0].get("tools")) == (calling == "native")
