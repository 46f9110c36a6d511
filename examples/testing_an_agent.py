"""Test an agent with no model: pytest examples/testing_an_agent.py"""

import asyncio
from pathlib import Path

import pytest

from orchestrator import Agent
from orchestrator.testing import Diverged, ScriptedEngine, rehearse, scripted, tool_call


def convert(celsius: float) -> float:
    """Celsius to Fahrenheit."""
    return celsius * 1.8 + 32


agent = Agent(engine="http://localhost:8000", tools=[convert])  # as in production


def test_a_call_that_is_cut_off_does_not_run(tmp_path: Path) -> None:
    with ScriptedEngine() as model, scripted(agent, model, f"sqlite:///{tmp_path}/db") as double:
        model.says(tool_call("convert", celsius=20), finish="length")
        result = double.run_sync("20 C in Fahrenheit?")
    assert not result.ok
    assert [call.status for call in result.calls] == ["refused"]


def test_a_recorded_session_notices_a_changed_tool(tmp_path: Path) -> None:
    with ScriptedEngine() as model, scripted(agent, model, f"sqlite:///{tmp_path}/db") as double:
        model.calls("convert", celsius=20)
        model.says("68 degrees.")
        recorded = double.run_sync("20 C in Fahrenheit?").id  # or a file from `orchestrator export`

    assert asyncio.run(rehearse(double, recorded)).text == "68 degrees."

    def convert(celsius: float) -> float:
        return celsius * 1.8

    with pytest.raises(Diverged, match="36"):
        asyncio.run(rehearse(double.replace(tools=[convert]), recorded))
