"""A tool round trip with each client that is too large to be a dependency.

uv installs the Python ones, each in an environment of its own.
"""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.wire import call

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(600)]

SCRIPTS = Path(__file__).parents[1] / "support" / "frameworks"


def output_of(command, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("framework", "api"),
    [
        ("pydantic_ai", "responses"),
        ("pydantic_ai", "chat"),
        ("pydantic_ai", "messages"),
        ("langchain", "responses"),
        ("langchain", "chat"),
    ],
)
def test_a_framework_does_a_tool_round_trip(serve, engine, framework, api):
    engine.says("<think>Ask first.</think>" + call("weather", city="Oslo"))
    engine.says("Sunny.")
    server = serve(mode="chat", chat_template=None)
    command = ["uv", "run", "--script", SCRIPTS / f"{framework}_round_trip.py", server.url, api]
    quiet = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    assert output_of(command, env=os.environ | quiet).splitlines()[-1] == "Sunny."
    assert "sun over Oslo" in engine.prompts[1]
    # LangChain's Chat Completions messages have no place for reasoning.
    assert ("Ask first." in engine.prompts[1]) == ((framework, api) != ("langchain", "chat"))
